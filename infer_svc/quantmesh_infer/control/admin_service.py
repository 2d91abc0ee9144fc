"""The `Admin` gRPC service, at the controller. Gateways pass their callers' requests on to it."""

import asyncio
import json
import logging
from typing import Any

import grpc

from quantmesh_infer.control import api_key_changes, comparison, mesh_settings, status
from quantmesh_infer.control.controller import Controller
from quantmesh_infer.control.deployment import Adapter
from quantmesh_infer.worker import process
from quantmesh_protos.documents import parse_json
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.options import MAX_REPLICAS, SCALING_OPTIONS, SETTINGS_OPTIONS, DeployOptions
from quantmesh_protos.runtime import channels, keys
from quantmesh_protos.v1 import admin_pb2 as pb
from quantmesh_protos.v1 import admin_pb2_grpc

logger = logging.getLogger(__name__)

_Context = grpc.aio.ServicerContext[Any, Any]

# Each comparison takes one of a loader's child processes.
_COMPARISONS_AT_ONCE = 4


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(self, controller: Controller, model_root: str) -> None:
        self._model_root = model_root
        self._controller = controller
        self.address = ""

    async def Deploy(self, request: pb.DeployRequest, context: _Context) -> None:  # type: ignore[override]
        async with channels.report_errors(context):
            options = _read_options(request.options)
            events: asyncio.Queue[pb.DeployEvent | None] = asyncio.Queue()
            # A replica keeps `report` for its restarts, long after this call has ended.
            is_listening = True

            def report(event: pb.DeployEvent) -> None:
                if is_listening:
                    events.put_nowait(event)

            root = self._model_root_for(context)
            deploying = asyncio.create_task(
                self._controller.deploy(options, root, report, request.drop_adapters, request.take_names)
            )
            deploying.add_done_callback(lambda _: events.put_nowait(None))
            try:
                while event := await events.get():
                    await context.write(event)
                await deploying
            finally:
                is_listening = False
                deploying.cancel()

    async def Scale(self, request: pb.ScaleRequest, context: _Context) -> pb.ScaleResponse:
        async with channels.report_errors(context):
            changes = {field.name: value for field, value in request.ListFields() if field.name in SCALING_OPTIONS}
            if not changes:
                raise InvalidArgumentError(f"give at least one of {', '.join(SCALING_OPTIONS)}")
            if not 0 <= request.replicas <= MAX_REPLICAS:
                raise InvalidArgumentError(f"replicas should be a number from 0 to {MAX_REPLICAS}")
            await self._controller.scale(self._controller.models.first_name(request.name), changes)
            return pb.ScaleResponse()

    async def Undeploy(self, request: pb.UndeployRequest, context: _Context) -> pb.UndeployResponse:
        async with channels.report_errors(context):
            await self._controller.undeploy(self._controller.models.first_name(request.name), request.cause)
            return pb.UndeployResponse()

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: _Context) -> pb.LoadAdapterResponse:
        async with channels.report_errors(context):
            if not request.name or not request.path:
                raise InvalidArgumentError("an adapter needs a name and a path")
            adapter = Adapter(request.name, request.path, self._model_root_for(context))
            base = self._controller.models.first_name(request.model)
            await self._controller.adapters.load(base, adapter, request.take_name)
            return pb.LoadAdapterResponse(id=adapter.id)

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: _Context) -> pb.UnloadAdapterResponse:
        async with channels.report_errors(context):
            await self._controller.adapters.unload(request.name)
            return pb.UnloadAdapterResponse()

    def _model_root_for(self, context: _Context) -> str:
        """Returns the folder inside which this caller may name local files."""
        return keys.model_root_for(tuple(context.invocation_metadata() or ()), self._model_root)

    async def Status(self, request: pb.StatusRequest, context: _Context) -> pb.StatusResponse:
        store_usage = await self._controller.loaders.store_usage()
        return pb.StatusResponse(
            models=status.describe_models(self._controller),
            failures=status.describe_failures(self._controller),
            controller=status.describe_process(process.current()),
            controller_address=self.address,
            gateways=self._controller.gateway_count,
            mesh_options=json.dumps(mesh_settings.describe()),
            loaders=[status.describe_process(usage.loader) for usage in store_usage],
            prefix_cache_bytes={usage.loader.host: usage.prefix_bytes for usage in store_usage},
        )

    async def Compare(self, request: pb.CompareRequest, context: _Context) -> pb.CompareResponse:
        controller = self._controller
        limit = asyncio.Semaphore(_COMPARISONS_AT_ONCE)

        async def compare(wanted: DeployOptions) -> pb.ModelComparison:
            async with limit:
                running = controller.models.serving.get(wanted.name)
                root = self._model_root_for(context)
                return await comparison.compare(controller.loaders, wanted, running, root, controller.node_id)

        async with channels.report_errors(context):
            models = [_read_options(options) for options in request.models]
            if needs_restart := mesh_settings.needing_restart(request.mesh_options):
                return pb.CompareResponse(needs_restart=needs_restart)
            response = pb.CompareResponse()
            if mesh_settings.replaces_api_keys(request.mesh_options):
                response = self._replace_api_keys(dict(request.api_keys), request.dry_run)
            if not request.dry_run:
                mesh_settings.record_mesh_file(request.mesh_options)
            response.models.extend(await asyncio.gather(*map(compare, models)))
            return response

    def _replace_api_keys(self, wanted: dict[str, str], dry_run: bool) -> pb.CompareResponse:
        if not wanted:
            raise InvalidArgumentError("api_keys should have at least one key, since mesh_options has api_key")
        current = api_key_changes.read().current
        added = sorted(wanted[digest] for digest in wanted.keys() - current.keys())
        revoked = sorted(current[digest] for digest in current.keys() - wanted.keys())
        if not dry_run:
            api_key_changes.replace_by(wanted)
            logger.info("The API keys have changed: added %s, revoked %s", added, revoked)
            self._controller.wake_gateways()
        return pb.CompareResponse(added_keys=added, revoked_keys=revoked)


def _read_options(text: str) -> DeployOptions:
    if not isinstance(values := parse_json("options", text), dict):
        raise InvalidArgumentError("options should be a JSON object")
    for name in (*SETTINGS_OPTIONS, "limit_mm_per_prompt"):
        # A string here could name a file, and only the caller may read that.
        if isinstance(values.get(name), str):
            raise InvalidArgumentError(f"{name} should be a JSON object in this request")
    return DeployOptions(**values)
