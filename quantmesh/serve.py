"""`quantmesh serve`: every service on this machine, until a signal ends it."""

import asyncio
import contextlib
import functools
import json
import logging
import shlex
import signal
from collections.abc import Sequence

from quantmesh.progress import LoadProgress
from quantmesh_gateway.server import Gateway, serve_gateway
from quantmesh_infer.actor import Started
from quantmesh_infer.controller import Controller, serve_controller
from quantmesh_infer.embedded_ray import embedded_ray
from quantmesh_loader.service import serve_loader
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import MeshOptions, ModelOptions

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


async def serve(models: Sequence[ModelOptions], mesh: MeshOptions) -> None:
    running = asyncio.create_task(_run(models, mesh))

    def stop() -> None:
        if not running.cancelling():  # a second signal must not cut the clean-up short
            running.cancel()

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await running


async def _run(models: Sequence[ModelOptions], mesh: MeshOptions) -> None:
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        allow_remote_code = any(model.trust_remote_code for model in models)
        controller = Controller(await enter(serve_loader(mesh.store, allow_remote_code)))
        # Ports first and Ray last, so that the likeliest mistakes show soonest.
        gateway = await enter(serve_gateway(mesh, await enter(serve_controller(controller))))
        loaded = []
        for model in models:
            with LoadProgress() as show:
                loaded.append(await enter(controller.load(model, show)))
            for notice in loaded[-1].notices:
                logging.warning(notice)
            print(f"{'Reusing' if loaded[-1].reused else 'Stored'} the shards in {loaded[-1].path}", flush=True)
        await enter(embedded_ray(cpus=len(models)))

        def announce(name: str, worker: Started) -> None:
            stack.callback(asyncio.create_task(_announce(name, worker, gateway)).cancel)

        try:
            async with asyncio.TaskGroup() as workers:
                for model, entry in zip(models, loaded, strict=True):
                    workers.create_task(controller.keep_running(model, entry, functools.partial(announce, model.name)))
        except* QuantmeshError as errors:
            raise errors.exceptions[0] from None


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
