"""Turns gRPC's messages into the requests that REST has too."""

from collections.abc import Sequence
from typing import Any

from quantmesh_gateway.text.conversation import SWITCHES, Conversation, Json
from quantmesh_gateway.text.generation import GenerationRequest
from quantmesh_gateway.text.pooling import PoolingRequest
from quantmesh_gateway.text.prompts.encoder import Input
from quantmesh_gateway.text.prompts.infill import before_suffix
from quantmesh_protos import limits
from quantmesh_protos.errors import invalid
from quantmesh_protos.request_json import parse_json
from quantmesh_protos.sampling import given_fields
from quantmesh_protos.v1 import inference_pb2 as pb


def adds_special(request: pb.GenerateRequest | pb.TokenizeRequest) -> bool:
    return request.add_special_tokens or not request.HasField("add_special_tokens")


def read_generate(request: pb.GenerateRequest) -> GenerationRequest:
    if request.prompts and request.WhichOneof("prompt"):
        raise invalid("prompts", "give either these or one prompt")
    prompts: list[Any] = [*request.prompts[: limits.OUTPUTS + 1]] or [request]
    inputs: Sequence[Input] = [list(each.tokens.ids) if each.HasField("tokens") else each.text for each in prompts]
    if request.HasField("suffix"):
        inputs = before_suffix(inputs, request.suffix)
    return GenerationRequest(
        inputs, given_fields(request.sampling), adds_special(request), cache_salt=request.cache_salt
    )


def read_chat(request: pb.ChatRequest) -> GenerationRequest:
    return GenerationRequest([conversation(request)], given_fields(request.sampling), cache_salt=request.cache_salt)


def read_embed(request: pb.EmbedRequest) -> PoolingRequest:
    inputs = [
        list(each.tokens.ids) if each.HasField("tokens") else each.text for each in request.inputs[: limits.POOLED + 1]
    ]
    return PoolingRequest(
        inputs, None, _given(request, "dimensions"), _given(request, "truncate_prompt_tokens"), "inputs"
    )


def read_rerank(request: pb.RerankRequest) -> PoolingRequest:
    texts = request.documents[: limits.POOLED + 1]
    return PoolingRequest(
        texts, [request.query] * len(texts), None, _given(request, "truncate_prompt_tokens"), "documents"
    )


def _given(request: Any, name: str) -> int | None:
    return int(getattr(request, name)) if request.HasField(name) else None


def conversation(request: pb.ChatRequest) -> Conversation:
    given = given_fields(request)
    for message in given.get("messages", ()):
        calls = message.get("tool_calls", ())
        message["tool_calls"] = [{"id": call.get("id"), "function": call} for call in calls]
    for tool in given.get("tools", ()):
        _parse(tool, "parameters")
    _parse(given, "chat_template_kwargs")
    choice = {"function": {"name": given["tool_name"]}} if "tool_name" in given else given.get("tool_choice")
    if request.allowed_tools:
        allowed = [{"function": {"name": name}} for name in request.allowed_tools]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": choice or "auto", "tools": allowed}}
    return Conversation(
        given.get("messages", []),
        tools=[{"function": tool} for tool in given.get("tools", ())],
        tool_choice=choice,
        **{name: given.get(name) for name in (*SWITCHES, "chat_template_kwargs")},
    )


def _parse(fields: Json, name: str) -> None:
    if name in fields:
        fields[name] = parse_json(name, fields[name])
