"""What `LLM` and `Client` return. The fields are vLLM's."""

from collections.abc import Iterable
from dataclasses import dataclass

from quantmesh_gateway.generation import join
from quantmesh_protos.v1.inference_pb2 import Completion


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # with the end token, if the model gave one
    finish_reason: str  # "stop" or "length"
    logprobs: None = None


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    prompt: str | None  # None when it was given as token ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]


def collect(pieces: Iterable[Completion]) -> RequestOutput:
    whole = join(pieces)
    output = CompletionOutput(
        index=0, text=whole.text, token_ids=list(whole.token_ids), finish_reason=whole.finish_reason
    )
    prompt = whole.prompt if whole.HasField("prompt") else None
    return RequestOutput(prompt=prompt, prompt_token_ids=list(whole.prompt_token_ids), outputs=[output])
