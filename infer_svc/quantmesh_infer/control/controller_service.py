"""The `Controller` gRPC service: it tells gateways where the replicas are, and hears their demand."""

import collections
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from quantmesh_infer.control import status
from quantmesh_infer.control.controller import Controller
from quantmesh_infer.control.deployment import Deployment
from quantmesh_protos.v1 import controller_pb2_grpc
from quantmesh_protos.v1.controller_pb2 import (
    Demand,
    GetStatsRequest,
    GetTextRequest,
    LogLine,
    ReportDemandResponse,
    Route,
    Routes,
    Stats,
    WatchRoutesRequest,
)
from quantmesh_protos.v1.model_pb2 import TextSpec, WeightSummary

_Context = grpc.aio.ServicerContext[Any, Any]
_KEPT_LOG_LINES = 32


class ControllerService(controller_pb2_grpc.ControllerServicer):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._log = _RecentLog(controller.wake_gateways)
        for package in ("quantmesh_infer", "quantmesh_protos"):
            logging.getLogger(package).addHandler(self._log)

    async def WatchRoutes(self, request: WatchRoutesRequest, context: _Context) -> AsyncIterator[Routes]:
        while True:
            changed = self._controller.changed
            routes = {name: Route(name=name) for name in self._controller.pending}
            routes |= {name: _route(each) for name, each in self._controller.serving.items()}
            failures = {failure.name: failure.cause for failure in self._controller.failures.describe()}
            yield Routes(routes=routes.values(), log=self._log.lines, failures=failures)
            await changed.wait()

    async def ReportDemand(self, request_iterator: AsyncIterator[Demand], context: _Context) -> ReportDemandResponse:
        self._controller.gateways += 1  # Each gateway has one such stream open.
        try:
            async for demand in request_iterator:
                self._controller.report_demand(context, dict(demand.outputs))
        finally:
            self._controller.gateways -= 1
            self._controller.report_demand(context, {})
        return ReportDemandResponse()

    async def GetStats(self, request: GetStatsRequest, context: _Context) -> Stats:
        serving = self._controller.serving
        return Stats(
            restarts={name: each.restarts for name, each in serving.items()},
            wakes={name: each.wakes for name, each in serving.items()},
            weights={name: ParseDict(each.weights, WeightSummary()) for name, each in serving.items()},
            models=status.describe_models(self._controller),
            failures=status.describe_failures(self._controller),
            store_bytes={place.host: size for place, size in await self._controller.loaders.survey()},
        )

    async def GetText(self, request: GetTextRequest, context: _Context) -> TextSpec:
        for deployment in self._controller.serving.values():
            if (text := deployment.fetch_text(request.text_id)) is not None:
                return text
        await context.abort(grpc.StatusCode.NOT_FOUND, f"no model has the text {request.text_id}")


def _route(deployment: Deployment) -> Route:
    replicas = deployment.replicas
    adapters = deployment.served_adapters
    return Route(
        name=deployment.options.name,
        text_id=deployment.text_id,
        capabilities=deployment.capabilities,
        vocab_size=deployment.vocab_size,
        max_model_len=deployment.max_model_len,
        replicas=[replica.started.address for replica in replicas if replica.started],
        wanted=len(replicas),
        adapters={name: adapter.id for name, adapter in adapters.items()},
        adapter_texts={name: deployment.adapter_text_id(adapter) for name, adapter in adapters.items() if adapter.text},
        chat_adapters=[name for name, adapter in adapters.items() if "chat_template" in adapter.text],
        adapter_problems={name: adapter.problem for name, adapter in adapters.items() if adapter.problem},
        may_sleep=deployment.options.may_sleep,
        starting=any(replica.state == "starting" and not replica.problem for replica in replicas),
        problem=replicas[0].problem if replicas and all(replica.blocked for replica in replicas) else "",
    )


class _RecentLog(logging.Handler):
    """Keeps the controller's latest warnings for the gateways, whose logs are the ones that an operator reads."""

    def __init__(self, added: Callable[[], None]) -> None:
        super().__init__(logging.WARNING)
        self.lines: collections.deque[LogLine] = collections.deque(maxlen=_KEPT_LOG_LINES)
        self._added = added

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="replace").decode()
        self.lines.append(LogLine(time=record.created, text=text))
        self._added()
