"""The bodies of OpenAI's replies, whole and as the chunks of a stream."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from quantmesh_gateway.api.answer import event
from quantmesh_gateway.api.openai.custom_tools import InputReader
from quantmesh_gateway.api.openai.requests import ChatRequest, CompletionRequest
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.output.text_offsets import TextOffsets, prompt_offsets
from quantmesh_protos import limits
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.v1.inference_pb2 import Completion, Logprob, TokenLogprobs, ToolCall

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "service_unavailable_error",
}
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_body(error: QuantmeshError) -> Json:
    kind, code = _ERROR_TYPES.get(error.http_status, "invalid_request_error"), _ERROR_CODES.get(error.http_status)
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code or code}}


class _Scored(NamedTuple):
    """A token in a completion's `logprobs`."""

    token: str
    logprob: float | None
    top: dict[str, float] | None
    offset: int


class _TextScores:
    """The scored tokens of one completion. Each waits for the text before it, which a stop string may yet cut."""

    def __init__(self, offsets: TextOffsets, echoed: Sequence[_Scored]) -> None:
        self._offsets, self._waiting, self._length = offsets, list(echoed), 0

    def push(self, text: str, scores: Sequence[TokenLogprobs], is_last: bool) -> Json:
        self._length += len(text)
        self._waiting += [_scored(each, self._offsets.push(each.chosen.token_id)) for each in scores]
        count = sum(is_last or each.offset <= self._length for each in self._waiting)
        ready, self._waiting = self._waiting[:count], self._waiting[count:]
        return _text_logprobs(ready, self._length)


def _text_logprobs(tokens: Sequence[_Scored], text_length: int) -> Json:
    return {
        "tokens": [each.token for each in tokens],
        "token_logprobs": [each.logprob for each in tokens],
        "top_logprobs": [each.top for each in tokens],
        "text_offset": [min(each.offset, text_length) for each in tokens],
    }


class Reply:
    streamed_refusals: tuple[type[QuantmeshError], ...] = ()

    def __init__(self, request: CompletionRequest | ChatRequest, request_id: str, model: Model) -> None:
        self._request, self._encoder = request, model.text.encoder
        self._with_reasoning = not isinstance(request, ChatRequest) or request.include_reasoning is not False
        self._chat = isinstance(request, ChatRequest)
        self._only_echoes = isinstance(request, CompletionRequest) and request.only_echoes
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{request_id}", "created": int(time.time()), "model": model.name}
        self._scores: dict[int, _TextScores] = {}  # by index
        self._echoed: dict[int, list[_Scored]] = {}  # by prompt
        self._usage: Counter[str] = Counter()
        self._custom_tools = request.custom_tool_names() if isinstance(request, ChatRequest) else set()
        self._inputs: dict[tuple[int, int], InputReader] = {}  # of custom tools' calls, by output and call

    def whole(self, results: Sequence[Completion]) -> Json:
        choices, kind = list(map(self._choice, results)), "chat.completion" if self._chat else "text_completion"
        body = {**self._head, "object": kind, "choices": choices, "usage": self._total()}
        if self._request.prompt_logprobs is not None:  # where vLLM puts them
            for place, result in zip([body] if self._chat else choices, results, strict=False):
                place["prompt_logprobs"] = [None, *map(_by_id, result.prompt_logprobs)]
        return body

    def first_events(self, prompt_tokens: int) -> str:
        if not self._chat:
            return self._empty_event(0)
        # A late opening comes before `n` has been checked.
        outputs = min(max(self._request.n or 1, 1), limits.N)
        return "".join(self._empty_event(index, role="assistant") for index in range(outputs))

    def events(self, piece: Completion) -> str:
        said = piece.text or piece.tool_calls or (piece.reasoning_content and self._with_reasoning)
        may_echo = piece.prompt_token_ids and not self._chat
        if said or piece.finish_reason or may_echo or piece.logprobs:
            return event(self._chunk([self._choice(piece)], None))
        return ""

    def keep_alive_event(self, index: int) -> str:
        return self._empty_event(index)

    def last_events(self, error: QuantmeshError | None) -> str:
        last = error_body(error) if error else self._chunk([], self._total()) if self._with_usage else None
        return f"{event(last) if last else ''}data: [DONE]\n\n"

    def _empty_event(self, index: int, **delta: str) -> str:
        """A chunk with no tokens. It has the shape of any other, since programs read `choices[0]` without looking."""
        request = self._request
        content: Json
        if isinstance(request, ChatRequest):
            content = {"delta": {**delta, "content": ""}, "logprobs": {"content": []} if request.logprobs else None}
        else:
            content = {"text": "", "logprobs": None if request.top_count is None else _text_logprobs([], 0)}
        return event(self._chunk([{"index": index, **content, "finish_reason": None}], None))

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, **({"usage": usage} if self._with_usage else {})}

    def _total(self) -> Json:
        prompt, output = self._usage["prompt"], self._usage["output"]
        counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        details = {"completion_tokens_details": {"reasoning_tokens": self._usage["reasoning"]}} if self._chat else {}
        return {**counts, **details, "prompt_tokens_details": {"cached_tokens": self._usage["cached"]}}

    def _choice(self, piece: Completion) -> Json:
        if piece.finish_reason:
            self._usage["output"] += 0 if self._only_echoes else piece.usage.completion_tokens
            self._usage["reasoning"] += piece.usage.reasoning_tokens
            if piece.index % (self._request.n or 1) == 0:  # a prompt counts once
                self._usage.update(prompt=piece.usage.prompt_tokens, cached=piece.usage.cached_tokens)
        request = self._request
        content = self._text(piece, request) if isinstance(request, CompletionRequest) else self._message(piece)
        return {
            "index": piece.index,
            **content,
            "finish_reason": "length" if self._only_echoes else piece.finish_reason or None,
        }

    def _message(self, piece: Completion) -> Json:
        stream = bool(self._request.stream)
        message: Json = {} if stream else {"role": "assistant"}
        message["content"] = piece.text or (None if piece.tool_calls else "")
        if piece.reasoning_content and self._with_reasoning:
            message["reasoning_content"] = message["reasoning"] = piece.reasoning_content
        if piece.tool_calls:
            message["tool_calls"] = [self._call(piece.index, call) for call in piece.tool_calls]
        scores = [
            {**_chat_logprob(each.chosen), "top_logprobs": list(map(_chat_logprob, each.top))}
            for each in piece.logprobs
        ]
        return {"delta" if stream else "message": message, "logprobs": {"content": scores} if scores else None}

    def _call(self, output: int, call: ToolCall) -> Json:
        if call.name in self._custom_tools:
            self._inputs[output, call.index] = InputReader()
        if reader := self._inputs.get((output, call.index)):
            kind, said = "custom", {"input": reader.read(call.arguments)}
        else:
            kind, said = "function", {"arguments": call.arguments}
        place = {"index": call.index} if self._request.stream else {}
        if not call.id:
            return {**place, kind: said}
        return {**place, "id": call.id, "type": kind, kind: {"name": call.name, **said}}

    def _text(self, piece: Completion, request: CompletionRequest) -> Json:
        text, scores = ("", []) if self._only_echoes else (piece.text, list(piece.logprobs))
        ids, echo = piece.prompt_token_ids, ""
        if request.echo and ids:
            echo = piece.prompt if piece.HasField("prompt") else self._encoder.decode(ids)
        if request.top_count is None:
            return {"text": echo + text, "logprobs": None}
        if ids:
            offsets = TextOffsets(self._encoder, ids, request.skip_special_tokens is not False, len(echo))
            self._scores[piece.index] = _TextScores(offsets, self._score_echo(piece) if request.echo else [])
        logprobs = self._scores[piece.index].push(echo + text, scores, bool(piece.finish_reason))
        return {"text": echo + text, "logprobs": logprobs}

    def _score_echo(self, piece: Completion) -> list[_Scored]:
        """Scores the prompt's tokens for `echo`. The first has no score."""
        if (prompt := piece.index // (self._request.n or 1)) not in self._echoed:
            ids, text = piece.prompt_token_ids, piece.prompt if piece.HasField("prompt") else None
            rest = map(_scored, piece.prompt_logprobs, prompt_offsets(self._encoder, ids, text)[1:])
            self._echoed[prompt] = [_Scored(self._encoder.decode(ids[:1]), None, None, 0), *rest]
        return self._echoed[prompt]


def _scored(scores: TokenLogprobs, offset: int) -> _Scored:
    return _Scored(_spelling(scores.chosen), scores.chosen.logprob, _by_spelling(scores), offset)


def _spelling(logprob: Logprob) -> str:
    return logprob.token.decode(errors="replace")


def _chat_logprob(logprob: Logprob) -> Json:
    return {"token": _spelling(logprob), "logprob": logprob.logprob, "bytes": list(logprob.token)}


def _by_spelling(scores: TokenLogprobs) -> dict[str, float]:
    """Keys log-probabilities by their tokens' text.

    Parts of characters all read alike, and the likeliest of them stays.
    """
    found: dict[str, float] = {}
    for each in (*scores.top, scores.chosen):
        found.setdefault(_spelling(each), each.logprob)
    return found


def _by_id(scores: TokenLogprobs) -> dict[int, Any]:
    return {
        each.token_id: {"logprob": each.logprob, "rank": each.rank, "decoded_token": _spelling(each)}
        for each in (scores.chosen, *scores.top)
    }
