"""Turns a batch into the arrays that the kernels read, in one buffer that one copy takes to the device."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from quantmesh_kernels.batch import Batch, token_positions
from quantmesh_kernels.ops import PAGE
from quantmesh_kernels.weight import Array


class Inputs(NamedTuple):
    """A batch on the device. Its arrays are int32, and those of `Ops.input` hold the bits of floats.

    tokens, positions   [token]
    selected            [row]
    slots.G             [token]    where it goes in cache group G: 16 * page + position within the page
    runs.G              [run, 4]   its first row, its tokens, its first position in its table, and where that begins
    states              [segment, 4]   its first row, its length, and its state's source and slot
    pages                          the page tables of all groups
    """

    arrays: Mapping[str, Tensor]
    run_tokens: int  # the most in a run


class Shape(NamedTuple):
    """Batches of one shape launch the same kernels on the same addresses."""

    sizes: tuple[tuple[str, int], ...]  # of the arrays before "pages", which is last since its length varies
    run_tokens: int

    def view(self, words: Tensor) -> Inputs:
        arrays, start = {}, 0
        for name, size in self.sizes:
            arrays[name] = words[start : start + size]
            start += _padded(size)
        return Inputs(arrays | {"pages": words[start:]}, self.run_tokens)


def pad_decoding(batch: Batch, size: int, groups: Collection[int], spare_page: int, spare_slot: int) -> Batch:
    """Fills a batch of one token for each sequence up to `size` tokens. The new ones write to a spare page and slot."""
    count = len(batch["tokens"])
    fills = {"lengths": 1, "state_sources": -1, "state_slots": spare_slot}
    for group in groups:
        fills |= {f"pages.{group}": spare_page, f"page_counts.{group}": 1}
    padded = {}
    for name, array in batch.items():
        if name == "selected":
            extra = size - len(array)
        else:
            extra = (size - count) * (1 if name in fills else len(array) // count)
        padded[name] = np.concatenate([array, np.full(extra, fills.get(name, 0), array.dtype)])
    return padded


def encode(batch: Batch, groups: Collection[int], inputs: Collection[str], run_tokens: int) -> tuple[Shape, Array]:
    """Makes the buffer for a program that uses these cache groups and inputs."""
    lengths, positions = batch["lengths"], token_positions(batch)
    if len(lengths) == len(positions):
        run_tokens = 1
    segment = np.repeat(np.arange(len(lengths)), lengths)  # of each token
    within = positions - batch["positions"][segment]
    rows = np.flatnonzero(within % run_tokens == 0)  # the first of each run
    run_lengths = np.minimum(run_tokens, lengths[segment[rows]] - within[rows])

    arrays = {"tokens": batch["tokens"], "positions": positions, "selected": batch["selected"]}
    arrays |= {name: batch[name].view(np.int32) for name in inputs}
    if "state_slots" in batch:
        columns = [np.cumsum(lengths) - lengths, lengths, batch["state_sources"], batch["state_slots"]]
        arrays["states"] = np.stack(columns, 1).ravel()
    pages: NDArray[np.int32] = np.empty(0, np.int32)
    for group in groups:
        counts = batch[f"page_counts.{group}"]
        table_starts = (len(pages) + np.cumsum(counts) - counts)[segment]
        pages = np.concatenate([pages, batch[f"pages.{group}"]])
        in_table = positions - PAGE * batch[f"skipped_pages.{group}"][segment]
        arrays[f"slots.{group}"] = pages[table_starts + in_table // PAGE] * PAGE + in_table % PAGE
        arrays[f"runs.{group}"] = np.stack([rows, run_lengths, in_table[rows], table_starts[rows]], 1).ravel()

    shape = Shape(tuple((name, len(array)) for name, array in arrays.items()), run_tokens)
    words = np.zeros(sum(_padded(len(array)) for array in (*arrays.values(), pages)), np.int32)
    start = 0
    for array in (*arrays.values(), pages):
        words[start : start + len(array)] = array
        start += _padded(len(array))
    return shape, words


def _padded(size: int) -> int:
    """Each array begins on 16 bytes, since Triton compiles a kernel anew for each alignment of its arguments."""
    return size + -size % 4
