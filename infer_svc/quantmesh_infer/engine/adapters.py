"""Keeps one rank's LoRA adapters mapped, and known to its step.

A recorded step looks adapters up each time it runs, so they come and go without a new recording.
"""

import contextlib
import weakref
from collections.abc import Mapping
from pathlib import Path

from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels.ops import AdaptableStep
from quantmesh_protos.entry import Entry


class Adapters:
    """The adapters of one rank, by number. Every rank makes the same changes, so the numbers agree on all."""

    def __init__(self, step: AdaptableStep, rank: int) -> None:
        self._step = step
        self._rank = rank
        self._entries: dict[int, Entry] = {}
        weakref.finalize(self, _close_entries, self._entries)

    def version(self, number: int) -> str:
        """Gives the digest of an adapter's files."""
        return self._entries[number].manifest.version

    def keep_only(self, paths: Mapping[int, str]) -> None:
        """Takes each wanted adapter's entry, by number. One that has left the store is a `NotFoundError`."""
        for number in self._entries.keys() - paths.keys():
            self._step.remove_adapter(number)
            self._entries.pop(number).close()
        for number in paths.keys() - self._entries.keys():
            with contextlib.ExitStack() as on_failure:
                entry = on_failure.enter_context(Entry(Path(paths[number])))
                self._step.add_adapter(number, map_shard(entry, self._rank).vectors)
                self._entries[number] = entry
                on_failure.pop_all()


def _close_entries(entries: Mapping[int, Entry]) -> None:
    for entry in entries.values():
        entry.close()
