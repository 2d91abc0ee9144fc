"""Writes the gRPC requests of `Client` and `AsyncClient`, and words their failures."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from quantmesh import inputs
from quantmesh.inputs import PromptRequest
from quantmesh_gateway.text.content import Content, Part, TextPart
from quantmesh_gateway.text.conversation import (
    GRPC_CHAT_FIELDS,
    Conversation,
    Json,
    Message,
    ToolUse,
    plain_messages,
    plain_tools,
    tool_use,
    with_read_contents,
)
from quantmesh_protos import errors
from quantmesh_protos.v1 import inference_pb2 as pb

Request = pb.GenerateRequest | pb.ChatRequest

# A client asks for this many outputs at once, which is enough to fill the workers, but not the gateway's queue.
WINDOW = 256
# An unset `max_tokens` would take the model's default, so no limit is sent as the largest one.
_NO_LIMIT = 2**31 - 1
# A call for vectors or scores has at most this many inputs.
_POOLED_IN_A_CALL = 256


def make_request(asked: PromptRequest, model: str | None) -> Request:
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
    request.priority = asked.priority
    request.sampling.CopyFrom(pb.SamplingParams(**asked.sampling))
    request.sampling.max_tokens = asked.sampling["max_tokens"] or _NO_LIMIT
    return request


def embed_requests(prompts: inputs.Prompts, **fields: Any) -> list[pb.EmbedRequest]:
    """Makes the calls that embed these prompts. `fields` are the other fields of each."""
    given = [
        pb.Prompt(text=prompt) if isinstance(prompt, str) else pb.Prompt(tokens=pb.TokenIds(ids=prompt))
        for prompt in inputs.list_prompts(prompts)
    ]
    return [pb.EmbedRequest(inputs=given[part], return_token_ids=True, **fields) for part in _parts(len(given))]


def score_requests(queries: Any, documents: Any, **fields: Any) -> list[pb.RerankRequest]:
    """Makes the calls that score these pairs. `fields` are the other fields of each."""
    queries, documents = inputs.list_pairs(queries, documents)
    return [
        pb.RerankRequest(queries=queries[part], documents=documents[part], return_token_ids=True, **fields)
        for part in _parts(len(documents))
    ]


def _parts(count: int) -> list[slice]:
    return [slice(first, first + _POOLED_IN_A_CALL) for first in range(0, count, _POOLED_IN_A_CALL)]


def start(stub: Any, request: Request, metadata: Any) -> Any:
    """Starts the streaming call that a request belongs to."""
    method = stub.Chat if isinstance(request, pb.ChatRequest) else stub.Generate
    return method(request, metadata=metadata)


def has_tokens(piece: pb.Completion) -> bool:
    """Tells an output's messages from those that only keep its stream alive."""
    return bool(piece.token_ids)


@contextlib.contextmanager
def explaining(address: str) -> Iterator[None]:
    """Turns the failures of a call into this package's errors."""
    try:
        yield
    except (ValueError, TypeError, grpc.aio.UsageError) as error:
        # The cause may be a token id beyond 32 bits, text that is not Unicode, or a closed channel.
        raise errors.InvalidArgumentError(f"the request cannot be sent: {error}") from None
    except grpc.RpcError as error:
        raise explain(address, error) from None


def explain(address: str, error: grpc.RpcError) -> errors.QuantmeshError:
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        return errors.UnavailableError(f"quantmesh at {address} is unavailable: {error.details()}")
    return errors.from_rpc(error)


def _chat_request(chat: Conversation) -> pb.ChatRequest:
    functions = plain_tools(chat.tools)
    allowed = tool_use(chat, functions)
    request = pb.ChatRequest(
        chat_template_kwargs=_optional_json(chat.chat_template_kwargs),
        messages=chat_messages(chat.messages),
        tools=[_tool(function) for function in functions.values()],
        **{name: getattr(chat, name) for name in GRPC_CHAT_FIELDS},
    )
    _set_tool_choice(request, chat.tool_choice, allowed)
    return request


def _set_tool_choice(request: pb.ChatRequest, choice: Any, allowed: ToolUse) -> None:
    if isinstance(choice, str):
        request.tool_choice = choice
    elif choice and choice.get("type") == "allowed_tools":
        # On the wire an empty list allows every tool, so a list that allows none is sent as "none".
        request.tool_choice = choice["allowed_tools"]["mode"] if allowed.functions else "none"
        request.allowed_tools.extend(allowed.functions)
    elif choice:
        request.tool_name = choice["function"]["name"]


def chat_messages(messages: Sequence[Message]) -> list[pb.ChatMessage]:
    read = with_read_contents(messages)
    return [_chat_message(plain, given["content"]) for plain, given in zip(plain_messages(read), read, strict=True)]


def _part(part: Part) -> pb.ContentPart:
    if isinstance(part, TextPart):
        return pb.ContentPart(text=part.text)
    detail = "low" if part.is_low_detail else None
    if isinstance(part.source, bytes):
        return pb.ContentPart(image=part.source, detail=detail)
    return pb.ContentPart(image_url=part.source, detail=detail)


def _chat_message(message: Json, content: Content) -> pb.ChatMessage:
    return pb.ChatMessage(
        role=message["role"],
        content="" if content.has_images else message["content"],
        parts=map(_part, content.parts) if content.has_images else (),
        name=message.get("name"),
        tool_call_id=message.get("tool_call_id"),
        reasoning_content=message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"),
        tool_calls=[_tool_call(call) for call in message.get("tool_calls", ())],
    )


def _tool_call(call: Json) -> pb.ToolCall:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return pb.ToolCall(id=call.get("id", ""), name=call["function"]["name"], arguments=text)


def _tool(function: Json) -> pb.Tool:
    return pb.Tool(
        name=function["name"],
        description=function.get("description"),
        parameters=_optional_json(function.get("parameters")),
        strict=function.get("strict"),
        defer_loading=function.get("defer_loading"),
    )


def _optional_json(value: Any) -> str | None:
    return None if value is None else json.dumps(value)
