"""Phi as it was first published, with other names for its settings and tensors."""

from dataclasses import replace

from quantmesh_loader.families import phi
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.names import under

_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_key_value_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "activation_function": "hidden_act",
}
_NAMES = under("", embedding="transformer.embd.wte", final_norm="lm_head.ln", head="lm_head.linear") | under(
    "transformer.h.{layer}.",
    mixer_norm="ln",
    query="mixer.Wqkv",
    key="mixer.Wqkv",
    value="mixer.Wqkv",
    output="mixer.out_proj",
    up="mlp.fc1",
    down="mlp.fc2",
)


def _adapt_config(config: Settings) -> Settings:
    values = {new: config.values[old] for old, new in _KEYS.items() if old in config}
    hidden = config.count("n_embd")
    head_size = max(1, hidden // config.count("n_head"))
    values.setdefault("intermediate_size", 4 * hidden)
    values["partial_rotary_factor"] = min(config.count("rotary_dim", 32), head_size) / head_size
    return config.updated(values)


FAMILY = replace(
    phi.FAMILY, model_type="phi-msft", gguf=None, names=_NAMES, adapt_config=_adapt_config, exported_as=phi.FAMILY
)
