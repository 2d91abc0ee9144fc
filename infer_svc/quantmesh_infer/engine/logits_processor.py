"""Turns one request's logits into its outputs: bias, penalties and grammar, then the sampler, and log-probabilities.

Its state follows from the request's tokens alone, so a resumed request goes on as it would have.
"""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.sampler import largest, likeliest, sample, sampler_settings, uniform
from quantmesh_kernels.ops import Floats
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.inference_pb2 import Logprob, TokenLogprobs
from quantmesh_protos.v1.worker_pb2 import Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class LogitsProcessor:
    """Adjusts one output's logits, and chooses its tokens."""

    def __init__(self, group: RequestGroup, submit: Submit, matcher: "LLMatcher | None") -> None:
        self.params = params = group.params
        if group.grammar and not matcher:
            raise InvalidArgumentError("a grammar came before its vocabulary")
        prompt, resumed = group.prompts[submit.prompt], submit.resumed_token_ids
        self._matcher, self._seed = matcher, submit.seed
        self._ends, self._bias = group.end_token_ids, group.logit_bias
        self._position, self._prompt_length = len(prompt.tokens) + len(resumed), len(prompt.tokens)
        self._counts = Counter(resumed)
        self._seen = np.empty(0, np.intp)
        if params.repetition_penalty != 1:
            self._seen = np.union1d(prompt.distinct_tokens, resumed) if resumed else prompt.distinct_tokens
        self._prompt_logprobs: list[TokenLogprobs] = []
        penalized = params.presence_penalty or params.frequency_penalty or len(self._seen)
        self._plain = not (penalized or params.logit_bias or params.min_tokens or matcher)
        self._settings = sampler_settings(params) if self._plain and params.logprobs is None else None

    def score_prompt(self, logits: Floats, token: int) -> None:
        self._prompt_logprobs.append(score(logits, token, self.params.prompt_logprobs or 0))

    def choose(self, logits: Floats) -> Output:
        token = sample(logits if self._plain else self._adjust(logits), self.params, self._seed, self._position)
        output = self.accept(token)
        if self.params.logprobs is not None:
            output.logprobs.CopyFrom(score(logits, token, self.params.logprobs))
        return output

    def guess(self, logits: Floats, ahead: int) -> int:
        """Samples from a draft's logits, with the noise that the token so many after the next will get."""
        return sample(logits, self.params, self._seed, self._position + ahead)

    def forced_tokens(self) -> list[int]:
        """Lists the next tokens, as far as the grammar leaves no choice of text."""
        return self._matcher.compute_ff_tokens() if self._matcher else []

    def draw(self) -> tuple[float, ...] | None:
        """Gives a device what it needs to sample the next token, unless that takes more than the sampler."""
        if self._settings is None:
            return None
        return (*self._settings, uniform(self._seed, self._position) if self._settings[0] else 0)

    def accept(self, token: int) -> Output:
        """Goes on from a sampled token."""
        output = Output(token_id=token)
        if self._prompt_logprobs:
            output.prompt_logprobs.extend(self._prompt_logprobs)
            self._prompt_logprobs = []
        self._position += 1
        if not self._plain:
            self._counts[token] += 1
        if len(self._seen) and token not in self._seen:
            self._seen = np.append(self._seen, token)
        if token in self._ends:
            output.finish_reason = "stop"
        elif self._matcher:
            self._matcher.consume_token(token)
        return output

    def _adjust(self, raw: Floats) -> Floats:
        likeliest(raw)  # a mask must not hide a NaN
        logits, params = raw.copy(), self.params
        logits[self._bias[0]] += self._bias[1]
        seen = logits[self._seen]
        logits[self._seen] = np.where(seen > 0, seen / params.repetition_penalty, seen * params.repetition_penalty)
        if params.presence_penalty or params.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= params.frequency_penalty * counts + params.presence_penalty
        if self._matcher:
            allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            logits = np.where(np.unpackbits(allowed, count=len(logits), bitorder="little"), logits, np.float32("-inf"))
            if self._matcher.is_error() or logits.max() == -np.inf:
                problem = self._matcher.get_error().partition("\n")[0] or "no token can continue it"
                raise InvalidArgumentError(f"the schema or pattern cannot be followed: {problem:.300}")
        if self._position - self._prompt_length < params.min_tokens:
            ends, logits[self._ends] = logits[self._ends], -np.inf
            if logits.max() == -np.inf:  # the grammar is complete
                logits[self._ends] = ends
        return logits


def score(logits: Floats, token: int, count: int) -> TokenLogprobs:
    peak = logits[likeliest(logits)]
    total = float(peak) + np.log(np.exp(logits - peak).sum(dtype=np.float64))

    def describe(token: int, rank: int) -> Logprob:
        return Logprob(token_id=token, logprob=max(float(logits[token]) - total, LEAST_LOGPROB), rank=rank)

    top = largest(logits, min(count, len(logits))).tolist() if count else []
    rank = top.index(token) if token in top else int(np.count_nonzero(logits > logits[token]))
    return TokenLogprobs(chosen=describe(token, rank + 1), top=map(describe, top, range(1, count + 1)))
