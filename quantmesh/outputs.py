"""What `LLM` and `Client` return. The fields are vLLM's."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from quantmesh_gateway.text.output.joiner import Joiner
from quantmesh_protos.v1.inference_pb2 import Completion, EmbedResponse, RerankResponse, TokenLogprobs, ToolCall


@dataclass(frozen=True, kw_only=True)
class Logprob:
    logprob: float
    # The likeliest token has rank 1.
    rank: int
    decoded_token: str


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One output of a request. In a stream it holds only what is new, and only the last has a finish reason."""

    index: int
    text: str
    # This includes the end token, if the model gave one.
    token_ids: list[int]
    # It is "stop", "length" or "tool_calls".
    finish_reason: str
    # Each position maps token ids to their scores: first the chosen token, and then the likeliest.
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    # These have the form that they have in an assistant's message.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning_content: str | None = None


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    # It is None when the prompt was given as token ids.
    prompt: str | None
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
    completions = joiner.finish()
    first = completions[0]
    return RequestOutput(
        prompt=first.prompt if first.HasField("prompt") else None,
        prompt_token_ids=list(first.prompt_token_ids),
        outputs=list(map(_output, completions)),
        prompt_logprobs=[None, *map(_by_id, first.prompt_logprobs)] if scores_prompt else None,
        num_cached_tokens=first.usage.cached_tokens,
    )


def collect_embeddings(responses: Iterable[EmbedResponse]) -> list[EmbeddingRequestOutput]:
    return [
        EmbeddingRequestOutput(
            prompt_token_ids=list(prompt.ids), outputs=EmbeddingOutput(embedding=list(vector.values))
        )
        for response in responses
        for prompt, vector in zip(response.prompts, response.embeddings, strict=True)
    ]


def collect_scores(responses: Iterable[RerankResponse]) -> list[ScoringRequestOutput]:
    """Gives the scores in the order of the documents, and not with the best first as a response has them."""
    return [
        ScoringRequestOutput(
            prompt_token_ids=list(response.prompts[result.index].ids),
            outputs=ScoringOutput(score=result.relevance_score),
        )
        for response in responses
        for result in sorted(response.results, key=lambda result: result.index)
    ]


def delta(piece: Completion) -> CompletionOutput:
    """Converts one piece of a stream."""
    return replace(_output(piece), tool_calls=[_call_delta(call) for call in piece.tool_calls])


def _output(completion: Completion) -> CompletionOutput:
    logprobs = completion.logprobs
    return CompletionOutput(
        index=completion.index,
        text=completion.text,
        token_ids=list(completion.token_ids),
        finish_reason=completion.finish_reason,
        logprobs=list(map(_by_id, logprobs)) or None,
        cumulative_logprob=sum(position.chosen.logprob for position in logprobs) if logprobs else None,
        tool_calls=list(map(_call, completion.tool_calls)),
        reasoning_content=completion.reasoning_content or None,
    )


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_delta(call: ToolCall) -> dict[str, Any]:
    """As in OpenAI's streams, every part of a call has its index, and only the first has its id and name."""
    if call.id:
        return {"index": call.index, **_call(call)}
    return {"index": call.index, "function": {"arguments": call.arguments}}


def _by_id(position: TokenLogprobs) -> dict[int, Logprob]:
    by_id = {}
    for score in (position.chosen, *position.top):
        text = score.token.decode(errors="replace")
        by_id[score.token_id] = Logprob(logprob=score.logprob, rank=score.rank, decoded_token=text)
    return by_id
