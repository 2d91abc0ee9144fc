"""The reply of /v1/responses, whole and as the events of a stream."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from quantmesh_gateway.api.generation_response import server_sent_event
from quantmesh_gateway.api.openai.custom_tools import InputReader
from quantmesh_gateway.api.responses.requests import ResponsesRequest
from quantmesh_gateway.api.responses.resolved_request import ResolvedRequest
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import ContextLengthError, QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion, ToolCall, Usage

# An item of these types has one part, of this type.
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
_ERROR_CODES = {429: "rate_limit_exceeded", 500: "server_error", 503: "server_error"}
_ID_PREFIXES = {
    "response": "resp",
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
_CALL_TEXT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
# A response repeats these fields of its request.
_ECHOED_FIELDS = {"instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p"}


class ResponsesReply:
    # Codex compacts its history only when it learns of this from `response.failed`.
    streamed_refusals: tuple[type[QuantmeshError], ...] = (ContextLengthError,)

    def __init__(self, resolved: ResolvedRequest, _: str, model: Model) -> None:
        self._resolved = resolved
        self._tools = resolved.request.offered_tools()
        self._items: list[Json] = []
        # While the last item is not done, this has its text so far.
        self._open_text: list[str] | None = None
        # This is set while the open item is the call of a custom tool.
        self._input_reader: InputReader | None = None
        self._sequence_numbers = itertools.count()
        self._response = _new_response(resolved.request, model, self._items)

    def whole(self, results: Sequence[Completion]) -> Json:
        # Writing the events fills in the response, so both forms come from the same code.
        self.events(results[0])
        return self._response

    def first_events(self, prompt_tokens: int) -> str:
        return self._event("created", response=self._response) + self.keep_alive_event(0)

    def keep_alive_event(self, index: int) -> str:
        """Gives the response with the open item's text so far, since clients may replace what they have with it."""
        items = self._items
        if self._open_text is not None:
            *done, open_item = items
            items = [*done, open_item | _text_field(open_item["type"], "".join(self._open_text))]
        return self._event("in_progress", response=self._response | {"output": items})

    def events(self, piece: Completion) -> str:
        return "".join(self._piece_events(piece))

    def last_events(self, error: QuantmeshError | None) -> str:
        if not error:
            return ""
        code = error.code or _ERROR_CODES.get(error.http_status, "invalid_prompt")
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self._response)

    def _event(self, name: str, /, **fields: Any) -> str:
        event_type = f"response.{name}"
        data = {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}
        return server_sent_event(data, event_type)

    def _item_event(self, name: str, /, **fields: Any) -> str:
        """Gives an event about the last item."""
        item = self._items[-1]
        about: Json = {"item_id": item["id"], "output_index": len(self._items) - 1}
        if item["type"] in _PART_TYPES:
            about["content_index"] = 0
        if name.startswith("output_text"):
            about["logprobs"] = []
        return self._event(name, **about, **fields)

    def _piece_events(self, piece: Completion) -> Iterator[str]:
        for item_type, text in (("reasoning", piece.reasoning_content), ("message", piece.text)):
            if text:
                yield from self._add_text(item_type, text)
        for call in piece.tool_calls:
            yield from self._add_call(call)
        if piece.finish_reason:
            yield from self._finish(piece.finish_reason, piece.usage)

    def _add_text(self, item_type: str, text: str) -> Iterator[str]:
        if not self._items or self._items[-1]["type"] != item_type:
            fields: Json = {"role": "assistant"} if item_type == "message" else {"summary": []}
            yield from self._open_item(item_type, content=[], **fields)
            yield self._item_event("content_part.added", part=_part(item_type, ""))
        yield from self._add_delta(_PART_TYPES[item_type], text)

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        if call.id:
            tool = self._tools[call.name]
            item_type = "custom_tool_call" if tool.is_custom else "function_call"
            namespace = {"namespace": tool.namespace} if tool.namespace else {}
            self._input_reader = InputReader() if tool.is_custom else None
            yield from self._open_item(
                item_type, call_id=call.id, name=tool.name, **_text_field(item_type, ""), **namespace
            )
        if self._input_reader:
            yield from self._add_delta("custom_tool_call_input", self._input_reader.read(call.arguments))
        else:
            yield from self._add_delta("function_call_arguments", call.arguments)

    def _add_delta(self, name: str, text: str) -> Iterator[str]:
        if text and self._open_text is not None:
            self._open_text.append(text)
            yield self._item_event(f"{name}.delta", delta=text)

    def _open_item(self, item_type: str, **fields: Any) -> Iterator[str]:
        yield from self._close_item("completed")
        item = {"id": _new_id(item_type), "type": item_type, "status": "in_progress", **fields}
        self._items.append(item)
        self._open_text = []
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=item)

    def _close_item(self, status: str) -> Iterator[str]:
        if self._open_text is None:
            return
        item = self._items[-1]
        text = "".join(self._open_text)
        self._open_text = None
        item_type = item["type"]
        item |= {"status": status, **_text_field(item_type, text)}
        if item_type in _PART_TYPES:
            yield self._item_event(f"{_PART_TYPES[item_type]}.done", text=text)
            yield self._item_event("content_part.done", part=_part(item_type, text))
        elif item_type == "custom_tool_call":
            yield self._item_event("custom_tool_call_input.done", input=text)
        else:
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=text)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _finish(self, reason: str, usage: Usage) -> Iterator[str]:
        status = "incomplete" if reason == "length" else "completed"
        if not self._items:
            yield from self._add_text("message", "")
        yield from self._close_item(status)
        self._response["status"] = status
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if reason == "length" else None
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        # The response is stored first, because the client may refer to it as soon as it has the last event.
        self._resolved.store_response(self._response)
        yield self._event(status, response=self._response)


def _new_response(request: ResponsesRequest, model: Model, output: list[Json]) -> Json:
    text_format = {"type": "text"}
    if request.text and request.text.format:
        text_format = request.text.format.model_dump(by_alias=True, exclude_none=True)
    return {
        # The id gives access to the stored response. So it is not the request's, which a client may choose.
        "id": _new_id("response"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model.name,
        "status": "in_progress",
        "output": output,
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "store": request.store is not False,
        "previous_response_id": request.previous_response_id,
        "tools": request.tools or [],
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "text": {"format": text_format},
        **request.model_dump(include=_ECHOED_FIELDS),
    }


def _new_id(item_type: str) -> str:
    return f"{_ID_PREFIXES[item_type]}_{secrets.token_hex(16)}"


def _text_field(item_type: str, text: str) -> Json:
    """Gives the field of an item that holds its text."""
    return {"content": [_part(item_type, text)]} if item_type in _PART_TYPES else {_CALL_TEXT_FIELDS[item_type]: text}


def _part(item_type: str, text: str) -> Json:
    part: Json = {"type": _PART_TYPES[item_type], "text": text}
    if item_type == "message":
        part |= {"annotations": [], "logprobs": []}
    return part
