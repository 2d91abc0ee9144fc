"""Every packed array holds whole *panels* of 64 rows, one after the other."""

import numpy as np

from quantmesh_kernels.weight import Array

PANEL = 64


def pad(matrix: Array, column_multiple: int = 1) -> Array:
    rows, columns = matrix.shape
    if not (rows % PANEL or columns % column_multiple):
        return np.ascontiguousarray(matrix)
    padded = np.zeros((rows + -rows % PANEL, columns + -columns % column_multiple), matrix.dtype)
    padded[:rows, :columns] = matrix
    return padded


def interleave(matrix: Array, rows: int) -> Array:
    """`[out, n]` to `[out / rows, n, rows]`."""
    plain = pad(matrix).view(f"u{matrix.itemsize}")  # NumPy copies its own types several times faster
    return np.ascontiguousarray(plain.reshape(-1, rows, matrix.shape[1]).swapaxes(1, 2)).view(matrix.dtype)


def separate(interleaved: Array) -> Array:
    return interleaved.swapaxes(1, 2).reshape(-1, interleaved.shape[1])
