"""Writes the checkpoint's folder: weights, config and tokenizer. It appears whole or not at all."""

import json
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import CompressionFormat
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, QuantizationStatus
from safetensors.torch import save_file

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader import reading, source, text
from quantmesh_loader.architectures import ARCHITECTURES, Architecture
from quantmesh_loader.binding import Need, needs
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.exporter import weights
from quantmesh_loader.hf_reader.model import BIAS_FLAGS
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.sampling import write_defaults
from quantmesh_protos.v1.model_pb2 import TextSpec

_SHARD_BYTES = 2 << 30
_DROPPED_KEYS = ("auto_map", "quantization_config", "compression_config", "torch_dtype", "transformers_version")


def export(options: ModelOptions, target: Path, report: source.Report) -> tuple[str, ...]:
    """Gives the notices."""
    target = target.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InvalidArgumentError(f"{target} exists and is not an empty folder; name a new one")
    found = source.find_model(options, report)
    checkpoint = reading.read_model(found, options)
    words = text.apply_overrides(text.read_text(found.path, options.trust_remote_code), options, report)
    for tensor in checkpoint.tensors.values():
        weights.check(tensor)

    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    partial.mkdir(parents=True)
    try:
        writer = _Writer(checkpoint, report)
        _write_shards(partial, writer.modules())
        _write_json(partial / "config.json", writer.config())
        _write_text(partial, words)
        os.replace(partial, target)
    except BaseException:
        shutil.rmtree(partial)
        raise
    return checkpoint.notices


class _Writer:
    def __init__(self, checkpoint: Checkpoint, report: source.Report) -> None:
        self._checkpoint, self._report = checkpoint, report
        own = checkpoint.architecture
        self._architecture: Architecture = ARCHITECTURES["phi"] if own.model_type == "phi-msft" else own
        self._schemes: dict[str, QuantizationScheme] = {}
        self._expert_schemes: set[str] = set()
        self._dense: list[str] = []
        self._tensors = dict(checkpoint.tensors)
        self._needs = list(needs(checkpoint.spec))
        # transformers can tie only dense weights.
        self._tied = checkpoint.spec.tied_embedding and self._tensors["embedding"].sample().is_dense
        if checkpoint.spec.tied_embedding and not self._tied:
            self._tensors["head"] = self._tensors["embedding"]
            self._needs.append(Need("head", self._tensors["head"].shape))
        self._bias_flags, self._biased = self._plan_biases()

    def modules(self) -> Iterator[dict[str, torch.Tensor]]:
        sharing: dict[str, list[Need]] = defaultdict(list)
        for need in self._needs:
            sharing[need.modules(self._architecture.names)[0]].append(need)
        sizes = {
            need.name: round(need.shape[0] * need.shape[-1] * self._tensors[need.name].file_bits / 8)
            for need in self._needs
            if len(need.shape) == 2
        }
        done, total = 0, sum(sizes.values())
        for module, parts in sharing.items():
            if len(parts[0].shape) == 1:
                tensors = {"weight": self._vector(parts[0].name) - float(self._architecture.gemma)}
            else:
                tensors = self._matrix(module, parts)
            if parts[0].role in self._biased:
                tensors["bias"] = torch.cat([self._vector(f"{part.name}.bias") for part in parts])
            yield {f"{module}.{name}": tensor for name, tensor in tensors.items()}
            done += sum(sizes.get(part.name, 0) for part in parts)
            self._report("convert", done, total)

    def config(self) -> dict[str, Any]:
        """Once the modules are written."""
        config = {key: value for key, value in self._checkpoint.config.values.items() if key not in _DROPPED_KEYS}
        config = {"pad_token_id": None, **config, **self._bias_flags}
        config |= {
            "model_type": self._architecture.model_type,
            "architectures": [self._architecture.class_name],
            "dtype": self._checkpoint.dtype,
            "tie_word_embeddings": self._tied,
        }
        if self._schemes:
            formats = {CompressionFormat(scheme.format) for scheme in self._schemes.values()}
            config["quantization_config"] = QuantizationConfig(
                config_groups={f"group_{index}": scheme for index, scheme in enumerate(self._schemes.values())},
                format=(formats.pop() if len(formats) == 1 else CompressionFormat.mixed_precision).value,
                quantization_status=QuantizationStatus.COMPRESSED,
                ignore=self._dense,
            ).model_dump(mode="json")
        return config

    def _matrix(self, module: str, parts: list[Need]) -> dict[str, torch.Tensor]:
        """Within what transformers loads: a dense router, an unpacked embedding, and one scheme for all experts."""
        role, own = parts[0].role, [self._tensors[part.name] for part in parts]
        if role == "router" and not own[0].sample().is_dense:
            own = [own[0].map(lambda weight: QuantWeight(weight.dequantize()))]
        tensors, scheme = weights.convert(own, packed=role != "embedding")
        key = scheme.model_dump_json() if scheme else ""
        if role.startswith("expert_"):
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

    def _vector(self, name: str) -> torch.Tensor:
        return torch.tensor(self._tensors[name].read_vector())

    def _plan_biases(self) -> tuple[dict[str, bool], set[str]]:
        """Biases of all zeros, which GPTQ's writers add, are left out."""
        stored = {need.role for need in self._needs if f"{need.name}.bias" in self._tensors}
        wanted = {n.role for n in self._needs if n.role in stored and self._vector(f"{n.name}.bias").any()}
        flags = {
            flag: bool(wanted & set(roles) or self._checkpoint.config.values.get(flag)) and stored >= set(roles)
            for flag, roles in BIAS_FLAGS.items()
            if self._architecture.model_type == "llama" or self._checkpoint.config.values.get(flag)
        }
        biased = {*self._architecture.biased, *(role for flag in flags if flags[flag] for role in BIAS_FLAGS[flag])}
        if extra := wanted - biased:
            raise QuantmeshError(
                f"{self._architecture.class_name} has no place for the biases of {', '.join(sorted(extra))}"
            )
        return flags, biased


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
        _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})


def _write_text(folder: Path, words: TextSpec) -> None:
    (folder / "tokenizer.json").write_text(words.tokenizer_json, "utf-8")
    template: dict[str, Any] = {"chat_template": words.chat_template} if words.chat_template else {}
    if words.tool_template:
        named = {"default": words.chat_template, "tool_use": words.tool_template}
        template = {"chat_template": [{"name": name, "template": text} for name, text in named.items() if text]}
    _write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", **dict(sorted(words.special_tokens.items())), **template},
    )
    ends = {"eos_token_id": list(words.end_token_ids) or None}
    _write_json(folder / "generation_config.json", ends | write_defaults(words.sampling_defaults))


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
