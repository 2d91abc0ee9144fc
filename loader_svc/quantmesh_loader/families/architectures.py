"""The architectures, as data. A new one is one entry here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from quantmesh_loader.settings import Settings
from quantmesh_protos.v1.model_pb2 import ModelSpec

# The modules in which a checkpoint may keep each tensor of model.proto; the first that it has counts. Roles that name
# the same module take its rows in turn, which covers fused projections and stacked experts.
Names = Mapping[str, tuple[str, ...]]


def _under(prefix: str, **modules: str) -> dict[str, tuple[str, ...]]:
    return {role: tuple(prefix + name for name in names.split()) for role, names in modules.items()}


_GGUF = _under("", embedding="token_embd", final_norm="output_norm", head="output") | _under(
    "blk.{layer}.",
    attention_norm="attn_norm",
    query="attn_q attn_qkv",
    key="attn_k attn_qkv",
    value="attn_v attn_qkv",
    query_norm="attn_q_norm",
    key_norm="attn_k_norm",
    output="attn_output",
    post_attention_norm="post_attention_norm",
    mlp_norm="ffn_norm",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
    post_mlp_norm="post_ffw_norm",
    router="ffn_gate_inp",
    expert_gate="ffn_gate_exps ffn_gate_up_exps ffn_gate.{expert}",
    expert_up="ffn_up_exps ffn_gate_up_exps ffn_up.{expert}",
    expert_down="ffn_down_exps ffn_down.{expert}",
)

_LAYER = "model.layers.{layer}."
_LLAMA = _under("", embedding="model.embed_tokens", final_norm="model.norm", head="lm_head") | _under(
    _LAYER,
    attention_norm="input_layernorm",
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
    expert_gate="mlp.experts.{expert}.gate_proj mlp.experts.gate_up_proj",
    expert_up="mlp.experts.{expert}.up_proj mlp.experts.gate_up_proj",
    expert_down="mlp.experts.{expert}.down_proj mlp.experts.down_proj",
)
_MIXTRAL = _LLAMA | {
    role: (*names, *_LLAMA[role])
    for role, names in _under(
        _LAYER + "block_sparse_moe.",
        router="gate",
        expert_gate="experts.{expert}.w1",
        expert_up="experts.{expert}.w3",
        expert_down="experts.{expert}.w2",
    ).items()
}
_PHI3 = _LLAMA | {role: _LLAMA[role][::-1] for role in ("query", "key", "value", "gate", "up")}
_GEMMA = _LLAMA | _under(
    _LAYER,
    post_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    post_mlp_norm="post_feedforward_layernorm",
)
_PHI = (
    _LLAMA
    | _under("", final_norm="model.final_layernorm")
    | _under(_LAYER, output="self_attn.dense", up="mlp.fc1", down="mlp.fc2")
)
_FIRST_PHI = _under("", embedding="transformer.embd.wte", final_norm="lm_head.ln", head="lm_head.linear") | _under(
    "transformer.h.{layer}.",
    attention_norm="ln",
    query="mixer.Wqkv",
    key="mixer.Wqkv",
    value="mixer.Wqkv",
    output="mixer.out_proj",
    up="mlp.fc1",
    down="mlp.fc2",
)


@dataclass(frozen=True)
class Architecture:
    model_type: str  # in config.json
    class_name: str  # in transformers
    gguf_name: str  # general.architecture
    names: Names = field(default_factory=lambda: _LLAMA)  # in safetensors
    gguf_names: Names = field(default_factory=lambda: _GGUF)
    # The fields of ModelSpec that no config changes.
    traits: Mapping[str, Any] = field(default_factory=lambda: {"gated_mlp": True})
    # What config.json may leave out. Experts and soft caps are read only where they are named here.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    biased: tuple[str, ...] = ()  # the roles that always have a bias
    # Whether a layer has the sliding window, if the config has one and no `layer_types`.
    slides: Callable[[Settings, int], bool] | None = None
    interleaved_rope: bool = False  # GGUF reorders the rows of queries and keys, to turn the pairs (2i, 2i + 1)
    # Safetensors hold each norm's weight less one, and embeddings are multiplied by the root of their width.
    gemma: bool = False
    overflows_float16: bool = False  # its activations can, so `dtype="auto"` gives bfloat16 instead


def _always(config: Settings, layer: int) -> bool:
    return True


def _late_layers(config: Settings, layer: int) -> bool:
    return layer >= config.count("max_window_layers", 28, least=0)


def _between_global_layers(config: Settings, layer: int) -> bool:
    return (layer + 1) % config.count("sliding_window_pattern") != 0


_QWEN_DEFAULTS = {"sliding_window": 4096, "use_sliding_window": False, "max_position_embeddings": 32768}
_QK_NORM = {"gated_mlp": True, "qk_norm": True}
_GEMMA_DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_PHI2 = Architecture(
    "phi",
    "PhiForCausalLM",
    "phi2",
    _PHI,
    traits={"norm": ModelSpec.LAYER, "parallel_block": True},
    defaults={"hidden_act": "gelu_new", "partial_rotary_factor": 0.5},
    biased=("attention_norm", "query", "key", "value", "output", "up", "down", "final_norm", "head"),
)

ARCHITECTURES = {
    architecture.model_type: architecture
    for architecture in (
        Architecture("llama", "LlamaForCausalLM", "llama", interleaved_rope=True),
        Architecture(
            "mistral",
            "MistralForCausalLM",
            "llama",
            defaults={"sliding_window": 4096, "max_position_embeddings": 131072},
            slides=_always,
            interleaved_rope=True,
        ),
        Architecture(
            "mixtral",
            "MixtralForCausalLM",
            "llama",
            _MIXTRAL,
            defaults={"num_local_experts": 8, "num_experts_per_tok": 2, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
            slides=_always,
            interleaved_rope=True,
        ),
        Architecture(
            "qwen2",
            "Qwen2ForCausalLM",
            "qwen2",
            defaults=_QWEN_DEFAULTS,
            biased=("query", "key", "value"),
            slides=_late_layers,
        ),
        Architecture(
            "qwen3",
            "Qwen3ForCausalLM",
            "qwen3",
            traits=_QK_NORM,
            defaults=_QWEN_DEFAULTS | {"head_dim": 128},
            slides=_late_layers,
        ),
        Architecture(
            "qwen3_moe",
            "Qwen3MoeForCausalLM",
            "qwen3moe",
            traits=_QK_NORM,
            defaults=_QWEN_DEFAULTS
            | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False},
            slides=_always,
        ),
        _PHI2,
        replace(_PHI2, model_type="phi-msft", names=_FIRST_PHI),
        Architecture(
            "phi3",
            "Phi3ForCausalLM",
            "phi3",
            _PHI3,
            _GGUF | _under("blk.{layer}.", gate="ffn_gate ffn_up"),
            defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
            slides=_always,
        ),
        Architecture(
            "gemma2",
            "Gemma2ForCausalLM",
            "gemma2",
            _GEMMA,
            traits={"gated_mlp": True, "post_norms": True},
            defaults=_GEMMA_DEFAULTS
            | {
                "attn_logit_softcapping": 50,
                "final_logit_softcapping": 30,
                "max_position_embeddings": 8192,
                "sliding_window_pattern": 2,
            },
            slides=_between_global_layers,
            gemma=True,
            overflows_float16=True,
        ),
        Architecture(
            "gemma3_text",
            "Gemma3ForCausalLM",
            "gemma3",
            _GEMMA,
            traits=_QK_NORM | {"post_norms": True},
            defaults=_GEMMA_DEFAULTS
            | {
                "final_logit_softcapping": None,
                "max_position_embeddings": 131072,
                "rope_local_base_freq": 1e4,
                "rope_theta": 1e6,
                "sliding_window_pattern": 6,
                "vocab_size": 262208,
            },
            slides=_between_global_layers,
            gemma=True,
            overflows_float16=True,
        ),
    )
}
