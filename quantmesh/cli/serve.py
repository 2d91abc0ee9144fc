"""The commands that stay in the foreground until a signal ends them: `serve`, `gateway` and `loader`."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from quantmesh.mesh import admin, foreground
from quantmesh.mesh.folder_watch import WatchedFolder
from quantmesh.mesh.foreground import RunningMesh, ServiceStack
from quantmesh.mesh.gateways import GatewayAddresses, print_addresses
from quantmesh.mesh.restart_notes import RestartNotes
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.runtime import tasks
from quantmesh_protos.runtime.log_times import log_with_times

if TYPE_CHECKING:
    from quantmesh_gateway.api.server import Gateway

_DRAIN_SECONDS = 60


async def serve(
    models: Sequence[DeployOptions],
    mesh: MeshOptions,
    written: MeshOptions | None = None,
    folder: WatchedFolder | None = None,
    mesh_file: Path | None = None,
) -> None:
    """Runs a whole mesh. Its models may come from a `folder`, or from a `mesh_file` whose options are `written`."""

    def wanted() -> Sequence[DeployOptions]:
        return folder.models if folder else models

    async def start(stack: ServiceStack) -> "Gateway":
        running = await foreground.start_mesh(stack, wanted, mesh, written or MeshOptions())
        if folder:
            await folder.report_problems(running.admin)
            stack.run_in_background("watches the folder", lambda: folder.watch(running.admin))
        # A cluster outlives this command, and keeps what others have deployed.
        if not mesh.ray_address:
            notes = RestartNotes(running.admin, running.gateway.router, wanted, mesh_file)
            stack.run_in_background("looks for unsaved models", notes.watch)
            stack.callback(notes.log_all)
        _print_models(running)
        example_name = running.model_names[0]
        example_model = await running.gateway.router.open(example_name)
        print_addresses(GatewayAddresses.of(running.gateway), mesh, example_name, example_model.text.task)
        return running.gateway

    await _run_until_signalled(start)


async def gateway(mesh: MeshOptions, endpoint: admin.Endpoint) -> None:
    async def start(stack: ServiceStack) -> "Gateway":
        opened = await foreground.start_gateway(stack, mesh, endpoint)
        print_addresses(GatewayAddresses.of(opened), mesh)
        return opened

    await _run_until_signalled(start)


async def loader(mesh: MeshOptions, allow_remote_code: bool) -> None:
    async def start(stack: ServiceStack) -> None:
        address = await foreground.start_loader(stack, mesh, allow_remote_code)
        print(f"Loader: {address}", flush=True)

    await _run_until_signalled(start)


def _print_models(running: RunningMesh) -> None:
    for model in running.status.models:
        if model.name in running.model_names:
            context = running.gateway.router.find(model.name).route.max_model_len
            names = " or ".join(running.gateway.router.find(model.name).names)
            print(f"Serving {names}, with a context of {context:,} tokens")
            for replica in model.replicas:
                pids = ", ".join(str(rank.pid) for rank in replica.ranks)
                print(f"  Replica:     pid {pids}, {replica.kernels}")


async def _run_until_signalled(start: Callable[[ServiceStack], Awaitable["Gateway | None"]]) -> None:
    """Starts the services, and runs them until a signal comes or one of them fails.

    `start` returns its gateway, if it opens one. A first SIGTERM lets that gateway's open requests finish. Any other
    signal stops at once.
    """
    log_with_times()
    signals = _catch_signals()
    open_gateway: Gateway | None = None

    async def start_and_run(stack: ServiceStack) -> None:
        nonlocal open_gateway
        open_gateway = await start(stack)
        await asyncio.Future()

    async with ServiceStack() as stack:
        first_signal = asyncio.ensure_future(signals.get())
        await tasks.first_of(start_and_run(stack), asyncio.shield(stack.failure), asyncio.shield(first_signal))
        if first_signal.result() == signal.SIGTERM and open_gateway:
            await tasks.first_of(open_gateway.dispatcher.drain(), signals.get(), timeout=_DRAIN_SECONDS)


def _catch_signals() -> asyncio.Queue[int]:
    """Returns a queue of the signals that end the command. Under `nohup`, SIGHUP stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals
