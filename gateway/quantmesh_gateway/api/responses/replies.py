"""A response: its output items, whole and as the events of a stream."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from quantmesh_gateway.api.answer import event
from quantmesh_gateway.api.openai.custom_tools import InputReader
from quantmesh_gateway.api.responses.turn import Turn
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import ContextLengthError, QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion, ToolCall, Usage

_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}  # the type of an item's one part
_ERROR_CODES = {429: "rate_limit_exceeded", 500: "server_error", 503: "server_error"}
_ID_PREFIXES = {
    "response": "resp",
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}  # the field that holds a call's text


class ResponsesReply:
    # Codex compacts its history only when it learns of this from `response.failed`.
    streamed_refusals: tuple[type[QuantmeshError], ...] = (ContextLengthError,)

    def __init__(self, turn: Turn, _: str, model: Model) -> None:
        request = turn.request
        self._turn = turn
        self._tools = request.offered_tools()
        self._input: InputReader | None = None  # of the open call, if that is a custom tool's
        self._items: list[Json] = []
        self._open: list[str] | None = None  # the last item's text so far, until it is done
        self._numbers = itertools.count()
        form = request.text and request.text.format and request.text.format.model_dump(by_alias=True, exclude_none=True)
        self._response: Json = {
            # The id gives access to the stored response. So it is not the request's, which a client may choose.
            "id": _new_id("response"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": request.store is not False,
            "previous_response_id": request.previous_response_id,
            "tools": request.tools or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "text": {"format": form or {"type": "text"}},
            **request.model_dump(
                include={"instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p"}
            ),
        }

    def whole(self, results: Sequence[Completion]) -> Json:
        list(self._advance(results[0]))
        return self._response

    def first_events(self, prompt_tokens: int) -> str:
        return self._event("created", response=self._response) + self.keep_alive_event(0)

    def keep_alive_event(self, index: int) -> str:
        """Clients may replace what they have gathered with this response, so it has the open item's text so far."""
        items = self._items
        if self._open is not None:
            items = [*items[:-1], items[-1] | _filled(items[-1]["type"], "".join(self._open))]
        return self._event("in_progress", response=self._response | {"output": items})

    def events(self, piece: Completion) -> str:
        return "".join(self._advance(piece))

    def last_events(self, error: QuantmeshError | None) -> str:
        if not error:
            return ""
        code = error.code or _ERROR_CODES.get(error.http_status, "invalid_prompt")
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self._response)

    def _event(self, name: str, /, **fields: Any) -> str:
        return event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}, f"response.{name}")

    def _item_event(self, name: str, /, **fields: Any) -> str:
        item = self._items[-1]
        place = {"content_index": 0} if item["type"] in _PARTS else {}
        scores: Json = {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=item["id"], output_index=len(self._items) - 1, **place, **scores, **fields)

    def _advance(self, piece: Completion) -> Iterator[str]:
        for kind, text in (("reasoning", piece.reasoning_content), ("message", piece.text)):
            if text:
                yield from self._add_text(kind, text)
        for call in piece.tool_calls:
            yield from self._add_call(call)
        if piece.finish_reason:
            yield from self._finish(piece.finish_reason, piece.usage)

    def _add_text(self, kind: str, text: str) -> Iterator[str]:
        if not self._items or self._items[-1]["type"] != kind:
            fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._begin(kind, content=[], **fields)
            yield self._item_event("content_part.added", part=_part(kind, ""))
        yield from self._add(_PARTS[kind], text)

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        if call.id:
            tool = self._tools[call.name]
            kind = "custom_tool_call" if tool.is_custom else "function_call"
            group = {"namespace": tool.namespace} if tool.namespace else {}
            self._input = InputReader() if tool.is_custom else None
            yield from self._begin(kind, call_id=call.id, name=tool.name, **_filled(kind, ""), **group)
        if self._input:
            yield from self._add("custom_tool_call_input", self._input.read(call.arguments))
        else:
            yield from self._add("function_call_arguments", call.arguments)

    def _add(self, name: str, text: str) -> Iterator[str]:
        if text and self._open is not None:
            self._open.append(text)
            yield self._item_event(f"{name}.delta", delta=text)

    def _begin(self, kind: str, **fields: Any) -> Iterator[str]:
        yield from self._end("completed")
        item = {"id": _new_id(kind), "type": kind, "status": "in_progress", **fields}
        self._items.append(item)
        self._open = []
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=item)

    def _end(self, status: str) -> Iterator[str]:
        if self._open is None:
            return
        item, text, self._open = self._items[-1], "".join(self._open), None
        kind = item["type"]
        item |= {"status": status, **_filled(kind, text)}
        if kind in _PARTS:
            yield self._item_event(f"{_PARTS[kind]}.done", text=text)
            yield self._item_event("content_part.done", part=_part(kind, text))
        elif kind == "custom_tool_call":
            yield self._item_event("custom_tool_call_input.done", input=text)
        else:
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=text)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _finish(self, reason: str, usage: Usage) -> Iterator[str]:
        status = "incomplete" if reason == "length" else "completed"
        if not self._items:
            yield from self._add_text("message", "")
        yield from self._end(status)
        self._response["status"] = status
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if reason == "length" else None
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        self._turn.keep(self._response)  # The client may refer to it as soon as it has the next event.
        yield self._event(status, response=self._response)


def _new_id(kind: str) -> str:
    return f"{_ID_PREFIXES[kind]}_{secrets.token_hex(16)}"


def _filled(kind: str, text: str) -> Json:
    """The field of an item that holds its text."""
    return {"content": [_part(kind, text)]} if kind in _PARTS else {_CALL_TEXTS[kind]: text}


def _part(kind: str, text: str) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
    return {"type": _PARTS[kind], "text": text, **more}
