"""Gateways and one real worker on real sockets, in a thread of the test's process. Only the controller is a stand-in.

They start in a second, and a test can stop the engine between two steps, as a long prompt would.
"""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from anyio.from_thread import start_blocking_portal

from quantmesh_gateway.api.server import Gateway, serve_gateway
from quantmesh_infer.control.capabilities import capabilities
from quantmesh_infer.engine.interface import Engine
from quantmesh_infer.worker.service import serve_worker
from quantmesh_protos.options import MeshOptions
from quantmesh_protos.runtime import channels
from quantmesh_protos.v1 import controller_pb2, controller_pb2_grpc
from tests.support import loading
from tests.support.server import wait_until

SECRET = "s"


@dataclass
class LocalMesh:
    engine: Engine
    gateways: list[Gateway] = field(default_factory=list)
    _steps_left: int | None = None
    _changed: threading.Condition = field(default_factory=threading.Condition)

    @contextlib.contextmanager
    def stalled(self, after_steps: int = 0) -> Iterator[None]:
        wait_until(lambda: not self.engine.busy)  # What an earlier test left running would use up the steps.
        self.allow(after_steps)
        try:
            yield
        finally:
            self.allow(None)

    def allow(self, steps: int | None) -> None:
        """Lets the engine take so many more steps, or with None any number."""
        with self._changed:
            self._steps_left = steps
            self._changed.notify_all()

    def wait_for_turn(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._steps_left != 0)
            if self._steps_left:
                self._steps_left -= 1


def stand_in_controller(route, text):
    """Gives the services of a controller that has one route."""

    class Controller(controller_pb2_grpc.ControllerServicer):
        async def WatchRoutes(self, request, context):
            yield controller_pb2.Routes(routes=[route])
            await asyncio.Future()

        async def GetText(self, request, context):
            return text

        async def ReportDemand(self, requests, context):
            await asyncio.Future()

    def register(server: Any) -> None:
        controller_pb2_grpc.add_ControllerServicer_to_server(Controller(), server)

    return {controller_pb2.DESCRIPTOR: register}


@contextlib.contextmanager
def local_mesh(folder: Any, api_keys: list[str], **options: Any) -> Iterator[LocalMesh]:
    """Serves a model as `m`, through one gateway for each API key."""
    # The table of predictions would learn a reply from earlier tests, and then finish it in too few steps to stall.
    engine = loading.engine(folder, threads=1, speculative_config="method=ngram", **options)
    text = loading.served_text(folder, threads=1, **options)
    mesh = LocalMesh(engine)
    step = engine.step

    def step_in_turn(*arguments: Any) -> Any:
        mesh.wait_for_turn()
        return step(*arguments)

    engine.step = step_in_turn
    route = controller_pb2.Route(name="m", text_id="t", wanted=1, capabilities=capabilities(text))
    route.vocab_size = engine.vocab_size
    route.max_model_len = engine.max_model_len

    @contextlib.asynccontextmanager
    async def serving():
        async with contextlib.AsyncExitStack() as stack:
            worker, _ = await stack.enter_async_context(serve_worker(engine, "127.0.0.1", SECRET))
            route.replicas.append(worker)
            services = stand_in_controller(route, text)
            controller = await stack.enter_async_context(channels.serve(services, "127.0.0.1", 0, None))
            for key in api_keys:
                gateway = await stack.enter_async_context(serve_gateway(MeshOptions(port=0, grpc_port=0, api_key=key)))
                gateway.router.follow(controller, SECRET)
                await gateway.router.until_answering("m")
                mesh.gateways.append(gateway)
            yield

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(serving()):
        yield mesh
