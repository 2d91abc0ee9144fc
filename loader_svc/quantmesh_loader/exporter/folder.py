"""Writes the checkpoint's folder: weights, config and tokenizer. It appears whole or not at all."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import CompressionFormat
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, QuantizationStatus
from safetensors.torch import save_file

from quantmesh_loader import writing
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.exporter import weights
from quantmesh_loader.exporter.naming import TransformersNaming, as_json, text_files
from quantmesh_loader.exporter.own_format import QuantmeshFormatWriter
from quantmesh_loader.progress import Report
from quantmesh_loader.readers import own_format
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.v1.model_pb2 import TextSpec

_SHARD_BYTES = 2 << 30


def write_folder(checkpoint: Checkpoint, text: TextSpec, target: Path, report: Report) -> list[str]:
    """Writes compressed-tensors, unless that would enlarge the model or has no names for it. Returns notices."""
    reason = _reason_for_quantmesh_format(checkpoint)
    if not reason:
        for tensor in checkpoint.tensors.values():
            weights.check_exact(tensor)

    with writing.new_folder(target, last="config.json") as partial:
        writer = QuantmeshFormatWriter(checkpoint, report) if reason else _CompressedTensorsWriter(checkpoint, report)
        _write_shards(partial, writer.modules())
        for name, content in {"config.json": as_json(writer.config()), **text_files(text)}.items():
            (partial / name).write_text(content, "utf-8")
    return [f"The checkpoint is in quantmesh's own format, since {reason}"] if reason else []


def _reason_for_quantmesh_format(checkpoint: Checkpoint) -> str:
    if not checkpoint.family.exports:
        return f"a {checkpoint.family.model_type} model cannot be written for transformers"
    settings = checkpoint.quantization.values
    rules = [settings, *(settings.get("rules") or {}).values()]
    has_tables_or_levels = any(rule.get("nonuniform") or rule.get("scale_bits") not in (None, 16) for rule in rules)
    if has_tables_or_levels or settings["quant_method"] in ("auto", own_format.NAME):
        return "compressed-tensors has no tables or scales of two levels"
    return ""


class _CompressedTensorsWriter:
    def __init__(self, checkpoint: Checkpoint, report: Report) -> None:
        # Only dense weights can be tied in transformers.
        self._naming = TransformersNaming(checkpoint, tied=checkpoint.tensors["embedding"].sample().is_dense)
        self._tensors = self._naming.tensors
        self._report = report
        self._schemes: dict[str, QuantizationScheme] = {}
        self._expert_schemes: set[str] = set()
        self._dense_modules: list[str] = []

    def modules(self) -> Iterator[dict[str, torch.Tensor]]:
        """Yields the tensors of one module at a time."""
        sizes = {
            spec.name: round(spec.shape[0] * spec.shape[-1] * self._tensors[spec.name].file_bits / 8)
            for spec in self._naming.specs
            if len(spec.shape) == 2
        }
        done = 0
        total = sum(sizes.values())
        for module, parts in self._naming.modules.items():
            tensors = self._convert_matrix(module, parts) if len(parts[0].shape) == 2 else {}
            for name, vectors in self._naming.vectors(module).items():
                tensors[name] = torch.cat([torch.tensor(vector.read_vector()) for vector in vectors])
            yield {f"{module}.{name}": tensor for name, tensor in tensors.items()}
            done += sum(sizes.get(part.name, 0) for part in parts)
            self._report("convert", done, total)

    def config(self) -> dict[str, Any]:
        """Builds config.json. Call it once the modules are written."""
        config = self._naming.config()
        if not self._schemes:
            return config
        if config["dtype"] == "float32":
            # Other quantized checkpoints declare float32 without needing it, so the reader needs a key of its own.
            config["quantmesh_dtype"] = "float32"
        formats = {CompressionFormat(scheme.format) for scheme in self._schemes.values()}
        overall_format = formats.pop() if len(formats) == 1 else CompressionFormat.mixed_precision
        config["quantization_config"] = QuantizationConfig(
            config_groups={f"group_{index}": scheme for index, scheme in enumerate(self._schemes.values())},
            format=overall_format.value,
            quantization_status=QuantizationStatus.COMPRESSED,
            ignore=self._dense_modules,
        ).model_dump(mode="json")
        return config

    def _convert_matrix(self, module: str, parts: list[TensorSpec]) -> dict[str, torch.Tensor]:
        """Converts one module's matrix, and records its scheme.

        It keeps to what transformers loads: a dense router, an unpacked embedding, and one scheme for all experts.
        """
        kind = parts[0].kind
        matrices = [self._tensors[part.name] for part in parts]
        if kind == "router" and not matrices[0].sample().is_dense:
            matrices = [matrices[0].dequantized()]
        tensors, scheme = weights.convert(matrices, packed=kind != "embedding")
        scheme_key = scheme.model_dump_json() if scheme else ""
        if parts[0].expert is not None:
            self._expert_schemes.add(scheme_key)
            if len(self._expert_schemes) > 1 or "weight_zero_point" in tensors:
                reason = "transformers loads experts only if all share one symmetric scheme"
                raise weights.InexactError(matrices[0], reason)
            if scheme:
                # Experts are decoded in the type of their scale.
                tensors["weight_scale"] = tensors["weight_scale"].float()
                self._schemes["experts"] = scheme.model_copy(update={"targets": [r"re:.*\.experts\."]})
        elif scheme:
            self._schemes.setdefault(scheme_key, scheme).targets.append(module)
        if scheme is None:
            self._dense_modules.append(module)
        return tensors


def _write_shards(folder: Path, modules: Iterator[Mapping[str, torch.Tensor]]) -> None:
    """Writes the safetensors files. Their names include their count, so they get those only at the end."""
    names_by_shard: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / str(len(names_by_shard)), {"format": "pt"})
        names_by_shard.append(list(pending))
        pending.clear()

    for tensors in modules:
        if total_bytes // _SHARD_BYTES > len(names_by_shard):
            flush()
        pending |= tensors
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
    flush()

    count = len(names_by_shard)
    weight_map: dict[str, str] = {}
    for index, names in enumerate(names_by_shard):
        file = f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
        path = (folder / str(index)).rename(folder / file)
        # The library makes files that only their owner can read, whatever the umask.
        path.chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(names, file)
    if count > 1:
        index_text = as_json({"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
        (folder / "model.safetensors.index.json").write_text(index_text)
