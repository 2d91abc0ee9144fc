"""Qwen4's tables of hashed n-grams: their constants, which follow from the config, and how files hold them."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from quantmesh_loader.checkpoint import StoredArray, Tensor
from quantmesh_loader.settings import Settings
from quantmesh_loader.spec import config as read
from quantmesh_protos.v1.model_pb2 import ModelSpec

_MASK = (1 << 64) - 1
# Each table's seed is this much above the one before.
_SEED_STEP = 10007
# A convolution has at most this many taps, counting the gaps of a dilated one.
_MOST_TAPS = 16
# GGUF's one tensor is read in parts of about this many rows, since the kernels take no more than 2 ** 24.
_GGUF_PART_ROWS = 1 << 22
_GGUF_TABLE = "per_layer_token_embd.weight"
_OWNER = re.compile(r"(.*\.layers\.(\d+)\.ple\.ple_embedding\.)(.*)")


def read_tables(config: Settings) -> dict[int, ModelSpec.Ngrams]:
    """Gives the table of each layer that has one."""
    numbers = config.get("ple_layer_ids", list, [])
    if not all(type(number) is int and 1 <= number <= read.layer_count(config) for number in numbers):
        raise config.error("ple_layer_ids should list layers, counted from 1")
    return {number - 1: _table(config, index) for index, number in enumerate(sorted(set(numbers)))}


def _table(config: Settings, index: int) -> ModelSpec.Ngrams:
    length = config.count("ngram_size", 3, least=2, most=8)
    heads = (length - 1) * config.count("heads_per_ngram", 8, most=64)
    head_size, remainder = divmod(config.count("ple_embed_dim", config.count("hidden_size")), heads)
    if remainder:
        raise config.error(f"ple_embed_dim should be a multiple of its {heads} heads")
    # A GGUF file stores the constants, in place of the settings that they came from.
    constants = config.get("stored_ngram_constants", dict, {}) or _derive_constants(config, index, length, heads)
    if (len(constants["multipliers"]), len(constants["table_sizes"])) != (length, heads):
        raise config.error(f"n-grams of {length} tokens on {heads} heads need as many multipliers and sizes")
    rows = sum(constants["table_sizes"])
    rows += -rows % config.count("make_ngram_vocab_size_divisible_by", 128)
    part_rows = math.ceil(rows / config.count("split_ngram_parts", 512, most=4096))
    if part_rows > 1 << 24:
        raise config.error(f"split_ngram_parts leaves {part_rows} rows in a part, and 16,777,216 are the most")
    end_token = config.values.get("eos_token_id")
    first_end = config.updated({"eos_token_id": end_token[0]}) if isinstance(end_token, list) and end_token else config
    return ModelSpec.Ngrams(
        multipliers=constants["multipliers"],
        table_sizes=constants["table_sizes"],
        end_token=first_end.count("eos_token_id", least=0),
        head_size=head_size,
        part_rows=[min(part_rows, rows - start) for start in range(0, rows, part_rows)],
        taps=config.count("ple_conv_kernel_size", 4, least=2, most=(_MOST_TAPS - 1) // length + 1),
    )


def _derive_constants(config: Settings, index: int, length: int, heads: int) -> dict[str, list[int]]:
    """The multipliers are odd, and their products with a token id fit 63 bits. The sizes are consecutive primes."""
    half_range = max(1, (_MASK >> 1) // config.count("vocab_size") // 2)
    seed = config.count("seed", 1234, least=0, most=_MASK) + _SEED_STEP * index
    least_size = config.count("ngram_vocab_size_base", 20_000_000, least=2, most=1 << 28)
    return {
        "multipliers": [2 * (number % half_range) + 1 for number in itertools.islice(_split_mix(seed), length)],
        "table_sizes": list(itertools.islice(_primes(least_size), index * heads, (index + 1) * heads)),
    }


def _split_mix(seed: int) -> Iterator[int]:
    """Yields the numbers of the SplitMix64 generator, whose step is added twice before the first."""
    for steps in itertools.count(2):
        number = (seed + steps * 0x9E3779B97F4A7C15) & _MASK
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            number = (number ^ number >> shift) * factor & _MASK
        yield number


def _primes(least: int) -> Iterator[int]:
    numbers = itertools.count(least)
    return (number for number in numbers if all(number % factor for factor in range(2, math.isqrt(number) + 1)))


def _offsets(sizes: list[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])]


def adapt_arrays(config: Settings, arrays: dict[str, StoredArray]) -> dict[str, StoredArray]:
    """Checks and removes the stored constants, and gives each part of a table the one scale that all share."""
    tables = read_tables(config)
    adapted = dict(arrays)
    for name, array in arrays.items():
        match = _OWNER.fullmatch(name)
        if not match or int(match[2]) not in tables:
            continue
        table = tables[int(match[2])]
        constants = {
            "layer_multipliers": list(table.multipliers),
            "ngram_heads_vocab_sizes": list(table.table_sizes),
            "ngram_heads_offsets": _offsets(list(table.table_sizes)),
        }
        if match[3] in constants:
            if not array.is_blank and array.map().tolist() != constants[match[3]]:
                raise config.error(f"the tensor {name} does not have the values that follow from this config")
            del adapted[name]
        elif match[3] == "ngram_embedding.weight_scale" and f"{match[1]}ngram_embedding.weight" not in arrays:
            del adapted[name]
            for part in range(len(table.part_rows)):
                adapted[f"{match[1]}ngram_embedding.shard_{part}.weight_scale"] = array
    return adapted


def _whole_numbers(metadata: Settings, key: str, least: int = 0) -> list[int]:
    values = metadata.get(key, np.ndarray)
    if values.dtype.kind not in "iu" or not 0 < len(values) <= 512 or values.min() < least:
        raise metadata.error(f"{metadata.prefix}{key} should be a short list of whole numbers from {least} on")
    return list(values.tolist())


def from_gguf(metadata: Settings) -> dict[str, Any]:
    if "ple.layers" not in metadata:
        return {}
    sizes = _whole_numbers(metadata, "ple.head_vocab_sizes", least=1)
    if _whole_numbers(metadata, "ple.head_offsets") != _offsets(sizes):
        raise metadata.error(f"{metadata.prefix}ple.head_offsets should put each head's rows after the last one's")
    return {
        "eos_token_id": metadata.count("ple.eos_token_id", least=0),
        "heads_per_ngram": metadata.count("ple.heads_per_ngram"),
        "make_ngram_vocab_size_divisible_by": 1,
        "ngram_size": metadata.count("ple.ngram_size"),
        "ple_conv_kernel_size": metadata.count("ple.conv_kernel"),
        "ple_embed_dim": len(sizes) * metadata.count("embedding_length_per_layer_input"),
        "ple_layer_ids": [layer + 1 for layer in _whole_numbers(metadata, "ple.layers")],
        "split_ngram_parts": math.ceil(sum(sizes) / _GGUF_PART_ROWS),
        "stored_ngram_constants": {
            "multipliers": _whole_numbers(metadata, "ple.layer_multipliers"),
            "table_sizes": sizes,
        },
    }


def without_padding(metadata: Settings, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops the rows of a GGUF file's table that no hash reaches."""
    if _GGUF_TABLE not in tensors:
        return tensors
    table = tensors[_GGUF_TABLE]
    rows = sum(_whole_numbers(metadata, "ple.head_vocab_sizes"))
    return tensors | {_GGUF_TABLE: table.slice_rows(0, min(rows, table.shape[0]))}
