"""Runs the vision tower on rank 0, a tile at a time, and keeps the results of the latest tiles.

A tile is encoded only when a step is about to compute one of its tokens, so one whose tokens come from the prefix cache
never is. The tower is compiled when the first tile comes, and again for a larger one.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping

from quantmesh_infer.engine.cache.layout import pages_needed
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.prompt_images import PlacedTile, PromptImages
from quantmesh_infer.model import patches
from quantmesh_infer.model.tower import PATCHES, Tower
from quantmesh_kernels.batch import PageTable, Segment, make_batch
from quantmesh_kernels.ops import PAGE, Floats, Step
from quantmesh_protos.errors import InvalidArgumentError

# A tile's result has an array for each projector, with a row for each token.
Features = Mapping[str, Floats]

_KEPT_BYTES = 256 << 20


class ImageEncoder:
    def __init__(self, runner: ModelRunner) -> None:
        self.encoded_tiles = 0
        self._runner = runner
        self._spec = runner.shard.manifest.spec.vision
        # The steps have room for this many tokens, and for their patches.
        self._capacity = 0
        self._steps: list[Step] = []
        # The least recently used tile comes first.
        self._kept: OrderedDict[tuple[bytes, bytes, int], Features] = OrderedDict()
        self._kept_bytes = 0

    def check(self, images: PromptImages, length: int) -> None:
        """Refuses a prompt of that length if the model could never run its images."""
        if images.tiles and not self._spec.HasField("tiling"):
            raise InvalidArgumentError("this model takes no images")
        if images.tiles and self._spec.two_way:
            # A sliding window keeps all of a step's pages until it is committed.
            longest = max(len(tile.span) for tile in images.tiles)
            windows = [window and window + longest for window in self._runner.windows]
            if pages_needed(windows, length) > self._runner.pages:
                raise InvalidArgumentError("the KV cache has no room for so long a prompt with images; shorten it")

    def features(self, prompt: PromptImages, tile: PlacedTile, salt: bytes) -> Features:
        """Gives a tile's result. Requests share one only if they have the same salt, as they do a prefix."""
        key = (salt, tile.image.digest, tile.index)
        if key in self._kept:
            self._kept.move_to_end(key)
            prompt.pixels.pop(tile, None)
            return self._kept[key]
        if tile not in prompt.pixels:
            siblings = (other for other in prompt.tiles if other.image is tile.image)
            cut = zip(siblings, patches.cut_tiles(self._spec, tile.image), strict=True)
            prompt.pixels = {other: pixels for other, pixels in cut if other.index >= tile.index}
        features = self._encode(prompt.pixels.pop(tile))
        self._kept[key] = features
        self._kept_bytes += _size(features)
        while self._kept_bytes > _KEPT_BYTES:
            self._kept_bytes -= _size(self._kept.popitem(last=False)[1])
        return features

    def _encode(self, pixels: patches.Pixels) -> Features:
        spec = self._spec
        vectors = self._runner.shard.vectors
        rows, columns = (side // spec.tiling.token_side for side in pixels.shape[:2])
        read_patches, project = self._steps_for(rows * columns)
        inputs = patches.place_inputs(spec, vectors, rows * spec.merge, columns * spec.merge)
        by_patch = _run(read_patches, {PATCHES: patches.to_patches(spec, pixels), **inputs}, bool(spec.blocks.count))
        joined = {
            name: patches.join_patches(spec, vectors, values, (rows, columns)) for name, values in by_patch.items()
        }
        self.encoded_tiles += 1
        return _run(project, joined, attends=False)

    def _steps_for(self, tokens: int) -> list[Step]:
        if tokens > self._capacity:
            # The old steps go first, and may be gone for good if the new ones find no room.
            self._capacity = 0
            self._steps = []
            capacity = 1 << (tokens - 1).bit_length()
            tower = Tower(self._spec, self._runner.shard)
            rows = [capacity * self._spec.merge**2, capacity]
            self._steps = self._runner.compile_tower(list(zip([tower.read_patches, tower.project], rows, strict=True)))
            self._capacity = capacity
        return self._steps


def _run(step: Step, inputs: Mapping[str, Floats], attends: bool) -> Features:
    rows = len(next(iter(inputs.values())))
    tables = [PageTable(range(math.ceil(rows / PAGE)))] if attends else []
    batch = make_batch([0] * rows, [Segment(0, rows, tables)], [])
    return step(batch | {name: values.ravel() for name, values in inputs.items()})


def _size(features: Features) -> int:
    return sum(values.nbytes for values in features.values())
