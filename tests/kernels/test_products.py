import os
from dataclasses import replace

import numpy as np
import pytest

from quantmesh_kernels.packing import pack, unpack
from quantmesh_kernels.weight import Grouped, QuantWeight, minifloat_table
from tests.support.compare import relative_error
from tests.support.layouts import LAYOUTS, MINIFLOATS, SHAPE
from tests.support.weights import INSTRUCTION_SETS, multiply, random_level, random_weight, read_rows

each_set = pytest.mark.parametrize("isa", INSTRUCTION_SETS)
each_layout = pytest.mark.parametrize("name", LAYOUTS)


def whole_numbers(weight, tokens):
    """Inputs that int8 holds exactly: each block of 32 reaches 127."""
    x = np.random.default_rng(2).integers(-127, 128, (tokens, weight.shape[1])).astype(np.float32)
    x[:, ::32] = 127
    return x if weight.permutation is None else x[:, np.argsort(weight.permutation)]


def test_ci_covers_avx512():
    if not os.environ.get("QUANTMESH_EMULATE_AVX512"):
        pytest.skip("the emulated AVX-512 kernels were not asked for")
    assert {"avx512", "avx512-bw", "avx-vnni"} <= {name.removesuffix("-emulated") for name in INSTRUCTION_SETS}


@each_set
@each_layout
@pytest.mark.parametrize("int8", [True, False])
def test_products_equal_numpy(isa, name, int8):
    weight = LAYOUTS[name]
    x = whole_numbers(weight, 11)
    bias = np.linspace(-500, 500, 70, dtype=np.float32)
    expected = x.astype(np.float64) @ weight.dequantize().T + bias
    assert relative_error(multiply(weight, x, isa, bias, int8_activations=int8), expected) < 2e-6


@each_set
@each_layout
@pytest.mark.parametrize("int8", [True, False])
def test_a_token_gets_the_same_bits_in_any_batch(isa, name, int8):
    weight = LAYOUTS[name]
    x = np.random.default_rng(3).normal(size=(15, weight.shape[1]))
    whole = multiply(weight, x, isa, int8_activations=int8, threads=2)
    for count in range(1, 10):
        np.testing.assert_array_equal(multiply(weight, x[-count:], isa, int8_activations=int8), whole[-count:])


@pytest.mark.skipif("amx" not in INSTRUCTION_SETS, reason="this processor has no AMX")
@each_layout
@pytest.mark.parametrize("tokens", [44, 48, 61])
def test_tiles_equal_numpy_and_give_the_bits_of_vectors(name, tokens):
    weight = LAYOUTS[name]
    x = whole_numbers(weight, tokens)
    assert relative_error(multiply(weight, x, "amx"), x.astype(np.float64) @ weight.dequantize().T) < 2e-6
    x *= np.random.default_rng(3).normal(size=x.shape)
    np.testing.assert_array_equal(multiply(weight, x, "amx", threads=2), multiply(weight, x, "avx512"))


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_tokens_in_groups_and_on_many_threads_get_the_same_bits(threads):
    weight = LAYOUTS["a K-quant of 4 bits"]
    x = np.random.default_rng(3).normal(size=(301, 288))
    alone = np.concatenate(
        [multiply(weight, x[start : start + 43], INSTRUCTION_SETS[0]) for start in range(0, 301, 43)]
    )
    np.testing.assert_array_equal(multiply(weight, x, INSTRUCTION_SETS[0], threads=threads), alone)


@each_set
@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("tokens", [1, 2, 7, 9])
@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("symmetric", [False, True])
def test_extreme_codes_and_activations_do_not_saturate(isa, bits, tokens, group, symmetric):
    codes = np.repeat(np.array([[0], [(1 << bits) - 1]], np.uint8), 64, axis=1)
    weight = QuantWeight(codes, bits, (Grouped(np.ones((2, 64 // group), np.float32), group),), symmetric << bits - 1)
    for sign in (1, -1):
        x = np.full((tokens, 64), 127 * sign)
        np.testing.assert_array_equal(multiply(weight, x, isa), x @ (codes.T.astype(int) - weight.zero))


@each_set
def test_activations_are_rounded_to_nearest_in_blocks_of_32(isa):
    weight = random_weight(8, (64, 256))
    x = (np.random.default_rng(4).normal(size=(3, 8, 32)) * np.logspace(-2, 2, 8)[:, None]).astype(np.float32)
    step = np.abs(x).max(axis=2, keepdims=True) / 127
    expected = (np.rint(x / step) * step).reshape(3, 256) @ weight.dequantize().T
    assert relative_error(multiply(weight, x.reshape(3, 256), isa), expected) < 1e-5


@each_set
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_token_alone(isa, bad):
    x = np.ones((3, 304))
    x[1, 100] = bad
    finite = np.isfinite(multiply(random_weight(4), x, isa))
    assert finite.sum(axis=1).tolist() == [70, 0, 70]


@each_set
@each_layout
def test_embedding_rows_equal_the_matrix(isa, name):
    expected = LAYOUTS[name].dequantize()
    np.testing.assert_allclose(read_rows(LAYOUTS[name], isa), expected, rtol=0, atol=2e-7 * np.abs(expected).max())


@each_set
@pytest.mark.parametrize("fields", MINIFLOATS)
def test_every_small_float_is_read_exactly(isa, fields):
    codes = np.arange(2 << sum(fields), dtype=np.uint8)[None]
    expected = codes.view(MINIFLOATS[fields]).astype(np.float32)
    scale = (Grouped(np.ones((1, 1), np.float32), codes.size),)
    actual = read_rows(QuantWeight(codes, 1 + sum(fields), scale, table=minifloat_table(*fields)), isa)
    np.testing.assert_array_equal(actual[~np.isnan(expected)], expected[~np.isnan(expected)])


@each_set
@pytest.mark.parametrize("group", [1, 8, 24, 100])
def test_groups_of_any_size_run(isa, group):
    rng = np.random.default_rng(5)
    weight = random_weight(4, group=group, zero=random_level(rng, SHAPE, group, np.uint8, 0, 16))
    for variant in (weight.slice_columns(5, 299), replace(weight, permutation=rng.permutation(304).astype(np.int32))):
        x = rng.choice([-127.0, 127.0], (3, variant.shape[1]))
        matrix = variant.dequantize()
        np.testing.assert_array_equal(unpack(pack(variant)).dequantize(), matrix)
        np.testing.assert_array_equal(read_rows(variant, isa), matrix)
        assert relative_error(multiply(variant, x, isa), x @ matrix.T) < 2e-6


@each_set
def test_every_float16_is_read_exactly(isa):
    values = np.arange(1 << 16).astype(np.uint16).view(np.float16).reshape(64, -1)
    np.testing.assert_array_equal(read_rows(QuantWeight(values), isa), values.astype(np.float32))
