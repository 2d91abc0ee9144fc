"""The reply of /v1/messages, whole and as the events of a stream, and this dialect's errors."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from quantmesh_gateway.api.anthropic.requests import MessagesRequest
from quantmesh_gateway.api.anthropic.signature import sign
from quantmesh_gateway.api.generation_response import server_sent_event
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.request_json import parse_written_object
from quantmesh_protos.v1.inference_pb2 import Completion, ToolCall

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
# For each type of block, this has the type of its deltas and the field that holds their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
# A stream has nothing but pings for this long at most. Claude Code's shortest limit on such a stream is 300 s.
PINGS_ONLY_SECONDS = 240.0


def error_body(error: QuantmeshError) -> Json:
    error_type = _ERROR_TYPES.get(error.http_status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": str(error)}}


class MessagesReply:
    streamed_refusals: tuple[type[QuantmeshError], ...] = ()

    def __init__(self, request: MessagesRequest, request_id: str, model: Model) -> None:
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": model.name}
        self._shows_thought = not request.thinking or request.thinking.display != "omitted"
        self._began = time.monotonic()
        self._block_index = -1
        # The type is empty until the first block opens.
        self._block_type = ""
        # A thought that is not shown is gathered here, and goes into its block's signature.
        self._hidden_thought: list[str] = []

    def whole(self, results: Sequence[Completion]) -> Json:
        [result] = results
        blocks: list[Json] = []
        if result.reasoning_content:
            blocks.append(self._thinking_block(result.reasoning_content))
        if result.text:
            blocks.append({"type": "text", "text": result.text})
        blocks += map(_tool_use_block, result.tool_calls)
        return {**self._head, "content": blocks, **_stop_fields(result), "usage": _usage(result)}

    def _thinking_block(self, thought: str) -> Json:
        if self._shows_thought:
            return {"type": "thinking", "thinking": thought, "signature": sign("")}
        return {"type": "thinking", "thinking": "", "signature": sign(thought)}

    def first_events(self, prompt_tokens: int) -> str:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", message=self._head | unfinished)

    def keep_alive_event(self, index: int) -> str:
        """Gives a ping, and an empty delta of the open block.

        Anthropic's clients drop a ping unseen, and Claude Code gives up after some minutes of nothing else. An empty
        delta counts, but needs a block. So a long wait opens one, which stays empty unless text comes first.
        """
        events = [_event("ping")]
        if not self._block_type and time.monotonic() - self._began >= PINGS_ONLY_SECONDS:
            events += self._open_block("text", text="")
        if self._block_type:
            events.append(self._text_delta(""))
        return "".join(events)

    def events(self, piece: Completion) -> str:
        return "".join(self._piece_events(piece))

    def last_events(self, error: QuantmeshError | None) -> str:
        return server_sent_event(error_body(error), "error") if error else ""

    def _piece_events(self, piece: Completion) -> Iterator[str]:
        if piece.reasoning_content:
            if self._block_type != "thinking":
                yield from self._open_block("thinking", thinking="", signature="")
            if self._shows_thought:
                yield self._text_delta(piece.reasoning_content)
            else:
                self._hidden_thought.append(piece.reasoning_content)
        if piece.text:
            if self._block_type != "text":
                yield from self._open_block("text", text="")
            yield self._text_delta(piece.text)
        for call in piece.tool_calls:
            if call.id:
                yield from self._open_block("tool_use", id=call.id, name=call.name, input={})
            yield self._delta("input_json_delta", partial_json=call.arguments)
        if piece.finish_reason:
            yield from self._close_block()
            yield _event("message_delta", delta=_stop_fields(piece), usage=_usage(piece))
            yield _event("message_stop")

    def _open_block(self, block_type: str, **fields: Any) -> Iterator[str]:
        yield from self._close_block()
        self._block_index += 1
        self._block_type = block_type
        yield _event("content_block_start", index=self._block_index, content_block={"type": block_type, **fields})

    def _text_delta(self, text: str) -> str:
        """Adds text to the open block, whatever its type."""
        delta_type, text_field = _DELTAS[self._block_type]
        return self._delta(delta_type, **{text_field: text})

    def _delta(self, delta_type: str, **fields: Any) -> str:
        return _event("content_block_delta", index=self._block_index, delta={"type": delta_type, **fields})

    def _close_block(self) -> Iterator[str]:
        if self._block_type == "thinking":
            yield self._delta("signature_delta", signature=sign("".join(self._hidden_thought)))
            self._hidden_thought.clear()
        if self._block_type:
            yield _event("content_block_stop", index=self._block_index)


def _event(event_type: str, **fields: Any) -> str:
    return server_sent_event({"type": event_type, **fields}, event_type)


def _tool_use_block(call: ToolCall) -> Json:
    arguments = parse_written_object("input", call.arguments.strip() or "{}")
    # This dialect has no place for arguments that stayed text.
    tool_input = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": tool_input}


def _stop_fields(last_piece: Completion) -> Json:
    reason = "stop_sequence" if last_piece.stop_string else _STOP_REASONS[last_piece.finish_reason]
    return {"stop_reason": reason, "stop_sequence": last_piece.stop_string or None}


def _usage(last_piece: Completion) -> Json:
    usage = last_piece.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
