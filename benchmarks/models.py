"""Checkpoints that are made for the benchmarks. A kernel's time does not depend on the values of its weights."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf.constants import GGMLQuantizationType
from safetensors.torch import load_file, save_file

from benchmarks import peer
from quantmesh_loader.readers.gguf.blocks import BLOCK_TYPES
from tests.support import gguf_export, weights

_VOCABULARY = 49152
_HEAD = 64
_DISTINCT_ROWS = 64
# The gguf package's writer needs only the id and the sizes of a type that it does not know.
NEWER_TYPES: dict[str, Any] = {"Q1_0": 41, "Q2_0": 42, "F8_E4M3": 43}
gguf.GGML_QUANT_SIZES.update({kind: BLOCK_TYPES[kind][1:3] for kind in NEWER_TYPES.values()})


def random_dense(path: Path, kind: str) -> Path:
    """Two layers of SmolLM2-1.7B's shapes, and its tied embedding, all of one type."""
    mlp = {"ffn_gate": (8192, 2048), "ffn_up": (8192, 2048), "ffn_down": (2048, 8192)}
    return _random(path, kind, 2, 2048, mlp, {"feed_forward_length": 8192})


def random_experts(path: Path) -> Path:
    mlp = {"ffn_gate_exps": (64, 512, 1024), "ffn_up_exps": (64, 512, 1024), "ffn_down_exps": (64, 1024, 512)}
    sizes = {"feed_forward_length": 512, "expert_count": 64, "expert_used_count": 8}
    return _random(path, "Q4_K", 16, 1024, mlp | {"ffn_gate_inp": (64, 1024)}, sizes)


def _random(
    path: Path, name: str, layers: int, hidden: int, mlp: Mapping[str, tuple[int, ...]], sizes: Mapping[str, int]
) -> Path:
    kind = NEWER_TYPES[name] if name in NEWER_TYPES else GGMLQuantizationType[name]
    rng = np.random.default_rng(0)
    donor = peer.smol_folder("135M")
    made: dict[tuple[int, ...], Any] = {}

    def tensor(role: str, shape: tuple[int, ...]) -> Any:
        # Small norms keep every sum within float16.
        if len(shape) == 1 or role == "ffn_gate_inp":
            return rng.normal(0, 0.01, shape).astype(np.float32)
        if shape not in made:
            if name in ("F32", "F16", "BF16"):
                rows = gguf.quantize(rng.normal(0, 0.1, (_DISTINCT_ROWS, shape[-1])).astype(np.float32), kind).view(
                    np.uint8
                )
            elif name in NEWER_TYPES:
                rows = weights.random_newer_blocks(BLOCK_TYPES[kind], _DISTINCT_ROWS, shape[-1])
            else:
                rows = weights.random_blocks(kind, _DISTINCT_ROWS, shape[-1])
            made[shape] = np.tile(rows, (*shape[:-2], shape[-2] // _DISTINCT_ROWS, 1))
        return made[shape]

    layer = {f"attn_{role}": (hidden, hidden) for role in ("q", "k", "v", "output")}
    shapes = {**layer, "attn_norm": (hidden,), "ffn_norm": (hidden,), **mlp}
    tensors = {name: None for name, _ in gguf_export.read_tensors(donor)}
    tensors |= {f"blk.{i}.{role}.weight": tensor(role, shape) for i in range(layers) for role, shape in shapes.items()}
    tensors |= {"token_embd.weight": tensor("", (_VOCABULARY, hidden)), "output_norm.weight": tensor("", (hidden,))}
    heads = dict.fromkeys(["attention.head_count", "attention.head_count_kv"], hidden // _HEAD)
    metadata = {
        f"llama.{key}": n for key, n in {"block_count": layers, "embedding_length": hidden, **heads, **sizes}.items()
    }
    path.unlink(missing_ok=True)
    gguf_export.export(donor, path, kind, metadata, tensors)
    return path


def _converted(suffix: str, convert: Callable[[torch.Tensor], dict[str, torch.Tensor]], config: dict[str, Any]) -> Path:
    """SmolLM2-1.7B, with each projection replaced by what `convert` makes of it."""
    dense = peer.smol_folder("1.7B")
    folder = peer.CACHE / f"SmolLM2-1.7B-Instruct-{suffix}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.copytree(dense, partial, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        tensors = load_file(dense / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            parts = convert(tensors.pop(name).float())
            tensors |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
        save_file(tensors, partial / "model.safetensors")
        settings = json.loads((dense / "config.json").read_text()) | {"quantization_config": config}
        (partial / "config.json").write_text(json.dumps(settings))
        partial.rename(folder)
    return folder


def w8a8_folder() -> Path:
    def convert(weight: torch.Tensor) -> dict[str, torch.Tensor]:
        scales = weight.abs().amax(1, keepdim=True) / 127
        return {"weight": (weight / scales).round().to(torch.int8), "weight_scale": scales}

    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "weights": int8 | {"strategy": "channel"},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
    return _converted("W8A8", convert, config | {"config_groups": {"all": {"targets": ["Linear"], **scheme}}})
