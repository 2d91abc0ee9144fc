"""Codes that checkpoints pack into bytes, and the tables that more than one format shares."""

import functools

import numpy as np

from quantmesh_kernels.weight import E4M3, Array, minifloat_table

# The values of FP4 (E2M1) are doubled here, which makes them integers. Adding zero turns -0 into 0.
DOUBLED_FP4 = 2 * minifloat_table(2, 1) + np.float32(0)


def unpack_stream(packed: Array, bits: int, count: int) -> Array:
    """Unpacks the first `count` fields of each row into bytes. A row is one little-endian stream of bits."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return data[:, :count]
    if 8 % bits == 0:
        return _byte_fields(bits).take(data).view(np.uint8)[:, :count]
    # Each run of `bits` bytes holds eight whole fields, and is widened to a 64-bit word.
    runs = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(len(data), -1, bits)
    words = np.pad(runs, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)
    return _fields(words, bits, 8)[:, :count]


def unpack_words(packed: Array, bits: int, count: int) -> Array:
    """Unpacks the first `count` fields of each row, where no field crosses from one 32-bit word into the next."""
    return _fields(np.ascontiguousarray(packed).view(np.uint32)[..., None], bits, 32 // bits)[:, :count]


def has_nan(values: Array) -> bool:
    """Looks for a NaN among one-byte floats, which the kernels would read as a number."""
    return values.dtype == E4M3 and bool((values.view(np.uint8) & 0x7F == 0x7F).any())


def _fields(words: Array, bits: int, count: int) -> Array:
    fields = np.empty((*words.shape[:2], count), np.uint8)
    for index in range(count):
        fields[..., index] = words[..., 0] >> (bits * index) & ((1 << bits) - 1)
    return fields.reshape(len(words), -1)


@functools.cache
def _byte_fields(bits: int) -> Array:
    """Gives a lookup table from a byte to its fields, which are the bytes of one wider integer."""
    return _fields(np.arange(256).reshape(-1, 1, 1), bits, 8 // bits).view(f"u{8 // bits}")[:, 0]
