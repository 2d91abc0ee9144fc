"""Turns a batch into the arrays that the kernels read, in one buffer that one copy takes to the device.

A small batch is padded to one of a few sizes, so that it can replay a CUDA graph. The added tokens belong to no
sequence: they store nothing, and their results are never read.
"""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from quantmesh_kernels.batch import Batch, rope_positions, token_checkpoints, token_positions, token_totals
from quantmesh_kernels.ops import PAGE, KvCache, StateCache
from quantmesh_kernels.weight import Array

PADDED_SIZES = (0, 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
RUN_FIELDS = 5
SHORT_RUN_TOKENS = 16  # If no segment is longer, each is one run.
ADAPTER_RUN_TOKENS = 16
# Splitting a context costs a further launch, which pays beyond these lengths.
_DEEP_FOR_SHORT_RUNS = 128
_DEEP_FOR_LONG_RUNS = 2048
_RUN_LENGTHS = (1, 4, SHORT_RUN_TOKENS, 128)


class Inputs(NamedTuple):
    """A batch on the device. Its arrays are int32, and those of `Ops.input` hold the bits of floats.

    tokens, positions   [token]
    rope_positions      [token]        only if they differ from the positions
    image_rows          [token]        one more than its row in the overlays, or 0; only if any token has one
    totals              [token]        the length of its sequence; only if the program reads that
    selected            [row]
    runs.G              [run, 5]       its first row, its tokens, its first position and its segment's end within its
                                       page table in cache group G, and where that table begins; a program that sees
                                       spans gets the end of the run's span, or 0, in place of the segment's
    states              [segment, 4]   its first row, its length, and its state's source and slot
    checkpoints         [token]        a further slot for the state after it, or -1; only with `states`
    adapters            [run, 3]       its first row, its tokens, and its adapter's slot; only if any has an adapter
    selected_adapters   [run, 3]       the same for the selected rows
    pages                              the page tables of all groups
    """

    arrays: Mapping[str, Tensor]
    run_tokens: int  # The most in a run.
    selects_all: bool
    is_deep: bool  # Whether any context is long enough to be worth splitting.


class Shape(NamedTuple):
    """Batches of one shape launch the same kernels on the same addresses."""

    sizes: tuple[tuple[str, int], ...]  # Of the arrays before "pages", which is last since its length varies.
    run_tokens: int
    selects_all: bool
    is_deep: bool

    def view(self, words: Tensor) -> Inputs:
        arrays = {}
        start = 0
        for name, size in self.sizes:
            arrays[name] = words[start : start + size]
            start += _aligned(size)
        return Inputs(arrays | {"pages": words[start:]}, self.run_tokens, self.selects_all, self.is_deep)


@dataclass
class Needs:
    """What a program reads of a batch, and what it keeps between batches."""

    cache_groups: list[int] = field(default_factory=list)
    inputs: dict[str, int] = field(default_factory=dict)  # With their widths.
    overlays: list[str] = field(default_factory=list)
    totals: bool = False
    spans: bool = False
    caches: list[KvCache] = field(default_factory=list)
    states: list[StateCache] = field(default_factory=list)


def encode(batch: Batch, needs: Needs, spare_slot: int, adapter_slots: Mapping[int, int]) -> tuple[Shape, Array]:
    """Makes the buffer. The states of the segments that are added as padding go to `spare_slot`."""
    lengths = batch["lengths"]
    count = len(batch["tokens"])
    first_rows = np.cumsum(lengths) - lengths
    selected = batch["selected"]
    arrays = {"tokens": batch["tokens"], "positions": token_positions(batch), "selected": selected}
    arrays |= {name: batch[name].view(np.int32).reshape(count, -1) for name in needs.inputs}
    if needs.totals:
        arrays["totals"] = token_totals(batch)
    if "rope_offsets" in batch:
        arrays["rope_positions"] = rope_positions(batch)
    if "image_rows" in batch:
        arrays["image_rows"] = batch["image_rows"] + 1
        arrays |= {name: batch[name].view(np.int32).reshape(arrays["image_rows"].max(), -1) for name in needs.overlays}

    run_tokens = _RUN_LENGTHS[bisect.bisect_left(_RUN_LENGTHS[:-1], lengths.max())]
    segments, offsets, run_lengths = _cut(lengths, run_tokens)
    ends = np.zeros(len(segments), np.int32) if needs.spans else (batch["positions"] + lengths)[segments]
    if needs.spans and "span_ends" in batch:
        # A short run would be taken for a whole segment.
        run_tokens = _RUN_LENGTHS[-1]
        segments, offsets, run_lengths = _cut_at_spans(lengths, batch["span_ends"], run_tokens)
        ends = batch["span_ends"][first_rows[segments] + offsets]
    tables: list[Array] = [np.empty(0, np.int32)]
    for group in needs.cache_groups:
        page_counts = batch[f"page_counts.{group}"]
        table_starts = sum(map(len, tables)) + np.cumsum(page_counts) - page_counts
        tables.append(batch[f"pages.{group}"])
        skipped = PAGE * batch[f"skipped_pages.{group}"][segments]
        columns = [
            first_rows[segments] + offsets,
            run_lengths,
            batch["positions"][segments] + offsets - skipped,
            np.maximum(0, ends - skipped),
            table_starts[segments],
        ]
        arrays[f"runs.{group}"] = np.stack(columns, 1)

    if "state_slots" in batch:
        states = np.tile([0, 0, -1, spare_slot], (_padded(len(lengths)), 1))
        states[: len(lengths)] = np.stack([first_rows, lengths, batch["state_sources"], batch["state_slots"]], 1)
        arrays["states"] = states
        arrays["checkpoints"] = token_checkpoints(batch)
    if "adapters" in batch:
        slots = np.array([adapter_slots[number] for number in batch["adapters"].tolist()])
        arrays["adapters"] = _adapter_runs(lengths, slots)
        owners = np.repeat(np.arange(len(lengths)), lengths)[selected]
        changes = np.flatnonzero(np.diff(owners, prepend=-1))
        arrays["selected_adapters"] = _adapter_runs(np.diff(changes, append=len(owners)), slots[owners[changes]])

    sizes = tuple((name, _padded(len(array)) * array[:1].size) for name, array in arrays.items())
    words = np.zeros(sum(_aligned(size) for _, size in sizes) + sum(map(len, tables)) + 1, np.int32)
    start = 0
    for (_, size), array in zip(sizes, arrays.values(), strict=True):
        words[start : start + array.size] = array.ravel()
        start += _aligned(size)
    words[start:-1] = np.concatenate(tables)
    selects_all = len(selected) == count and bool((selected == np.arange(count)).all())
    longest = int((batch["positions"] + lengths).max())
    is_deep = longest > (_DEEP_FOR_SHORT_RUNS if run_tokens <= SHORT_RUN_TOKENS else _DEEP_FOR_LONG_RUNS)
    return Shape(sizes, run_tokens, selects_all, is_deep), words


def _cut(lengths: Array, most: int) -> tuple[Array, Array, Array]:
    """Cuts segments into runs. Gives each run's segment, its offset within that, and its length."""
    counts = -(-lengths // most)
    segments = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(segments)) - (np.cumsum(counts) - counts)[segments]) * most
    return segments, offsets, np.minimum(most, lengths[segments] - offsets)


def _cut_at_spans(lengths: Array, span_ends: Array, most: int) -> tuple[Array, Array, Array]:
    """Does what `_cut` does, but no run lies partly in a span."""
    first_rows = np.cumsum(lengths) - lengths
    starts = np.union1d(first_rows, np.flatnonzero(np.diff(span_ends)) + 1)
    pieces, offsets, run_lengths = _cut(np.diff(starts, append=len(span_ends)), most)
    rows = starts[pieces] + offsets
    segments = np.searchsorted(first_rows, rows, side="right") - 1
    return segments, rows - first_rows[segments], run_lengths


def _adapter_runs(lengths: Array, slots: Array) -> Array:
    segments, offsets, run_lengths = _cut(lengths, ADAPTER_RUN_TOKENS)
    return np.stack([(np.cumsum(lengths) - lengths)[segments] + offsets, run_lengths, slots[segments]], 1)


def _padded(count: int) -> int:
    return count if count > PADDED_SIZES[-1] else PADDED_SIZES[bisect.bisect_left(PADDED_SIZES, count)]


def _aligned(size: int) -> int:
    """Each array begins on 16 bytes, since Triton compiles a kernel anew for each alignment of its arguments."""
    return size + -size % 4
