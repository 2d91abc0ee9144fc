"""Runs a batch from its input to its output, on a running mesh or on one that it starts for itself."""

import asyncio
import contextlib
import logging
import secrets
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from quantmesh.batch.lines import read_lines
from quantmesh.batch.results import ResultFile
from quantmesh.batch.sender import send_all
from quantmesh.batch.worklist import Worklist
from quantmesh_protos.options import DeployOptions, MeshOptions, StoreOptions
from quantmesh_protos.runtime import tasks

# Without a terminal, a line of progress is printed at this interval.
_PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class RunningMesh:
    url: str
    api_key: str | None


@dataclass(frozen=True)
class PrivateMesh:
    model: DeployOptions
    store: StoreOptions


@dataclass(frozen=True)
class Summary:
    lines: int
    # This many had their results from an earlier run.
    earlier: int
    errors: int


async def run_batch(source: Path, output: Path, mesh: RunningMesh | PrivateMesh, priority: int, window: int) -> Summary:
    with contextlib.closing(Worklist()) as worklist:
        worklist.fill(read_lines(source, priority), str(source))
        with contextlib.closing(ResultFile(output)) as results:
            results.resume(worklist.strike)
            earlier = worklist.total - len(worklist)

            async def send(target: RunningMesh) -> None:
                interval = 0.2 if sys.stderr.isatty() else _PROGRESS_SECONDS
                with tqdm(
                    total=worklist.total,
                    initial=earlier,
                    unit="line",
                    mininterval=interval,
                    miniters=1,
                    maxinterval=interval * 2,
                ) as progress:
                    await send_all(target.url, target.api_key, worklist, results, window, progress.update)

            if earlier < worklist.total:
                await (send(mesh) if isinstance(mesh, RunningMesh) else _with_private_mesh(mesh, send))
            return Summary(worklist.total, earlier, results.errors)


async def _with_private_mesh(mesh: PrivateMesh, work: Callable[[RunningMesh], Awaitable[None]]) -> None:
    """Serves the model from this process, so that even a kill leaves nothing running."""
    from quantmesh.mesh import foreground

    # The ports are on loopback, and the key keeps the machine's other users out.
    api_key = secrets.token_hex(16)
    # No later run has this key, so the stored prompts would be of no use, and would only evict others.
    store: dict[str, Any] = mesh.store.model_dump() | {"prefix_cache_max_bytes": 0}
    options = MeshOptions(port=0, grpc_port=0, api_key={"batch": api_key}, **store)
    async with foreground.ServiceStack() as stack:
        running = await foreground.start_mesh(stack, lambda: [mesh.model], options, MeshOptions())
        logging.getLogger("quantmesh.requests").setLevel(logging.WARNING)
        await tasks.first_of(work(RunningMesh(running.gateway.url, api_key)), asyncio.shield(stack.failure))
