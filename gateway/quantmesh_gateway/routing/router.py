"""Follows the controller's routes, and keeps a stream open to each replica in them."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import grpc

from quantmesh_gateway.routing.connection import ReplicaConnection
from quantmesh_gateway.text.generation import ModelText
from quantmesh_gateway.text.prompt_encoder import PromptEncoder
from quantmesh_protos import channels, keys, tasks
from quantmesh_protos.errors import InternalError, NotFoundError, UnavailableError
from quantmesh_protos.v1 import controller_pb2_grpc
from quantmesh_protos.v1.controller_pb2 import GetStatsRequest, GetTextRequest, Routes, Stats, WatchRoutesRequest
from quantmesh_protos.v1.model_pb2 import TextSpec

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Model:
    name: str
    text: ModelText
    replicas: list[ReplicaConnection]
    wanted: int  # replicas
    problem: str  # why none can start, if waiting will not help

    @property
    def ready(self) -> list[ReplicaConnection]:
        return [replica for replica in self.replicas if replica.ready]


class Router:
    """Knows which models are served, and by which replicas."""

    def __init__(self) -> None:
        self.secret = ""
        self.controller: grpc.aio.Channel | None = None
        self.stopping = False
        self._expected: set[str] = set()
        self._models: dict[str, Model | None] = {}  # None while it loads
        self._unusable: dict[str, str] = {}  # by name: why a model's text cannot be used
        self._encoders: dict[str, PromptEncoder | str] = {}  # by text id; a string is such a reason
        self._logged = 0.0  # the time of the controller's last line that is in this log
        self._replicas: dict[str, ReplicaConnection] = {}  # by address
        self._retired: list[ReplicaConnection] = []
        self._watching: list[asyncio.Task[None]] = []
        self._change = asyncio.Event()

    @property
    def healthy(self) -> bool:
        """Tells whether the models can answer.

        A model's first load does not count while others are serving, and nor does one that is scaled to zero.
        """
        wanted = [model for model in self.models if model.wanted]
        complete = wanted and self._expected <= {model.name for model in wanted}
        return bool(complete) and all(model.ready for model in wanted) and not self.stopping and not self._unusable

    @property
    def models(self) -> list[Model]:
        return [model for model in self._models.values() if model]

    def find(self, name: str | None) -> Model:
        """Finds a model by name. The name may be left out when there is one model."""
        if not self._models:
            raise UnavailableError("no model is being served yet; try again shortly")
        if not name and len(self._models) == 1:
            [name] = self._models
        if name not in self._models:
            raise NotFoundError(f"the model {name!r:.200} does not exist; this server has: {', '.join(self._models)}")
        self._check_usable(name)
        if (model := self._models[name]) is None:
            raise UnavailableError(f"the model {name!r} is still loading; try again shortly")
        return model

    async def until(self, condition: Callable[[], T | None]) -> T:
        """Waits for a condition, which is asked again after each change in the routes or a replica's stream."""
        while not (result := condition()):
            await self._change.wait()
        return result

    async def until_answering(self, name: str, replicas: int = 1) -> None:
        def answers() -> bool:
            self._check_usable(name)
            model = self._models.get(name)
            return model is not None and len(model.ready) >= min(replicas, model.wanted)

        await self.until(answers)

    def _check_usable(self, name: str) -> None:
        if name in self._unusable:
            raise InternalError(f"the tokenizer of {name!r} cannot be used: {self._unusable[name]}")

    def follow(self, controller_address: str, secret: str) -> None:
        self.secret = secret
        self.controller = channels.open_async_channel(controller_address)
        self._watching.append(tasks.supervise("follows the routes", functools.partial(self._watch, self.controller)))

    async def ask_stats(self, seconds: float) -> Stats:
        """Asks the controller for its stats. Errors are gRPC's."""
        if self.controller is None:
            return Stats()
        controller = controller_pb2_grpc.ControllerStub(self.controller)
        return await controller.GetStats(GetStatsRequest(), timeout=seconds, metadata=keys.bearing(self.secret))

    def expect(self, names: set[str]) -> None:
        """Names the models without which it is not healthy."""
        self._expected = names
        self._changed()

    def stop(self) -> None:
        """Stops taking requests, and so is no longer healthy."""
        self.stopping = True
        self._changed()

    async def close(self) -> None:
        """Hangs up on the controller and the replicas. Open requests end with an error that their clients can read."""
        self._models = {}
        self.stop()
        running = [*self._watching, *(replica.task for replica in (*self._replicas.values(), *self._retired))]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        if self.controller:
            await self.controller.close()

    def _changed(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def _watch(self, channel: grpc.aio.Channel) -> None:
        """Follows the controller's routes. While the controller is away, the last routes stay."""
        controller = controller_pb2_grpc.ControllerStub(channel)
        while True:
            call = controller.WatchRoutes(WatchRoutesRequest(), wait_for_ready=True, metadata=keys.bearing(self.secret))
            try:
                with contextlib.suppress(grpc.RpcError):
                    async for routes in call:
                        self._relay_log(routes)
                        await self._update(controller, routes)
            finally:
                call.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    def _relay_log(self, table: Routes) -> None:
        for line in table.log:
            if line.time > self._logged:
                self._logged = line.time
                logger.warning("%s", line.text)

    async def _update(self, controller: "controller_pb2_grpc.ControllerAsyncStub", table: Routes) -> None:
        text_ids = {route.text_id: route.name for route in table.routes if route.text_id}
        for text_id in text_ids.keys() - self._encoders.keys():
            text = await controller.GetText(GetTextRequest(text_id=text_id), metadata=keys.bearing(self.secret))
            self._encoders[text_id] = await asyncio.to_thread(_open_encoder, text_ids[text_id], text)
        self._encoders = {text_id: self._encoders[text_id] for text_id in text_ids}

        addresses = {address for route in table.routes for address in route.replicas}
        self._retired = [replica for replica in self._retired if not replica.task.done()]
        for address in self._replicas.keys() - addresses:
            self._retired.append(self._replicas.pop(address))
            self._retired[-1].retire()
        self._replicas |= {
            new: ReplicaConnection(new, self.secret, self._changed) for new in addresses - self._replicas.keys()
        }

        self._models = dict.fromkeys(route.name for route in table.routes)
        self._unusable = {}
        for route in table.routes:
            if isinstance(encoder := self._encoders.get(route.text_id), str):
                self._unusable[route.name] = encoder
            elif encoder:
                text_of = ModelText(encoder, route.vocab_size, route.max_model_len)
                replicas = [self._replicas[address] for address in route.replicas]
                self._models[route.name] = Model(route.name, text_of, replicas, route.wanted, route.problem)
        self._changed()


def _open_encoder(name: str, text: TextSpec) -> PromptEncoder | str:
    """Builds a model's encoder, or says what is wrong: one model's text must not hold up the others' routes."""
    try:
        encoder = PromptEncoder(text)
        for notice in encoder.chat_template.notices():
            logger.warning("%s: %s", name, notice)
        return encoder
    except Exception as error:  # the tokenizer's library raises nothing narrower
        logger.warning("A model's tokenizer cannot be used: %.300r", error)
        return f"{error!s:.300}"
