"""The `Controller` gRPC service: it tells gateways where the replicas are, and receives their demand."""

import collections
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from quantmesh_infer.control import api_key_changes, status, text_store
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
        logging.getLogger("quantmesh_infer.control").setLevel(logging.INFO)

    async def WatchRoutes(self, request: WatchRoutesRequest, context: _Context) -> AsyncIterator[Routes]:
        models = self._controller.models
        while True:
            # The event is taken first, so that a change during the `yield` is not missed.
            changed = self._controller.changed
            routes = {name: Route(name=name, aliases=new.options.aliases) for name, new in models.pending.items()}
            routes |= {name: _route(deployment) for name, deployment in models.serving.items()}
            failures = {failure.name: failure.cause for failure in models.failures.describe()}
            keys = api_key_changes.read()
            yield Routes(
                routes=routes.values(),
                log=self._log.lines,
                failures=failures,
                revision=self._controller.revision,
                added_keys=keys.added,
                revoked_keys=keys.revoked,
            )
            await changed.wait()

    async def ReportDemand(self, request_iterator: AsyncIterator[Demand], context: _Context) -> ReportDemandResponse:
        # Each gateway keeps one such stream open.
        self._controller.gateway_count += 1
        try:
            async for demand in request_iterator:
                self._controller.report_demand(context, dict(demand.outputs))
        finally:
            self._controller.gateway_count -= 1
            self._controller.report_demand(context, {})
        return ReportDemandResponse()

    async def GetStats(self, request: GetStatsRequest, context: _Context) -> Stats:
        serving = self._controller.models.serving
        store_usage = await self._controller.loaders.store_usage()
        return Stats(
            restarts={name: deployment.restarts for name, deployment in serving.items()},
            wakes={name: deployment.wakes for name, deployment in serving.items()},
            weights={name: ParseDict(deployment.weights, WeightSummary()) for name, deployment in serving.items()},
            models=status.describe_models(self._controller),
            failures=status.describe_failures(self._controller),
            store_bytes={usage.loader.host: usage.entry_bytes for usage in store_usage},
            prefix_cache_bytes={usage.loader.host: usage.prefix_bytes for usage in store_usage},
        )

    async def GetText(self, request: GetTextRequest, context: _Context) -> TextSpec:
        for deployment in self._controller.models.serving.values():
            if (text := text_store.find(deployment, request.text_id)) is not None:
                return text
        await context.abort(grpc.StatusCode.NOT_FOUND, f"no model has the text {request.text_id}")


def _route(deployment: Deployment) -> Route:
    replicas = deployment.replicas
    adapters = deployment.served_adapters
    adapter_texts = {
        name: text_store.adapter_text_id(deployment, adapter) for name, adapter in adapters.items() if adapter.text
    }
    needs_user = bool(replicas) and all(replica.needs_user for replica in replicas)
    return Route(
        name=deployment.options.name,
        aliases=deployment.options.aliases,
        max_num_seqs=deployment.options.max_num_seqs,
        deployment=deployment.id,
        version=deployment.version,
        uses_gpu=deployment.uses_gpu,
        text_id=deployment.text_id,
        capabilities=deployment.capabilities,
        vocab_size=deployment.vocab_size,
        max_model_len=deployment.max_model_len,
        replicas=[replica.started.address for replica in replicas if replica.started],
        wanted=len(replicas),
        adapters={name: adapter.id for name, adapter in adapters.items()},
        adapter_texts=adapter_texts,
        chat_adapters=[name for name, adapter in adapters.items() if "chat_template" in adapter.text],
        adapter_problems={name: adapter.problem for name, adapter in adapters.items() if adapter.problem},
        may_sleep=deployment.options.may_sleep,
        starting=any(
            replica.starts_slowly or (replica.state == "starting" and not replica.problem) for replica in replicas
        ),
        problem=replicas[0].problem if needs_user else "",
    )


class _RecentLog(logging.Handler):
    """Keeps the controller's latest lines for the gateways, whose logs are the ones that an operator reads."""

    def __init__(self, on_new_line: Callable[[], None]) -> None:
        super().__init__(logging.INFO)
        self.lines: collections.deque[LogLine] = collections.deque(maxlen=_KEPT_LOG_LINES)
        self._on_new_line = on_new_line

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="replace").decode()
        self.lines.append(LogLine(time=record.created, text=text))
        self._on_new_line()
