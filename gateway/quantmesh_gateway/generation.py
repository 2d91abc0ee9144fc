"""One request, from its prompt to its last piece of text. REST, gRPC and `LLM` all use it."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from quantmesh_gateway.codec import Codec, Prompt
from quantmesh_gateway.detokenizer import Detokenizer
from quantmesh_gateway.stops import StopFilter
from quantmesh_protos import sampling
from quantmesh_protos.v1.inference_pb2 import Completion, Usage
from quantmesh_protos.v1.worker_pb2 import Submit


@dataclass(frozen=True)
class ModelText:
    """What the gateway knows of a model."""

    codec: Codec
    vocab_size: int
    max_model_len: int


class Generation:
    def __init__(self, model: ModelText, prompt: Prompt, params: sampling.SamplingParams) -> None:
        sampling.check_prompt(prompt.token_ids, model.vocab_size, model.max_model_len)
        self.submit = Submit(
            prompt_token_ids=prompt.token_ids,
            sampling=sampling.to_message(params),
            end_token_ids=() if params.ignore_eos else model.codec.end_token_ids,
        )
        if params.seed is None:  # chosen here, so that any worker continues the same text
            self.submit.sampling.seed = secrets.randbits(63)
        self._prompt = prompt
        self._detokenizer = Detokenizer(model.codec.tokenizer, prompt.token_ids)
        self._stops = StopFilter(params.stop)
        self._tokens: list[int] = []

    def remaining(self, alone: bool) -> Submit:
        """The request from the tokens that it already has."""
        submit = Submit(alone=alone)
        submit.MergeFrom(self.submit)
        submit.prompt_token_ids.extend(self._tokens)
        if submit.sampling.HasField("max_tokens"):
            submit.sampling.max_tokens -= len(self._tokens)
        return submit

    def advance(self, token_id: int, finish_reason: str) -> Completion:
        """Take the engine's next token. A stop string may finish the result while the engine still goes on."""
        self._tokens.append(token_id)
        text = "" if finish_reason == "stop" else self._detokenizer.push(token_id)
        text = self._stops.push(text + self._detokenizer.flush() if finish_reason else text)
        if self._stops.stopped:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stops.flush()

        piece = Completion(text=text, token_ids=[token_id], finish_reason=finish_reason)
        if len(self._tokens) == 1:
            piece.MergeFrom(Completion(prompt_token_ids=self._prompt.token_ids, prompt=self._prompt.text))
        if finish_reason:
            piece.usage.CopyFrom(Usage(prompt_tokens=len(self._prompt.token_ids), completion_tokens=len(self._tokens)))
        return piece


def join(pieces: Iterable[Completion]) -> Completion:
    whole, texts = Completion(), []
    for piece in pieces:
        whole.MergeFrom(piece)
        texts.append(piece.text)
    whole.text = "".join(texts)
    return whole
