"""A message: its content blocks, whole and as the events of a stream. Also this dialect's errors."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from quantmesh_gateway.api.answer import event
from quantmesh_gateway.api.anthropic.requests import MessagesRequest
from quantmesh_gateway.api.anthropic.signature import sign
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.request_json import parse_written_object
from quantmesh_protos.v1.inference_pb2 import Completion

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# By a block's type: the type of its deltas, and their field for text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
PINGS_ONLY_SECONDS = 240.0  # Claude Code's shortest limit on a stream without events is 300 s.


def error_body(error: QuantmeshError) -> Json:
    kind = _ERROR_TYPES.get(error.http_status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessagesReply:
    streamed_refusals: tuple[type[QuantmeshError], ...] = ()

    def __init__(self, request: MessagesRequest, request_id: str, model: Model) -> None:
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": model.name}
        self._shows_thought = not request.thinking or request.thinking.display != "omitted"
        self._began = time.monotonic()
        self._index, self._kind = -1, ""  # of the open block
        self._hidden: list[str] = []  # its thought so far, if that is not shown

    def whole(self, results: Sequence[Completion]) -> Json:
        [result] = results
        blocks: list[Json] = []
        if result.reasoning_content:
            shown, hidden = (result.reasoning_content, "") if self._shows_thought else ("", result.reasoning_content)
            blocks.append({"type": "thinking", "thinking": shown, "signature": sign(hidden)})
        if result.text:
            blocks.append({"type": "text", "text": result.text})
        for call in result.tool_calls:
            arguments = parse_written_object("input", call.arguments.strip() or "{}")
            given = arguments if isinstance(arguments, dict) else {}
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": given})
        return {**self._head, "content": blocks, **_ending(result), "usage": _usage(result)}

    def first_events(self, prompt_tokens: int) -> str:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        unended: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", message=self._head | unended)

    def keep_alive_event(self, index: int) -> str:
        """Anthropic's clients drop a ping unseen, and Claude Code gives up after some minutes of nothing else.

        An empty delta counts, but needs a block. So a long wait opens one, which stays empty unless text comes first.
        """
        events = [_event("ping")]
        if not self._kind and time.monotonic() - self._began >= PINGS_ONLY_SECONDS:
            events += self._begin("text", text="")
        if self._kind:
            kind, field = _DELTAS[self._kind]
            events.append(self._delta(kind, **{field: ""}))
        return "".join(events)

    def events(self, piece: Completion) -> str:
        return "".join(self._advance(piece))

    def last_events(self, error: QuantmeshError | None) -> str:
        return event(error_body(error), "error") if error else ""

    def _advance(self, piece: Completion) -> Iterator[str]:
        if piece.reasoning_content:
            if self._kind != "thinking":
                yield from self._begin("thinking", thinking="", signature="")
            if self._shows_thought:
                yield self._delta("thinking_delta", thinking=piece.reasoning_content)
            else:
                self._hidden.append(piece.reasoning_content)
        if piece.text:
            if self._kind != "text":
                yield from self._begin("text", text="")
            yield self._delta("text_delta", text=piece.text)
        for call in piece.tool_calls:
            if call.id:
                yield from self._begin("tool_use", id=call.id, name=call.name, input={})
            yield self._delta("input_json_delta", partial_json=call.arguments)
        if piece.finish_reason:
            yield from self._end()
            yield _event("message_delta", delta=_ending(piece), usage=_usage(piece))
            yield _event("message_stop")

    def _begin(self, kind: str, **fields: Any) -> Iterator[str]:
        yield from self._end()
        self._index, self._kind = self._index + 1, kind
        yield _event("content_block_start", index=self._index, content_block={"type": kind, **fields})

    def _delta(self, kind: str, **fields: Any) -> str:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _end(self) -> Iterator[str]:
        if self._kind == "thinking":
            yield self._delta("signature_delta", signature=sign("".join(self._hidden)))
            self._hidden.clear()
        if self._kind:
            yield _event("content_block_stop", index=self._index)


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, kind)


def _ending(last: Completion) -> Json:
    reason = "stop_sequence" if last.stop_string else _STOP_REASONS[last.finish_reason]
    return {"stop_reason": reason, "stop_sequence": last.stop_string or None}


def _usage(last: Completion) -> Json:
    usage = last.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
