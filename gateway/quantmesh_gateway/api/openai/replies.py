"""What OpenAI's replies to chats and to completions share: the envelope, the usage, and errors."""

import abc
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from quantmesh_gateway.api.generation_response import server_sent_event
from quantmesh_gateway.api.openai.bodies import SamplingBody
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion, Logprob, TokenLogprobs, Usage

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "service_unavailable_error",
}
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_END_OF_STREAM = "data: [DONE]\n\n"


def error_body(error: QuantmeshError) -> Json:
    error_type = _ERROR_TYPES.get(error.http_status, "invalid_request_error")
    code = error.code or _ERROR_CODES.get(error.http_status)
    return {"error": {"message": str(error), "type": error_type, "param": error.param, "code": code}}


class ChoicesReply(abc.ABC):
    """Writes a reply that has a choice for each output. A subclass says what a choice holds."""

    streamed_refusals: tuple[type[QuantmeshError], ...] = ()
    _ID_PREFIX: ClassVar[str]
    # These are the values of `object` in a whole reply, and in a chunk of a stream.
    _WHOLE_OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(self, request: SamplingBody, request_id: str, model: Model) -> None:
        self._outputs_per_prompt: int = request.n or 1
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._head = {"id": f"{self._ID_PREFIX}-{request_id}", "created": int(time.time()), "model": model.name}
        self._usage = Usage()

    def whole(self, results: Sequence[Completion]) -> Json:
        choices = [self._choice(result) for result in results]
        return {**self._head, "object": self._WHOLE_OBJECT, "choices": choices, "usage": self._usage_body()}

    def events(self, piece: Completion) -> str:
        if piece.finish_reason or piece.logprobs or self._has_content(piece):
            return self._chunk_event([self._choice(piece)])
        return ""

    def keep_alive_event(self, index: int) -> str:
        return self._unfinished_event(index, self._empty_content())

    def last_events(self, error: QuantmeshError | None) -> str:
        if error:
            return server_sent_event(error_body(error)) + _END_OF_STREAM
        if self._streams_usage:
            return self._chunk_event([], self._usage_body()) + _END_OF_STREAM
        return _END_OF_STREAM

    @abc.abstractmethod
    def _has_content(self, piece: Completion) -> bool:
        """Tells whether a piece has text that the client is shown."""

    @abc.abstractmethod
    def _content(self, piece: Completion) -> Json:
        """Gives the fields of a choice, but for its index and its finish reason."""

    @abc.abstractmethod
    def _empty_content(self) -> Json:
        """Gives the same fields with no tokens. Programs read `choices[0]` of every chunk without looking."""

    def _choice(self, piece: Completion) -> Json:
        if piece.finish_reason:
            self._count_usage(piece)
        return {"index": piece.index, **self._content(piece), "finish_reason": piece.finish_reason or None}

    def _unfinished_event(self, index: int, content: Json) -> str:
        return self._chunk_event([{"index": index, **content, "finish_reason": None}])

    def _chunk_event(self, choices: list[Json], usage: Json | None = None) -> str:
        chunk: Json = {**self._head, "object": self._CHUNK_OBJECT, "choices": choices}
        if self._streams_usage:
            chunk["usage"] = usage
        return server_sent_event(chunk)

    def _count_usage(self, last_piece: Completion) -> None:
        self._usage.completion_tokens += last_piece.usage.completion_tokens
        self._usage.reasoning_tokens += last_piece.usage.reasoning_tokens
        # A prompt counts once, however many outputs it has.
        if last_piece.index % self._outputs_per_prompt == 0:
            self._usage.prompt_tokens += last_piece.usage.prompt_tokens
            self._usage.cached_tokens += last_piece.usage.cached_tokens

    def _usage_body(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            **self._completion_details(),
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _completion_details(self) -> Json:
        """Gives the fields of the usage that only this route has."""
        return {}


def token_text(logprob: Logprob) -> str:
    return logprob.token.decode(errors="replace")


def prompt_logprobs(result: Completion) -> list[dict[int, Any] | None]:
    """Gives the prompt's log-probabilities in vLLM's form. The first token has none."""
    return [None, *map(_logprobs_by_id, result.prompt_logprobs)]


def _logprobs_by_id(position: TokenLogprobs) -> dict[int, Any]:
    return {
        token.token_id: {"logprob": token.logprob, "rank": token.rank, "decoded_token": token_text(token)}
        for token in (position.chosen, *position.top)
    }
