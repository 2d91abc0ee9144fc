"""What `LLM` and `Client` return. The fields are vLLM's."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from quantmesh_gateway.text.output.joiner import Joiner
from quantmesh_protos.v1.inference_pb2 import Completion, TokenLogprobs, ToolCall


@dataclass(frozen=True, kw_only=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """An output. In a stream it is what is new in one, and only the last has a finish reason."""

    index: int
    text: str
    token_ids: list[int]  # with the end token, if the model gave one
    finish_reason: str  # "stop", "length" or "tool_calls"
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself, then the likeliest, by id
    cumulative_logprob: float | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as an assistant's message holds them
    reasoning_content: str | None = None


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    prompt: str | None  # None when it was given as token ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True, kw_only=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True, kw_only=True)
class EmbeddingRequestOutput:
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass(frozen=True, kw_only=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, kw_only=True)
class ScoringRequestOutput:
    prompt_token_ids: list[int]
    outputs: ScoringOutput


def collect(pieces: Iterable[Completion], scores_prompt: bool) -> RequestOutput:
    """Builds a result from the pieces of one prompt's outputs."""
    joiner = Joiner()
    for piece in pieces:
        joiner.add(piece)
    wholes = joiner.finish()
    first = wholes[0]
    return RequestOutput(
        prompt=first.prompt if first.HasField("prompt") else None,
        prompt_token_ids=list(first.prompt_token_ids),
        outputs=list(map(_output, wholes)),
        prompt_logprobs=[None, *map(_by_id, first.prompt_logprobs)] if scores_prompt else None,
        num_cached_tokens=first.usage.cached_tokens,
    )


def _output(whole: Completion) -> CompletionOutput:
    return CompletionOutput(
        index=whole.index,
        text=whole.text,
        token_ids=list(whole.token_ids),
        finish_reason=whole.finish_reason,
        logprobs=list(map(_by_id, whole.logprobs)) or None,
        cumulative_logprob=sum(each.chosen.logprob for each in whole.logprobs) if whole.logprobs else None,
        tool_calls=list(map(_call, whole.tool_calls)),
        reasoning_content=whole.reasoning_content or None,
    )


def delta(piece: Completion) -> CompletionOutput:
    """As in OpenAI's streams, the parts of a call have its index, and only the first has its id and name."""
    calls = [
        {"index": call.index} | (_call(call) if call.id else {"function": {"arguments": call.arguments}})
        for call in piece.tool_calls
    ]
    return replace(_output(piece), tool_calls=calls)


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _by_id(scores: TokenLogprobs) -> dict[int, Logprob]:
    return {
        each.token_id: Logprob(logprob=each.logprob, rank=each.rank, decoded_token=each.token.decode(errors="replace"))
        for each in (scores.chosen, *scores.top)
    }
