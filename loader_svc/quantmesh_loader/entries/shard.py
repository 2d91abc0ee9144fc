"""Lays tensors out in a shard file, then packs them into it a band of rows at a time.

So a load needs little memory beyond its output. The kernels' package defines the packed layouts.
"""

import json
import math
import os
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from quantmesh_kernels.packing import WHOLE_ARRAYS, PackedWeight, stack_shapes
from quantmesh_kernels.panels import PANEL
from quantmesh_kernels.weight import Array, QuantWeight
from quantmesh_loader.checkpoint import Checkpoint, StoredArray, Tensor
from quantmesh_loader.entries import numa
from quantmesh_loader.load_options import Target
from quantmesh_loader.spec.tensors import tensor_specs
from quantmesh_protos.entry import ALIGNMENT, stage_ranks
from quantmesh_protos.v1.model_pb2 import Manifest, WeightSummary

_MAX_THREADS = 8
# A disk gets the data in pieces of this size, so that no wait for it is long without any progress to report.
_SYNC_BYTES = 64 << 20


@dataclass(frozen=True)
class Matrix:
    """A matrix, with the function that packs its rows."""

    tensor: Tensor
    pack: Callable[[QuantWeight], PackedWeight]


# A `Tensor` here becomes plain floats, and a `StoredArray` is copied as it is.
Contents = Mapping[str, Matrix | Tensor | StoredArray]


@dataclass(frozen=True)
class Plan:
    """What an entry is to hold."""

    # The manifest has no shards yet.
    manifest: Manifest
    ranks: Sequence[Contents]
    # This maps the names of small text files to their contents.
    files: Mapping[str, str]


def start_manifest(checkpoint: Checkpoint, target: Target, *more_notices: str) -> Manifest:
    """Fills in the parts of a manifest that do not depend on how the weights are packed."""
    notices = list(checkpoint.notices)
    # The native kernels for a CPU work in float32, whatever the model's type.
    rounds_weights = target.device == "cuda" or target.engine == "vllm"
    has_f16 = any(tensor.format == "F16" and len(tensor.shape) == 2 for tensor in checkpoint.tensors.values())
    if checkpoint.dtype == "bfloat16" and rounds_weights and has_f16:
        exact = "float32" if checkpoint.family.overflows_float16 else "float16"
        notices.append(f"The model runs in bfloat16, which rounds its F16 weights; --dtype {exact} keeps them exact")
    return Manifest(
        spec=checkpoint.spec,
        dtype=checkpoint.dtype,
        quantization=json.dumps(checkpoint.quantization.values),
        notices=[*notices, *more_notices],
        layers=_summarize_layers(checkpoint),
        parameters=sum(math.prod(spec.shape) for spec in tensor_specs(checkpoint.spec)),
        interleaved_rope=checkpoint.family.interleaved_rope(checkpoint.config),
        # The pipeline puts the digest of the files before this.
        version=f"+{checkpoint.calibration}" if checkpoint.calibration else "",
    )


def _summarize_layers(checkpoint: Checkpoint) -> list[WeightSummary.Layer]:
    """Lists the formats that each layer has in each role."""
    layers: dict[int | None, dict[str, set[str]]] = {}
    for spec in checkpoint.tensor_specs:
        if spec.name in checkpoint.matrices and spec.name in checkpoint.tensors:
            roles = layers.setdefault(spec.layer, {})
            roles.setdefault(spec.role, set()).add(checkpoint.tensors[spec.name].format)
    return [
        WeightSummary.Layer(
            name="" if layer is None else str(layer),
            formats={role: ", ".join(sorted(formats)) for role, formats in roles.items()},
        )
        for layer, roles in layers.items()
    ]


def plan_shards(manifest: Manifest, ranks: Sequence[Contents], stored_ranks: Collection[int] = ()) -> None:
    """Gives a manifest its shards. If only some ranks are stored, the stages of the others are not read at all."""
    manifest.shards.extend(Manifest.Shard() for _ in ranks)
    stored_ranks = stored_ranks or range(len(ranks))
    for rank in {other for stored in stored_ranks for other in stage_ranks(manifest, stored)}:
        manifest.shards[rank].CopyFrom(_plan_shard(f"rank-{rank}.bin" if rank in stored_ranks else "", ranks[rank]))


def _plan_shard(file: str, contents: Contents) -> Manifest.Shard:
    """Lays out a shard's file. Reads one row of each matrix, which shows its layout."""
    shard = Manifest.Shard(file=file, size=0 if contents else ALIGNMENT)
    for name, item in contents.items():
        planned = shard.tensors[name]
        shapes: dict[str, tuple[int, ...]]
        if isinstance(item, Matrix):
            sample = item.pack(item.tensor.sample())
            planned.layout, shapes = stack_shapes(sample, item.tensor.shape[0])
            dtypes = {key: array.dtype.name for key, array in sample.arrays.items()}
        else:
            shapes = {"values": item.shape}
            dtypes = {"values": "float32" if isinstance(item, Tensor) else item.dtype.name}
        for key, shape in shapes.items():
            planned.arrays[key].CopyFrom(Manifest.Array(offset=shard.size, dtype=dtypes[key], shape=shape))
            shard.size += _byte_size(planned.arrays[key])
            shard.size += -shard.size % ALIGNMENT
    return shard


def write_shard(
    descriptor: int,
    shard: Manifest.Shard,
    contents: Contents,
    report: Callable[[int], None],
    has_checksum: bool = False,
) -> None:
    """Fills a shard's file on several threads, and reports the number of bytes that are written."""
    checksums: dict[int, int] = {}

    def write(array: Array, offset: int) -> int:
        data = array.reshape(-1).view(np.uint8).data
        if has_checksum:
            checksums[offset] = zlib.crc32(data)
        done = 0
        while done < len(data):
            done += os.pwrite(descriptor, data[done:], offset + done)
        return done

    def write_whole(name: str, item: Tensor | StoredArray) -> int:
        values = item.read_floats() if isinstance(item, Tensor) else item.map()
        return write(values, shard.tensors[name].arrays["values"].offset)

    def write_band(name: str, item: Matrix, rows: range) -> int:
        planned = shard.tensors[name].arrays
        first_row = rows.start
        panels = math.ceil(item.tensor.shape[0] / PANEL)
        packed = item.pack(item.tensor.read(np.arange(rows.start, rows.stop)))
        written = 0
        for key, array in packed.arrays.items():
            # An array that is not divided by rows is the same in every band, and is written once.
            if first_row == 0 or key not in WHOLE_ARRAYS:
                panel_bytes = _byte_size(planned[key]) // panels
                written += write(array, planned[key].offset + panel_bytes * (first_row // PANEL))
        return written

    pool = ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))), initializer=numa.spread_pages)
    try:
        writes = []
        for name, item in contents.items():
            if isinstance(item, Matrix):
                writes += [pool.submit(write_band, name, item, rows) for rows in item.tensor.band_ranges()]
            else:
                writes.append(pool.submit(write_whole, name, item))
        done = 0
        synced = 0
        for pending in writes:
            done += pending.result()
            report(done)
            if done > synced + _SYNC_BYTES:
                os.fdatasync(descriptor)
                synced = done
        report(shard.size)
    finally:
        pool.shutdown(cancel_futures=True)
    if has_checksum:
        shard.checksum = zlib.crc32(json.dumps(sorted(checksums.items())).encode())


def _byte_size(array: Manifest.Array) -> int:
    return int(math.prod(array.shape)) * np.dtype(array.dtype).itemsize
