"""`quantmesh serve`: every service on this machine, until a signal ends it."""

import asyncio
import contextlib
import json
import shlex
import signal

from quantmesh.progress import LoadProgress
from quantmesh_gateway.server import Gateway, serve_gateway
from quantmesh_infer.actor import Started
from quantmesh_infer.controller import Controller, serve_controller
from quantmesh_infer.embedded_ray import embedded_ray
from quantmesh_loader.service import serve_loader
from quantmesh_protos.options import MeshOptions, ModelOptions

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


async def serve(model: ModelOptions, mesh: MeshOptions) -> None:
    running = asyncio.create_task(_run(model, mesh))

    def stop() -> None:
        if not running.cancelling():  # a second signal must not cut the clean-up short
            running.cancel()

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await running


async def _run(model: ModelOptions, mesh: MeshOptions) -> None:
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        controller = Controller(await enter(serve_loader(mesh.store)))
        # Ports first and Ray last, so that the likeliest mistakes show soonest.
        gateway = await enter(serve_gateway(mesh, await enter(serve_controller(controller))))
        with LoadProgress() as show:
            loaded = await enter(controller.load(model, show))
        print(f"{'Reusing' if loaded.reused else 'Stored'} the shards in {loaded.path}", flush=True)
        await enter(embedded_ray())

        def announce(worker: Started) -> None:
            stack.callback(asyncio.create_task(_announce(model.name, worker, gateway)).cancel)

        await controller.keep_running(model, loaded, announce)


async def _announce(name: str, worker: Started, gateway: Gateway) -> None:
    while not gateway.router.healthy:
        await asyncio.sleep(0.01)
    body = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    curl = ["curl", f"{gateway.url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", body]
    lines = [
        worker.notice,
        f"Serving {name}",
        f"  Worker:      pid {worker.pid}, {worker.threads} threads, {worker.instruction_set}, "
        f"context of {worker.max_model_len:,} tokens",
        f"  OpenAI API:  {gateway.url}/v1",
        f"  gRPC:        {gateway.grpc_address}",
        "Try it:",
        f"  {shlex.join(curl)}",
    ]
    print("\n".join(filter(None, lines)), flush=True)
