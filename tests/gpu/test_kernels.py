"""Each Triton kernel against NumPy or the torch back end."""

from dataclasses import replace

import numpy as np
import pytest

from quantmesh_kernels import reference
from quantmesh_kernels.gpu import matrices, product
from quantmesh_kernels.gpu.device import Features, open_device
from quantmesh_kernels.ops import Attention, KvCache, Linear, Mlp, Norm, Routing, StepConfig, UnsupportedOpError
from quantmesh_kernels.packing import pack, unpack
from quantmesh_kernels.weight import QuantWeight
from quantmesh_loader.readers.gguf.blocks import BLOCK_TYPES
from tests.support.compare import relative_error
from tests.support.gpu import TOLERANCE, on_gpu
from tests.support.layouts import LAYOUTS, SHAPE
from tests.support.steps import attend, batch_of, compile_value
from tests.support.weights import random_level, random_newer_blocks, random_weight, run_rows

RAGGED = random_weight(4, group=24, zero=random_level(np.random.default_rng(0), SHAPE, 24, np.uint8, 0, 16))
WEIGHTS = LAYOUTS | {"ragged groups": RAGGED.slice_columns(5, 299)}
slow = pytest.mark.slow
each_type = pytest.mark.parametrize("dtype", TOLERANCE)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def linear(weight, bias=True):
    return Linear(pack(weight, "cuda"), normal(weight.shape[0]) * 20 if bias else None)


def check(dtype, describe, *inputs, slack=1, **settings):
    expected = run_rows(describe, inputs, reference.compile_step, **settings)
    actual = run_rows(describe, inputs, on_gpu(dtype), "cuda", **settings)
    assert relative_error(actual, expected) < slack * TOLERANCE[dtype]


def multiply(first, x, dtype, second=None, plain=False):
    """The input is handed over as it is: a lookup of every row would be slow in the interpreter."""
    device = open_device(dtype).plain() if plain else open_device(dtype)
    stack = matrices.upload_gated(device, [first], [second]) if second else matrices.upload(device, [first])[0]
    result = product.multiply(device, stack, device.upload(x), activation="identity" if second else None)
    assert not device.arrivals.any()
    return result.cpu().numpy()


def exact_product(x, weight, bias):
    return x.astype(np.float64) @ weight.dequantize().T + bias


def product_cases():
    """Every layout runs in bfloat16, and a sample of them in the other types. The slow tests have the rest."""
    for index, name in enumerate(WEIGHTS):
        yield name, "bfloat16", 3, False
        yield pytest.param(name, "float32", 3, False, marks=() if index % 8 == 1 else slow)
        yield pytest.param(name, "float16", 3, False, marks=() if index % 8 == 6 else slow)
        yield pytest.param(name, "float16", 20, False, marks=slow)
        yield pytest.param(name, "bfloat16", 1, False, marks=slow)
        yield pytest.param(name, "bfloat16", 70, False, marks=slow)
        yield pytest.param(name, "bfloat16", 3, True, marks=slow)


@pytest.mark.parametrize(("name", "dtype", "tokens", "plain"), list(product_cases()))
def test_products_equal_numpy(name, dtype, tokens, plain):
    weight = WEIGHTS[name]
    x = normal(tokens, weight.shape[1])
    layer = linear(weight)
    actual = multiply(layer, x, dtype, plain=plain)
    assert relative_error(actual, exact_product(x, weight, layer.bias)) < TOLERANCE[dtype]


@pytest.mark.parametrize("type_id", [41, 42, 43], ids=["Q1_0", "Q2_0", "F8_E4M3"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_the_newest_gguf_types_equal_numpy(type_id, tokens):
    block_type = BLOCK_TYPES[type_id]
    weight = block_type.read(random_newer_blocks(block_type, 64, 256).reshape(64, -1, block_type.block_bytes))
    x = normal(tokens, 256)
    actual = multiply(linear(weight, bias=False), x, "bfloat16")
    assert relative_error(actual, exact_product(x, weight, 0)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("tokens", [1, pytest.param(2, marks=slow), 4, 17, 70, pytest.param(130, marks=slow)])
def test_each_tile_shape_and_split(tokens):
    weight = random_weight(4, (130 if tokens > 100 else 30, 4400 if tokens == 1 else 2200))
    x = normal(tokens, weight.shape[1])
    actual = multiply(linear(weight, False), x, "float16")
    assert relative_error(actual, x @ weight.dequantize().T) < TOLERANCE["float16"]


@pytest.mark.parametrize("tokens", [2, pytest.param(20, marks=slow), 70])
@pytest.mark.parametrize(
    "name", ["a K-quant of 3 bits", "a K-quant of 5 bits", "a zero and a minimum", "dense bfloat16"]
)
def test_gate_and_up_in_one_stack_equal_numpy(name, tokens, monkeypatch):
    monkeypatch.setattr(product, "FUSED_TOKENS", 64)  # The longest input then goes through torch's own product.
    gate = WEIGHTS[name]
    up = gate.take_rows(np.arange(gate.shape[0])[::-1])
    x = normal(tokens, gate.shape[1])
    first = linear(gate)
    expected = exact_product(x, gate, first.bias) * exact_product(x, up, 0)
    actual = multiply(first, x, "bfloat16", second=linear(up, bias=False))
    assert relative_error(actual, expected) < 2**0.5 * TOLERANCE["bfloat16"]  # It is a product of two results.


@each_type
def test_a_long_prompt_on_expanded_weights_equals_numpy(dtype):
    weight = WEIGHTS["two levels with a minimum"]
    x = normal(product.FUSED_TOKENS + 1, weight.shape[1])
    assert relative_error(multiply(linear(weight, False), x, dtype), exact_product(x, weight, 0)) < TOLERANCE[dtype]


@pytest.mark.parametrize("features", [Features(assembly=True, tensor_cores="mma"), Features()], ids=["Ampere", "AMD"])
def test_other_cards_read_the_same_layout(features):
    weight = WEIGHTS["a K-quant of 6 bits"]
    device = replace(open_device("bfloat16"), features=features)
    [stack] = matrices.upload(device, [linear(weight, False)])
    for x in (normal(1, weight.shape[1]), normal(20, weight.shape[1])):
        actual = product.multiply(device, stack, device.upload(x)).cpu().numpy()
        assert relative_error(actual, exact_product(x, weight, 0)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if index % 6 else ()) for index, name in enumerate(WEIGHTS)]
)
def test_embedding_rows_equal_the_matrix(name):
    packed = pack(WEIGHTS[name], "cuda")
    matrix = WEIGHTS[name].dequantize()
    np.testing.assert_array_equal(unpack(packed).dequantize(), matrix)
    step = compile_value(on_gpu("float16"), lambda ops: ops.select(ops.embed(packed, 10, 100)), StepConfig(3, 1))
    actual = step(batch_of([79, 80, 13], [(0, 3, [0])], range(3)))
    np.testing.assert_allclose(actual, [matrix[69], 0 * matrix[0], matrix[3]], rtol=0, atol=2e-7 * np.abs(matrix).max())


@pytest.mark.parametrize("part", range(4))
def test_a_projection_of_mixed_formats(part):
    weights = [random_weight(4, seed=1), random_weight(4, (10, 304)), random_weight(6), LAYOUTS["permuted inputs"]]
    linears = [linear(weight, bias=index != 0) for index, weight in enumerate(weights)]
    check("float32", lambda ops, x: ops.linear(x, linears)[part], normal(2, 304))


@each_type
@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu_tanh", False), ("gelu", False)])
def test_activation(dtype, activation, gated):
    first, second = (Linear(pack(QuantWeight(normal(75, 40, seed=n) / 4), "cuda"), normal(75, seed=n)) for n in (1, 2))
    check(dtype, lambda ops, x: ops.gated_linear(x, first, second if gated else None, activation), normal(4, 40))


@each_type
@pytest.mark.parametrize(("centre", "width"), [(False, 150), (True, 50)])
def test_norm_alone_and_after_a_sum(dtype, centre, width):
    norm = Norm(normal(width), normal(width, seed=1) if centre else None, 0.1, centre)

    def describe(ops, a, b):
        total = ops.add(ops.norm(a, norm), b)
        return ops.scale(ops.add(ops.norm(total, norm), total), 2, 30)

    check(dtype, describe, normal(3, 150) + 1, normal(3, 150, seed=1))


@pytest.mark.parametrize(("head_size", "pairs"), [(64, 32), (80, 16), (10, 5)])
def test_rope(head_size, pairs):
    frequencies = np.logspace(0, -4, pairs, dtype=np.float32)
    check("float32", lambda ops, x: ops.rope(x, ops.rope_table(frequencies, 1.2), head_size), normal(5, 7 * head_size))


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_size", "window", "cap"),
    [
        pytest.param("float32", 2, 2, 64, 0, 0, marks=slow),
        ("float32", 7, 1, 80, 21, 0),
        ("float16", 4, 2, 10, 0, 3),
        pytest.param("bfloat16", 3, 1, 32, 70, 0, marks=slow),
    ],
)
def test_attention_in_a_prompt_and_in_decoding(dtype, heads, kv_heads, head_size, window, cap):
    shape = (kv_heads, head_size, 2 * head_size**-0.5, window, cap)
    tables = [
        pack(QuantWeight(normal(9, n * head_size, seed=i)), "cuda") for i, n in enumerate([heads, kv_heads, kv_heads])
    ]
    tokens = np.random.default_rng(0).integers(9, size=70).tolist()
    pages = [4, 0, 3, 6, 1]
    batches = [
        batch_of(tokens, [(0, 67, pages), (0, 3, [2])], range(70)),
        batch_of([1], [(67, 1, pages)], [0]),
        batch_of([2, 3, 4], [(3, 1, [2]), (68, 1, pages), (0, 1, [5])], [2, 1]),
    ]
    actual, expected = (
        compile_value(
            backend, lambda ops: ops.select(attend(ops, *map(ops.embed, tables), *shape)), StepConfig(70, 7, dtype)
        )
        for backend in (on_gpu(dtype), reference.compile_step)
    )
    for batch in batches:
        assert relative_error(actual(batch), expected(batch)) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("dtype", "heads", "head_size", "pairs", "attention"),
    [
        ("float32", 3, 32, 8, Attention(0.3, sinks=np.float32([0, 2, -1]))),
        ("float16", 2, 64, 32, Attention(0.2, two_way=True)),
        pytest.param("bfloat16", 4, 128, 64, Attention(0.1), marks=slow),
        pytest.param("bfloat16", 2, 288, 32, Attention(0.1), marks=slow),
    ],
)
def test_attention_with_its_norms_and_rope_in_drafts_and_in_a_split_context(
    dtype, heads, head_size, pairs, attention, monkeypatch
):
    monkeypatch.setattr("quantmesh_kernels.gpu.batches._DEEP_FOR_LONG_RUNS", 256)
    tables = [pack(QuantWeight(normal(9, n * head_size, seed=i)), "cuda") for i, n in enumerate([heads, 1, 1])]
    norms = [Norm(1 + normal(head_size, seed=i) / 4, None, 0.1) for i in range(3)]

    def describe(ops):
        queries, keys, values = (ops.norm(ops.embed(table), norm) for table, norm in zip(tables, norms, strict=True))
        angles = ops.rope_table(np.logspace(0, -3, pairs, dtype=np.float32), 1.0)
        queries, keys = (ops.rope(x, angles, head_size) for x in (queries, keys))
        return ops.attention(queries, keys, values, ops.kv_cache(KvCache(0, 1, head_size)), attention)

    # The first page stands for all the earlier ones, so a deep context costs no long prompt.
    deep = [0] * 20 + [1, 2, 3]
    batches = [
        batch_of([*range(8)] * 2, [(0, 16, [0])], []),
        batch_of([1] * 14, [(320, 14, deep)], []),
        batch_of([2, 3, 4, 5], [(334, 3, deep), (0, 1, [4])], []),
        batch_of([6], [(337, 1, deep)], []),
        batch_of([*range(9)] * 2, [(338, 18, deep)], []),
    ]
    backends = (on_gpu(dtype), reference.compile_step)
    actual, expected = (compile_value(backend, describe, StepConfig(32, 5, dtype)) for backend in backends)
    for batch in batches:
        assert relative_error(actual(batch), expected(batch)) < TOLERANCE[dtype]


@pytest.mark.parametrize("tokens", [2, 9])
def test_experts_of_one_format_in_16_bits(tokens):
    def expert(index):
        shapes = (24, 64), (24, 64), (64, 24)
        first, second, down = (random_weight(4, shape, seed=[index, n]) for n, shape in enumerate(shapes))
        return Mlp(linear(first), linear(second), "clamped_swiglu", linear(down))

    experts = list(map(expert, range(3)))
    routing = Routing(2, True, 1e-6, sigmoid=True, bias=normal(3) / 4, scales=np.float32([1, 2, 3]))
    check(
        "float16",
        lambda ops, x, logits: ops.moe(x, ops.route(logits, routing), experts),
        normal(tokens, 64) / 8,
        normal(tokens, 3),
    )


@pytest.mark.parametrize(("tokens", "renormalize"), [(1, True), (25, False)])
def test_grouped_experts_of_mixed_formats(tokens, renormalize):
    def expert(index):
        shapes = (70, 64), (70, 64), (64, 70)
        first, second, down = (random_weight(4 + index // 4, shape, seed=[index, n]) for n, shape in enumerate(shapes))
        down = replace(down, permutation=np.int32(np.roll(range(70), 1))) if index == 0 else down
        return Mlp(linear(first), linear(second), "silu", linear(down))

    experts = list(map(expert, range(5)))
    logits = normal(tokens, 5) + np.float32([0, 4, -9, 0, 0])
    check(
        "float32",
        lambda ops, x, logits: ops.moe(x, ops.route(logits, Routing(2, renormalize)), experts),
        normal(tokens, 64),
        logits,
    )


def test_routing_keeps_a_nan_and_sorts_more_pairs_than_one_block(monkeypatch):
    monkeypatch.setattr("quantmesh_kernels.gpu.grouping._ROWS_AT_ONCE", 16)
    experts = [
        Mlp(linear(QuantWeight(normal(16, 16, seed=n))), None, "silu", linear(QuantWeight(normal(16, 16))))
        for n in range(3)
    ]
    logits = normal(20, 3)

    def describe(ops, x, logits):
        return ops.moe(x, ops.route(logits, Routing(2, True)), experts)

    check("float32", describe, normal(20, 16), logits)
    logits[4, 2] = np.nan
    result = run_rows(describe, [normal(20, 16), logits], on_gpu("float32"), "cuda")
    assert np.flatnonzero(np.isnan(result).all(axis=1)).tolist() == [4]


@pytest.mark.parametrize("segments", [[(0, 3, [])], [(0, 1, [])] * 3], ids=["a prompt", "padded decoding"])
def test_a_step_reads_named_inputs_and_gives_named_outputs(segments):
    def describe(ops):
        a = ops.input("a", 7)
        return {"same": ops.select(a), "double": ops.select(ops.scale(a, 2))}

    a = normal(3, 7)
    outputs = on_gpu("float32")(describe, StepConfig(4, 1))(batch_of([0] * 3, segments, [2, 0]) | {"a": a.ravel()})
    assert {name: rows.tolist() for name, rows in outputs.items()} == {
        "same": a[[2, 0]].tolist(),
        "double": (2 * a)[[2, 0]].tolist(),
    }


def test_an_int8_cache_is_refused_with_its_reason():
    with pytest.raises(UnsupportedOpError, match="no int8 KV cache"):
        run_rows(
            lambda ops, x: attend(ops, x, x, x, 1, 16), [normal(1, 16)], on_gpu("float16"), "cuda", kv_dtype="int8"
        )


def test_a_weight_for_another_device_is_refused():
    with pytest.raises(ValueError, match="packed for cpu cannot run on cuda"):
        multiply(Linear(pack(random_weight(4))), normal(1, 304), "float16")
