"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "no_rope_layer_interval": 4,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
}


def describe(config: Settings) -> ModelSpec:
    count = read.layer_count(config)
    interval = config.count("no_rope_layer_interval")
    # Despite its name, the list has a 1 for each layer that uses RoPE.
    uses_rope = config.get("no_rope_layers", list, [(index + 1) % interval for index in range(count)])
    if len(uses_rope) < count:
        raise config.error(f"no_rope_layers should have an entry for each of {count} layers")
    layers = []
    for index, window in enumerate(read.windows(config, lambda index: not uses_rope[index])):
        attention = read.attention(config, window=window, rope=0 if uses_rope[index] else None)
        layers.append(read.layer(config, attention=attention, mlp=read.mlp(config)))
    return read.model(config, layers)


FAMILY = Family(
    "smollm3", "SmolLM3ForCausalLM", describe, Gguf("smollm3", interleaved_rope=True), _DEFAULTS, has_bias_flags=True
)
