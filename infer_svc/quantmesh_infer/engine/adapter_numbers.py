"""Gives each of a model's adapters the number by which batches name it, and the salt of its prefixes."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_protos.errors import NotFoundError

UNLOADED = "the request's adapter was unloaded"


class AdapterNumbers:
    """No number is used twice. The number 0 stands for no adapter."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._numbers: dict[str, int] = {}
        self._versions: dict[str, str] = {}
        self._unused_numbers = itertools.count(1)

    def find(self, adapter: str) -> int:
        if adapter and adapter not in self._numbers:
            raise NotFoundError(UNLOADED)
        return self._numbers.get(adapter, 0)

    def salt(self, group: RequestGroup) -> bytes:
        """Adds the adapter to a request's salt. It counts by its content, since its id holds only in one process."""
        if not group.adapter:
            return group.salt
        # UTF-8 never has the byte 0xff, so no cache_salt can pass for an adapter.
        return group.salt + b"\xff" + self._versions.get(group.adapter, group.adapter).encode()

    def replace(self, paths: Mapping[str, Sequence[str]], end_others: Callable[[Collection[int]], None]) -> None:
        """Has every rank hold exactly these adapters. First, `end_others` is given the numbers that stay in use."""
        kept = {adapter: number for adapter, number in self._numbers.items() if adapter in paths}
        numbers = {adapter: kept.get(adapter) or next(self._unused_numbers) for adapter in paths}
        # The new adapters become usable only once every rank has loaded them.
        self._numbers = kept
        end_others({0, *kept.values()})
        self._runner.set_adapters({number: paths[adapter] for adapter, number in numbers.items()})
        self._numbers = numbers
        self._versions = {adapter: self._runner.adapter_version(number) for adapter, number in numbers.items()}
