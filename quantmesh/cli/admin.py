"""A client of `Admin`, at a gateway or at the controller of a Ray cluster."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

import grpc

from quantmesh_protos import channels, errors, keys
from quantmesh_protos.options import DEFAULT_ADDRESS, DeployOptions
from quantmesh_protos.v1 import admin_pb2 as pb
from quantmesh_protos.v1 import admin_pb2_grpc


@dataclass(frozen=True)
class Endpoint:
    """Where `Admin` is reached. Without an address, it is the mesh of this Ray job, or the one on this machine."""

    address: str | None
    key: str | None = None
    ca_file: str | None = None


class MeshAdmin:
    def __init__(self, channel: grpc.aio.Channel, key: str | None) -> None:
        self._stub, self._metadata = admin_pb2_grpc.AdminStub(channel), keys.bearing(key)

    async def deploy(self, options: DeployOptions) -> None:
        from quantmesh.progress import LoadProgress  # the actors import this module too, and start sooner without it

        call = self._stub.Deploy(
            pb.DeployRequest(options=with_whole_paths(options).model_dump_json()), metadata=self._metadata
        )
        notices: dict[str, None] = {}
        try:
            with LoadProgress() as show:
                async for event in call:
                    if event.notice:
                        notices[event.notice] = None
                    else:
                        show(event.stage, event.done_bytes, event.total_bytes)
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None
        finally:
            call.cancel()
        for notice in notices:
            print(notice, file=sys.stderr)

    async def scale(self, name: str, changes: Mapping[str, Any]) -> None:
        """Changes scaling options. One whose value is None is not given."""
        await _answer(self._stub.Scale(pb.ScaleRequest(name=name, **changes), metadata=self._metadata))

    async def undeploy(self, name: str) -> None:
        await _answer(self._stub.Undeploy(pb.UndeployRequest(name=name), metadata=self._metadata))

    async def load_adapter(self, model: str, name: str, path: str) -> None:
        request = pb.LoadAdapterRequest(model=model, name=name, path=_whole({name: path}, name).get(name, path))
        await _answer(self._stub.LoadAdapter(request, metadata=self._metadata))

    async def unload_adapter(self, name: str) -> None:
        await _answer(self._stub.UnloadAdapter(pb.UnloadAdapterRequest(name=name), metadata=self._metadata))

    async def status(self) -> pb.StatusResponse:
        status: pb.StatusResponse = await _answer(self._stub.Status(pb.StatusRequest(), metadata=self._metadata))
        return status


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[MeshAdmin]:
    address = endpoint.address or DEFAULT_ADDRESS
    async with channels.open_async_channel(address, endpoint.ca_file) as channel:
        while (state := channel.get_state(try_to_connect=True)) != grpc.ChannelConnectivity.READY:
            if state == grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                raise errors.UnavailableError(
                    f"no mesh answers at {address}; start one, or give its gRPC port with --address, "
                    "and for TLS an https:// before that or --ssl-ca-certs"
                )
            await channel.wait_for_state_change(state)
        yield MeshAdmin(channel, endpoint.key)


async def _answer(call: Any) -> Any:
    try:
        return await call
    except grpc.RpcError as error:
        raise errors.from_rpc(error) from None


def _whole(values: Mapping[str, Any], *keys: str) -> dict[str, str]:
    given = {key: os.path.expanduser(values[key]) for key in keys if isinstance(values.get(key), str)}
    return {key: os.path.abspath(path) for key, path in given.items() if os.path.exists(path)}


def with_whole_paths(options: DeployOptions) -> DeployOptions:
    """Makes local paths absolute.

    The loader has another working folder. The model keeps the name that it was typed with.
    """
    changes: dict[str, Any] = _whole(dict(options), "model", "tokenizer", "chat_template")
    if options.speculative_config:
        changes["speculative_config"] = options.speculative_config | _whole(options.speculative_config, "model")
    if options.quant_kwargs and options.calibration != "self":
        changes["quant_kwargs"] = options.quant_kwargs | _whole(options.quant_kwargs, "calibration")
    if options.lora_modules:
        changes["lora_modules"] = options.lora_modules | _whole(options.lora_modules, *options.lora_modules)
    return options.model_copy(update=changes | {"served_model_name": options.name})
