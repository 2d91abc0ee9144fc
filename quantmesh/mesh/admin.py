"""A client of `Admin`, at a gateway or at the controller of a Ray cluster."""

import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from quantmesh.mesh.model_paths import in_working_folder, with_whole_paths
from quantmesh_protos import errors
from quantmesh_protos.options import DEFAULT_ADDRESS, DeployOptions
from quantmesh_protos.runtime import channels, keys
from quantmesh_protos.runtime.local_users import is_loopback, socket_users
from quantmesh_protos.v1 import admin_pb2 as pb
from quantmesh_protos.v1 import admin_pb2_grpc

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoint:
    """Where `Admin` is reached. Without an address, it is the mesh of this Ray job, or the one on this machine."""

    address: str | None
    key: str | None = None
    ca_file: str | None = None
    # At a controller, the key is the mesh's secret.
    is_controller: bool = False


class MeshAdmin:
    """Calls `Admin`, and raises its failures as the project's own errors."""

    def __init__(self, channel: grpc.aio.Channel, metadata: keys.Metadata) -> None:
        self._stub = admin_pb2_grpc.AdminStub(channel)
        self._metadata = metadata

    async def deploy(
        self,
        options: DeployOptions,
        drop_adapters: Sequence[str] = (),
        take_names: bool = False,
        is_watched: bool = True,
    ) -> None:
        """Shows the load's progress, and then prints its notices. If nobody watches, only those go to the log."""
        # Commands that deploy nothing start sooner without this import.
        from quantmesh.progress import LoadProgress

        request = pb.DeployRequest(options=_as_json(options), drop_adapters=drop_adapters, take_names=take_names)
        call = self._stub.Deploy(request, metadata=self._metadata)
        notices: list[str] = []
        try:
            with LoadProgress() as show:
                async for event in call:
                    if event.notice:
                        notices.append(event.notice)
                    elif is_watched:
                        show(event.stage, event.done_bytes, event.total_bytes)
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None
        finally:
            call.cancel()
        # Each replica may give the same notices.
        for notice in dict.fromkeys(notices):
            if is_watched:
                print(notice, file=sys.stderr)
            else:
                logger.warning("%s: %s", options.name, notice)

    async def scale(self, name: str, changes: Mapping[str, Any]) -> None:
        """Changes scaling options. One whose value is None is not given."""
        await _await_call(self._stub.Scale(pb.ScaleRequest(name=name, **changes), metadata=self._metadata))

    async def undeploy(self, name: str, cause: str = "") -> None:
        await _await_call(self._stub.Undeploy(pb.UndeployRequest(name=name, cause=cause), metadata=self._metadata))

    async def load_adapter(self, model: str, name: str, path: str, take_name: bool = False) -> None:
        request = pb.LoadAdapterRequest(model=model, name=name, path=in_working_folder(path), take_name=take_name)
        await _await_call(self._stub.LoadAdapter(request, metadata=self._metadata))

    async def unload_adapter(self, name: str) -> None:
        await _await_call(self._stub.UnloadAdapter(pb.UnloadAdapterRequest(name=name), metadata=self._metadata))

    async def compare(
        self,
        models: Sequence[DeployOptions],
        mesh_options: Mapping[str, str],
        api_keys: Mapping[str, str],
        dry_run: bool,
    ) -> pb.CompareResponse:
        request = pb.CompareRequest(
            models=map(_as_json, models), mesh_options=mesh_options, api_keys=api_keys, dry_run=dry_run
        )
        response: pb.CompareResponse = await _await_call(self._stub.Compare(request, metadata=self._metadata))
        return response

    async def status(self) -> pb.StatusResponse:
        status: pb.StatusResponse = await _await_call(self._stub.Status(pb.StatusRequest(), metadata=self._metadata))
        return status


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[MeshAdmin]:
    """Connects to `Admin`. It fails at once if nothing answers there."""
    address = endpoint.address or DEFAULT_ADDRESS
    if endpoint.is_controller:
        channel = channels.open_mesh_channel(address, endpoint.key or "")
        problem = f"no controller answers at {address}, or its mesh has another {keys.SECRET_VARIABLE}"
    else:
        channel = channels.open_async_channel(address, endpoint.ca_file)
        problem = (
            f"no mesh answers at {address}; start one, or give its gRPC port with --address, "
            "and for TLS an https:// before that or --ssl-ca-certs"
        )
    async with channel:
        if not await _is_reachable(channel):
            raise errors.UnavailableError(problem)
        proof = () if endpoint.is_controller else owner_proof(address)
        yield MeshAdmin(channel, (*keys.bearing(endpoint.key), *proof))


async def _is_reachable(channel: grpc.aio.Channel) -> bool:
    """Waits for the first attempt to connect. `channel_ready` would keep trying for ever."""
    while True:
        state = channel.get_state(try_to_connect=True)
        if state in (grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.TRANSIENT_FAILURE):
            return state == grpc.ChannelConnectivity.READY
        await channel.wait_for_state_change(state)


def owner_proof(address: str) -> keys.Metadata:
    """Returns the metadata that proves to a gateway on this machine that its owner is calling.

    It is empty for another machine, and for a port on which another user listens.
    """
    host, port = channels.split_address(address)
    is_local = is_loopback(host) or host in ("0.0.0.0", "::")
    if is_local and socket_users(port) <= {os.geteuid()} and (secret := keys.known_secret()):
        return ((keys.OWNER_HEADER, keys.owner_token(secret, port)),)
    return ()


def _as_json(options: DeployOptions) -> str:
    return with_whole_paths(options).model_dump_json()


async def _await_call(call: Any) -> Any:
    try:
        return await call
    except grpc.RpcError as error:
        raise errors.from_rpc(error) from None
