"""Follows the controller's routes, and keeps a stream open to each replica in them."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import grpc

from quantmesh_gateway.routing.accepted_keys import AcceptedKeys
from quantmesh_gateway.routing.connection import ReplicaConnection
from quantmesh_gateway.routing.crash_history import RecentLosses
from quantmesh_gateway.routing.demand import Demand
from quantmesh_gateway.routing.encoders import Encoders
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_protos.errors import InternalError, NotFoundError, UnavailableError
from quantmesh_protos.runtime import channels, keys, retry, tasks
from quantmesh_protos.v1 import controller_pb2_grpc
from quantmesh_protos.v1.controller_pb2 import GetStatsRequest, GetTextRequest, Route, Routes, Stats, WatchRoutesRequest
from quantmesh_protos.v1.model_pb2 import TextSpec

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 0.2
# A request for a model's tokenizer waits this long for a controller that is restarting.
_TEXT_SECONDS = 60


@dataclass(frozen=True)
class Model:
    """A model or one of its adapters, as the routes had it at one moment."""

    route: Route
    replicas: list[ReplicaConnection]
    # A sleeping model has no encoder. A model that `Router.open` gives always has one.
    encoder: PromptEncoder | None
    # This is the adapter's name, and is empty for the base model.
    adapter: str = ""

    @property
    def name(self) -> str:
        """The name that replies, metrics and the log use."""
        return self.adapter or self.route.name

    @property
    def names(self) -> list[str]:
        """The names that requests may use."""
        return [self.adapter] if self.adapter else [self.route.name, *self.route.aliases]

    @property
    def adapter_id(self) -> str:
        return self.route.adapters[self.adapter] if self.adapter else ""

    @property
    def text_id(self) -> str:
        return self.route.adapter_texts.get(self.adapter, self.route.text_id)

    @property
    def capabilities(self) -> list[str]:
        capabilities = set(self.route.capabilities)
        # An adapter with a chat template can chat, even if its base has none.
        if self.adapter in self.route.chat_adapters:
            capabilities.add("chat")
        return sorted(capabilities)

    @property
    def can_answer(self) -> bool:
        """Whether a replica is ready, or a request would wake one."""
        return bool(self.ready) or (self.route.may_sleep and not self.route.problem)

    @property
    def text(self) -> ModelText:
        assert self.encoder
        return ModelText(self.encoder, self.route.vocab_size, self.route.max_model_len, self.adapter_id)

    @property
    def is_asleep(self) -> bool:
        return self.route.may_sleep and not self.route.wanted

    @property
    def ready(self) -> list[ReplicaConnection]:
        return [replica for replica in self.replicas if replica.ready]


class Router:
    """Knows which models are served, and by which replicas."""

    def __init__(self, api_keys: Mapping[str, str] | None = None) -> None:
        self.api_keys = AcceptedKeys(api_keys)
        self.secret = ""
        self.controller: grpc.aio.Channel | None = None
        self.stopping = False
        self.demand = Demand()
        self.losses = RecentLosses()
        self._expected: set[str] = set()
        # A model is None here while it loads.
        self._models: dict[str, Model | None] = {}
        self._names_by_alias: dict[str, str] = {}
        # By a model's name, these say why its tokenizer cannot be used, and why its deploy failed.
        self._unusable: dict[str, str] = {}
        self._failures: dict[str, str] = {}
        self._encoders = Encoders(self._fetch_text)
        self._revision = 0
        self._last_relayed_log_time = 0.0
        self._replicas_by_address: dict[str, ReplicaConnection] = {}
        # These replicas have left the routes, and are finishing their requests.
        self._retired: list[ReplicaConnection] = []
        self._controller_tasks: list[asyncio.Task[None]] = []
        self._change = asyncio.Event()

    @property
    def healthy(self) -> bool:
        """Tells whether the server should be sent requests: it has started, and at least one model can answer.

        One model's failure must not make a load balancer or an orchestrator take the others away.
        """
        has_started = self._expected <= {model.name for model in self.models}
        return has_started and not self.stopping and any(model.can_answer for model in self.models)

    @property
    def models(self) -> list[Model]:
        return [model for model in self._models.values() if model]

    @property
    def offered(self) -> list[Model]:
        """The models, each followed by those of its adapters that have not failed."""
        return [
            self._with_adapter(model, name)
            for model in self.models
            for name in ("", *sorted(model.route.adapters.keys() - model.route.adapter_problems.keys()))
        ]

    def knows(self, name: str) -> bool:
        """Tells whether a model or an adapter has this name, even one that is loading or has failed."""
        is_adapter = any(name in model.route.adapters for model in self.models)
        return is_adapter or name in self._models or name in self._names_by_alias or name in self._failures

    def find(self, name: str | None) -> Model:
        """Finds a model or an adapter by name. The name may be left out when there is one model."""
        # An adapter keeps its name for as long as a model that is to take that name still loads.
        base = next((model for model in self.models if name and name in model.route.adapters), None)
        if name and base:
            adapted = self._with_adapter(base, name)
            self.check_adapter(adapted)
            return adapted
        name = self._names_by_alias.get(name or "", name)
        if name in self._failures and name not in self._models:
            raise UnavailableError(f"the model {name!r:.200} could not be loaded: {self._failures[name]}")
        if not self._models:
            raise UnavailableError("no model is being served yet; try again shortly")
        if not name and len(self._models) == 1:
            [name] = self._models
        if name not in self._models:
            known = dict.fromkeys([*self._models, *(known for model in self.offered for known in model.names)])
            raise NotFoundError(f"the model {name!r:.200} does not exist; this server has: {', '.join(known)}")
        self._check_usable(name)
        model = self._models[name]
        if model is None:
            raise UnavailableError(f"the model {name!r} is still loading; try again shortly")
        return model

    def check_adapter(self, asked: Model) -> None:
        """Refuses a request whose adapter has failed, also if that happened after the request came."""
        current = self._models.get(asked.route.name)
        if current and (problem := current.route.adapter_problems.get(asked.adapter)):
            # Even a moment's demand has the controller try the adapter again.
            with self.demand.counting(current.route.adapters[asked.adapter], 1):
                raise UnavailableError(f"the adapter {asked.adapter!r} could not be loaded: {problem}")

    def _with_adapter(self, base: Model, name: str) -> Model:
        model = replace(base, adapter=name)
        if name in base.route.adapter_texts:
            return replace(model, encoder=self._encoders.opened.get(model.text_id))
        return model

    async def open(self, name: str | None, wake: bool = False) -> Model:
        """Finds a model, and builds its encoder if need be. With `wake`, a sleeping one starts meanwhile."""
        model = self.find(name)
        with self.demand.counting(model.route.name, 1) if wake else contextlib.nullcontext():
            text_id = model.text_id
            while model.encoder is None:
                try:
                    await self._encoders.open(text_id, model.name)
                except grpc.RpcError:
                    raise UnavailableError(f"the model {model.name!r} cannot be woken now; try again shortly") from None
                if problem := self._encoders.problems.get(text_id):
                    raise InternalError(f"the tokenizer of {model.name!r} cannot be used: {problem}")
                model = replace(model, encoder=self._encoders.opened.get(text_id))
        return model

    async def until(self, condition: Callable[[], T | None]) -> T:
        """Waits for a condition, which is asked again after each change in the routes or a replica's stream."""
        while not (result := condition()):
            await self._change.wait()
        return result

    async def catch_up(self) -> None:
        """Waits until this gateway serves by the routes that the controller has now, or by later ones.

        It may lag behind for as long as it takes to build a new model's tokenizer.
        """
        call = self._controller_stub().WatchRoutes(WatchRoutesRequest(), metadata=keys.bearing(self.secret))
        try:
            revision = (await anext(aiter(call))).revision
        finally:
            call.cancel()
        # The wait is bounded, because a controller that restarts counts anew.
        await tasks.first_of(self.until(lambda: self._revision >= revision), timeout=_TEXT_SECONDS)

    async def until_answering(self, name: str, replicas: int = 1) -> None:
        """Waits until this gateway has streams to that many of a model's replicas, or to all that are wanted."""

        name = self._names_by_alias.get(name, name)

        def answers() -> bool:
            self._check_usable(name)
            model = self._models.get(name)
            return model is not None and len(model.ready) >= min(replicas, model.route.wanted)

        await self.until(answers)

    def _check_usable(self, name: str) -> None:
        if name in self._unusable:
            raise InternalError(f"the tokenizer of {name!r} cannot be used: {self._unusable[name]}")

    def follow(self, controller_address: str, secret: str) -> None:
        """Starts to follow a controller's routes, and to report the demand to it."""
        self.secret = secret
        self.controller = channels.open_mesh_channel(controller_address, secret)
        self._keep_open("follows the routes", self._watch_routes)
        self._keep_open("reports the demand", self._report_demand)

    def _keep_open(self, job: str, stream: Callable[[], Awaitable[None]]) -> None:
        """Runs a stream to the controller in the background, and opens it again whenever it breaks."""
        reopening = functools.partial(retry.repeat, stream, delay=_RETRY_SECONDS, ignore=(grpc.RpcError,))
        self._controller_tasks.append(tasks.supervise(job, reopening))

    def _controller_stub(self) -> "controller_pb2_grpc.ControllerAsyncStub":
        assert self.controller
        return controller_pb2_grpc.ControllerStub(self.controller)

    async def ask_stats(self, seconds: float) -> Stats:
        """Asks the controller for its stats. A failure raises `grpc.RpcError`."""
        if self.controller is None:
            return Stats()
        controller = self._controller_stub()
        return await controller.GetStats(GetStatsRequest(), timeout=seconds, metadata=keys.bearing(self.secret))

    def expect(self, names: set[str]) -> None:
        """Names the models that the server starts with. It is not healthy until they are all served."""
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
        replicas = [*self._replicas_by_address.values(), *self._retired]
        running = [*self._controller_tasks, *(replica.task for replica in replicas)]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        if self.controller:
            await self.controller.close()

    def _changed(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def _watch_routes(self) -> None:
        """Applies the controller's routes until their stream breaks. While it is away, the last routes stay."""
        metadata = keys.bearing(self.secret)
        call = self._controller_stub().WatchRoutes(WatchRoutesRequest(), wait_for_ready=True, metadata=metadata)
        try:
            async for table in call:
                self.api_keys.update(table.added_keys, table.revoked_keys)
                self._relay_log(table)
                await self._apply_routes(table)
        finally:
            call.cancel()

    def _relay_log(self, table: Routes) -> None:
        """Copies the controller's new lines, which come with the routes, to this gateway's log."""
        for line in table.log:
            if line.time > self._last_relayed_log_time:
                self._last_relayed_log_time = line.time
                fields = {"name": logger.name, "levelno": logging.WARNING, "created": line.time, "msg": line.text}
                logger.handle(logging.makeLogRecord(fields))

    async def _report_demand(self) -> None:
        call = self._controller_stub().ReportDemand(wait_for_ready=True, metadata=keys.bearing(self.secret))

        async def write_reports() -> None:
            async for report in self.demand.reports():
                await call.write(report)

        try:
            # gRPC raises this for a write to a call that has ended.
            with contextlib.suppress(asyncio.InvalidStateError):
                await tasks.first_of(write_reports(), call.code())
        finally:
            call.cancel()

    async def _fetch_text(self, text_id: str) -> TextSpec:
        return await self._controller_stub().GetText(
            GetTextRequest(text_id=text_id),
            timeout=_TEXT_SECONDS,
            wait_for_ready=True,
            metadata=keys.bearing(self.secret),
        )

    async def _apply_routes(self, table: Routes) -> None:
        addresses = {address for route in table.routes for address in route.replicas}
        # New streams connect while the encoders are built. Old ones serve until the new models are in place.
        for address in addresses - self._replicas_by_address.keys():
            self._replicas_by_address[address] = ReplicaConnection(address, self.secret, self._changed, self.losses)
        await self._update_encoders(table)
        self._retire_replicas(self._replicas_by_address.keys() - addresses)
        self._update_models(table)
        self._revision = table.revision
        self._changed()

    async def _update_encoders(self, table: Routes) -> None:
        for route in self._awake_routes(table):
            if route.text_id:
                await self._encoders.open(route.text_id, route.name)
        # The routes are judged again, because a model may have been asked for in the meantime.
        awake = self._awake_routes(table)
        in_use = {text_id for route in awake for text_id in (route.text_id, *route.adapter_texts.values())}
        self._encoders.keep_only(in_use)

    def _awake_routes(self, table: Routes) -> list[Route]:
        return [route for route in table.routes if route.wanted or route.name in self.demand]

    def _retire_replicas(self, addresses: set[str]) -> None:
        self._retired = [replica for replica in self._retired if not replica.task.done()]
        for address in addresses:
            replica = self._replicas_by_address.pop(address)
            self._retired.append(replica)
            replica.retire()

    def _update_models(self, table: Routes) -> None:
        self._models = dict.fromkeys(route.name for route in table.routes)
        # A model that is still loading comes first, so that one which is served keeps an alias until it is taken.
        routes = sorted(table.routes, key=lambda route: bool(route.text_id))
        self._names_by_alias = {alias: route.name for route in routes for alias in route.aliases}
        self._failures = dict(table.failures)
        self._unusable = {}
        for route in table.routes:
            if problem := self._encoders.problems.get(route.text_id):
                self._unusable[route.name] = problem
            elif route.text_id:
                replicas = [self._replicas_by_address[address] for address in route.replicas]
                self._models[route.name] = Model(route, replicas, self._encoders.opened.get(route.text_id))
