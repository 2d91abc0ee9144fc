"""Says where a prompt's images lie among its tokens, and what that does to the positions that RoPE counts."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantmesh_protos.v1.vision_pb2 import Image

Positions = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class PlacedTile:
    """One tile of one of the prompt's images."""

    image: Image
    # This is its number among the image's tiles.
    index: int
    positions: Positions
    # Under M-RoPE, a tile advances RoPE only by its longer side. These are the lags before it and after it.
    lag_before: int
    lag_after: int

    @property
    def span(self) -> range:
        return range(self.positions[0], self.positions[-1] + 1)

    def rope_coordinates(self) -> Positions:
        """Gives the time, the row and the column that M-RoPE counts for each of its tokens."""
        tile = self.image.tiles[self.index]
        places = np.indices((1, tile.rows, tile.columns), np.int32).reshape(3, -1).T
        return places + np.int32(self.span.start - self.lag_before)


class PromptImages:
    """The images of one prompt."""

    def __init__(self, images: Sequence[Image] = ()) -> None:
        self.images = images
        self.tiles: list[PlacedTile] = []
        # These tiles have been cut out of their image, and wait for the tower.
        self.pixels: dict[PlacedTile, NDArray[np.uint8]] = {}
        lag = 0
        for image in images:
            ends = np.cumsum([tile.rows * tile.columns for tile in image.tiles])
            for index, positions in enumerate(np.split(np.array(image.positions, np.int32), ends[:-1])):
                longer_side = max(image.tiles[index].rows, image.tiles[index].columns)
                self.tiles.append(PlacedTile(image, index, positions, lag, lag + len(positions) - longer_side))
                lag = self.tiles[-1].lag_after
        self._starts = [tile.span.start for tile in self.tiles]
        self._stops = np.array([tile.span.stop for tile in self.tiles], np.int32)
        self._lags = np.array([0, *(tile.lag_after for tile in self.tiles)], np.int32)

    def tiles_between(self, start: int, stop: int) -> list[PlacedTile]:
        """Lists the tiles that reach into those positions."""
        if not self.tiles:
            return []
        return self.tiles[int(self._stops.searchsorted(start, "right")) : bisect.bisect_left(self._starts, stop)]

    def span_around(self, stop: int) -> range | None:
        """Gives the positions of the tile that a chunk would cut if it ended there."""
        return next((tile.span for tile in self.tiles_between(stop, stop)), None)

    def rope_lags(self, start: int, stop: int) -> Positions:
        """Says for each of those positions by how much M-RoPE lags behind it, if it is text."""
        return self._lags[self._stops.searchsorted(np.arange(start, stop), "right")]
