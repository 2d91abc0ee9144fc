import functools

import gguf
import numpy as np
import pytest

from quantmesh_kernels.packing import pack, unpack
from quantmesh_loader.readers.gguf.blocks import READERS
from tests.support.weights import INSTRUCTION_SETS, random_blocks, read_rows


@functools.cache
def read(name):
    kind = gguf.GGMLQuantizationType[name]
    data = random_blocks(kind, 128, 512)
    return data, READERS[name](data.reshape(128, -1, gguf.GGML_QUANT_SIZES[kind][1])), gguf.dequantize(data, kind)


@pytest.mark.parametrize("name", READERS)
def test_a_packed_weight_unpacks_to_exactly_what_gguf_gives(name):
    _, weight, expected = read(name)
    np.testing.assert_array_equal(unpack(pack(weight)).dequantize(), expected)
    for isa in INSTRUCTION_SETS:
        np.testing.assert_array_equal(read_rows(weight, isa), expected, err_msg=isa)


@pytest.mark.parametrize("name", READERS)
def test_a_packed_weight_is_about_as_small_as_in_the_file(name):
    data, weight, _ = read(name)
    bits_in_file = 8 * data.nbytes / weight.codes.size
    if bits_in_file >= 4:
        limit = 1.05 * bits_in_file
    elif name in ("Q2_K", "Q3_K", "TQ2_0"):
        limit = 1.2 * bits_in_file
    else:
        limit = 4.6
    assert 8 * pack(weight).nbytes / weight.codes.size <= limit


def test_every_type_that_gguf_dequantizes_is_read():
    assert {kind.name for kind in gguf.quants._type_traits} | {"F32", "F16"} == set(READERS)
