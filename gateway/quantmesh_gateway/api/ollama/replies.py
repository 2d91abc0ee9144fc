"""The replies of /api/chat and /api/generate, whole and as a stream of JSON lines."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime

from quantmesh_gateway.api.ollama.requests import OllamaChat, OllamaGeneration, nanoseconds
from quantmesh_gateway.routing.access_log import RequestRecord
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.output.joiner import Joiner
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion, ToolCall

STREAM_TYPE = "application/x-ndjson"


class OllamaReply:
    streamed_refusals: tuple[type[QuantmeshError], ...] = ()

    def __init__(self, record: RequestRecord, request: OllamaGeneration, _: str, model: Model) -> None:
        self._record = record
        self._is_chat = isinstance(request, OllamaChat)
        self._model_name = request.model or model.name
        # A stream has each call whole, so their parts wait here until the output ends.
        self._calls = Joiner()

    def whole(self, results: Sequence[Completion]) -> Json:
        [result] = results
        return self._message(result, result.tool_calls) | self._ending(result)

    def loaded(self) -> Json:
        return self._message(Completion()) | {"done": True, "done_reason": "load"}

    def first_events(self, prompt_tokens: int) -> str:
        return self.keep_alive_event(0)

    def keep_alive_event(self, index: int) -> str:
        return _line(self._message(Completion()))

    def events(self, piece: Completion) -> str:
        self._calls.add(Completion(tool_calls=piece.tool_calls))
        calls = self._calls.finish()[0].tool_calls if piece.finish_reason else ()
        # Some clients read nothing but the counts from the last line.
        content = _line(self._message(piece, calls)) if piece.text or piece.reasoning_content or calls else ""
        return content + (_line(self._message(Completion()) | self._ending(piece)) if piece.finish_reason else "")

    def last_events(self, error: QuantmeshError | None) -> str:
        return _line({"error": str(error)}) if error else ""

    def _message(self, piece: Completion, calls: Sequence[ToolCall] = ()) -> Json:
        head = {"model": self._model_name, "created_at": datetime.now(UTC).isoformat(), "done": False}
        thinking = {"thinking": piece.reasoning_content} if piece.reasoning_content else {}
        if not self._is_chat:
            return {**head, "response": piece.text, **thinking}
        message: Json = {"role": "assistant", "content": piece.text, **thinking}
        if whole_calls := [call for call in map(_tool_call, calls) if call]:
            message["tool_calls"] = whole_calls
        return {**head, "message": message}

    def _ending(self, last_piece: Completion) -> Json:
        queued = self._record.queue_seconds or 0
        first_token = self._record.first_token_seconds or 0
        total = self._record.seconds
        return {
            "done": True,
            "done_reason": "length" if last_piece.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(queued),
            "prompt_eval_count": last_piece.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first_token - queued),
            "eval_count": last_piece.usage.completion_tokens,
            "eval_duration": nanoseconds(total - first_token),
        }


def _tool_call(call: ToolCall) -> Json | None:
    """Gives None for a call that the limit on tokens has cut, since a client would run it with a part missing."""
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return None
    return {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}}


def _line(body: Json) -> str:
    return json.dumps(body, separators=(",", ":")) + "\n"
