"""Follows the controller's routes, and keeps a stream open to each replica in them."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import grpc

from quantmesh_gateway.codec import Codec
from quantmesh_gateway.generation import ModelText
from quantmesh_gateway.replica import Replica
from quantmesh_protos import channels, keys
from quantmesh_protos.errors import NotFoundError, UnavailableError
from quantmesh_protos.v1 import controller_pb2_grpc
from quantmesh_protos.v1.controller_pb2 import Figures, GetFiguresRequest, GetTextRequest, Routes, WatchRoutesRequest

T = TypeVar("T")

_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Model:
    name: str
    text: ModelText
    replicas: list[Replica]
    wanted: int  # replicas

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.ready]


class Router:
    def __init__(self) -> None:
        self.secret = ""
        self.controller: grpc.aio.Channel | None = None
        self.stopping = False
        self._expected: set[str] = set()
        self._models: dict[str, Model | None] = {}  # None while it loads
        self._codecs: dict[str, Codec] = {}  # by text id
        self._replicas: dict[str, Replica] = {}  # by address
        self._retired: list[Replica] = []
        self._watching: list[asyncio.Task[None]] = []
        self._change = asyncio.Event()

    @property
    def healthy(self) -> bool:
        """A model's first load does not count while others are serving, and nor does one that is scaled to zero."""
        wanted = [model for model in self.models if model.wanted]
        complete = wanted and self._expected <= {model.name for model in wanted}
        return bool(complete) and all(model.ready for model in wanted) and not self.stopping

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

    async def until(self, condition: Callable[[], T | None]) -> T:
        """It is asked again after each change in the routes or a replica's stream."""
        while not (result := condition()):
            await self._change.wait()
        return result

    async def until_answering(self, name: str, replicas: int = 1) -> None:
        await self.until(lambda: (model := self._models.get(name)) and len(model.ready) >= min(replicas, model.wanted))

    def follow(self, controller_address: str, secret: str) -> None:
        self.secret = secret
        self.controller = channels.open_async_channel(controller_address)
        self._watching.append(asyncio.create_task(self._watch(self.controller)))

    async def ask_figures(self, seconds: float) -> Figures:
        """Fails as gRPC does."""
        if self.controller is None:
            return Figures()
        controller = controller_pb2_grpc.ControllerStub(self.controller)
        return await controller.GetFigures(GetFiguresRequest(), timeout=seconds, metadata=keys.bearing(self.secret))

    def expect(self, names: set[str]) -> None:
        """It is not healthy without these models."""
        self._expected = names
        self._changed()

    def stop(self) -> None:
        """It is no longer healthy, and takes no new request."""
        self.stopping = True
        self._changed()

    async def close(self) -> None:
        """Open requests end with an error that their clients can read."""
        self._models = {}
        self.stop()
        tasks = [*self._watching, *(replica.task for replica in (*self._replicas.values(), *self._retired))]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self.controller:
            await self.controller.close()

    def _changed(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def _watch(self, channel: grpc.aio.Channel) -> None:
        """While the controller is away, the last routes stay."""
        controller = controller_pb2_grpc.ControllerStub(channel)
        while True:
            call = controller.WatchRoutes(WatchRoutesRequest(), wait_for_ready=True, metadata=keys.bearing(self.secret))
            with contextlib.suppress(grpc.RpcError):
                async for routes in call:
                    await self._update(controller, routes)
            call.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _update(self, controller: "controller_pb2_grpc.ControllerAsyncStub", table: Routes) -> None:
        text_ids = {route.text_id for route in table.routes if route.text_id}
        for text_id in text_ids - self._codecs.keys():
            text = await controller.GetText(GetTextRequest(text_id=text_id), metadata=keys.bearing(self.secret))
            self._codecs[text_id] = await asyncio.to_thread(Codec, text)
        self._codecs = {text_id: self._codecs[text_id] for text_id in text_ids}

        addresses = {address for route in table.routes for address in route.replicas}
        self._retired = [replica for replica in self._retired if not replica.task.done()]
        for address in self._replicas.keys() - addresses:
            self._retired.append(self._replicas.pop(address))
            self._retired[-1].retire()
        self._replicas |= {new: Replica(new, self.secret, self._changed) for new in addresses - self._replicas.keys()}

        self._models = dict.fromkeys(route.name for route in table.routes)
        for route in table.routes:
            if route.text_id:
                text_of = ModelText(self._codecs[route.text_id], route.vocab_size, route.max_model_len)
                self._models[route.name] = Model(
                    route.name, text_of, [self._replicas[a] for a in route.replicas], route.wanted
                )
        self._changed()
