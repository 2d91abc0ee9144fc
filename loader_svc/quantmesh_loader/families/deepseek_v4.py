"""DeepSeek V4: attention over a window and pooled entries, mixed residual streams, and experts fixed by token id."""

from typing import Any

import numpy as np

from quantmesh_kernels.ops import LIMITED_SWIGLU_LIMIT
from quantmesh_kernels.panels import PANEL
from quantmesh_loader.checkpoint import StoredArray
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Family, Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, GGUF_NAMES, HF_LAYER, under
from quantmesh_loader.spec.rope import make_rope
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = {
    "compress_rope_theta": 160000,
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 512,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "max_position_embeddings": 1 << 20,
    "num_experts_per_tok": 6,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "q_lora_rank": 1024,
    "routed_scaling_factor": 1.5,
    "sliding_window": 128,
}
_WINDOW = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_DENSE = "heavily_compressed_attention"
_PERIODS = {_WINDOW: 0, _SPARSE: 4, _DENSE: 128}
_MAIN_ROPE, _POOLED_ROPE = range(2)
# This is the value of `expert_gating_func` in GGUF.
_ROOT_SOFTPLUS_GATING = 4


def _pool_names(pool: str, prefix: str, modules: str) -> dict[str, tuple[str, ...]]:
    roles = (f"{pool}_{role}" for role in ("value", "gate", "bias", "norm"))
    return under(prefix, **dict(zip(roles, modules.split(), strict=True)))


def _stream_names(mixer: str, mlp: str, final: str) -> dict[str, tuple[str, ...]]:
    return {
        f"{part}_streams{role}": (f"{owner}_{module}",)
        for part, owner in {"mixer": mixer, "mlp": mlp, "final": final}.items()
        for role, module in {"": "fn", "_scale": "scale", "_bias": "base"}.items()
    }


_NAMES = (
    under("model.", embedding="embed embed_tokens", final_norm="norm", head="head")
    | under(HF_LAYER, mixer_norm="attn_norm", mlp_norm="ffn_norm")
    | under(
        HF_LAYER + "attn.",
        query_latent="wq_a",
        query_latent_norm="q_norm",
        query="wq_b",
        key="wkv",
        key_norm="kv_norm norm",
        sinks="attn_sink",
        group_output="wo_a",
        output="wo_b",
        index_query="indexer.wq_b",
        index_weights="indexer.weights_proj",
    )
    | _pool_names("pool", HF_LAYER + "attn.compressor.", "wkv wgate ape norm")
    | _pool_names("index_pool", HF_LAYER + "attn.indexer.compressor.", "wkv wgate ape norm")
    | under(HF_LAYER + "ffn.", router="gate", route_bias="gate.bias", token_experts="gate.tid2eid")
    | under(HF_LAYER + "ffn.shared_experts.", gate="w1", up="w3", down="w2")
    | under(HF_LAYER + "ffn.experts.{expert}.", expert_gate="w1", expert_up="w3", expert_down="w2")
    | _stream_names(HF_LAYER + "hc_attn", HF_LAYER + "hc_ffn", "model.hc_head")
)
_GGUF_NAMES = (
    GGUF_NAMES
    | under(
        GGUF_LAYER,
        query_latent="attn_q_a",
        query_latent_norm="attn_q_a_norm",
        query="attn_q_b",
        key="attn_kv",
        key_norm="attn_kv_a_norm",
        sinks="attn_sinks",
        group_output="attn_output_a",
        output="attn_output_b",
        index_query="indexer.attn_q_b",
        index_weights="indexer.proj",
        token_experts="ffn_gate_tid2eid",
        gate="ffn_gate_shexp",
        up="ffn_up_shexp",
        down="ffn_down_shexp",
    )
    | _pool_names("pool", GGUF_LAYER + "attn_compressor_", "kv gate ape norm")
    | _pool_names("index_pool", GGUF_LAYER + "indexer_compressor_", "kv gate ape norm")
    | _stream_names(GGUF_LAYER + "hc_attn", GGUF_LAYER + "hc_ffn", "output_hc")
)


def describe(config: Settings) -> ModelSpec:
    read.require(config, "hidden_act", "silu")
    read.require(config, "scoring_func", "sqrtsoftplus")
    read.require(config, "swiglu_limit", LIMITED_SWIGLU_LIMIT)
    mlp = ModelSpec.Mlp(size=config.count("moe_intermediate_size"), activation=ModelSpec.Mlp.LIMITED_SWIGLU, gated=True)
    routing = {
        "root_softplus": True,
        "renormalize": True,
        "epsilon": 1e-20,
        "scale": config.number("routed_scaling_factor"),
    }
    layers = [
        read.layer(
            config,
            pooled_attention=attention,
            mlp=mlp,
            experts=read.experts(config, mlp, by_token=by_token, biased_choice=not by_token, **routing),
        )
        for attention, by_token in zip(_attentions(config), _routes_by_token(config), strict=True)
    ]
    streams = ModelSpec.MixedStreams(
        count=config.count("hc_mult", most=64),
        sinkhorn_rounds=config.count("hc_sinkhorn_iters", most=1000),
        epsilon=config.number("hc_eps"),
        norm=read.weightless_norm(config),
    )
    context = config.count("max_position_embeddings")
    return read.model(config, layers, ropes=_ropes(config), mixed_streams=streams, max_positions=context)


def _attentions(config: Settings) -> list[ModelSpec.PooledAttention]:
    count = read.layer_count(config)
    fields: dict[str, Any] = {
        "heads": config.count("num_attention_heads"),
        "head_size": read.head_size(config),
        "query_rank": config.count("q_lora_rank"),
        "window": config.count("sliding_window"),
        "output_groups": config.count("o_groups"),
        "output_rank": config.count("o_lora_rank"),
        "norm": read.rms_norm(config),
    }
    if fields["heads"] % fields["output_groups"] or fields["head_size"] % PANEL or fields["output_rank"] % PANEL:
        raise config.error(f"o_groups should divide the heads, and head_dim and o_lora_rank be multiples of {PANEL}")
    older_keys = {_SPARSE: "compress_rate_csa", _DENSE: "compress_rate_hca"}
    rates = config.section("compress_rates")
    periods = {kind: config.count(key, rates.count(kind, _PERIODS[kind])) for kind, key in older_keys.items()}
    indexer = ModelSpec.Indexer(
        heads=config.count("index_n_heads", most=4096),
        head_size=config.count("index_head_dim", most=4096),
        period=periods[_SPARSE],
        count=config.count("index_topk", most=1 << 16),
    )
    kinds = {
        _WINDOW: ModelSpec.PooledAttention(rope=_MAIN_ROPE, **fields),
        _SPARSE: ModelSpec.PooledAttention(rope=_POOLED_ROPE, period=periods[_SPARSE], indexer=indexer, **fields),
        _DENSE: ModelSpec.PooledAttention(rope=_POOLED_ROPE, period=periods[_DENSE], **fields),
    }
    usual_periods = [4 if index > 2 and index % 2 else 128 for index in range(count)]
    by_period = {str(period): kind for kind, period in _PERIODS.items()}
    listed = [by_period.get(str(period)) for period in config.get("compress_ratios", list, usual_periods)]
    # The lists may go on with the prediction heads.
    return read.by_layer(
        config.updated({"layer_types": config.get("layer_types", list, listed)[:count]}), "layer_types", kinds
    )


def _routes_by_token(config: Settings) -> list[bool]:
    count = read.layer_count(config)
    usual = ["hash_moe" if index < config.count("num_hash_layers", 3, least=0) else "moe" for index in range(count)]
    listed = config.updated({"mlp_layer_types": config.get("mlp_layer_types", list, usual)[:count]})
    return read.by_layer(listed, "mlp_layer_types", {"hash_moe": True, "moe": False})


def _ropes(config: Settings) -> list[ModelSpec.Rope]:
    size = read.head_size(config)
    given = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    share = config.number("partial_rotary_factor", config.count("qk_rope_head_dim", size // 8) / size)
    if "main" in given and "compress" in given:
        return [
            make_rope(given.section(name).over({"partial_rotary_factor": share}), size) for name in ("main", "compress")
        ]
    # Only the layers with entries have the config's scaling, and that leaves the magnitude alone.
    main = Settings(config.origin, {"rope_theta": config.number("rope_theta", 1e4), "partial_rotary_factor": share})
    pooled = given.updated({**main.values, "rope_theta": config.number("compress_rope_theta")})
    shared = {"attention_factor": 1, "max_position_embeddings": config.count("max_position_embeddings")}
    return [make_rope(main, size), make_rope(pooled.over(shared), size)]


def _adapt_arrays(config: Settings, arrays: dict[str, StoredArray]) -> dict[str, StoredArray]:
    """Gives the published arrays the prefix and the endings that the readers know, and makes indexes floats."""
    adapted = {}
    for name, array in arrays.items():
        module, _, ending = name.rpartition(".")
        weight = arrays.get(f"{module}.weight")
        if weight and f"{module}.scale" in arrays:
            is_fp4 = weight.dtype.kind in "iu"
            endings = {"weight": "blocks", "scale": "scales"} if is_fp4 else {"scale": "weight_scale"}
            name = f"{module}.{endings.get(ending, ending)}"
        if ending == "tid2eid":
            array = StoredArray(np.dtype(np.float32), array.shape, opened=array.map().astype(np.float32))
        # transformers saves this one module under a name of its own.
        name = name.replace("hc_head.hc_", "hc_head_")
        adapted[f"model.{name.removeprefix('model.')}"] = array
    return adapted


def _unused_tensors(config: Settings) -> str:
    """A layer whose experts are fixed by token id may still store a bias for choosing them."""
    fixed = "|".join(str(index) for index, by_token in enumerate(_routes_by_token(config)) if by_token)
    return rf"model\.(mtp\.|layers\.({fixed})\.ffn\.gate\.bias$)"


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    read.require(metadata, "expert_gating_func", _ROOT_SOFTPLUS_GATING)
    read.require(metadata, "expert_weights_norm", True)
    limits = [np.ravel(metadata.values.get(f"swiglu_clamp_{kind}", 0)) for kind in ("exp", "shexp")]
    if np.any(np.concatenate(limits) != LIMITED_SWIGLU_LIMIT):
        raise metadata.error(
            f"{metadata.prefix}swiglu_clamp_exp and its twin should be {LIMITED_SWIGLU_LIMIT} throughout"
        )
    return (
        gguf_keys.expert_counts(metadata)
        | gguf_keys.sliding_window(metadata)
        | {
            "compress_ratios": gguf_keys.by_layer(metadata, "attention.compress_ratios"),
            "compress_rope_theta": metadata.number("attention.compress_rope_freq_base"),
            "hc_eps": metadata.number("hyper_connection.epsilon"),
            "hc_mult": metadata.count("hyper_connection.count"),
            "hc_sinkhorn_iters": metadata.count("hyper_connection.sinkhorn_iterations"),
            "index_head_dim": metadata.count("attention.indexer.key_length"),
            "index_n_heads": metadata.count("attention.indexer.head_count"),
            "index_topk": metadata.count("attention.indexer.top_k"),
            "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
            "num_hash_layers": metadata.count("hash_layer_count", least=0),
            "o_groups": metadata.count("attention.output_group_count"),
            "o_lora_rank": metadata.count("attention.output_lora_rank"),
            "q_lora_rank": metadata.count("attention.q_lora_rank"),
            "rope_scaling": {"attention_factor": 1},
            "routed_scaling_factor": metadata.number("expert_weights_scale"),
        }
    )


FAMILY = Family(
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    describe,
    Gguf("deepseek4", _from_gguf, names=_GGUF_NAMES),
    _DEFAULTS,
    _NAMES,
    bias_flags={"mlp_bias": ("gate", "up", "down")},
    adapt_arrays=_adapt_arrays,
    unused_tensors=_unused_tensors,
    exports=False,
)
