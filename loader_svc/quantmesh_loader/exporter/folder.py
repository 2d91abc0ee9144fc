"""Writes the checkpoint's folder: weights, config and tokenizer. It appears whole or not at all."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import CompressionFormat
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, QuantizationStatus
from safetensors.torch import save_file

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader import writing
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.exporter import weights
from quantmesh_loader.exporter.naming import Naming, as_json, text_files
from quantmesh_loader.exporter.own_format import OwnWriter
from quantmesh_loader.progress import Report
from quantmesh_loader.readers import own_format
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.v1.model_pb2 import TextSpec

_SHARD_BYTES = 2 << 30


def write_folder(checkpoint: Checkpoint, words: TextSpec, target: Path, report: Report) -> list[str]:
    """Writes compressed-tensors, unless that would lose the model's size or has no names for it. Gives the notices."""
    reason = _reason_for_own_format(checkpoint)
    if not reason:
        for tensor in checkpoint.tensors.values():
            weights.check(tensor)

    with writing.new_folder(target, last="config.json") as partial:
        writer = (OwnWriter if reason else _Writer)(checkpoint, report)
        _write_shards(partial, writer.modules())
        for name, content in {"config.json": as_json(writer.config()), **text_files(words)}.items():
            (partial / name).write_text(content, "utf-8")
    return [f"The checkpoint is in quantmesh's own format, since {reason}"] if reason else []


def _reason_for_own_format(checkpoint: Checkpoint) -> str:
    if not checkpoint.family.exports:
        return f"a {checkpoint.family.model_type} model cannot be written for transformers"
    settings = checkpoint.quantization.values
    layers = [settings, *(settings.get("rules") or {}).values()]
    is_finer = any(each.get("nonuniform") or each.get("scale_bits") not in (None, 16) for each in layers)
    if is_finer or settings["quant_method"] in ("auto", own_format.NAME):
        return "compressed-tensors has no tables or scales of two levels"
    return ""


class _Writer:
    def __init__(self, checkpoint: Checkpoint, report: Report) -> None:
        # transformers can tie only dense weights.
        self._naming = Naming(checkpoint, tied=checkpoint.tensors["embedding"].sample().is_dense)
        self._tensors, self._report = self._naming.tensors, report
        self._schemes: dict[str, QuantizationScheme] = {}
        self._expert_schemes: set[str] = set()
        self._dense: list[str] = []

    def modules(self) -> Iterator[dict[str, torch.Tensor]]:
        sizes = {
            spec.name: round(spec.shape[0] * spec.shape[-1] * self._tensors[spec.name].file_bits / 8)
            for spec in self._naming.specs
            if len(spec.shape) == 2
        }
        done, total = 0, sum(sizes.values())
        for module, parts in self._naming.modules.items():
            tensors = self._matrix(module, parts) if len(parts[0].shape) == 2 else {}
            for name, vectors in self._naming.vectors(module).items():
                tensors[name] = torch.cat([torch.tensor(vector.read_vector()) for vector in vectors])
            yield {f"{module}.{name}": tensor for name, tensor in tensors.items()}
            done += sum(sizes.get(part.name, 0) for part in parts)
            self._report("convert", done, total)

    def config(self) -> dict[str, Any]:
        """Builds config.json. Call it once the modules are written."""
        config = self._naming.config()
        if self._schemes and config["dtype"] == "float32":  # which other quantized checkpoints declare, and do not need
            config["quantmesh_dtype"] = "float32"
        if self._schemes:
            formats = {CompressionFormat(scheme.format) for scheme in self._schemes.values()}
            config["quantization_config"] = QuantizationConfig(
                config_groups={f"group_{index}": scheme for index, scheme in enumerate(self._schemes.values())},
                format=(formats.pop() if len(formats) == 1 else CompressionFormat.mixed_precision).value,
                quantization_status=QuantizationStatus.COMPRESSED,
                ignore=self._dense,
            ).model_dump(mode="json")
        return config

    def _matrix(self, module: str, parts: list[TensorSpec]) -> dict[str, torch.Tensor]:
        """Converts one module's matrix.

        Within what transformers loads: a dense router, an unpacked embedding, and one scheme for all experts.
        """
        kind, own = parts[0].kind, [self._tensors[part.name] for part in parts]
        if kind == "router" and not own[0].sample().is_dense:
            own = [own[0].map(lambda weight: QuantWeight(weight.dequantize()))]
        tensors, scheme = weights.convert(own, packed=kind != "embedding")
        key = scheme.model_dump_json() if scheme else ""
        if parts[0].expert is not None:
            self._expert_schemes.add(key)
            if len(self._expert_schemes) > 1 or "weight_zero_point" in tensors:
                raise weights.InexactError(own[0], "transformers loads experts only if all share one symmetric scheme")
            if scheme:
                tensors["weight_scale"] = tensors["weight_scale"].float()  # they are decoded in their scale's type
                self._schemes["experts"] = scheme.model_copy(update={"targets": [r"re:.*\.experts\."]})
        elif scheme:
            self._schemes.setdefault(key, scheme).targets.append(module)
        if scheme is None:
            self._dense.append(module)
        return tensors


def _write_shards(folder: Path, modules: Iterator[Mapping[str, torch.Tensor]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    size = 0

    def flush() -> None:
        save_file(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for tensors in modules:
        if size // _SHARD_BYTES > len(shards):
            flush()
        held |= tensors
        size += sum(tensor.nbytes for tensor in tensors.values())
    flush()
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / str(index)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index_text = as_json({"metadata": {"total_size": size}, "weight_map": places})
        (folder / "model.safetensors.index.json").write_text(index_text)
