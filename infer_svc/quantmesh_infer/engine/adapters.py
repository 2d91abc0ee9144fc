"""Keeps one rank's adapters mapped, and known to its step."""

import contextlib
import weakref
from collections.abc import Mapping
from pathlib import Path

from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels.ops import AdaptableStep
from quantmesh_protos.entry import Entry


class Adapters:
    """Every rank makes the same changes, so an adapter has the same number on all."""

    def __init__(self, step: AdaptableStep, rank: int) -> None:
        self._step, self._rank = step, rank
        self._entries: dict[int, Entry] = {}
        weakref.finalize(self, _close, self._entries)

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


def _close(entries: Mapping[int, Entry]) -> None:
    for entry in entries.values():
        entry.close()
