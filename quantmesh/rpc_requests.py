"""Writes the gRPC requests of `Client` and `AsyncClient`, and words their failures."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import grpc

from quantmesh.inputs import Asked
from quantmesh_gateway.text.conversation import SWITCHES, Conversation, plain_messages, plain_tools, tool_use
from quantmesh_protos import errors
from quantmesh_protos.v1 import inference_pb2 as pb

Request = pb.GenerateRequest | pb.ChatRequest

WINDOW = 256  # outputs that are asked for at once: enough to fill the workers, and not the gateway's queue
_NO_LIMIT = 2**31 - 1


def make_request(asked: Asked, model: str | None) -> Request:
    given = asked.input
    request: Request
    if isinstance(given, Conversation):
        request = _chat_request(given)
    elif isinstance(given, str):
        request = pb.GenerateRequest(text=given)
    else:
        request = pb.GenerateRequest(tokens=pb.TokenIds(ids=given))
    request.model = model or ""
    request.cache_salt = asked.cache_salt
    request.sampling.CopyFrom(pb.SamplingParams(**asked.sampling))
    request.sampling.max_tokens = asked.sampling["max_tokens"] or _NO_LIMIT
    return request


def start(stub: Any, request: Request, metadata: Any) -> Any:
    return (stub.Chat if isinstance(request, pb.ChatRequest) else stub.Generate)(request, metadata=metadata)


def has_tokens(piece: pb.Completion) -> bool:
    """Tells an output's messages from those that only keep its stream alive."""
    return bool(piece.token_ids)


@contextlib.contextmanager
def explaining(address: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, grpc.aio.UsageError) as error:  # an id beyond 32 bits, no Unicode, a closed channel
        raise errors.InvalidArgumentError(f"the request cannot be sent: {error}") from None
    except grpc.RpcError as error:
        raise explain(address, error) from None


def explain(address: str, error: grpc.RpcError) -> errors.QuantmeshError:
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        return errors.UnavailableError(f"quantmesh at {address} is unavailable: {error.details()}")
    return errors.from_rpc(error)


def _chat_request(chat: Conversation) -> pb.ChatRequest:
    functions, choice = plain_tools(chat.tools), chat.tool_choice
    use = tool_use(chat, functions)
    request = pb.ChatRequest(
        chat_template_kwargs=_dump(chat.chat_template_kwargs),
        **{name: getattr(chat, name) for name in SWITCHES},
    )
    if isinstance(choice, str):
        request.tool_choice = choice
    elif choice and choice.get("type") == "allowed_tools":
        request.tool_choice = choice["allowed_tools"]["mode"] if use.functions else "none"
        request.allowed_tools.extend(use.functions)
    elif choice:
        request.tool_name = choice["function"]["name"]
    for message in plain_messages(chat.messages):
        added = request.messages.add(
            reasoning_content=message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"),
            **{key: message.get(key) for key in ("role", "content", "name", "tool_call_id")},
        )
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            added.tool_calls.add(id=call.get("id"), name=name, arguments=text)
    for function in functions.values():
        plain = {key: function.get(key) for key in ("name", "description", "strict")}
        request.tools.add(parameters=_dump(function.get("parameters")), **plain)
    return request


def _dump(value: Any) -> str | None:
    return None if value is None else json.dumps(value)
