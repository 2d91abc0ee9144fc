"""Random GGUF files of about 1 GB, with the layers of published models. With fewer layers, the vocabulary shrinks."""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from quantmesh_loader.spec.tensor_spec import TensorSpec
from quantmesh_loader.spec.tensors import tensor_specs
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
}
_VALUE_TYPES = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, list: gguf.GGUFValueType.ARRAY}


def write(shape: Shape, path: Path) -> Path:
    """The loader lists the tensors, and llama.cpp checks that list when it loads the file."""
    given = {"context_length": 8192, "attention.layer_norm_rms_epsilon": 1e-6, **shape.metadata}
    metadata = {f"{shape.architecture}.{key}": value for key, value in given.items()}
    writer = gguf.GGUFWriter(path, shape.architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    _add_vocabulary(writer, shape.vocabulary)

    as_read = {key: np.array(value) if isinstance(value, list) else value for key, value in metadata.items()}
    settings = Settings(str(path), as_read | {"general.architecture": shape.architecture})
    family, form = find_gguf_family(settings)
    table = Tensor("", (shape.vocabulary,), "F32", lambda rows: QuantWeight(np.ones((len(rows), 1), np.float32)), 32)
    tables = dict.fromkeys(["token_embd.weight", *([] if shape.tied else ["output.weight"])], table)
    modules: dict[str, list[TensorSpec]] = defaultdict(list)
    for spec in tensor_specs(family.make_spec(make_config(form, settings, tables))):
        modules[spec.modules(form.names)[0]].append(spec)
    biased = [*family.biased, *(family.bias_flags["attention_bias"] if family.defaults.get("attention_bias") else ())]
    for module, parts in modules.items():
        _add_module(writer, shape, module, parts, parts[0].role in biased)
    if shape.architecture == "gemma4":
        writer.add_tensor("rope_freqs.weight", np.repeat(np.array([1, 1e30], np.float32), [64, 192]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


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
    rows = (sum(part.shape[0] for part in parts),) if first.expert is None else (len(parts), first.shape[0])
    name = module if module.endswith((".bias", "ssm_a")) else f"{module}.weight"

    # Small values keep every sum within float16.
    def small(*size: int) -> Array:
        return rng.normal(0, 0.01, size).astype(np.float32)

    if biased:
        writer.add_tensor(f"{module}.bias", small(*rows))
    if first.role in ("delta_decay", "output_scale"):
        writer.add_tensor(name, np.full(rows, -0.1 if first.role == "delta_decay" else 1, np.float32))
    elif not first.is_matrix or first.kind == "router":
        writer.add_tensor(name, small(*rows, *first.shape[1:]))
    else:
        kind = GGMLQuantizationType[next(kind for part, kind in shape.types.items() if part in module)]
        distinct = _distinct_rows(kind, first.shape[1])
        writer.add_tensor(name, np.resize(distinct, (*rows, distinct.shape[1])), raw_dtype=kind)
