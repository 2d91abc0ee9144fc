"""The test entry of each family. Every test that goes through the families takes them from here."""

from typing import NamedTuple

import numpy as np

FACTORS = {"short_factor": np.linspace(1, 2, 16).tolist(), "long_factor": np.linspace(1, 30, 16).tolist()}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 16, "tie_word_embeddings": True}


def rope(kind, theta=10000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def heads(count, kv_heads, size):
    return {"num_attention_heads": count, "num_key_value_heads": kv_heads, "head_dim": size}


class Entry(NamedTuple):
    # These are the heads and windows of a real model, which the GPU kernels are compiled for. Only CPUs run a family
    # without them.
    published: dict | None
    # These are the settings of tiny models, by name, in which every feature matters within 70 tokens.
    tiny: dict
    # This is the model type of the multimodal checkpoints in which the family is published.
    wrapper: str = ""
    # This says whether llama.cpp's converter takes the family.
    converts: bool = True


YARN = rope("yarn", 1e6, factor=32.0, original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=1.0)
M_ROPE = rope("default", 5e6, mrope_section=[6, 5, 5], mrope_interleaved=True)
PARTIAL_M_ROPE = rope("default", 1e4, partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True)
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
DELTA_PUBLISHED = heads(4, 1, 256) | {"num_hidden_layers": 2, "layer_types": DELTA["layer_types"][:2]}
DELTA_PUBLISHED |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 160,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 16,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
PER_LAYER = {"vocab_size_per_layer_input": 323, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 96}
GEMMA4_PUBLISHED = heads(8, 1, 256) | {"num_hidden_layers": 4, "layer_types": GEMMA4["layer_types"]}
CONV = {"tie_word_embeddings": True, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
CONV_PUBLISHED = heads(16, 4, 64) | {"num_hidden_layers": 2, "layer_types": CONV["layer_types"][:2]}
SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "routed_scaling_factor": 1.8}
GROUPED = SIGMOID | {"n_group": 4, "topk_group": 2}
LATENT = {
    "num_key_value_heads": 8,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
}
NEMOTRON = {"head_dim": 32, "mamba_num_heads": 12, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16}
HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {"mamba_n_heads": 8, "mamba_d_state": 16, "intermediate_size": 96, "shared_intermediate_size": 160}
MULTIPLIERS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 4.0,
}
# With many heads, no two groups tie at a score of zero, between which transformers would choose at random.
INDEXED = {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 24}
QWEN4 = DELTA | PARTIAL_M_ROPE | INDEXED | {"indexer_compress_ratio": 4, "hc_count": 3, "hc_lowrank": 64}
NGRAMS = {"ple_layer_ids": [3], "ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 200}
NGRAMS |= {"split_ngram_parts": 3}
DEEPSEEK_V4 = {
    **heads(8, 1, 64),
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
    "mlp_layer_types": ["hash_moe", "moe", "hash_moe"],
    "sliding_window": 16,
    "intermediate_size": 96,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "q_lora_rank": 96,
    "o_groups": 4,
    "o_lora_rank": 64,
    "index_n_heads": 24,
    "index_head_dim": 32,
    "index_topk": 6,
    "partial_rotary_factor": 0.25,
    "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32},
}
INKLING = {
    **heads(8, 2, 32),
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 64,
    "vocab_size": 336,
    "unpadded_vocab_size": 323,
    "num_hidden_layers": 7,
    "layer_types": ["hybrid_sliding", "hybrid"] * 3 + ["hybrid_sliding"],
    "n_layers_per_attn_res_block": 2,
    "loop_config": {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 32, "is_varloop": False},
    "sliding_window_size": 16,
    "rel_extent": 24,
    "log_scaling_n_floor": 20,
    "qk_l2_clip_threshold": 6.0,
    "rel_l2_clip_threshold": 4.0,
    "final_logit_softcapping": 3.0,
    "intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "route_scale": 1.5,
}
FAMILIES = {
    "llama": Entry(
        heads(8, 2, 128),
        {
            "llama2": {"num_key_value_heads": 8},
            "llama3": rope("llama3", 500000.0, **LLAMA3),
            "linear": rope("linear", factor=4.0),
        },
    ),
    "mistral": Entry(heads(8, 2, 128) | {"sliding_window": 4096}, {"mistral": {"sliding_window": 16}}),
    "mixtral": Entry(
        heads(8, 2, 128) | {"num_local_experts": 8, "num_experts_per_tok": 2},
        {"mixtral": {"num_local_experts": 4, "intermediate_size": 256}},
    ),
    "qwen2": Entry(
        heads(14, 2, 64),
        {
            "qwen2": {"tie_word_embeddings": True},
            "yarn": rope("yarn", factor=16.0, original_max_position_embeddings=64),
        },
    ),
    "qwen3": Entry(heads(8, 4, 128), {"qwen3": {"head_dim": 64}}),
    "qwen3_moe": Entry(
        heads(8, 1, 128) | {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 1024},
        {
            "qwen3_moe": {
                "num_experts": 12,
                "num_experts_per_tok": 3,
                "moe_intermediate_size": 96,
                "norm_topk_prob": True,
            }
        },
    ),
    "phi": Entry(
        heads(4, 4, 80) | {"partial_rotary_factor": 0.4},
        {
            "phi2": {
                "hidden_size": 320,
                "intermediate_size": 1280,
                "num_attention_heads": 4,
                "num_key_value_heads": 4,
                "partial_rotary_factor": 0.4,
            }
        },
    ),
    "phi3": Entry(
        heads(4, 4, 96) | {"sliding_window": 2047},
        {
            "phi3": {"sliding_window": 16},
            "phi3_128k": {"original_max_position_embeddings": 32, **rope("longrope", **FACTORS)},
        },
    ),
    "gemma2": Entry(
        heads(4, 2, 256) | {"sliding_window": 4096, "attn_logit_softcapping": 50.0},
        {"gemma2": {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0, **GEMMA}},
    ),
    "gemma3_text": Entry(
        heads(4, 1, 256) | {"sliding_window": 512},
        {
            "gemma3": {
                "num_hidden_layers": 6,
                "rope_parameters": {
                    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                },
                **GEMMA,
            }
        },
    ),
    "smollm3": Entry(heads(8, 2, 128) | {"no_rope_layer_interval": 1}, {"smollm3": {"num_hidden_layers": 5}}),
    "ministral": Entry(
        heads(8, 2, 128) | {"sliding_window": 32768},
        {"ministral": {"head_dim": 32, "sliding_window": 16, "layer_types": ["full_attention", "sliding_attention"]}},
        converts=False,
    ),
    "ministral3": Entry(
        heads(8, 2, 128),
        {"ministral3": {"head_dim": 32, "rope_parameters": YARN["rope_parameters"] | {"llama_4_scaling_beta": 0.5}}},
        wrapper="mistral3",
    ),
    "granite": Entry(
        heads(16, 4, 64) | {"residual_multiplier": 0.22, "logits_scaling": 8.0},
        {"granite": MULTIPLIERS},
    ),
    "qwen3_vl_text": Entry(heads(8, 4, 128), {"qwen3_vl": {"head_dim": 32, **M_ROPE}}, wrapper="qwen3_vl"),
    "qwen3_vl_moe_text": Entry(
        heads(8, 1, 128) | {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 768},
        {
            "qwen3_vl_moe": {
                "head_dim": 32,
                "num_experts": 6,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 96,
                **M_ROPE,
            }
        },
        wrapper="qwen3_vl_moe",
    ),
    "qwen3_5_text": Entry(DELTA_PUBLISHED, {"qwen3_5": DELTA | PARTIAL_M_ROPE}, wrapper="qwen3_5"),
    "qwen3_5_moe_text": Entry(
        DELTA_PUBLISHED | SHARED_EXPERT | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        {"qwen3_5_moe": DELTA | PARTIAL_M_ROPE | SHARED_EXPERT},
        wrapper="qwen3_5_moe",
    ),
    "qwen3_next": Entry(
        DELTA_PUBLISHED | SHARED_EXPERT | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        {"qwen3_next": DELTA | SHARED_EXPERT},
    ),
    "gemma4_text": Entry(
        GEMMA4_PUBLISHED | PER_LAYER,
        {
            "gemma4_e2b": GEMMA4 | PER_LAYER | {"hidden_size_per_layer_input": 32},
            "gemma4_a4b": GEMMA4 | KEYS_AS_VALUES | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0},
        },
        wrapper="gemma4",
    ),
    "gemma4_unified_text": Entry(
        heads(16, 8, 256) | KEYS_AS_VALUES | {"num_hidden_layers": 2},
        {"gemma4_12b": GEMMA4 | KEYS_AS_VALUES},
        wrapper="gemma4_unified",
    ),
    "gpt_oss": Entry(
        heads(16, 2, 64) | {"num_local_experts": 8},
        {
            "gpt_oss": {
                "head_dim": 32,
                "intermediate_size": 256,  # The published experts are square too.
                "num_local_experts": 6,
                "num_experts_per_tok": 2,
                "sliding_window": 16,
                **rope("yarn", 15e4, factor=32.0, original_max_position_embeddings=32, truncate=False),
            }
        },
    ),
    "lfm2": Entry(CONV_PUBLISHED, {"lfm2": CONV | {"block_multiple_of": 64}}),
    "lfm2_moe": Entry(
        CONV_PUBLISHED | {"num_dense_layers": 1, "num_experts": 8, "moe_intermediate_size": 1024},
        {"lfm2_moe": CONV | {"num_dense_layers": 1, "num_experts": 6, "moe_intermediate_size": 96}},
    ),
    "lfm3": Entry(
        CONV_PUBLISHED | heads(16, 4, 128),
        {
            "lfm3": CONV
            | {"layer_types": ["conv", "full_attention", "sliding_attention"], "head_dim": 64, "sliding_window": 16}
        },
    ),
    "qwen4_text": Entry(None, {"qwen4": QWEN4}, wrapper="qwen4", converts=False),
    "qwen4_moe_text": Entry(
        None, {"qwen4_moe": QWEN4 | SHARED_EXPERT | {"norm_topk_prob": False}}, wrapper="qwen4_moe", converts=False
    ),
    "qwen4_exp_text": Entry(
        None, {"qwen4_exp": QWEN4 | SHARED_EXPERT | NGRAMS | {"output_gate_type": "sigmoid"}}, wrapper="qwen4_exp"
    ),
    # Its converter takes only the published layout, which has a test of its own.
    "deepseek_v4": Entry(None, {"deepseek_v4": DEEPSEEK_V4}, converts=False),
    "inkling2_loop_text": Entry(None, {"inkling2_loop": INKLING}),
    "muse_glimmer_text": Entry(
        heads(16, 1, 128) | {"num_hidden_layers": 2},
        {
            "muse_glimmer": {
                "head_dim": 32,
                "sliding_window": 16,
                "final_logit_softcapping": 0.5,
                "qk_scale_factor": 2.0,
            }
        },
        wrapper="muse_glimmer",
    ),
    "glm4_moe": Entry(
        heads(12, 1, 128) | SIGMOID | {"first_k_dense_replace": 0, "moe_intermediate_size": 1024},
        {"glm4_moe": SIGMOID | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2}},
    ),
    "deepseek_v3": Entry(
        {"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1024, "first_k_dense_replace": 1},
        {"deepseek_v3": LATENT | GROUPED | YARN | {"q_lora_rank": 96, "first_k_dense_replace": 1}},
    ),
    "glm4_moe_lite": Entry(
        {"num_attention_heads": 20, "num_key_value_heads": 20},
        {"glm4_moe_lite": LATENT | SIGMOID | {"q_lora_rank": None, "first_k_dense_replace": 1}},
    ),
    "nemotron_h": Entry(
        heads(16, 1, 128) | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 16},
        {
            "nemotron3": NEMOTRON
            | GROUPED
            | {"hybrid_override_pattern": "M*EME", "num_hidden_layers": 5}
            | {"moe_shared_expert_intermediate_size": 160, "moe_latent_size": 128}
        },
    ),
    "granitemoehybrid": Entry(
        heads(8, 4, 128)
        | HYBRID
        | {"mamba_n_heads": 32, "mamba_d_state": 128, "intermediate_size": 512, "shared_intermediate_size": 1024},
        {"granite_hybrid": HYBRID | MULTIPLIERS | {"num_local_experts": 6}},
    ),
}
MODELS = {
    name: {"model_type": model_type, **settings}
    for model_type, entry in FAMILIES.items()
    for name, settings in entry.tiny.items()
}
# These have only blocks that every back end runs, and so can be calibrated too.
PORTABLE_MODELS = [name for name, settings in MODELS.items() if FAMILIES[settings["model_type"]].published]
# This names one tiny model of each family.
FIRST_MODELS = [next(iter(entry.tiny)) for entry in FAMILIES.values()]
