"""The links between the stages of a pipeline: one gRPC stream from each stage's first rank to the next one's.

A message is named flat arrays, like a batch. It holds a prompt's tokens, so the streams use mutual TLS, under a token
that only the two neighbours are told. Sending never waits, and gRPC's threads receive while the rank computes.
"""

import contextlib
import queue
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np

from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import pack_arrays, unpack_arrays
from quantmesh_protos.runtime import channels, mesh_tls

_SERVICE = "quantmesh.Ring"
_METHOD = "Pass"
_SERVER_OPTIONS = (*channels.SERVER_OPTIONS, ("grpc.max_receive_message_length", -1))


class Ring:
    """One stage's place in the ring. It listens from the start, and the stage before it connects to its `address`."""

    def __init__(self, host: str) -> None:
        # In both queues, None says that the ring is broken.
        self._inbox = queue.SimpleQueue[bytes | None]()
        self._outbox = queue.SimpleQueue[bytes | None]()
        self._held = contextlib.ExitStack()
        handlers: dict[str, Any] = {_METHOD: grpc.stream_unary_rpc_method_handler(self._take_messages)}
        service = grpc.method_handlers_generic_handler(_SERVICE, handlers)
        server = grpc.server(ThreadPoolExecutor(1), [service], options=_SERVER_OPTIONS)
        token = secrets.token_hex(32)
        port = server.add_secure_port(channels.join_address(host, 0), mesh_tls.server_credentials(token))
        server.start()
        self._held.callback(server.stop, None)
        # The address is a secret.
        self.address = f"{token}@{channels.join_address(host, port)}"

    def connect(self, next_address: str) -> None:
        token, _, place = next_address.partition("@")
        options = (*channels.CHANNEL_OPTIONS, *mesh_tls.CHANNEL_OPTIONS)
        channel = self._held.enter_context(grpc.secure_channel(place, mesh_tls.channel_credentials(token), options))
        stream: Any = channel.stream_unary(f"/{_SERVICE}/{_METHOD}")
        self._call = stream.future(iter(self._outbox.get, None))
        self._call.add_done_callback(lambda _: self.abort())

    def send(self, arrays: Batch) -> None:
        self._outbox.put(pack_arrays(arrays).tobytes())

    def receive(self) -> Batch:
        """Waits for the previous stage's next message."""
        if (message := self._inbox.get()) is None:
            self.abort()
            raise RuntimeError("a stage of the pipeline has stopped")
        return unpack_arrays(np.frombuffer(message, np.int32))

    def abort(self) -> None:
        """Makes `receive` raise `RuntimeError`, here and then in every other stage."""
        self._inbox.put(None)
        self._outbox.put(None)

    def close(self) -> None:
        self.abort()
        self._held.close()

    def _take_messages(self, messages: Iterator[bytes], _: Any) -> bytes:
        with contextlib.suppress(grpc.RpcError):
            for message in messages:
                self._inbox.put(message)
        self._inbox.put(None)
        return b""
