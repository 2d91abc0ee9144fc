"""The bodies of OpenAI's replies, whole and streamed."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion

Json = dict[str, Any]

_ERROR_TYPES = {404: "not_found_error", 500: "server_error", 503: "service_unavailable_error"}


def error_body(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class Reply:
    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        prefix = "chatcmpl" if chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, result: Completion) -> Json:
        content = {"message": {"role": "assistant", "content": result.text}} if self._chat else {"text": result.text}
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": [_choice(content, result)], "usage": _usage(result)}

    async def events(self, pieces: AsyncIterator[Completion], include_usage: bool) -> AsyncIterator[bytes]:
        head: Json = {**self._head, "object": "chat.completion.chunk" if self._chat else "text_completion"}
        head |= {"usage": None} if include_usage else {}
        role = {"role": "assistant"}
        try:
            async for piece in pieces:
                if piece.text or piece.finish_reason or role:
                    content = {"delta": {**role, "content": piece.text}} if self._chat else {"text": piece.text}
                    role = {}
                    yield _event({**head, "choices": [_choice(content, piece)]})
                if piece.finish_reason and include_usage:
                    yield _event({**head, "choices": [], "usage": _usage(piece)})
        except QuantmeshError as error:
            yield _event(error_body(error.http_status, str(error)))
        yield b"data: [DONE]\n\n"


def _choice(content: Any, piece: Completion) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": piece.finish_reason or None}


def _usage(last: Completion) -> Json:
    prompt, completion = last.usage.prompt_tokens, last.usage.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _event(body: Json) -> bytes:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n".encode()
