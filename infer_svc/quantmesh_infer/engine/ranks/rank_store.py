"""The key-value store through which `torch.distributed` introduces ranks on different machines to each other.

torch's own TCPStore serves whoever connects. This one is served over mutual TLS, to those who know the replica's token.
"""

import contextlib
import datetime
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import torch

from quantmesh_protos.runtime import channels, mesh_tls

_SERVICE = "quantmesh.RankStore"
_JOIN_TIME = datetime.timedelta(minutes=2)
_POLL_SECONDS = 0.01


def serve(host: str, token: str, held: contextlib.ExitStack) -> str:
    """Serves an empty store on a free port until `held` closes, and gives its address. Values travel as hex."""
    values: dict[str, str] = {}

    def read(key: str, _: Any) -> bytes:
        return _encode(values.get(key))

    def write(pair: list[str], _: Any) -> bytes:
        key, value = pair
        values[key] = value
        return _encode(None)

    def add(pair: tuple[str, int], _: Any) -> bytes:
        # torch keeps a counter as decimal text.
        key, amount = pair
        total = int(bytes.fromhex(values.get(key, "")) or 0) + amount
        values[key] = str(total).encode().hex()
        return _encode(total)

    methods: dict[str, Any] = {"Read": read, "Write": write, "Add": add}
    handlers: dict[str, Any] = {
        name: grpc.unary_unary_rpc_method_handler(method, json.loads) for name, method in methods.items()
    }
    service = grpc.method_handlers_generic_handler(_SERVICE, handlers)
    # With one thread, the calls take turns.
    server = grpc.server(held.enter_context(ThreadPoolExecutor(1)), [service], options=channels.SERVER_OPTIONS)
    port = server.add_secure_port(channels.join_address(host, 0), mesh_tls.server_credentials(token))
    server.start()
    held.callback(server.stop, None)
    return channels.join_address(host, port)


class RankStore(torch.distributed.Store):  # type: ignore[name-defined, misc]
    """One rank's connection to the store. torch calls it for as long as its process group lives."""

    def __init__(self, address: str, token: str) -> None:
        super().__init__()
        options = (*channels.CHANNEL_OPTIONS, *mesh_tls.CHANNEL_OPTIONS)
        self._channel = grpc.secure_channel(address, mesh_tls.channel_credentials(token), options)

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._call("Write", [key, data.hex()])

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes.fromhex(self._call("Read", key))

    def add(self, key: str, value: int) -> int:
        return int(self._call("Add", [key, value]))

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._call("Read", key) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta = _JOIN_TIME) -> None:
        deadline = time.monotonic() + min(timeout, _JOIN_TIME).total_seconds()
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError("another rank did not come to the rendezvous")
            time.sleep(_POLL_SECONDS)

    def _call(self, method: str, request: Any) -> Any:
        call: Any = self._channel.unary_unary(f"/{_SERVICE}/{method}")
        return json.loads(call(_encode(request), timeout=_JOIN_TIME.total_seconds()))


def _encode(value: Any) -> bytes:
    return json.dumps(value).encode()
