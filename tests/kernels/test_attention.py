"""Native attention over an int16 cache, and over trees of tokens."""

import itertools

import numpy as np
import pytest
import torch

from quantmesh_kernels import cpu
from quantmesh_kernels.batch import PageTable, Segment, make_batch
from quantmesh_kernels.ops import Attention, KvCache, StepConfig
from tests.support.compare import relative_error
from tests.support.weights import INSTRUCTION_SETS, on

each_set = pytest.mark.parametrize("isa", INSTRUCTION_SETS)
PAGES = np.random.default_rng(0).permutation(72).tolist()


def random_heads(count, heads, kv_heads, head_size):
    """Gives the queries, keys and values."""
    rng = np.random.default_rng(count)
    return [rng.normal(size=(count, n * head_size)).astype(np.float32) for n in (heads, kv_heads, kv_heads)]


def compile_attention(isa, inputs, head_size, kv_dtype="int16", threads=1, window=0, scale=0.4):
    """Gives a function that runs some rows of the inputs from a position on. The last ones also attend as selected."""
    names = ("q", "k", "v")

    def describe(ops):
        queries, keys, values = (ops.input(name, x.shape[1]) for name, x in zip(names, inputs, strict=True))
        cache = ops.kv_cache(KvCache(0, inputs[1].shape[1] // head_size, head_size, window))
        every = ops.attention(queries, keys, values, cache, Attention(scale))
        return {"every": every, "selected": ops.attend_selected(ops.select(queries), cache, Attention(scale))}

    step = on(isa)(describe, StepConfig(len(inputs[0]), len(PAGES), kv_dtype, threads=threads))

    def run(position, rows, parents=()):
        count = len(rows)
        segment = Segment(position, count, [PageTable(PAGES)], parents=parents)
        batch = make_batch([0] * count, [segment], range(count)[-5:])
        outputs = step(batch | {name: x[list(rows)].ravel() for name, x in zip(names, inputs, strict=True)})
        np.testing.assert_array_equal(outputs["selected"], outputs["every"][-5:])
        return outputs["every"]

    return run


def exact_attention(inputs, head_size, scale=0.4):
    heads = (torch.tensor(x).double().unflatten(1, (-1, head_size)).transpose(0, 1) for x in inputs)
    result = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=True)
    return result.transpose(0, 1).flatten(1).numpy()


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(2, 2, 64), (7, 1, 80), (3, 1, 9)])
@pytest.mark.parametrize("scale", [0.02, 0.4], ids=["flat", "sharp"])
@each_set
def test_int16_is_several_times_closer_to_torch_than_bfloat16(isa, heads, kv_heads, head_size, scale):
    inputs = random_heads(600, heads, kv_heads, head_size)
    expected = exact_attention(inputs, head_size, scale)
    errors = [
        relative_error(compile_attention(isa, inputs, head_size, dtype, scale=scale)(0, range(600)), expected)
        for dtype in ("int16", "bfloat16")
    ]
    assert errors[0] < min(4e-4, errors[1] / 4)


@pytest.mark.parametrize("size", [1e-20, 1, 1e6])
@pytest.mark.parametrize("pattern", ["equal", "one-hot"])
@each_set
def test_the_largest_possible_sums_do_not_overflow(isa, size, pattern):
    head = np.ones(64, np.float32) if pattern == "equal" else np.eye(64, dtype=np.float32)[3]
    heads = np.tile(head, (530, 1))
    inputs = [heads, heads.copy(), heads * size]
    inputs[1][0] *= -1
    inputs[2][0] *= -1
    actual = compile_attention(isa, inputs, 64)(0, range(530))
    assert relative_error(actual / size, exact_attention(inputs, 64) / size) < 5e-4


@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
@each_set
def test_a_nan_reaches_the_results_that_read_it_and_no_others(isa, part):
    inputs = random_heads(40, 1, 1, 32)
    inputs[part][21, 5] = np.nan
    is_spoiled = np.isnan(compile_attention(isa, inputs, 32)(0, range(40))).any(axis=1)
    assert np.flatnonzero(is_spoiled).tolist() == ([21] if part == 0 else list(range(21, 40)))


@pytest.mark.parametrize("window", [0, 600])
@each_set
def test_int16_gives_the_same_bits_in_any_chunks_and_on_any_threads(isa, window):
    inputs = random_heads(1100, 4, 2, 24)
    whole = compile_attention(isa, inputs, 24, window=window)(0, range(1100))
    run = compile_attention(isa, inputs, 24, threads=3, window=window)
    bounds = itertools.pairwise([0, 3, 509, 514, 515, 1020, 1030, 1031, 1099, 1100])
    np.testing.assert_array_equal(np.concatenate([run(start, range(start, stop)) for start, stop in bounds]), whole)


@pytest.mark.parametrize("kv_dtype", ["int16", "float16", "int8"])
@pytest.mark.parametrize(
    ("start", "window", "threads"), [(0, 0, 1), (13, 3, 1), (47, 20, 2), (509, 0, 3), (1022, 515, 3)]
)
@pytest.mark.parametrize("size", [7, 32])
@each_set
def test_each_token_of_a_tree_has_the_bits_of_its_path_alone(isa, kv_dtype, start, window, threads, size):
    rng = np.random.default_rng([start, size])
    parents = [-1, 0, 0, *(int(rng.integers(max(0, token - 3), token)) for token in range(3, size))]
    inputs = random_heads(start + size, 4, 2, 24)
    run = compile_attention(isa, inputs, 24, kv_dtype, threads, window)
    if start:
        run(0, range(start))
    actual = run(start, range(start, start + size), parents)
    paths = []
    for token, parent in enumerate(parents):
        paths.append([*(paths[parent] if token else []), start + token])
        np.testing.assert_array_equal(actual[token], run(start, paths[-1])[-1])


@pytest.mark.parametrize(
    ("parents", "message"),
    [([-1, 1, 0], "comes before it"), ([-1, -1, 0], "comes before it"), ([-1, *[0] * 32], "too many tokens")],
)
def test_an_impossible_tree_is_refused(parents, message):
    run = compile_attention(INSTRUCTION_SETS[0], random_heads(40, 1, 1, 16), 16)
    with pytest.raises(ValueError, match=message):
        run(0, range(len(parents)), parents)


@each_set
def test_the_likeliest_tokens_equal_torchs(isa):
    logits = np.random.default_rng(0).normal(size=5003).astype(np.float32)
    logits[[-1, 7]] = 9, np.nan
    values, tokens = torch.tensor(logits).nan_to_num(-9).topk(8)
    shares = cpu.likeliest_tokens(logits, 8, 0.5)
    assert list(shares) == tokens.tolist()
    np.testing.assert_allclose(list(shares.values()), (values * 0.5).softmax(0), 1e-5)
    assert cpu.likeliest_tokens(np.float32([1, np.inf]), 8, 1) == {}
