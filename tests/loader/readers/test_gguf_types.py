import functools

import gguf
import numpy as np
import pytest

from quantmesh_kernels.packing import pack, unpack
from quantmesh_loader.readers.gguf.blocks import BLOCK_TYPES, READERS
from tests.support import converter
from tests.support.compare import relative_error
from tests.support.weights import INSTRUCTION_SETS, multiply, random_blocks, random_newer_blocks, read_rows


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


@pytest.mark.parametrize("type_id", [41, 42, 43], ids=["Q1_0", "Q2_0", "F8_E4M3"])
def test_the_newest_types_keep_their_values_and_their_size(tmp_path, type_id):
    block_type = BLOCK_TYPES[type_id]
    data = random_newer_blocks(block_type, 128, 2048)
    if block_type.name == "F8_E4M3":
        data[0, :254] = [code for code in range(256) if code & 0x7F != 0x7F]
    np.save(tmp_path / "blocks.npy", data)
    converter.dequantize(tmp_path / "blocks.npy", tmp_path / "values.npy", block_type.name)
    expected = np.load(tmp_path / "values.npy")
    weight = block_type.read(data.reshape(128, -1, block_type.block_bytes))
    assert pack(weight).nbytes < 1.02 * data.nbytes
    x = np.random.default_rng(0).normal(size=(5, 2048)).astype(np.float32)
    for isa in INSTRUCTION_SETS:
        np.testing.assert_array_equal(read_rows(weight, isa), expected, err_msg=isa)
        assert relative_error(multiply(weight, x, isa), x @ expected.T) < 0.01


def test_every_type_that_gguf_dequantizes_is_read():
    assert {kind.name for kind in gguf.quants._type_traits} | {"F32", "F16"} == set(READERS)
