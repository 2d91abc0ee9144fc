"""Inkling-2-Mini: attention with a bias by distance, a residual that is read by attention, and a loop of layers."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from quantmesh_kernels.ops import SWIGLU_GATE_CAP, SWIGLU_UP_CAP
from quantmesh_loader.checkpoint import StoredArray, Tensor
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, HF_LAYER, HF_NAMES, under
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = {
    "conv_kernel_size": 4,
    "d_rel": 16,
    "final_logit_softcapping": 30,
    "head_dim": 128,
    "log_scaling_alpha": 0.1,
    "log_scaling_n_floor": 8192,
    "max_position_embeddings": 1 << 20,
    "n_layers_per_attn_res_block": 6,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 8,
    "qk_l2_clip_threshold": math.sqrt(512),
    "rel_extent": 1024,
    "rel_l2_clip_threshold": 8,
    "route_scale": 8,
    "sliding_window_size": 1024,
    "swa_head_dim": 128,
    "swa_num_attention_heads": 24,
    "swa_num_key_value_heads": 8,
    "unpadded_vocab_size": 200058,
}
# A config may use the key on the left in place of the one on the right.
_SYNONYMS = {
    "intermediate_size": "moe_intermediate_size",
    "model_max_length": "max_position_embeddings",
    "routed_scaling_factor": "route_scale",
    "sconv_kernel_size": "conv_kernel_size",
    "sliding_window": "sliding_window_size",
}
# The converter knows these settings, and transformers has only these values.
_FIXED = {
    "attn_res_normalize_values": True,
    "n_shared_experts": 0,
    "o_bias": False,
    "q_bias": False,
    "use_value_norm_no_gamma": True,
}
_GATES = ("down", "forget", "gain")
_NAMES = (
    HF_NAMES
    | under(
        "model.",
        embedding_norm="embed_norm",
        final_source="attn_res.output_query",
        mlp_source="attn_res.mlp_queries.{layer}",
        **dict.fromkeys(
            ["mixer_message_source", "mlp_message_source"],
            "middle_cycle_cross_pass_queries cross_pass_messages.queries",
        ),
        **dict.fromkeys(
            ["key_message_source", "value_message_source"],
            "middle_cycle_cross_pass_kv_queries cross_pass_messages.kv_queries",
        ),
    )
    | under(
        HF_LAYER,
        **dict.fromkeys(["mixer_source", "key_source", "value_source"], "attention_input.query"),
        mixer_norm="attn_norm q_input_norm",
        key_input_norm="k_input_norm",
        value_input_norm="v_input_norm",
        mlp_norm="mlp_norm",
        mixer_filter="attn_sconv",
        mlp_filter="mlp_sconv",
        route_bias="mlp.gate.bias",
        expert_gate="mlp.experts.w13_weight",
        expert_up="mlp.experts.w13_weight",
        expert_down="mlp.experts.w2_weight",
        **{
            f"{part}_message_{gate}": f"controllers.{owner}.{gate}_weight"
            for part, owner in {"mixer": "attn", "key": "k", "value": "v", "mlp": "mlp"}.items()
            for gate in _GATES
        },
    )
    | under(
        HF_LAYER + "attn.",
        query="wq_du",
        key="wk_dv",
        value="wv_dv",
        features="wr_du",
        output="wo_ud",
        query_gate="gate_attn",
        sink="attn_sink_proj",
        query_scale="q_l2_clip.scale",
        features_scale="rel_l2_clip.scale",
        distance_table="rel_logits_proj.proj",
        key_filter="k_sconv.static_w k_sconv",
        value_filter="v_sconv.static_w v_sconv",
        key_taps="k_sconv.weight_proj",
        value_taps="v_sconv.weight_proj",
    )
)
_GGUF_NAMES = (
    GGUF_NAMES
    | under("", embedding_norm="token_embd_norm", final_source="output_res_query")
    | under(
        GGUF_LAYER,
        **dict.fromkeys(["mixer_source", "key_source", "value_source"], "attn_res_query"),
        **{f"{part}_message_source": "loop_msg_query" for part in ("mixer", "key", "value", "mlp")},
        mlp_source="ffn_res_query",
        expert_gate="ffn_gate_up_exps ffn_gate_exps",
        expert_up="ffn_gate_up_exps ffn_up_exps",
        mixer_norm="attn_norm attn_q_inp_norm",
        key_input_norm="attn_k_inp_norm",
        value_input_norm="attn_v_inp_norm",
        mixer_filter="attn_post_conv",
        mlp_filter="ffn_post_conv",
        features="attn_rel",
        query_gate="attn_gate",
        sink="attn_sink_proj",
        query_scale="attn_q_clip",
        features_scale="attn_rel_clip",
        distance_table="attn_rel_bias",
        key_filter="attn_k_conv",
        value_filter="attn_v_conv",
        key_taps="attn_k_conv_proj",
        value_taps="attn_v_conv_proj",
        **{
            f"{part}_message_{gate}": f"loop_{owner}_ctrl_{gate}"
            for part, owner in {"mixer": "q", "key": "k", "value": "v", "mlp": "ffn"}.items()
            for gate in _GATES
        },
    )
)


def describe(config: Settings) -> ModelSpec:
    for key, value in {**_FIXED, "mlp_gate_softcap": SWIGLU_GATE_CAP, "mlp_up_softcap": SWIGLU_UP_CAP}.items():
        read.require(config, key, value)
    read.require(config, "scoring_func", "sigmoid")
    mlp = ModelSpec.Mlp(size=config.count("moe_intermediate_size"), activation=ModelSpec.Mlp.CAPPED_SWIGLU, gated=True)
    experts = read.experts(
        config,
        mlp,
        sigmoid=True,
        biased_choice=True,
        renormalize=True,
        epsilon=1e-20,
        scale=config.number("route_scale"),
    )
    taps = config.count("conv_kernel_size", least=2, most=16)
    indexes = range(read.layer_count(config))
    sliding_layers = config.get("local_layer_ids", list, [index for index in indexes if (index + 1) % 6])
    default_types = ["hybrid_sliding" if index in sliding_layers else "hybrid" for index in indexes]
    layers = [
        read.layer(
            config,
            relative_attention=_attention(config, slides, taps),
            experts=experts,
            update_taps=taps,
            key_value_input_norm=None if slides else read.rms_norm(config),
        )
        for slides in read.by_layer(config, "layer_types", {"hybrid": False, "hybrid_sliding": True}, default_types)
    ]
    return read.model(
        config,
        layers,
        ropes=[],
        vocab_size=config.count("unpadded_vocab_size"),
        embedding_norm=read.rms_norm(config),
        logit_cap=config.number("final_logit_softcapping"),
        block_residual=_residual(config),
        tied_embedding=False,
    )


def _attention(config: Settings, slides: bool, taps: int) -> ModelSpec.RelativeAttention:
    keys = ("num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = read.attention(config.updated({key: config.count(f"swa_{key}") for key in keys}) if slides else config)
    window = config.count("sliding_window_size") if slides else 0
    return ModelSpec.RelativeAttention(
        heads=sizes.heads,
        kv_heads=sizes.kv_heads,
        head_size=sizes.head_size,
        window=window,
        features=config.count("d_rel", most=4096),
        extent=window or config.count("rel_extent"),
        head_limit=config.number("qk_l2_clip_threshold"),
        features_limit=config.number("rel_l2_clip_threshold"),
        growth=0 if slides else config.number("log_scaling_alpha"),
        growth_start=config.count("log_scaling_n_floor"),
        taps=taps,
        has_token_taps=not slides,
        value_norm=read.weightless_norm(config),
    )


def _residual(config: Settings) -> ModelSpec.BlockResidual:
    loop = config.section("loop_config")
    block = config.count("n_layers_per_attn_res_block")
    start = loop.count("core_start", config.count("loop_layer_index_start", 6))
    end = loop.count("core_end", config.count("loop_layer_index_end", 18))
    if start % block or end % block or not start < end <= read.layer_count(config):
        raise config.error(f"the loop of layers {start} to {end} should be whole blocks of {block} within the model")
    return ModelSpec.BlockResidual(
        block_layers=block,
        loop_start=start,
        loop_end=end,
        passes=loop.count("num_passes", config.count("loop_num_passes", 3), most=64),
        gate_rank=loop.count("gate_rank", config.count("loop_gate_rank", 64)),
        gate_norm=read.weightless_norm(config),
    )


def _adapt_config(config: Settings) -> Settings:
    return config.updated({key: config.values[synonym] for synonym, key in _SYNONYMS.items() if synonym in config})


def _adapt_arrays(config: Settings, arrays: dict[str, StoredArray]) -> dict[str, StoredArray]:
    """Gives the published arrays the names that the readers know, and drops the vocabulary's padding."""
    adapted = {}
    for stored_name, array in arrays.items():
        name = stored_name.replace("model.llm.unembed.", "lm_head.").replace("model.llm.", "model.language_model.")
        name = name.replace(".embed.weight", ".embed_tokens.weight")
        # These are numbered from the second layer on.
        name = re.sub(
            r"attn_res\.attn_queries\.(\d+)", lambda match: f"layers.{int(match[1]) + 1}.attention_input.query", name
        )
        name = re.sub(r"(\.w(?:13|2)_weight)_", r"\1.", name)
        if f"{stored_name}_scale" in arrays and name.endswith("_weight"):
            name += ".codes"
        if name.endswith(("lm_head.weight", "embed_tokens.weight")) and array.shape:
            rows = min(array.shape[0], config.count("unpadded_vocab_size"))
            array = replace(
                array, shape=(rows, *array.shape[1:]), opened=None if array.opened is None else array.opened[:rows]
            )
        adapted[name] = array
    return adapted


def _is_reversed(model: ModelSpec, spec: TensorSpec) -> bool:
    """A filter to which tokens add is stored as `[tap, column]`, with the latest tap first."""
    return (
        spec.role in ("key_filter", "value_filter") and model.layers[spec.layer or 0].relative_attention.has_token_taps
    )


def _adjust(model: ModelSpec, spec: TensorSpec, tensor: Tensor) -> Tensor:
    return Tensor.of_floats(tensor.read_floats()[::-1].T.copy()) if _is_reversed(model, spec) else tensor


def _adjust_in_gguf(model: ModelSpec, spec: TensorSpec, tensor: Tensor) -> Tensor:
    return Tensor.of_floats(tensor.read_floats().T.copy()) if spec.role == "distance_table" else tensor


def _without_padding(metadata: Settings, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    rows = metadata.count("vocab_size_unpadded")
    tables = {name: tensors[name] for name in ("token_embd.weight", "output.weight") if name in tensors}
    return tensors | {name: table.slice_rows(0, min(rows, table.shape[0])) for name, table in tables.items()}


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    slides = metadata.get("attention.sliding_window_pattern", np.ndarray)[: gguf_keys.layer_count(metadata)]
    config = gguf_keys.expert_counts(metadata) | {
        "conv_kernel_size": metadata.count("shortconv.l_cache"),
        "d_rel": metadata.count("attention.relative_length"),
        "final_logit_softcapping": metadata.number("final_logit_softcapping"),
        "layer_types": ["hybrid_sliding" if flag else "hybrid" for flag in slides],
        "log_scaling_alpha": metadata.number("attention.log_scale_alpha"),
        "log_scaling_n_floor": int(metadata.number("attention.log_scale_floor")),
        "loop_gate_rank": metadata.count("loop.gate_rank"),
        "loop_layer_index_end": metadata.count("loop.end"),
        "loop_layer_index_start": metadata.count("loop.start"),
        "loop_num_passes": metadata.count("loop.count"),
        "mlp_gate_softcap": metadata.number("activation.situ_beta"),
        "mlp_up_softcap": metadata.number("activation.situ_linear_beta"),
        "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
        "n_layers_per_attn_res_block": metadata.count("attn_res.block_size"),
        "qk_l2_clip_threshold": metadata.number("attention.qk_clip"),
        "rel_extent": metadata.count("attention.relative_extent"),
        "rel_l2_clip_threshold": metadata.number("attention.relative_clip"),
        "route_scale": metadata.number("expert_weights_scale"),
        "sliding_window_size": metadata.count("attention.sliding_window"),
        "swa_head_dim": metadata.count("attention.key_length_swa"),
        "unpadded_vocab_size": metadata.count("vocab_size_unpadded"),
    }
    # If two layers of one kind differ in their heads, a tensor of one of them is refused for its shape.
    for key, stored_key in {"num_attention_heads": "head_count", "num_key_value_heads": "head_count_kv"}.items():
        for flag, heads in zip(slides, gguf_keys.by_layer(metadata, f"attention.{stored_key}"), strict=False):
            config[f"swa_{key}" if flag else key] = heads
    return config


FAMILY = Family(
    "inkling2_loop_text",
    "Inkling2LoopForCausalLM",
    describe,
    Gguf(
        "inkling2_loop",
        _from_gguf,
        names=_GGUF_NAMES,
        adjust=_adjust_in_gguf,
        stored_shape=lambda _, spec: spec.shape[::-1] if spec.role == "distance_table" else spec.shape,
        adapt_tensors=_without_padding,
    ),
    _DEFAULTS,
    _NAMES,
    bias_flags={},
    wrappers=("inkling2_loop",),
    adapt_config=_adapt_config,
    adapt_arrays=_adapt_arrays,
    interleaving={("expert_gate", "expert_up"): lambda layer: layer.experts.mlp.size},
    adjust=_adjust,
    stored_shape=lambda model, spec: spec.shape[::-1] if _is_reversed(model, spec) else spec.shape,
    unused_tensors=lambda _: r"(.*\.)?(mtp\.|markov_head|nextn_predict)",
    exports=False,
)
