"""Rotated matrices in the native kernels. The expected rotations are dense matrices, built by their recursions."""

import json
from dataclasses import replace

import numpy as np
import pytest

from quantmesh_kernels.ops import Linear, Mlp, Routing
from quantmesh_kernels.packing import pack, unpack
from quantmesh_kernels.weight import BFLOAT16, Grouped, QuantWeight
from tests.support.compare import relative_error
from tests.support.weights import INSTRUCTION_SETS, multiply, on, random_weight, read_rows, run_rows

each_set = pytest.mark.parametrize("isa", INSTRUCTION_SETS)
each_size = pytest.mark.parametrize("size", [64, 128, 256])


def rotated(matrix, size):
    # The signs are the coefficients of Shapiro's polynomials, and the Hadamard matrix is Sylvester's.
    signs = companion = [1]
    hadamard = np.ones((1, 1))
    while len(signs) < size:
        signs, companion = signs + companion, signs + [-sign for sign in companion]
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    rotation = np.outer(signs, signs) * hadamard / np.sqrt(size)
    return (matrix.reshape(-1, size) @ rotation).reshape(matrix.shape)


def rotated_weight(size, shape=None, seed=0):
    """By default it has five blocks, so that with small ones its last chunk is short."""
    return random_weight(8, shape or (70, 5 * size), size, BFLOAT16, seed, rotation=size)


def stored_values(weight):
    return replace(weight, rotation=0).dequantize().astype(np.float64)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


@each_size
def test_a_rotated_weight_means_its_values_rotated_back(size):
    weight = rotated_weight(size, (300, 5 * size))
    expected = rotated(stored_values(weight), size)
    assert relative_error(unpack(pack(weight)).dequantize(), expected) < 1e-6
    assert relative_error(weight.slice_columns(size, 3 * size).dequantize(), expected[:, size : 3 * size]) < 1e-6


@each_set
@each_size
def test_float_products_and_embedding_rows_equal_numpy(isa, size):
    weight = rotated_weight(size)
    matrix = rotated(stored_values(weight), size)
    x = normal(9, weight.shape[1])
    assert relative_error(multiply(weight, x, isa, int8_activations=False), x @ matrix.T) < 2e-6
    assert relative_error(read_rows(weight, isa), matrix) < 1e-6


@each_set
@each_size
@pytest.mark.parametrize("tokens", [1, 7, 50])
def test_rotated_activations_are_rounded_to_nearest_with_a_scale_for_each_block(isa, size, tokens):
    weight = rotated_weight(size)
    rng = np.random.default_rng(2)
    codes = rng.integers(-126, 127, (tokens, 5, size))
    offsets = rng.uniform(-0.45, 0.45, codes.shape)
    codes[..., 3] = -127
    offsets[..., 3] = 0
    scales = rng.uniform(0.1, 10, (tokens, 5, 1))
    x = rotated((codes + offsets) * scales, size).reshape(tokens, -1)
    expected = (codes * scales).reshape(tokens, -1) @ stored_values(weight).T
    assert relative_error(multiply(weight, x, isa), expected) < 2e-6


@each_set
@pytest.mark.parametrize(("bits", "group_size", "size"), [(4, 32, 256), (8, 32, 64), (5, 128, 128)])
def test_a_rotated_matrix_of_small_groups_gets_activations_with_a_scale_for_every_32(isa, bits, group_size, size):
    weight = random_weight(bits, (70, 5 * size), group_size, rotation=size)
    rng = np.random.default_rng(2)
    codes = rng.integers(-126, 127, (9, 5 * size // 32, 32))
    codes[..., 3] = 127
    exact = (codes * rng.uniform(0.1, 10, (*codes.shape[:2], 1))).reshape(9, -1)
    assert relative_error(multiply(weight, rotated(exact, size), isa), exact @ stored_values(weight).T) < 2e-6


@each_set
@each_size
def test_a_token_gets_the_same_bits_in_any_batch(isa, size):
    weight = rotated_weight(size)
    x = normal(140, weight.shape[1])
    whole = multiply(weight, x, isa, threads=2)
    for count in (*range(1, 10), 43):
        np.testing.assert_array_equal(multiply(weight, x[-count:], isa), whole[-count:])


@each_set
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_codes_and_activations_do_not_saturate(isa, tokens, sign):
    codes = np.repeat(np.array([[0], [255]], np.uint8), 256, axis=1)
    weight = QuantWeight(codes, 8, (Grouped(np.ones((2, 1), np.float32), 256),), 128, rotation=256)
    x = np.full((tokens, 256), 127 * sign)
    np.testing.assert_array_equal(multiply(weight, rotated(x, 256), isa), x @ (codes.T.astype(int) - 128))


@each_set
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_token_alone(isa, bad):
    x = np.ones((3, 320))
    x[1, 100] = bad
    assert np.isfinite(multiply(rotated_weight(64), x, isa)).sum(axis=1).tolist() == [70, 0, 70]


@each_set
@pytest.mark.parametrize("int8", [True, False])
def test_an_expert_with_unlike_rotations_gives_the_bits_of_the_same_mlp_alone(isa, int8):
    gate = Linear(pack(rotated_weight(256, (128, 256))))
    up = Linear(pack(random_weight(8, (128, 256), 32, rotation=256)))
    down = Linear(pack(rotated_weight(128, (256, 128))))
    x = normal(9, 256)

    def grouped(ops, x, logits):
        return ops.moe(x, ops.route(logits, Routing(1, True)), [Mlp(gate, up, "silu", down)])

    def alone(ops, x):
        return ops.linear(ops.gated_linear(x, gate, up, "silu"), [down])[0]

    actual = run_rows(grouped, [x, np.zeros((9, 1))], on(isa), int8_activations=int8)
    np.testing.assert_array_equal(actual, run_rows(alone, [x], on(isa), int8_activations=int8))


@pytest.mark.parametrize(
    ("weight", "size", "message"),
    [
        (random_weight(8, (64, 256), 32), 32, "blocks of 64, 128 or 256"),
        (random_weight(8, (64, 320), 128), 128, "only whole ones"),
    ],
)
def test_a_rotation_that_the_kernels_cannot_run_is_refused(weight, size, message):
    packed = pack(weight)
    linear = Linear(replace(packed, layout=json.dumps(json.loads(packed.layout) | {"rotation": size})))
    with pytest.raises(ValueError, match=message):
        run_rows(lambda ops, x: ops.linear(x, [linear])[0], [normal(1, weight.shape[1])])


def test_a_rotated_weight_is_neither_cut_within_a_block_nor_packed_for_a_gpu():
    with pytest.raises(ValueError, match="cut a rotated block"):
        rotated_weight(128).slice_columns(0, 192)
    with pytest.raises(ValueError, match="cannot be padded"):
        pack(random_weight(4, (64, 256), 24, rotation=256))
    with pytest.raises(ValueError, match="cannot be packed for cuda"):
        pack(rotated_weight(128), "cuda")
