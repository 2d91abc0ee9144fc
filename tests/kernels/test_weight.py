import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantmesh_kernels.packing import pack, unpack
from quantmesh_kernels.weight import Grouped, QuantWeight
from tests.support.weights import random_level, random_weight


def test_a_weight_means_what_its_formula_says():
    weight = QuantWeight(
        np.array([[0, 1, 2, 3]], np.uint8),
        bits=2,
        scale=(Grouped(np.array([[1, 2]], np.uint8), 2), Grouped(np.array([[0.5]], np.float16), 4)),
        zero=Grouped(np.array([[1, 3]], np.uint8), 2),
        minimum=(Grouped(np.array([[10]], np.float32), 4),),
        table=np.array([-3, 1, 5, 9], np.float32),
        permutation=np.array([2, 0, 3, 1], np.int32),
    )
    assert weight.dequantize().tolist() == [[-10, -4, -12, -8]]


@settings(deadline=None, derandomize=True)
@given(st.data())
def test_slices_of_slices_equal_slices_of_the_matrix(data):
    rng = np.random.default_rng(0)
    shape = (9, 600)
    levels = (random_level(rng, shape, 32, np.uint8, 1, 64), random_level(rng, shape, 256, np.float16))
    weight = random_weight(4, shape, scale=levels, minimum=levels, zero=random_level(rng, shape, 48, np.uint8, 0, 16))
    expected = weight.dequantize()
    for _ in range(2):
        start = data.draw(st.integers(0, weight.shape[1] - 1))
        stop = data.draw(st.integers(start + 1, weight.shape[1]))
        rows = np.array(data.draw(st.permutations(range(9))))
        weight = weight.slice_columns(start, stop).take_rows(rows)
        expected = expected[rows, start:stop]
        np.testing.assert_array_equal(weight.dequantize(), expected)


@pytest.mark.parametrize("bits", range(1, 9))
def test_packing_loses_nothing_and_adds_no_bits(bits):
    ragged = random_weight(bits, (70, 304))
    np.testing.assert_array_equal(unpack(pack(ragged)).dequantize(), ragged.dequantize())
    assert pack(random_weight(bits, (128, 256))).nbytes == 128 * 256 * (bits + 0.5) / 8


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(ValueError, match="multiples of 16"):
        pack(random_weight(4, zero=Grouped(np.ones((70, 7), np.uint8), 48)).slice_columns(8, 200))
    with pytest.raises(ValueError, match="does not fit 2 bits"):
        pack(QuantWeight(np.full((1, 32), 4, np.uint8), 2, (Grouped(np.ones((1, 1), np.float16), 32),)))
    with pytest.raises(ValueError, match="do not fit"):
        random_weight(4, scale=(Grouped(np.ones((70, 3), np.float16), 32),))
