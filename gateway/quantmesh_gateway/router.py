"""Follows the controller's routes, and sends each request to a replica of its model."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

import grpc

from quantmesh_gateway.codec import Codec, Prompt
from quantmesh_gateway.generation import Generation, ModelText
from quantmesh_gateway.replica import Replica
from quantmesh_protos import channels
from quantmesh_protos.errors import NotFoundError, UnavailableError
from quantmesh_protos.sampling import SamplingParams
from quantmesh_protos.v1 import controller_pb2_grpc
from quantmesh_protos.v1.controller_pb2 import GetTextRequest, Routes, WatchRoutesRequest
from quantmesh_protos.v1.inference_pb2 import Completion

_RETRY_SECONDS = 0.5

Pieces = AsyncGenerator[Completion, None]


@dataclass(frozen=True)
class Model:
    name: str
    text: ModelText
    replicas: list[Replica]

    async def start(self, make_prompt: Callable[[Codec], Prompt], params: SamplingParams) -> Pieces:
        """A bad request fails here, before any piece. The caller must close the result."""
        # A long prompt must not hold up the other streams.
        generation = await asyncio.to_thread(lambda: Generation(self.text, make_prompt(self.text.codec), params))
        ready = [replica for replica in self.replicas if replica.ready]
        if not ready:
            raise UnavailableError(f"the model {self.name!r} has no running worker; try again shortly")
        return min(ready, key=lambda replica: replica.load).generate(generation)


class Router:
    def __init__(self) -> None:
        self._models: dict[str, Model | None] = {}  # None while it loads
        self._codecs: dict[str, Codec] = {}  # by deployment
        self._replicas: dict[str, Replica] = {}  # by address

    @property
    def healthy(self) -> bool:
        models = self._models.values()
        return bool(models) and all(model and any(replica.ready for replica in model.replicas) for model in models)

    @property
    def models(self) -> list[Model]:
        return [model for model in self._models.values() if model]

    def find(self, name: str | None) -> Model:
        """The name may be left out when there is one model."""
        if not self._models:
            raise UnavailableError("no model is being served yet; try again shortly")
        if not name and len(self._models) == 1:
            [name] = self._models
        if name not in self._models:
            raise NotFoundError(f"the model {name!r:.200} does not exist; this server has: {', '.join(self._models)}")
        if (model := self._models[name]) is None:
            raise UnavailableError(f"the model {name!r} is still loading; try again shortly")
        return model

    @contextlib.asynccontextmanager
    async def following(self, controller_address: str) -> AsyncIterator[None]:
        watching = asyncio.create_task(self._watch(controller_address))
        try:
            yield
        finally:
            tasks = [watching, *(replica.task for replica in self._replicas.values())]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _watch(self, address: str) -> None:
        """While the controller is away, the last routes stay."""
        async with channels.open_async_channel(address) as channel:
            controller = controller_pb2_grpc.ControllerStub(channel)
            while True:
                with contextlib.suppress(grpc.RpcError):
                    async for routes in controller.WatchRoutes(WatchRoutesRequest(), wait_for_ready=True):
                        await self._update(controller, routes)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _update(self, controller: "controller_pb2_grpc.ControllerAsyncStub", table: Routes) -> None:
        deployments = {route.deployment for route in table.routes if route.deployment}
        for deployment in deployments - self._codecs.keys():
            text = await controller.GetText(GetTextRequest(deployment=deployment))
            self._codecs[deployment] = await asyncio.to_thread(Codec, text)
        self._codecs = {deployment: self._codecs[deployment] for deployment in deployments}

        addresses = {address for route in table.routes for address in route.replicas}
        for address in self._replicas.keys() - addresses:
            self._replicas.pop(address).task.cancel()
        self._replicas |= {address: Replica(address) for address in addresses - self._replicas.keys()}

        self._models = dict.fromkeys(route.name for route in table.routes)
        for route in table.routes:
            if route.deployment:
                model_text = ModelText(self._codecs[route.deployment], route.vocab_size, route.max_model_len)
                self._models[route.name] = Model(route.name, model_text, [self._replicas[a] for a in route.replicas])
