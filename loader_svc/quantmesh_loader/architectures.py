"""The architectures, as data. A new one is one entry here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Where a checkpoint keeps each tensor of model.proto, less ".weight" or ".bias". {layer} stands for a number.
Names = Mapping[str, str]

GGUF_NAMES: Names = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "blk.{layer}.attn_norm",
    "query": "blk.{layer}.attn_q",
    "key": "blk.{layer}.attn_k",
    "value": "blk.{layer}.attn_v",
    "output": "blk.{layer}.attn_output",
    "mlp_norm": "blk.{layer}.ffn_norm",
    "gate": "blk.{layer}.ffn_gate",
    "up": "blk.{layer}.ffn_up",
    "down": "blk.{layer}.ffn_down",
}

_LLAMA_NAMES: Names = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "model.layers.{layer}.input_layernorm",
    "query": "model.layers.{layer}.self_attn.q_proj",
    "key": "model.layers.{layer}.self_attn.k_proj",
    "value": "model.layers.{layer}.self_attn.v_proj",
    "output": "model.layers.{layer}.self_attn.o_proj",
    "mlp_norm": "model.layers.{layer}.post_attention_layernorm",
    "gate": "model.layers.{layer}.mlp.gate_proj",
    "up": "model.layers.{layer}.mlp.up_proj",
    "down": "model.layers.{layer}.mlp.down_proj",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str  # in config.json
    gguf_name: str  # general.architecture
    names: Names  # in safetensors
    traits: Mapping[str, Any] = field(default_factory=dict)  # the fields of ModelSpec that no config changes
    interleaved_rope: bool = False  # GGUF reorders the rows of queries and keys, to turn the pairs (2i, 2i + 1)


ARCHITECTURES = (Architecture("llama", "llama", _LLAMA_NAMES, {"gated_mlp": True}, interleaved_rope=True),)
