"""Adds to a step's batch what its images change: embeddings, RoPE's positions, and two-way spans."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from quantmesh_infer.engine.prompt_images import Positions
from quantmesh_infer.engine.request import Chunk
from quantmesh_infer.model import patches
from quantmesh_infer.model.tower import IMAGE_ROPE
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.ops import Floats
from quantmesh_protos.v1.model_pb2 import ModelSpec


def with_images(batch: Batch, chunks: Sequence[Chunk], spec: ModelSpec) -> Batch:
    """Each request must have the `features` of the tiles that its chunk reaches into."""
    vision = spec.vision
    image_rows = np.full(len(batch["tokens"]), -1, np.int32)
    rope_offsets = np.zeros_like(image_rows)
    span_ends = np.zeros_like(image_rows)
    overlays: dict[str, list[Floats]] = defaultdict(list)
    first_row = 0
    for (request, start, stop, _, _), length in zip(chunks, batch["lengths"].tolist(), strict=True):
        if vision.rope_axes and request.images.tiles:
            rope_offsets[first_row : first_row + length] = -request.images.rope_lags(start, start + length)
        for tile, features in request.features.items():
            first, end = tile.positions.searchsorted([start, stop])
            rows = tile.positions[first:end] + (first_row - start)
            image_rows[rows] = image_rows.max() + 1 + np.arange(len(rows))
            span_ends[rows] = tile.span.stop
            for name, values in features.items():
                overlays[name].append(values[first:end])
            if vision.rope_axes:
                overlays[IMAGE_ROPE].append(_rope_table(spec, tile.rope_coordinates()[first:end]))
        first_row += length

    arrays = dict(batch)
    if rope_offsets.any():
        arrays["rope_offsets"] = rope_offsets
    if image_rows.max() >= 0:
        arrays["tokens"] = np.where(image_rows >= 0, np.int32(vision.stand_in_token), batch["tokens"])
        arrays["image_rows"] = image_rows
        arrays |= {name: np.concatenate(parts).ravel() for name, parts in overlays.items()}
        if vision.two_way:
            arrays["span_ends"] = span_ends
    return arrays


def _rope_table(spec: ModelSpec, coordinates: Positions) -> Floats:
    rope = spec.ropes[0]
    counted = coordinates[:, spec.vision.rope_axes[:]].astype(np.float32)
    return patches.rope_table(counted * np.array(rope.frequencies, np.float32)) * np.float32(rope.magnitude)
