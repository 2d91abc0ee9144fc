"""The `Loader` gRPC service."""

import asyncio
import functools
import json
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Any

import grpc

from quantmesh_loader.job import LoadJob
from quantmesh_loader.sources.model_root import check_path, check_within
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import channels, guards
from quantmesh_protos.v1 import loader_pb2, loader_pb2_grpc


class _LoaderService(loader_pb2_grpc.LoaderServicer):
    def __init__(self, store: str | None, allow_remote_code: bool, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self._store = store
        self._allow_remote_code = allow_remote_code

    async def Load(
        self, request: loader_pb2.LoadRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[loader_pb2.LoadEvent]:
        async with channels.report_errors(context):
            options = ModelOptions(**json.loads(request.options))
            await self._check_permitted(request, options)
            # With a thread for each job, other loads cannot delay the heartbeats, and `close` waits behind `poll`.
            thread = ThreadPoolExecutor(1)
            starting = thread.submit(LoadJob, options, self._store, self._max_bytes, request)
            try:
                job = await asyncio.wrap_future(starting)
                event = loader_pb2.LoadEvent()
                while not event.HasField("loaded"):
                    event = await asyncio.wrap_future(thread.submit(job.poll))
                    yield event
                # The job holds the entry until the caller cancels.
                await asyncio.Future()
            finally:
                thread.submit(lambda: starting.result().close())
                thread.shutdown(wait=False)

    async def _check_permitted(self, request: loader_pb2.LoadRequest, options: ModelOptions) -> None:
        if options.trust_remote_code and not self._allow_remote_code:
            raise QuantmeshError(
                "trust_remote_code: this loader does not run a checkpoint's code, and a request cannot change "
                "that; start it with --trust-remote-code"
            )
        if request.model_root:
            await asyncio.to_thread(check_within, options, request.model_root)
        for adapter in request.adapters:
            if adapter.model_root:
                await asyncio.to_thread(check_path, "adapter", adapter.path, adapter.model_root)


def serve_loader(
    secret: str,
    store: str | None,
    allow_remote_code: bool = False,
    max_bytes: int | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
) -> AbstractAsyncContextManager[str]:
    """Serves the loader, and gives its address."""
    register = functools.partial(
        loader_pb2_grpc.add_LoaderServicer_to_server, _LoaderService(store, allow_remote_code, max_bytes)
    )
    return guards.serve_to_mesh({loader_pb2.DESCRIPTOR: register}, host, port, secret)
