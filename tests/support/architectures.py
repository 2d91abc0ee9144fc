"""Settings for a tiny model of each architecture, with every feature of it in play within 70 tokens."""

import numpy as np

FACTORS = {"short_factor": np.linspace(1, 2, 16).tolist(), "long_factor": np.linspace(1, 30, 16).tolist()}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 16, "tie_word_embeddings": True}


def rope(kind, theta=10000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


MODELS = {
    "llama2": {"model_type": "llama", "num_key_value_heads": 8},
    "llama3": {"model_type": "llama", **rope("llama3", 500000.0, **LLAMA3)},
    "linear": {"model_type": "llama", **rope("linear", factor=4.0)},
    "yarn": {"model_type": "qwen2", **rope("yarn", factor=16.0, original_max_position_embeddings=64)},
    "mistral": {"model_type": "mistral", "sliding_window": 16},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 256},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 64},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 96,
        "norm_topk_prob": True,
    },
    "phi2": {
        "model_type": "phi",
        "hidden_size": 320,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.4,
    },
    "phi3": {"model_type": "phi3", "sliding_window": 16},
    "phi3_128k": {"model_type": "phi3", "original_max_position_embeddings": 32, **rope("longrope", **FACTORS)},
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0, **GEMMA},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
        **GEMMA,
    },
}
