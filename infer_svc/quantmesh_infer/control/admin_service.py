"""The `Admin` gRPC service, at the controller. Gateways pass their callers' requests on to it."""

import asyncio
import json
from typing import Any

import grpc

from quantmesh_infer.control.controller import Controller
from quantmesh_infer.control.deployment import Adapter
from quantmesh_infer.control.supervisor import ReplicaSupervisor
from quantmesh_infer.worker.process import Place, here
from quantmesh_protos import channels, keys
from quantmesh_protos.documents import parse_document
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import MAX_REPLICAS, SCALING_OPTIONS, DeployOptions
from quantmesh_protos.v1 import admin_pb2 as pb
from quantmesh_protos.v1 import admin_pb2_grpc

_Context = grpc.aio.ServicerContext[Any, Any]


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(self, controller: Controller, model_root: str) -> None:
        self._model_root = model_root
        self._controller = controller
        self.address = ""

    async def Deploy(self, request: pb.DeployRequest, context: _Context) -> None:  # type: ignore[override]
        async with channels.report_errors(context):
            if not isinstance(values := parse_document("options", request.options, is_json=True), dict):
                raise InvalidArgumentError("options should be a JSON object")
            for name in ("quant_kwargs", "engine_kwargs", "speculative_config"):
                if isinstance(values.get(name), str):  # a string may name a file, which is for the caller to read
                    raise InvalidArgumentError(f"{name} should be a JSON object in this request")
            events: asyncio.Queue[pb.DeployEvent | None] = asyncio.Queue()
            listening = True

            def report(event: pb.DeployEvent) -> None:
                if listening:
                    events.put_nowait(event)

            root = self._root_for(context)
            deploying = asyncio.create_task(self._controller.deploy(DeployOptions(**values), root, report))
            deploying.add_done_callback(lambda _: events.put_nowait(None))
            try:
                while event := await events.get():
                    await context.write(event)
                await deploying
            finally:
                listening = False
                deploying.cancel()

    async def Scale(self, request: pb.ScaleRequest, context: _Context) -> pb.ScaleResponse:
        async with channels.report_errors(context):
            changes = {field.name: value for field, value in request.ListFields() if field.name in SCALING_OPTIONS}
            is_bounded = "min_replicas" in changes or "max_replicas" in changes
            if not 0 <= changes.get("replicas", 0 if is_bounded else -1) <= MAX_REPLICAS:
                raise InvalidArgumentError(f"replicas should be a number from 0 to {MAX_REPLICAS}")
            await self._controller.scale(request.name, changes)
            return pb.ScaleResponse()

    async def Undeploy(self, request: pb.UndeployRequest, context: _Context) -> pb.UndeployResponse:
        async with channels.report_errors(context):
            await self._controller.undeploy(request.name)
            return pb.UndeployResponse()

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: _Context) -> pb.LoadAdapterResponse:
        async with channels.report_errors(context):
            if not request.name or not request.path:
                raise InvalidArgumentError("an adapter needs a name and a path")
            adapter = Adapter(request.name, request.path, self._root_for(context))
            await self._controller.load_adapter(request.model, adapter)
            return pb.LoadAdapterResponse(id=adapter.id)

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: _Context) -> pb.UnloadAdapterResponse:
        async with channels.report_errors(context):
            await self._controller.unload_adapter(request.name)
            return pb.UnloadAdapterResponse()

    def _root_for(self, context: _Context) -> str:
        """Bounds the files of a call that came through a gateway. Any other caller can read every file anyway."""
        return self._model_root if keys.FORWARDED in tuple(context.invocation_metadata() or ()) else ""

    async def Status(self, request: pb.StatusRequest, context: _Context) -> pb.StatusResponse:
        loaders, controller = await self._controller.loaders.survey(), self._controller
        models: dict[str, pb.ModelStatus] = {}
        for name, deployment in (*controller.serving.items(), *controller.pending.items()):
            model = models.setdefault(name, pb.ModelStatus(name=name, model=deployment.options.model))
            model.replicas.extend(map(_describe, deployment.replicas))
        for name, deployment in controller.serving.items():
            paths = {own: adapter.path for own, adapter in deployment.served_adapters.items()}
            options = json.dumps(deployment.asked | {"lora_modules": paths or None})
            models[name].MergeFrom(pb.ModelStatus(asleep=deployment.is_asleep, options=options, adapters=paths))
        for replica, name in controller.leaving.items():
            if replica.started:
                models.setdefault(name, pb.ModelStatus(name=name)).replicas.append(_describe(replica))
        return pb.StatusResponse(
            models=models.values(),
            controller=_process(here()),
            controller_address=self.address,
            loaders=[_process(place) for place, _ in loaders],
        )


def _process(place: Place) -> pb.Process:
    return pb.Process(pid=place.pid, node=place.host)


def _describe(replica: ReplicaSupervisor) -> pb.ReplicaStatus:
    return pb.ReplicaStatus(
        state=replica.state,
        ranks=map(_process, replica.places),
        restarts=replica.restarts,
        problem=replica.problem,
        last_restart_cause=replica.last_restart_cause,
        progress=replica.progress,
        kernels=replica.started.kernels if replica.started else "",
    )
