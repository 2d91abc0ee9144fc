"""The `Admin` gRPC service, which passes calls on to the controller."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import grpc

from quantmesh_gateway.api import access
from quantmesh_gateway.routing.router import Router
from quantmesh_protos import errors
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.runtime import channels, keys
from quantmesh_protos.v1 import admin_pb2 as pb
from quantmesh_protos.v1 import admin_pb2_grpc

_Context = grpc.aio.ServicerContext[Any, Any]
# A call waits this long for a controller to come back.
_RESTART_SECONDS = 30
# This header marks a call whose caller may see only the status.
_VISITOR = ("x-forwarded-rights", "status")
_METADATA_BY_CALLER: dict[access.Caller, keys.Metadata] = {
    access.Caller.OWNER: (),
    access.Caller.ADMIN: (keys.NOT_FROM_OWNER,),
    access.Caller.VISITOR: (keys.NOT_FROM_OWNER, _VISITOR),
}


class AdminProxy(admin_pb2_grpc.AdminServicer):
    """Checks who calls, and forwards the call. One that changes a model returns when this gateway has the change."""

    def __init__(self, router: Router, options: MeshOptions) -> None:
        self._router = router
        self._options = options
        # The gateway sets its gRPC port here, once it listens.
        self.port = 0

    async def Deploy(self, request: pb.DeployRequest, context: _Context) -> None:  # type: ignore[override]
        async with self._controller(context) as (controller, metadata):
            call = controller.Deploy(request, metadata=metadata)
            try:
                async for event in call:
                    await context.write(event)
            finally:
                call.cancel()
            await self._router.catch_up()
            await self._router.until_answering(DeployOptions(**json.loads(request.options)).name)

    async def Scale(self, request: pb.ScaleRequest, context: _Context) -> pb.ScaleResponse:
        async with self._controller(context) as (controller, metadata):
            response: pb.ScaleResponse = await controller.Scale(request, metadata=metadata)
            await self._router.until_answering(request.name, max(request.replicas, request.min_replicas))
            return response

    async def Undeploy(self, request: pb.UndeployRequest, context: _Context) -> pb.UndeployResponse:
        async with self._controller(context) as (controller, metadata):
            response: pb.UndeployResponse = await controller.Undeploy(request, metadata=metadata)
            await self._router.catch_up()
            return response

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: _Context) -> pb.LoadAdapterResponse:
        async with self._controller(context) as (controller, metadata):
            response: pb.LoadAdapterResponse = await controller.LoadAdapter(request, metadata=metadata)
            await self._router.catch_up()
            return response

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: _Context) -> pb.UnloadAdapterResponse:
        async with self._controller(context) as (controller, metadata):
            response: pb.UnloadAdapterResponse = await controller.UnloadAdapter(request, metadata=metadata)
            await self._router.catch_up()
            return response

    async def Compare(self, request: pb.CompareRequest, context: _Context) -> pb.CompareResponse:
        async with self._controller(context) as (controller, metadata):
            response: pb.CompareResponse = await controller.Compare(request, metadata=metadata)
            # A revoked key must be refused by the time that `apply` says so.
            await self._router.catch_up()
            return response

    async def Status(self, request: pb.StatusRequest, context: _Context) -> pb.StatusResponse:
        async with self._controller(context, takes_visitors=True) as (controller, metadata):
            response: pb.StatusResponse = await controller.Status(request, metadata=metadata)
            if _VISITOR in metadata:
                # A model's options may hold a token, in its engine_kwargs.
                response.ClearField("mesh_options")
                for model in response.models:
                    model.ClearField("options")
            return response

    async def _admit(self, context: _Context, takes_visitors: bool) -> keys.Metadata:
        """Refuses a caller that has no right. Gives the metadata with which the call goes on to the controller."""
        given = dict(context.invocation_metadata() or ())
        secret = self._router.secret
        has_api_key = self._router.api_keys.are_required
        caller = await asyncio.to_thread(
            access.identify_admin, self._options, has_api_key, self.port, secret, context.peer(), given
        )
        if caller is access.Caller.VISITOR and not takes_visitors:
            raise errors.PermissionDeniedError(access.OWNER_ONLY)
        return (*keys.bearing(secret), keys.FORWARDED, *_METADATA_BY_CALLER[caller])

    @contextlib.asynccontextmanager
    async def _controller(
        self, context: _Context, takes_visitors: bool = False
    ) -> AsyncIterator[tuple["admin_pb2_grpc.AdminAsyncStub", keys.Metadata]]:
        """Gives the controller's stub and the metadata for it, and turns any error into the call's status."""
        async with channels.report_errors(context):
            metadata = await self._admit(context, takes_visitors)
            channel = self._router.controller
            if channel is None:
                raise errors.UnavailableError(access.STARTING)
            try:
                async with asyncio.timeout(_RESTART_SECONDS):
                    await channel.channel_ready()
            except TimeoutError:
                raise errors.UnavailableError("the controller does not answer") from None
            try:
                yield admin_pb2_grpc.AdminStub(channel), metadata
            except grpc.RpcError as error:
                raise errors.from_rpc(error) from None
