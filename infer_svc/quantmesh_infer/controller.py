"""Gets models loaded, keeps a worker running for each, and tells gateways where they are."""

import asyncio
import contextlib
import functools
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from quantmesh_infer.actor import Started, WorkerActor
from quantmesh_protos import channels, errors
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1 import controller_pb2_grpc, loader_pb2_grpc
from quantmesh_protos.v1.controller_pb2 import DESCRIPTOR, GetTextRequest, Route, Routes, WatchRoutesRequest
from quantmesh_protos.v1.loader_pb2 import Loaded, LoadRequest, Progress
from quantmesh_protos.v1.model_pb2 import TextSpec

logger = logging.getLogger(__name__)


class Controller(controller_pb2_grpc.ControllerServicer):
    def __init__(self, loader_address: str) -> None:
        self._loader_address = loader_address
        self._routes: dict[str, Route] = {}
        self._texts: dict[str, TextSpec] = {}
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def load(self, options: ModelOptions, report: Callable[[Progress], None]) -> AsyncIterator[Loaded]:
        """Inside, the model's entry stays in the store, even while no worker holds it."""
        self._publish(Route(name=options.name))
        async with channels.open_async_channel(self._loader_address) as channel:
            events = aiter(loader_pb2_grpc.LoaderStub(channel).Load(LoadRequest(options=options.model_dump_json())))
            try:
                while not (event := await anext(events)).HasField("loaded"):
                    report(event.progress)
            except grpc.RpcError as error:
                raise errors.from_rpc(error) from None
            yield event.loaded

    async def keep_running(self, options: ModelOptions, loaded: Loaded, started: Callable[[Started], None]) -> None:
        """Replaces the worker whenever it dies. Ends only when cancelled, or when a worker cannot start."""
        import ray  # not at the top: an embedded Ray's settings come first

        deployment = uuid.uuid4().hex
        self._texts[deployment] = loaded.text
        while True:
            actor: Any = ray.remote(num_cpus=1)(WorkerActor).remote()
            try:
                try:
                    worker = await actor.start.remote(loaded.path, options)
                except ray.exceptions.RayError as error:
                    raise errors.InternalError(f"the worker for {options.name} could not start: {error}") from None
                if isinstance(worker, errors.QuantmeshError):
                    raise worker
                route = functools.partial(
                    Route,
                    name=options.name,
                    deployment=deployment,
                    vocab_size=worker.vocab_size,
                    max_model_len=worker.max_model_len,
                )
                self._publish(route(replicas=[worker.address]))
                started(worker)
                try:
                    await actor.watch.remote()
                except ray.exceptions.RayError as error:
                    cause = error if isinstance(error, ray.exceptions.RayTaskError) else "its process died"
                    logger.warning("Replacing the worker for %s: %s", options.name, cause)
                self._publish(route())
            finally:
                ray.kill(actor)

    def _publish(self, route: Route) -> None:
        self._routes[route.name] = route
        self._changed.set()
        self._changed = asyncio.Event()

    async def WatchRoutes(
        self, request: WatchRoutesRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[Routes]:
        while True:
            changed = self._changed
            yield Routes(routes=self._routes.values())
            await changed.wait()

    async def GetText(self, request: GetTextRequest, context: grpc.aio.ServicerContext[Any, Any]) -> TextSpec:
        if request.deployment not in self._texts:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"there is no deployment {request.deployment}")
        return self._texts[request.deployment]


def serve_controller(controller: Controller) -> contextlib.AbstractAsyncContextManager[str]:
    """Serves on a free loopback port, and gives its address."""
    register = functools.partial(controller_pb2_grpc.add_ControllerServicer_to_server, controller)
    return channels.serve(DESCRIPTOR.services_by_name["Controller"], register)
