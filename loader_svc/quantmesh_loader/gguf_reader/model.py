"""A GGUF file as a `Checkpoint`, from its own metadata alone."""

from pathlib import Path

import numpy as np

from quantmesh_loader.architectures import ARCHITECTURES, GGUF_NAMES, Architecture
from quantmesh_loader.binding import bind
from quantmesh_loader.checkpoint import Checkpoint, Tensor, infer_dtype
from quantmesh_loader.gguf_reader.header import read_header
from quantmesh_loader.gguf_reader.tensors import list_tensors
from quantmesh_loader.rope import make_rope
from quantmesh_loader.settings import Settings
from quantmesh_protos.v1.model_pb2 import ModelSpec

_BIASABLE = ("query", "key", "value", "output", "gate", "up", "down")


def read_checkpoint(path: Path) -> Checkpoint:
    header = read_header(path)
    architecture = _architecture(header.metadata)
    stored = list_tensors(header)
    spec = _spec(architecture, header.metadata, stored)
    # No key says which layers have biases. If any layer has one, all must.
    biased = [
        role
        for role in _BIASABLE
        if any(f"{GGUF_NAMES[role].format(layer=layer)}.bias" in stored for layer in range(len(spec.layers)))
    ]
    tensors = bind(str(path), spec, GGUF_NAMES, biased, stored)
    if architecture.interleaved_rope:
        for name, tensor in tensors.items():
            if name.removesuffix(".bias").endswith((".query", ".key")):
                tensors[name] = _separate_pairs(tensor, spec)
    return Checkpoint(spec, infer_dtype(tensors), tensors)


def _architecture(metadata: Settings) -> Architecture:
    name = metadata.get("general.architecture", str)
    for architecture in ARCHITECTURES:
        if architecture.gguf_name == name:
            return architecture
    known = ", ".join(sorted({architecture.gguf_name for architecture in ARCHITECTURES}))
    raise metadata.error(f"the architecture {name!r:.60} is not supported; these are: {known}")


def _spec(architecture: Architecture, metadata: Settings, stored: dict[str, Tensor]) -> ModelSpec:
    """Takes RoPE's tensors out of `stored`."""
    prefix = architecture.gguf_name
    hidden, heads = metadata.count(f"{prefix}.embedding_length"), metadata.count(f"{prefix}.attention.head_count")
    head_size = metadata.count(f"{prefix}.attention.key_length", hidden // heads, most=4096)
    if "token_embd.weight" not in stored:
        raise metadata.error("the tensor token_embd.weight is missing")
    dimensions = metadata.count(f"{prefix}.rope.dimension_count", head_size)
    return ModelSpec(
        architecture=architecture.model_type,
        vocab_size=stored["token_embd.weight"].shape[0],
        hidden_size=hidden,
        mlp_size=metadata.count(f"{prefix}.feed_forward_length"),
        heads=heads,
        kv_heads=metadata.count(f"{prefix}.attention.head_count_kv", heads),
        head_size=head_size,
        max_positions=metadata.count(f"{prefix}.context_length"),
        layers=[ModelSpec.Layer()] * metadata.count(f"{prefix}.block_count", most=4096),
        ropes=[make_rope(_rope_settings(metadata, prefix, stored), dimensions, head_size)],
        norm_epsilon=metadata.number(f"{prefix}.attention.layer_norm_rms_epsilon"),
        tied_embedding="output.weight" not in stored,
        embedding_scale=1,
        attention_scale=head_size**-0.5,
        **architecture.traits,
    )


def _rope_settings(metadata: Settings, prefix: str, stored: dict[str, Tensor]) -> Settings:
    kind = metadata.get(f"{prefix}.rope.scaling.type", str, "linear")
    factor = metadata.number(f"{prefix}.rope.scaling.factor", metadata.number(f"{prefix}.rope.scale_linear", 1))
    values = {
        "rope_theta": metadata.number(f"{prefix}.rope.freq_base", 10000),
        "rope_type": "default" if kind == "none" else kind,
        "factor": factor or 1,
        "divisors": stored.pop("rope_freqs.weight").read_vector().tolist() if "rope_freqs.weight" in stored else None,
    }
    return Settings(metadata.origin, values)


def _separate_pairs(tensor: Tensor, spec: ModelSpec) -> Tensor:
    """Move the turned pairs of each head from rows (2i, 2i + 1) to rows (i, i + n)."""
    turned = 2 * len(spec.ropes[0].frequencies)
    order = np.r_[0:turned:2, 1:turned:2, turned : spec.head_size]
    return tensor.take_rows(np.arange(tensor.shape[0]).reshape(-1, spec.head_size)[:, order].ravel())
