"""Decides how each family scales an image and cuts it into tiles. It needs only the image's size.

The arithmetic gives the sizes that transformers does, down to how it rounds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.vision_pb2 import Tile, Tiling

# This is a width and a height, in pixels.
Size = tuple[int, int]

_QWEN_MAX_ASPECT_RATIO = 200
_IDEFICS3_MAX_SIDE = 4096


@dataclass(frozen=True)
class Tiles:
    """An image's tiles: those of a grid, row after row, and then the whole image. Either may be missing."""

    grid: Sequence[Sequence[Tile]] = ()
    whole: Tile | None = None

    @property
    def in_order(self) -> list[Tile]:
        return [*(tile for row in self.grid for tile in row), *filter(None, [self.whole])]

    @property
    def tokens(self) -> int:
        return sum(tile.rows * tile.columns for tile in self.in_order)


def cut(tiling: Tiling, size: Size, max_tokens: int) -> Tiles:
    """With `max_tokens`, the image gets fewer tiles or a smaller one, where the family can have that."""
    return _CUTTERS[tiling.kind](tiling, size, max_tokens or math.inf)


def _tile(tiling: Tiling, scalings: Sequence[Size], size: Size, left: int = 0, top: int = 0) -> Tile:
    columns, rows = (side // tiling.token_side for side in size)
    sizes = [Tile.Size(width=width, height=height) for width, height in scalings]
    return Tile(scalings=sizes, left=left, top=top, rows=rows, columns=columns)


def _grid(tiling: Tiling, scalings: Sequence[Size]) -> list[list[Tile]]:
    side = tiling.tile_side
    width, height = scalings[-1]
    return [
        [_tile(tiling, scalings, (side, side), left, top) for left in range(0, width, side)]
        for top in range(0, height, side)
    ]


def _one_tile(tiling: Tiling, columns: int, rows: int, max_tokens: float) -> Tile:
    """Scales the whole image to so many tokens, or in proportion to fewer."""
    if columns * rows > max_tokens:
        factor = math.sqrt(max_tokens / (columns * rows))
        rows = max(1, min(int(rows * factor), int(max_tokens)))
        columns = max(1, min(int(columns * factor), int(max_tokens // rows)))
    size = (columns * tiling.token_side, rows * tiling.token_side)
    return _tile(tiling, [size], size)


def _with_long_side(size: Size, long_side: int, fit_short_side: Callable[[int], int]) -> Size:
    width, height = size
    aspect_ratio = width / height
    if width >= height:
        return long_side, max(1, fit_short_side(int(long_side / aspect_ratio)))
    return max(1, fit_short_side(int(long_side * aspect_ratio))), long_side


def _idefics3(tiling: Tiling, size: Size, max_tokens: float) -> Tiles:
    side = tiling.tile_side

    def whole_tiles(length: int) -> int:
        return math.ceil(length / side) * side

    long_side = tiling.longest_side
    while True:
        scaled = _with_long_side(size, long_side, lambda length: length + length % 2)
        if max(scaled) > _IDEFICS3_MAX_SIDE:
            scaled = _with_long_side(scaled, _IDEFICS3_MAX_SIDE, int)
        stretched = _with_long_side(scaled, whole_tiles(max(scaled)), whole_tiles)
        if tiling.max_tiles == 1 or max(stretched) <= side:
            return Tiles(whole=_tile(tiling, [scaled, (side, side)], (side, side)))
        overview = _tile(tiling, [scaled, stretched, (side, side)], (side, side))
        tiles = Tiles(_grid(tiling, [scaled, (whole_tiles(stretched[0]), whole_tiles(stretched[1]))]), overview)
        if tiles.tokens <= max_tokens:
            return tiles
        long_side = whole_tiles(long_side) - side


def _within_area(tiling: Tiling, size: Size, least_side: int, max_tokens: float) -> Tile:
    """Rounds the sides to whole tokens. An area that is then out of bounds is scaled to just inside them."""
    side = tiling.token_side
    max_pixels = min(tiling.max_pixels, max_tokens * side**2)
    min_pixels = min(tiling.min_pixels, max_pixels)
    counts = [max(least_side, round(length / side)) for length in size]
    if math.prod(counts) * side**2 > max_pixels:
        shrinking = math.sqrt(math.prod(size) / max_pixels)
        counts = [max(1, math.floor(length / shrinking / side)) for length in size]
    elif math.prod(counts) * side**2 < min_pixels:
        growth = math.sqrt(min_pixels / math.prod(size))
        counts = [math.ceil(length * growth / side) for length in size]
    return _one_tile(tiling, counts[0], counts[1], max_tokens)


def _qwen(tiling: Tiling, size: Size, max_tokens: float) -> Tiles:
    if max(size) / min(size) > _QWEN_MAX_ASPECT_RATIO:
        raise InvalidArgumentError(
            f"this model takes no image that is over {_QWEN_MAX_ASPECT_RATIO} times as long as wide"
        )
    return Tiles(whole=_within_area(tiling, size, 0, max_tokens))


def _gemma3(tiling: Tiling, size: Size, max_tokens: float) -> Tiles:
    tokens_per_side = tiling.tile_side // tiling.token_side
    return Tiles(whole=_one_tile(tiling, tokens_per_side, tokens_per_side, math.inf))


def _gemma4(tiling: Tiling, size: Size, max_tokens: float) -> Tiles:
    side = tiling.token_side
    budget = int(min(tiling.max_pixels // side**2, max_tokens))
    factor = math.sqrt(budget * side**2 / math.prod(size))
    columns, rows = (math.floor(factor * length / side) for length in size)
    if not (columns and rows):
        length = min(max(size) // min(size), budget)
        columns, rows = (length, 1) if size[0] > size[1] else (1, length)
    return Tiles(whole=_one_tile(tiling, columns, rows, budget))


def _pixtral(tiling: Tiling, size: Size, max_tokens: float) -> Tiles:
    shrinking = max(1, max(size) / tiling.longest_side)
    columns, rows = (max(1, math.ceil(math.floor(length / shrinking) / tiling.token_side)) for length in size)
    return Tiles(whole=_one_tile(tiling, columns, rows, max_tokens))


def _lfm2(tiling: Tiling, size: Size, max_tokens: float) -> Tiles:
    whole = _within_area(tiling, size, 1, max_tokens)
    # A side that rounds to no token still counts as half of one.
    rounded_tokens = math.prod(max(0.5, round(length / tiling.token_side)) for length in size)
    if rounded_tokens * tiling.token_side**2 <= tiling.max_pixels * tiling.tolerance:
        return Tiles(whole=whole)
    columns, rows = _nearest_grid(tiling, size)
    grid = _grid(tiling, [(columns * tiling.tile_side, rows * tiling.tile_side)])
    tiles = Tiles(grid, whole if tiling.has_overview else None)
    return tiles if columns * rows > 1 and tiles.tokens <= max_tokens else Tiles(whole=whole)


def _nearest_grid(tiling: Tiling, size: Size) -> tuple[int, int]:
    """Picks the columns and rows of the nearest aspect ratio. Of equals, the largest that is half filled wins."""
    counts = range(tiling.min_tiles, tiling.max_tiles + 1)
    grids = [(columns, count // columns) for count in counts for columns in range(1, count + 1) if count % columns == 0]
    distances = [abs(size[0] / size[1] - columns / rows) for columns, rows in grids]
    smallest, *larger = (grid for grid, distance in zip(grids, distances, strict=True) if distance == min(distances))
    half_filled = [grid for grid in larger if 2 * math.prod(size) > math.prod(grid) * tiling.tile_side**2]
    return [smallest, *half_filled][-1]


_CUTTERS: Mapping[int, Callable[[Tiling, Size, float], Tiles]] = {
    Tiling.IDEFICS3: _idefics3,
    Tiling.QWEN: _qwen,
    Tiling.GEMMA3: _gemma3,
    Tiling.GEMMA4: _gemma4,
    Tiling.PIXTRAL: _pixtral,
    Tiling.LFM2: _lfm2,
}
