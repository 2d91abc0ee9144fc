"""Turns gRPC's messages into the requests that REST has too."""

from collections.abc import Sequence
from typing import Any

from quantmesh_gateway.text.content import Content, Part, TextPart, image_part
from quantmesh_gateway.text.conversation import GRPC_CHAT_FIELDS, Conversation, Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.pooling import PoolingRequest
from quantmesh_gateway.text.prompts.encoder import Input
from quantmesh_gateway.text.prompts.infill import before_suffix
from quantmesh_protos import limits
from quantmesh_protos.errors import invalid
from quantmesh_protos.request_json import parse_json
from quantmesh_protos.sampling import given_fields
from quantmesh_protos.v1 import inference_pb2 as pb


def adds_special_tokens(request: pb.GenerateRequest | pb.TokenizeRequest) -> bool:
    return request.add_special_tokens or not request.HasField("add_special_tokens")


def read_generate(request: pb.GenerateRequest) -> GenerationRequest:
    if request.prompts and request.WhichOneof("prompt"):
        raise invalid("prompts", "give either these or one prompt")
    # One prompt more than the limit is enough to have the request refused, so the rest are not read.
    prompts = [_read_prompt(prompt) for prompt in request.prompts[: limits.OUTPUTS + 1]] or [_read_prompt(request)]
    inputs: Sequence[Input] = before_suffix(prompts, request.suffix) if request.HasField("suffix") else prompts
    sampling = given_fields(request.sampling)
    return GenerationRequest(
        inputs, sampling, adds_special_tokens(request), cache_salt=request.cache_salt, priority=request.priority
    )


def read_chat(request: pb.ChatRequest) -> GenerationRequest:
    sampling = given_fields(request.sampling)
    return GenerationRequest(
        [read_conversation(request)], sampling, cache_salt=request.cache_salt, priority=request.priority
    )


def read_embed(request: pb.EmbedRequest) -> PoolingRequest:
    inputs = [_read_prompt(prompt) for prompt in request.inputs[: limits.POOLED + 1]]
    dimensions = _optional_int(request, "dimensions")
    truncation = _optional_int(request, "truncate_prompt_tokens")
    return PoolingRequest(inputs, None, dimensions, truncation, "inputs", priority=request.priority)


def read_rerank(request: pb.RerankRequest) -> PoolingRequest:
    documents = request.documents[: limits.POOLED + 1]
    truncation = _optional_int(request, "truncate_prompt_tokens")
    if request.queries and (request.query or len(request.queries) != len(request.documents)):
        raise invalid("queries", "give either one for each document, or one query")
    queries = request.queries or [request.query] * len(documents)
    return PoolingRequest(documents, queries, None, truncation, "documents", priority=request.priority)


def read_conversation(request: pb.ChatRequest) -> Conversation:
    fields = given_fields(request)
    messages = fields.get("messages", [])
    for index, message in enumerate(messages):
        if parts := message.pop("parts", None):
            if message.get("content"):
                raise invalid(f"messages[{index}].parts", "give either these or content")
            message["content"] = Content.of(_read_part(part, f"messages[{index}].parts") for part in parts)
        calls = message.get("tool_calls", ())
        message["tool_calls"] = [{"id": call.get("id"), "function": call} for call in calls]
    functions = fields.get("tools", ())
    for function in functions:
        _parse_json_field(function, "parameters")
    _parse_json_field(fields, "chat_template_kwargs")
    return Conversation(
        messages,
        tools=[{"defer_loading": function.pop("defer_loading", False), "function": function} for function in functions],
        tool_choice=_read_tool_choice(fields),
        chat_template_kwargs=fields.get("chat_template_kwargs"),
        **{name: fields.get(name) for name in GRPC_CHAT_FIELDS},
    )


def _read_part(part: Json, field: str) -> Part:
    source = part.get("image", part.get("image_url"))
    return TextPart(part.get("text", "")) if source is None else image_part(source, part.get("detail"), field)


def _read_prompt(message: pb.Prompt | pb.GenerateRequest) -> str | list[int]:
    return list(message.tokens.ids) if message.HasField("tokens") else message.text


def _read_tool_choice(fields: Json) -> str | Json | None:
    choice = {"function": {"name": fields["tool_name"]}} if "tool_name" in fields else fields.get("tool_choice")
    if "allowed_tools" not in fields:
        return choice
    allowed = [{"function": {"name": name}} for name in fields["allowed_tools"]]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice or "auto", "tools": allowed}}


def _optional_int(request: Any, name: str) -> int | None:
    return int(getattr(request, name)) if request.HasField(name) else None


def _parse_json_field(fields: Json, name: str) -> None:
    if name in fields:
        fields[name] = parse_json(name, fields[name])
