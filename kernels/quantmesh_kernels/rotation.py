"""Rotates the columns of a matrix in blocks, by a Hadamard transform. `csrc/math/rotation.h` rotates the inputs.

A few of a model's activations are hundreds of times larger than the rest, and ruin the rounding of all that share their
scale. A rotation spreads each of them evenly over its block, so one scale for 256 activations is then more exact than
one for every 32 was. Rotating a matrix's columns and its input alike leaves their product as it is.
The weights gain too, since their values come nearer to a normal distribution, and error feedback finds the columns more
alike in importance.

A block of n columns is multiplied by `S H S / sqrt(n)`. H is Sylvester's Hadamard matrix, and S is a diagonal of signs
from the Rudin-Shapiro sequence. Without S, an input that is mostly positive would pile up in the first column. The
product is symmetric and orthogonal, so the rotation is its own inverse.
"""

import math

import numpy as np
from numpy.typing import NDArray

# The kernels take blocks of these sizes.
BLOCK_SIZES = (256, 128, 64)

_SIGNS = np.array([(-1) ** (index & index >> 1).bit_count() for index in range(max(BLOCK_SIZES))], np.float32)
# This many values are rotated at a time, so that the temporaries stay in the cache.
_PIECE_VALUES = 1 << 16


def rotate(matrix: NDArray[np.float32], block_size: int) -> NDArray[np.float32]:
    """Rotates each row in blocks, or not at all if their size is 0.

    It calls no BLAS routine, so it gives the same bits on every processor.
    """
    if not block_size:
        return matrix
    blocks = matrix.reshape(-1, block_size)
    rotated = np.empty_like(blocks)
    signs = _SIGNS[:block_size, None]
    factors = signs / np.float32(math.sqrt(block_size))
    blocks_per_piece = _PIECE_VALUES // block_size
    for start in range(0, len(blocks), blocks_per_piece):
        piece = slice(start, start + blocks_per_piece)
        # The layout is [column, block], so that each stage adds whole vectors.
        values = np.multiply(blocks[piece].T, factors, order="C")
        rotated[piece] = (_hadamard_transform(values) * signs).T
    return rotated.reshape(matrix.shape)


def _hadamard_transform(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Multiplies H by a matrix, which it overwrites."""
    spare = np.empty_like(values)
    runs = len(values) // 2
    while runs:
        pairs = values.reshape(runs, 2, -1)
        results = spare.reshape(runs, 2, -1)
        np.add(pairs[:, 0], pairs[:, 1], out=results[:, 0])
        np.subtract(pairs[:, 0], pairs[:, 1], out=results[:, 1])
        values, spare = spare, values
        runs //= 2
    return values
