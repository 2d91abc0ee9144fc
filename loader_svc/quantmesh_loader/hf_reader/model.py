"""A folder with config.json and safetensors files as a `Checkpoint`."""

from pathlib import Path

from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.architectures import ARCHITECTURES, Architecture
from quantmesh_loader.binding import bind
from quantmesh_loader.checkpoint import Checkpoint, StoredArray, Tensor, infer_dtype
from quantmesh_loader.hf_reader.files import DTYPES, list_arrays
from quantmesh_loader.rope import make_rope
from quantmesh_loader.settings import Settings
from quantmesh_protos.v1.model_pb2 import ModelSpec

_BIAS_FLAGS = {"attention_bias": ("query", "key", "value", "output"), "mlp_bias": ("gate", "up", "down")}
_FORMATS = {dtype: name for name, dtype in DTYPES.items()}


def read_checkpoint(folder: Path) -> Checkpoint:
    config = Settings.from_json(folder / "config.json")
    architecture = _architecture(config)
    if "quantization_config" in config:
        raise config.error("quantized safetensors are not supported; use dense weights or a GGUF file")
    # Older checkpoints store RoPE's frequencies, which follow from the config.
    stored = {n: _dense(n, array) for n, array in list_arrays(folder).items() if not n.endswith("rotary_emb.inv_freq")}
    spec = _spec(architecture, config)
    spec.tied_embedding &= f"{architecture.names['head']}.weight" not in stored
    biased = [role for flag, roles in _BIAS_FLAGS.items() if config.get(flag, bool, False) for role in roles]
    tensors = bind(str(folder), spec, architecture.names, biased, stored)
    return Checkpoint(spec, infer_dtype(tensors), tensors)


def _dense(name: str, array: StoredArray) -> Tensor:
    return Tensor(
        name, array.shape, _FORMATS[array.dtype], lambda rows: QuantWeight(array.map()[rows].reshape(len(rows), -1))
    )


def _architecture(config: Settings) -> Architecture:
    name = config.get("model_type", str)
    for architecture in ARCHITECTURES:
        if architecture.model_type == name:
            return architecture
    known = ", ".join(sorted(architecture.model_type for architecture in ARCHITECTURES))
    raise config.error(f"the architecture {name!r:.60} is not supported; these are: {known}")


def _spec(architecture: Architecture, config: Settings) -> ModelSpec:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, most=4096)
    if (activation := config.get("hidden_act", str, "silu")) != "silu":
        raise config.error(f"the activation {activation!r:.60} is not supported; silu is")
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    rope = Settings(rope.origin, {"rope_theta": config.number("rope_theta", 10000), **rope.values})
    return ModelSpec(
        architecture=architecture.model_type,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        max_positions=config.count("max_position_embeddings", 2048),
        layers=[ModelSpec.Layer()] * config.count("num_hidden_layers", most=4096),
        ropes=[make_rope(rope, head_size, head_size)],
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_embedding=config.get("tie_word_embeddings", bool, False),
        embedding_scale=1,
        attention_scale=head_size**-0.5,
        **architecture.traits,
    )
