"""Qwen3.8-Flash-Next: Qwen4 with experts, and with embeddings of hashed n-grams before some layers."""

from dataclasses import replace
from typing import Any

from quantmesh_loader.families import _ngram_tables, qwen3_5, qwen3_5_moe, qwen4
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import gguf_keys
from quantmesh_loader.spec.family import Gguf
from quantmesh_loader.spec.names import GGUF_LAYER, HF_LAYER, under
from quantmesh_protos.v1.model_pb2 import ModelSpec

_DEFAULTS = (
    qwen3_5_moe.DEFAULTS | qwen4.DEFAULTS | {"indexer_n_heads": 4, "num_experts": 512, "num_experts_per_tok": 10}
)
_NAMES = (
    qwen4.NAMES
    | qwen3_5_moe.SHARED_NAMES
    | under(
        HF_LAYER + "ple.",
        ngram_table="ple_embedding.ngram_embedding.shard_{part} ple_embedding.ngram_embedding",
        ngram_key="key_proj",
        ngram_value="value_proj",
        ngram_key_norm="norm_key",
        ngram_query_norm="norm_query",
        ngram_filter_norm="norm_conv",
        ngram_filter="conv1d",
    )
)
_GGUF_STREAMS = {"mixer": GGUF_LAYER + "hc_attn", "mlp": GGUF_LAYER + "hc_ffn", "final": "output_hc"}
_STREAM_ENDINGS = {"norm": ["norm"], "down": ["down_inject", "down"], "up": ["up"], "inject": ["down_inject", "inject"]}
_GGUF_NAMES = (
    {role: names for role, names in qwen3_5_moe.NAMES_IN_GGUF.items() if not role.startswith("prediction")}
    | under("", ngram_table="per_layer_token_embd")
    | under(
        GGUF_LAYER,
        index_query="indexer.q_proj",
        index_key="indexer.k_proj",
        index_query_norm="indexer.q_norm",
        index_key_norm="indexer.k_norm",
        ngram_key="ple_key",
        ngram_value="ple_value",
        ngram_key_norm="ple_norm_key",
        ngram_query_norm="ple_norm_query",
        ngram_filter_norm="ple_norm_conv",
        ngram_filter="ple_conv1d",
    )
    | {
        f"{part}_streams_{role}": tuple(f"{owner}_{ending}" for ending in endings)
        for part, owner in _GGUF_STREAMS.items()
        for role, endings in _STREAM_ENDINGS.items()
    }
    | under("", final_streams_down="output_hc_down")
)


def describe(config: Settings) -> ModelSpec:
    tables = _ngram_tables.read_tables(config)
    return qwen4.make_model(config, lambda index: qwen3_5_moe.sparse_block(config) | {"ngrams": tables.get(index)})


def _from_gguf(metadata: Settings) -> dict[str, Any]:
    periods = gguf_keys.by_layer(metadata, "attention.compress_ratios")
    if len(set(periods) - {0}) != 1:
        raise metadata.error(f"{metadata.prefix}attention.compress_ratios should give all attention layers one ratio")
    return (
        qwen3_5_moe.from_gguf(metadata)
        | _ngram_tables.from_gguf(metadata)
        | {
            "hc_count": metadata.count("hyper_connection.count"),
            "hc_lowrank": metadata.count("hyper_connection.low_rank"),
            "indexer_budget": metadata.count("attention.indexer.top_k"),
            "indexer_compress_ratio": max(periods),
            "indexer_head_dim": metadata.count("attention.indexer.key_length"),
            "indexer_n_heads": metadata.count("attention.indexer.head_count"),
            "layer_types": ["full_attention" if period else "linear_attention" for period in periods],
            # A file does not say which gate it has, and llama.cpp always takes this one.
            "output_gate_type": "sigmoid",
        }
    )


FAMILY = replace(
    qwen4.FAMILY,
    model_type="qwen4_exp_text",
    class_name="Qwen4ExpForCausalLM",
    describe=describe,
    gguf=Gguf(
        "qwen4exp",
        _from_gguf,
        names=_GGUF_NAMES,
        interleaving=qwen3_5.GATE_BY_HEAD,
        adjust=qwen3_5.group_value_heads,
        adapt_tensors=_ngram_tables.without_padding,
    ),
    defaults=_DEFAULTS,
    names=_NAMES,
    wrappers=("qwen4_exp",),
    adapt_arrays=_ngram_tables.adapt_arrays,
)
