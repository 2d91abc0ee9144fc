"""The host's part of a vision tower: it cuts an image into patches, gives each its place, and joins the results."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image as pillow

from quantmesh_infer.model.tower import PATCH_POSITIONS, PATCH_ROPE
from quantmesh_kernels.ops import Floats
from quantmesh_protos import image_files
from quantmesh_protos.entry import VISION_PREFIX
from quantmesh_protos.v1.vision_pb2 import Image, VisionSpec

# The axes are the row, the column and the colour.
Pixels = NDArray[np.uint8]


def cut_tiles(spec: VisionSpec, image: Image) -> list[Pixels]:
    original = image_files.read_rgb(image.file)

    @functools.cache
    def scaled(*sizes: tuple[int, int]) -> pillow.Image:
        return scaled(*sizes[:-1]).resize(sizes[-1], spec.resample) if sizes else original

    side = spec.tiling.token_side
    tiles = []
    for tile in image.tiles:
        box = (tile.left, tile.top, tile.left + tile.columns * side, tile.top + tile.rows * side)
        tiles.append(np.asarray(scaled(*((size.width, size.height) for size in tile.scalings)).crop(box)))
    # The function refers to itself, so its images would otherwise wait for the garbage collector.
    scaled.cache_clear()
    original.close()
    return tiles


def to_patches(spec: VisionSpec, pixels: Pixels) -> Floats:
    """Gives a row of normalized values for each patch."""
    side = spec.patch_side
    rows, columns = (length // side for length in pixels.shape[:2])
    by_patch = pixels.reshape(rows, side, columns, 3 * side).swapaxes(1, 2).reshape(rows * columns, -1)
    scales, offsets = (
        np.tile(np.array(values, np.float32), side**2) for values in (spec.pixel_scales, spec.pixel_offsets)
    )
    patches: Floats = by_patch * scales + offsets
    return patches


def place_inputs(spec: VisionSpec, vectors: Mapping[str, Floats], rows: int, columns: int) -> dict[str, Floats]:
    """Gives the inputs that say where each patch lies in a grid of that size."""
    inputs = {}
    for step in spec.stem:
        if step.HasField("positions"):
            inputs[PATCH_POSITIONS] = _embed_positions(
                step.positions, vectors[VISION_PREFIX + step.name], rows, columns
            )
    if spec.blocks.row_frequencies:
        row, column = np.indices((rows, columns), np.float32).reshape(2, -1, 1)
        frequencies = np.array([spec.blocks.row_frequencies, spec.blocks.column_frequencies], np.float32)
        inputs[PATCH_ROPE] = rope_table(row * frequencies[0] + column * frequencies[1])
    return inputs


def rope_table(angles: Floats) -> Floats:
    # In float64, the result is the same whatever instructions NumPy uses.
    exact = angles.astype(np.float64)
    return np.concatenate([np.cos(exact), np.sin(exact)], axis=1).astype(np.float32)


def _embed_positions(spec: VisionSpec.Positions, table: Floats, rows: int, columns: int) -> Floats:
    if spec.kind == VisionSpec.Positions.BY_AXIS:
        grid: Floats = table[spec.side : spec.side + rows, None] + table[None, :columns]
        return grid.reshape(rows * columns, -1)
    if rows == columns == spec.side:
        return table
    is_aligned = spec.kind == VisionSpec.Positions.ALIGNED_GRID
    by_row = _resize_first_axis(table.reshape(spec.side, spec.side, -1), rows, is_aligned)
    return _resize_first_axis(by_row.swapaxes(0, 1), columns, is_aligned).swapaxes(0, 1).reshape(rows * columns, -1)


def _resize_first_axis(values: Floats, size: int, is_aligned: bool) -> Floats:
    """Interpolates linearly. Unless the ends are aligned, shrinking widens the filter, as antialiasing does."""
    count = len(values)
    if is_aligned:
        centres = np.linspace(0, count - 1, size)
        reach = 1.0
    else:
        centres = (np.arange(size) + 0.5) * count / size - 0.5
        reach = max(1.0, count / size)
    weights = np.maximum(0, 1 - np.abs(np.arange(count) - centres[:, None]) / reach)
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    # A matrix product would wake the threads of BLAS, which then spin on the cores that the tower needs.
    return np.stack([sum(row[index] * values[index] for index in np.flatnonzero(row)) for row in weights])


def join_patches(spec: VisionSpec, vectors: Mapping[str, Floats], values: Floats, tokens: Sequence[int]) -> Floats:
    """Makes one row of each square of patches. `tokens` has the rows and the columns of those squares."""
    rows, columns = tokens
    squares = values.reshape(rows, spec.merge, columns, spec.merge, -1).swapaxes(1, 2)
    squares = squares.reshape(rows * columns, spec.merge**2, -1)
    if spec.join == VisionSpec.AVERAGE:
        joined: Floats = squares.mean(axis=1)
    else:
        joined = (squares.swapaxes(1, 2) if spec.join == VisionSpec.BY_CHANNEL else squares).reshape(len(squares), -1)
    if spec.HasField("join_scale"):
        joined = joined * np.float32(spec.join_scale)
    if spec.standardizes:
        joined = (joined - vectors[f"{VISION_PREFIX}shift"]) * vectors[f"{VISION_PREFIX}scale"]
    return joined
