"""`quantmesh chat`: a conversation in the terminal, with a running mesh."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import grpc

from quantmesh.rpc_requests import explain
from quantmesh_protos import channels, keys
from quantmesh_protos.errors import InvalidArgumentError, NotFoundError
from quantmesh_protos.v1 import inference_pb2 as pb
from quantmesh_protos.v1.inference_pb2_grpc import InferenceStub


def converse(address: str, ca_file: str | None, key: str | None, request: pb.ChatRequest) -> None:
    """Chats until the input ends.

    `request` has the model, the sampling and any system message. Ctrl-C cuts a reply short.
    """
    with channels.open_channel(address, ca_file) as channel:
        stub, metadata, opening = InferenceStub(channel), keys.bearing(key), len(request.messages)
        try:
            names = [model.name for model in stub.ListModels(pb.ListModelsRequest(), metadata=metadata).models]
        except grpc.RpcError as error:
            raise explain(address, error) from None
        request.model = request.model or next(iter(names), "")
        if request.model not in names:
            raise NotFoundError(f"the model {request.model!r} is not served; these are: {', '.join(names) or 'none'}")
        _note(f"Chatting with {request.model}. /clear starts again, and /exit or Ctrl-D ends.")
        for line in _lines():
            if line == "/clear":
                del request.messages[opening:]
                continue
            request.messages.add(role="user", content=line)
            try:
                reply = _show(stub.Chat(request, metadata=metadata))
                request.messages.add(role="assistant", content=reply)
            except grpc.RpcError as error:
                if not isinstance(known := explain(address, error), InvalidArgumentError) or not sys.stdin.isatty():
                    raise known from None
                _note(f"error: {known}")
                del request.messages[-1]


def _lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        if sys.stdin.isatty():
            import readline  # noqa: F401  # gives `input` its editing keys
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) != "/exit":
            if line:
                yield line.encode(errors="replace").decode()


def _show(call: Any) -> str:
    began, times, texts = time.monotonic(), [], []
    try:
        for piece in call:
            times.append(time.monotonic())
            texts.append(piece.text)
            print(piece.reasoning_content, end="", file=sys.stderr, flush=True)
            print(piece.text, end="", flush=True)
    except KeyboardInterrupt:
        call.cancel()
    print(flush=True)
    if times:
        rate = (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else 1 / (times[0] - began)
        _note(f"[{len(times)} tokens, {rate:.1f} tokens/s, the first after {times[0] - began:.2f} s]")
    return "".join(texts)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
