"""The `Admin` gRPC service, which passes calls on to the controller."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import grpc

from quantmesh_gateway.api import access
from quantmesh_gateway.routing.router import Router
from quantmesh_protos import channels, errors, keys, tasks
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.v1 import admin_pb2 as pb
from quantmesh_protos.v1 import admin_pb2_grpc

_Context = grpc.aio.ServicerContext[Any, Any]
_RESTART_SECONDS = 30  # that a call waits for a controller to come back


class AdminProxy(admin_pb2_grpc.AdminServicer):
    def __init__(self, router: Router, options: MeshOptions) -> None:
        self._router, self._options = router, options

    @property
    def _metadata(self) -> keys.Metadata:
        return (*keys.bearing(self._router.secret), keys.FORWARDED)

    async def Deploy(self, request: pb.DeployRequest, context: _Context) -> None:  # type: ignore[override]
        async with self._controller(context) as controller:
            call = controller.Deploy(request, metadata=self._metadata)
            try:
                async for event in call:
                    await context.write(event)
            finally:
                call.cancel()
            await self._router.until_answering(DeployOptions(**json.loads(request.options)).name)

    async def Scale(self, request: pb.ScaleRequest, context: _Context) -> pb.ScaleResponse:
        async with self._controller(context) as controller:
            response: pb.ScaleResponse = await controller.Scale(request, metadata=self._metadata)
            await self._router.until_answering(request.name, max(request.replicas, request.min_replicas))
            return response

    async def Undeploy(self, request: pb.UndeployRequest, context: _Context) -> pb.UndeployResponse:
        async with self._controller(context) as controller:
            response: pb.UndeployResponse = await controller.Undeploy(request, metadata=self._metadata)
            return response

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: _Context) -> pb.LoadAdapterResponse:
        async with self._controller(context) as controller:
            response: pb.LoadAdapterResponse = await controller.LoadAdapter(request, metadata=self._metadata)
            routed = self._router.until(lambda: any(each.adapter_id == response.id for each in self._router.offered))
            await tasks.first_of(routed, timeout=_RESTART_SECONDS)  # another call may have removed it already
            return response

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: _Context) -> pb.UnloadAdapterResponse:
        async with self._controller(context) as controller:
            response: pb.UnloadAdapterResponse = await controller.UnloadAdapter(request, metadata=self._metadata)
            return response

    async def Status(self, request: pb.StatusRequest, context: _Context) -> pb.StatusResponse:
        async with self._controller(context) as controller:
            response: pb.StatusResponse = await controller.Status(request, metadata=self._metadata)
            return response

    @contextlib.asynccontextmanager
    async def _controller(self, context: _Context) -> AsyncIterator["admin_pb2_grpc.AdminAsyncStub"]:
        async with channels.report_errors(context):
            access.check_admin(
                self._options, context.peer(), dict(context.invocation_metadata() or ()).get("authorization")
            )
            if (channel := self._router.controller) is None:
                raise errors.UnavailableError("the mesh is still starting; try again shortly")
            try:
                async with asyncio.timeout(_RESTART_SECONDS):
                    await channel.channel_ready()
            except TimeoutError:
                raise errors.UnavailableError("the controller does not answer") from None
            try:
                yield admin_pb2_grpc.AdminStub(channel)
            except grpc.RpcError as error:
                raise errors.from_rpc(error) from None
