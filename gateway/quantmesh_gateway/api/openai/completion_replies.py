"""The replies of /v1/completions, whole and as the chunks of a stream."""

from collections.abc import Sequence
from typing import NamedTuple

from quantmesh_gateway.api.openai.replies import ChoicesReply, prompt_logprobs, token_text
from quantmesh_gateway.api.openai.requests import CompletionRequest
from quantmesh_gateway.routing.router import Model
from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.output.text_offsets import TextOffsets, prompt_offsets
from quantmesh_protos.v1.inference_pb2 import Completion, TokenLogprobs


class _ScoredToken(NamedTuple):
    """A token in a completion's `logprobs`, with the offset of its text."""

    token: str
    logprob: float | None
    top: dict[str, float] | None
    offset: int


class _LogprobsBuffer:
    """Holds each scored token of one output back until the text before it is sent, since a stop string may cut that."""

    def __init__(self, offsets: TextOffsets, echoed: Sequence[_ScoredToken]) -> None:
        self._offsets = offsets
        self._waiting = list(echoed)
        self._text_length = 0

    def push(self, text: str, positions: Sequence[TokenLogprobs], is_last: bool) -> Json:
        """Takes the output's next text and tokens, and gives the `logprobs` object of the tokens that are ready."""
        self._text_length += len(text)
        for position in positions:
            self._waiting.append(_scored_token(position, self._offsets.push(position.chosen.token_id)))
        ready_count = sum(is_last or token.offset <= self._text_length for token in self._waiting)
        ready = self._waiting[:ready_count]
        del self._waiting[:ready_count]
        return _logprobs_body(ready, self._text_length)


class CompletionReply(ChoicesReply):
    _ID_PREFIX = "cmpl"
    _WHOLE_OBJECT = "text_completion"
    _CHUNK_OBJECT = "text_completion"

    def __init__(self, request: CompletionRequest, request_id: str, model: Model) -> None:
        super().__init__(request, request_id, model)
        self._request = request
        self._encoder = model.text.encoder
        self._logprobs_by_output: dict[int, _LogprobsBuffer] = {}
        self._echo_by_prompt: dict[int, list[_ScoredToken]] = {}

    def whole(self, results: Sequence[Completion]) -> Json:
        body = super().whole(results)
        # A completion may have several prompts, so vLLM puts these in each choice.
        if self._request.prompt_logprobs is not None:
            for choice, result in zip(body["choices"], results, strict=True):
                choice["prompt_logprobs"] = prompt_logprobs(result)
        return body

    def first_events(self, prompt_tokens: int) -> str:
        return self.keep_alive_event(0)

    def _has_content(self, piece: Completion) -> bool:
        # The first piece has the prompt, which may be echoed.
        return bool(piece.text or piece.prompt_token_ids)

    def _empty_content(self) -> Json:
        return {"text": "", "logprobs": None if self._request.top_count is None else _logprobs_body([], 0)}

    def _choice(self, piece: Completion) -> Json:
        return super()._choice(_without_output(piece) if self._request.only_echoes else piece)

    def _content(self, piece: Completion) -> Json:
        echo = self._echo(piece)
        text = echo + piece.text
        if self._request.top_count is None:
            return {"text": text, "logprobs": None}
        if piece.prompt_token_ids:
            self._logprobs_by_output[piece.index] = self._new_buffer(piece, len(echo))
        logprobs = self._logprobs_by_output[piece.index].push(text, piece.logprobs, bool(piece.finish_reason))
        return {"text": text, "logprobs": logprobs}

    def _echo(self, piece: Completion) -> str:
        if not self._request.echo or not piece.prompt_token_ids:
            return ""
        return piece.prompt if piece.HasField("prompt") else self._encoder.decode(piece.prompt_token_ids)

    def _new_buffer(self, first_piece: Completion, echo_length: int) -> _LogprobsBuffer:
        skips_special_tokens = self._request.skip_special_tokens is not False
        offsets = TextOffsets(self._encoder, first_piece.prompt_token_ids, skips_special_tokens, echo_length)
        return _LogprobsBuffer(offsets, self._scored_echo(first_piece) if self._request.echo else [])

    def _scored_echo(self, first_piece: Completion) -> list[_ScoredToken]:
        """Lists a prompt's tokens with their scores, once for all of its outputs. The first token has no score."""
        prompt_index = first_piece.index // self._outputs_per_prompt
        if prompt_index not in self._echo_by_prompt:
            token_ids = first_piece.prompt_token_ids
            text = first_piece.prompt if first_piece.HasField("prompt") else None
            offsets = prompt_offsets(self._encoder, token_ids, text)
            first_token = _ScoredToken(self._encoder.decode(token_ids[:1]), None, None, 0)
            later_tokens = map(_scored_token, first_piece.prompt_logprobs, offsets[1:])
            self._echo_by_prompt[prompt_index] = [first_token, *later_tokens]
        return self._echo_by_prompt[prompt_index]


def _without_output(piece: Completion) -> Completion:
    """Drops the one token that a worker generates for a request that only scores its prompt."""
    echo = Completion()
    echo.CopyFrom(piece)
    echo.ClearField("text")
    echo.ClearField("logprobs")
    echo.usage.completion_tokens = 0
    echo.finish_reason = "length"
    return echo


def _scored_token(position: TokenLogprobs, offset: int) -> _ScoredToken:
    # The tokens that are parts of characters all read alike, and the likeliest of them stays.
    top: dict[str, float] = {}
    for token in (*position.top, position.chosen):
        top.setdefault(token_text(token), token.logprob)
    return _ScoredToken(token_text(position.chosen), position.chosen.logprob, top, offset)


def _logprobs_body(tokens: Sequence[_ScoredToken], text_length: int) -> Json:
    return {
        "tokens": [token.token for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [token.top for token in tokens],
        "text_offset": [min(token.offset, text_length) for token in tokens],
    }
