"""The usual names of the modules that hold each role. A family overrides the names that differ."""

from collections.abc import Mapping

# This maps each role to the modules that may hold it. The first one that a checkpoint has is used. Roles that name the
# same module take its rows one after another, which covers fused projections and stacked experts.
Names = Mapping[str, tuple[str, ...]]

HF_LAYER = "model.layers.{layer}."
GGUF_LAYER = "blk.{layer}."
# This key of `Names` is no role. It gives the prefix of the prediction head's modules, for a family in which that layer
# is not numbered after the others.
PREDICTION_LAYER = "prediction_layer"


def under(prefix: str, **modules: str) -> dict[str, tuple[str, ...]]:
    """Builds `Names` with a common prefix. Each value lists a role's modules, separated by spaces."""
    return {role: tuple(prefix + name for name in names.split()) for role, names in modules.items()}


HF_NAMES = under("", embedding="model.embed_tokens", final_norm="model.norm", head="lm_head") | under(
    HF_LAYER,
    mixer_norm="input_layernorm",
    query="self_attn.q_proj self_attn.qkv_proj",
    key="self_attn.k_proj self_attn.qkv_proj",
    value="self_attn.v_proj self_attn.qkv_proj",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    gate="mlp.gate_proj mlp.gate_up_proj",
    up="mlp.up_proj mlp.gate_up_proj",
    down="mlp.down_proj",
    router="mlp.gate",
    route_bias="mlp.gate.e_score_correction_bias",
    expert_gate="mlp.experts.{expert}.gate_proj mlp.experts.gate_up_proj mlp.switch_mlp.gate_proj",
    expert_up="mlp.experts.{expert}.up_proj mlp.experts.gate_up_proj mlp.switch_mlp.up_proj",
    expert_down="mlp.experts.{expert}.down_proj mlp.experts.down_proj mlp.switch_mlp.down_proj",
)

GGUF_NAMES = under("", embedding="token_embd", final_norm="output_norm", head="output") | under(
    GGUF_LAYER,
    mixer_norm="attn_norm",
    query="attn_q attn_qkv",
    key="attn_k attn_qkv",
    value="attn_v attn_qkv",
    query_norm="attn_q_norm",
    key_norm="attn_k_norm",
    output="attn_output",
    post_mixer_norm="post_attention_norm",
    mlp_norm="ffn_norm",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
    post_mlp_norm="post_ffw_norm",
    router="ffn_gate_inp",
    route_bias="exp_probs_b.bias",
    expert_gate="ffn_gate_exps ffn_gate_up_exps ffn_gate.{expert}",
    expert_up="ffn_up_exps ffn_gate_up_exps ffn_up.{expert}",
    expert_down="ffn_down_exps ffn_down.{expert}",
)


def either(*tables: Names) -> dict[str, tuple[str, ...]]:
    """Joins tables, so that a role may be in the modules of any."""
    roles = dict.fromkeys(role for table in tables for role in table)
    return {role: tuple(name for table in tables for name in table.get(role, ())) for role in roles}
