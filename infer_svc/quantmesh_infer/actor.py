"""The Ray actor that holds a worker. Ray starts and watches it; no token passes through Ray."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from quantmesh_infer.engine import Engine
from quantmesh_infer.worker import serve_worker
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions


@dataclass(frozen=True)
class Started:
    address: str
    pid: int
    vocab_size: int
    max_model_len: int
    instruction_set: str
    threads: int
    notice: str


class WorkerActor:
    async def start(self, path: str, options: ModelOptions) -> Started | QuantmeshError:
        """An error is returned: Ray would wrap a raised one in a traceback."""
        self._held = contextlib.AsyncExitStack()  # until the process ends
        try:
            engine = Engine(self._held.enter_context(Entry(Path(path))), options)
        except QuantmeshError as error:
            return error
        address, self._driving = await self._held.enter_async_context(serve_worker(engine))
        return Started(
            address,
            os.getpid(),
            engine.vocab_size,
            engine.max_model_len,
            engine.instruction_set,
            engine.threads,
            engine.notice,
        )

    async def watch(self) -> None:
        """Fails when the engine or its process does."""
        await self._driving
