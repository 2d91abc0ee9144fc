"""Random GGUF files of about 1 GB, with the layers of published models. With fewer layers, the vocabulary shrinks."""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.constants import GGMLQuantizationType

from benchmarks import peer
from quantmesh_kernels.weight import Array, QuantWeight
from quantmesh_loader.checkpoint import Tensor
from quantmesh_loader.readers.gguf.metadata import find_gguf_family, make_config
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec.family import Gguf
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_loader.spec.tensors import tensor_specs
from quantmesh_protos.v1.model_pb2 import ModelSpec
from tests.support.weights import random_blocks

_DISTINCT_ROWS = 64


@dataclass(frozen=True)
class Shape:
    architecture: str
    vocabulary: int
    metadata: Mapping[str, Any]
    # The matrices' types, by a part of their names. The first that matches counts.
    types: Mapping[str, str]
    tied: bool = True
    # Where a file has `rope_freqs`, so many of the pairs turn, and so many do not.
    turning_pairs: tuple[int, int] | None = None
    # The loader learns of these parts only from their tensors.
    optional_tensors: tuple[str, ...] = ()


_Q4_K_M = {"per_layer": "Q4_K", "token_embd": "Q6_K", "": "Q4_K"}
SHAPES = {
    "Qwen3.5-2B, Q4_K": Shape(
        "qwen35",
        248320,
        {
            "block_count": 24,
            "embedding_length": 2048,
            "feed_forward_length": 6144,
            "attention.head_count": 8,
            "attention.head_count_kv": 2,
            "attention.key_length": 256,
            "attention.value_length": 256,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.group_count": 16,
            "ssm.inner_size": 2048,
            "ssm.state_size": 128,
            "ssm.time_step_rank": 16,
        },
        _Q4_K_M,
    ),
    "Gemma 4 E2B, 20 of 35 layers, Q4_K": Shape(
        "gemma4",
        149504,
        {
            "block_count": 20,
            "embedding_length": 1536,
            "embedding_length_per_layer_input": 256,
            "feed_forward_length": [6144] * 10 + [12288] * 10,
            "final_logit_softcapping": 30.0,
            "attention.head_count": 8,
            "attention.head_count_kv": 1,
            "attention.key_length": 512,
            "attention.value_length": 512,
            "attention.key_length_swa": 256,
            "attention.value_length_swa": 256,
            "attention.shared_kv_layers": 10,
            "attention.sliding_window": 512,
            "attention.sliding_window_pattern": [True, True, True, True, False] * 4,
            "rope.dimension_count": 512,
            "rope.dimension_count_swa": 256,
        },
        _Q4_K_M,
        turning_pairs=(64, 192),
    ),
    "gpt-oss-20b, 2 of 24 layers, MXFP4": Shape(
        "gpt-oss",
        32768,
        {
            "block_count": 2,
            "embedding_length": 2880,
            "feed_forward_length": 2880,
            "expert_count": 32,
            "expert_used_count": 4,
            "expert_feed_forward_length": 2880,
            "attention.head_count": 64,
            "attention.head_count_kv": 8,
            "attention.key_length": 64,
            "attention.value_length": 64,
            "attention.sliding_window": 128,
        },
        {"_exps": "MXFP4", "": "Q8_0"},
        tied=False,
    ),
    "LFM3, 8 of 24 layers, Q4_K": Shape(
        "lfm3",
        40960,
        {
            "block_count": 8,
            "embedding_length": 2048,
            "feed_forward_length": 7680,
            "attention.head_count": 16,
            "attention.head_count_kv": [0, 0, 4, 0, 4, 0, 4, 0],
            "attention.key_length": 128,
            "attention.value_length": 128,
            "attention.sliding_window": 256,
            "attention.sliding_window_pattern": [index == 4 for index in range(8)],
            "rope.dimension_count": 128,
            "rope.freq_base_swa": 1e4,
            "shortconv.l_cache": 7,
        },
        _Q4_K_M,
        turning_pairs=(32, 32),
        optional_tensors=("attn_gate.weight", "post_ffw_norm.weight"),
    ),
    "Qwen3.8-Flash-Next, 4 of 40 layers, 128 of 512 experts, Q4_K": Shape(
        "qwen4exp",
        24576,
        {
            "block_count": 4,
            "embedding_length": 2048,
            "embedding_length_per_layer_input": 128,
            "expert_count": 128,
            "expert_used_count": 10,
            "expert_feed_forward_length": 512,
            "expert_shared_feed_forward_length": 512,
            "attention.head_count": 16,
            "attention.head_count_kv": 2,
            "attention.key_length": 256,
            "attention.value_length": 256,
            "attention.compress_ratios": [0, 0, 0, 4],
            "attention.indexer.head_count": 4,
            "attention.indexer.key_length": 256,
            "attention.indexer.top_k": 2048,
            "hyper_connection.count": 4,
            "hyper_connection.low_rank": 320,
            "ple.layers": [1],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": 8,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 2,
            "ple.layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
            "ple.head_vocab_sizes": [65521] * 16,
            "ple.head_offsets": [65521 * head for head in range(16)],
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.group_count": 16,
            "ssm.inner_size": 4096,
            "ssm.state_size": 128,
            "ssm.time_step_rank": 32,
        },
        _Q4_K_M,
    ),
    "DeepSeek V4, 2 of 43 layers, 32 of 256 experts, MXFP4": Shape(
        "deepseek4",
        8192,
        {
            "block_count": 2,
            "embedding_length": 4096,
            "expert_count": 32,
            "expert_used_count": 6,
            "expert_shared_count": 1,
            "expert_feed_forward_length": 2048,
            "expert_gating_func": 4,
            "expert_weights_norm": True,
            "expert_weights_scale": 1.5,
            "hash_layer_count": 0,
            "swiglu_clamp_exp": [10.0] * 2,
            "swiglu_clamp_shexp": [10.0] * 2,
            "attention.head_count": 64,
            "attention.head_count_kv": 1,
            "attention.key_length": 512,
            "attention.value_length": 512,
            "attention.q_lora_rank": 1024,
            "attention.sliding_window": 128,
            "attention.compress_ratios": [4, 128],
            "attention.compress_rope_freq_base": 1.6e5,
            "attention.indexer.head_count": 64,
            "attention.indexer.key_length": 128,
            "attention.indexer.top_k": 512,
            "attention.output_group_count": 8,
            "attention.output_lora_rank": 1024,
            "hyper_connection.count": 4,
            "hyper_connection.epsilon": 1e-6,
            "hyper_connection.sinkhorn_iterations": 20,
            "rope.dimension_count": 64,
        },
        {"_exps": "MXFP4", "": "Q8_0"},
        tied=False,
    ),
    "Inkling-2-Mini, 2 of 24 layers, 64 of 128 experts, Q4_K": Shape(
        "inkling2_loop",
        16384,
        {
            "block_count": 2,
            "embedding_length": 2304,
            "vocab_size": 16384,
            "vocab_size_unpadded": 16384,
            "expert_count": 64,
            "expert_used_count": 8,
            "expert_feed_forward_length": 1152,
            "expert_weights_scale": 8.0,
            "final_logit_softcapping": 30.0,
            "activation.situ_beta": 4.0,
            "activation.situ_linear_beta": 25.0,
            "attention.head_count": 24,
            "attention.head_count_kv": 8,
            "attention.key_length": 128,
            "attention.value_length": 128,
            "attention.key_length_swa": 128,
            "attention.value_length_swa": 128,
            "attention.log_scale_alpha": 0.1,
            "attention.log_scale_floor": 8192,
            "attention.qk_clip": 22.6,
            "attention.relative_clip": 8.0,
            "attention.relative_extent": 1024,
            "attention.relative_length": 16,
            "attention.sliding_window": 1024,
            "attention.sliding_window_pattern": [False, True],
            "attn_res.block_size": 1,
            "loop.start": 1,
            "loop.end": 2,
            "loop.count": 3,
            "loop.gate_rank": 64,
            "loop.varying": False,
            "rope.dimension_count": 0,
            "shortconv.l_cache": 4,
        },
        _Q4_K_M,
        tied=False,
    ),
}
_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    list: gguf.GGUFValueType.ARRAY,
}


def write(shape: Shape, path: Path) -> Path:
    """The loader lists the tensors, and llama.cpp checks that list when it loads the file."""
    given = {"context_length": 8192, "attention.layer_norm_rms_epsilon": 1e-6, **shape.metadata}
    metadata = {f"{shape.architecture}.{key}": value for key, value in given.items()}
    writer = gguf.GGUFWriter(path, shape.architecture)
    for key, value in metadata.items():
        is_wide = ".ple.head_" in key or key.endswith("multipliers")
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)], gguf.GGUFValueType.UINT64 if is_wide else None)
    _add_vocabulary(writer, shape.vocabulary)

    as_read = {key: np.array(value) if isinstance(value, list) else value for key, value in metadata.items()}
    settings = Settings(str(path), as_read | {"general.architecture": shape.architecture})
    family, form = find_gguf_family(settings)
    table = Tensor("", (shape.vocabulary,), "F32", lambda rows: QuantWeight(np.ones((len(rows), 1), np.float32)), 32)
    tables = dict.fromkeys(
        ["token_embd.weight", *shape.optional_tensors, *([] if shape.tied else ["output.weight"])], table
    )
    modules: dict[str, list[TensorSpec]] = defaultdict(list)
    model = family.make_spec(make_config(form, settings, tables))
    for spec in tensor_specs(model):
        modules[_module(form, model, spec)].append(replace(spec, shape=form.stored_shape(model, spec)))
    biased = [*family.biased, *(family.bias_flags["attention_bias"] if family.defaults.get("attention_bias") else ())]
    for module, parts in modules.items():
        _add_module(writer, shape, module, parts, parts[0].role in biased)
    if shape.turning_pairs:
        writer.add_tensor("rope_freqs.weight", np.repeat(np.array([1, 1e30], np.float32), shape.turning_pairs))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _module(form: Gguf, model: ModelSpec, spec: TensorSpec) -> str:
    """Gives the first of a tensor's names, except where llama.cpp wants the last."""
    has_three_norms = spec.role == "mixer_norm" and model.layers[spec.layer or 0].HasField("key_value_input_norm")
    return spec.modules(form.names)[-1 if has_three_norms or spec.role == "final_norm" else 0]


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """SmolLM2's, cut or filled up to the size."""
    model = json.loads((peer.smol_folder("135M") / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)[:size]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + [f"spare{index}" for index in range(len(tokens), size)])
    writer.add_token_merges(model["merges"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


@functools.cache
def _distinct_rows(kind: GGMLQuantizationType, columns: int) -> Array:
    rows: Array = random_blocks(kind, _DISTINCT_ROWS, columns)
    return rows


def _add_module(writer: gguf.GGUFWriter, shape: Shape, module: str, parts: Sequence[TensorSpec], biased: bool) -> None:
    first = parts[0]
    rng = np.random.default_rng(0)
    height = sum(part.shape[0] for part in parts)
    experts = len({part.expert for part in parts})
    rows = (height,) if first.expert is None else (experts, height // experts)
    name = module if module.endswith((".bias", "ssm_a")) else f"{module}.weight"

    # Small values keep every sum within float16.
    def small(*size: int) -> Array:
        return rng.normal(0, 0.01, size).astype(np.float32)

    if biased:
        writer.add_tensor(f"{module}.bias", small(*rows))
    if first.role in ("delta_decay", "output_scale"):
        writer.add_tensor(name, np.full(rows, -0.1 if first.role == "delta_decay" else 1, np.float32))
    elif module.endswith(("_res_query", "_msg_query")) and len(parts) > 1:
        writer.add_tensor(name, small(len(parts), *first.shape))
    elif module.endswith("_clip"):
        size = shape.metadata["attention.relative_length" if "rel" in module else "attention.key_length"]
        writer.add_tensor(name, 1 + small(rows[0] // size, size))
    elif not first.is_matrix or first.kind == "router" or module.endswith("_fn") or "_ctrl_" in module:
        writer.add_tensor(name, small(*rows, *first.shape[1:]))
    else:
        kind = GGMLQuantizationType[next(kind for part, kind in shape.types.items() if part in module)]
        if first.shape[1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = GGMLQuantizationType.Q8_0
        distinct = _distinct_rows(kind, first.shape[1])
        writer.add_tensor(name, np.resize(distinct, (*rows, distinct.shape[1])), raw_dtype=kind)
