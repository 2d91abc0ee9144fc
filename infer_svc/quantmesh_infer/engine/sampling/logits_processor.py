"""Turns one request's logits into its outputs: bias, penalties and grammar, then the sampler, and log-probabilities.

It describes each token's draw, which either the host's sampler or the device's carries out. Its state follows from the
request's tokens alone, so a resumed request goes on as it would have.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.sampling import sampler
from quantmesh_kernels.draws import Adjustments, Draw, Drawn, Scores
from quantmesh_kernels.ops import Floats
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.inference_pb2 import Logprob, TokenLogprobs
from quantmesh_protos.v1.worker_pb2 import Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

LEAST_LOGPROB = -9999.0  # JSON has no infinity.

# A position's logits, or what the device has drawn from them.
Row = Floats | Drawn


class LogitsProcessor:
    """Adjusts one output's logits, and chooses its tokens."""

    def __init__(self, group: RequestGroup, submit: Submit, matcher: "LLMatcher | None") -> None:
        self.params = params = group.params
        if group.grammar and not matcher:
            raise InvalidArgumentError("a grammar came before its vocabulary")
        prompt = group.prompts[submit.prompt]
        resumed = submit.resumed_token_ids
        self._matcher = matcher
        self._seed = submit.seed
        self._vocab_size = group.vocab_size
        self._ends = group.end_token_ids
        self._bias = group.logit_bias
        self._prompt_length = len(prompt.tokens)
        self._position = len(prompt.tokens) + len(resumed)
        self._counts = Counter(resumed if params.presence_penalty or params.frequency_penalty else ())
        self._seen = np.empty(0, np.intp)
        if params.repetition_penalty != 1:
            self._seen = np.union1d(prompt.distinct_tokens, resumed) if resumed else prompt.distinct_tokens
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._settings = sampler.sampler_settings(params)
        self._failures: dict[int, InvalidArgumentError] = {}  # Of the draws that a device was last given, by position.

    def prompt_draw(self, token: int) -> Draw:
        """Describes the scoring of a prompt's token."""
        return Draw(logprobs=self.params.prompt_logprobs or 0, given_token=token)

    def score_prompt(self, row: Row, token: int) -> None:
        drawn = row if isinstance(row, Drawn) else sampler.sample_row(row, self.prompt_draw(token))
        sampler.check_finite(drawn.is_finite)
        assert drawn.scores
        self._prompt_logprobs.append(_describe(token, drawn.scores))

    def draws(self, draft: Sequence[int]) -> list[Draw]:
        """Describes the draw of the next token, and those that follow if it is the draft's first, and so on.

        A draw that the grammar makes impossible fails only when `choose` gets to it.
        """
        self._failures = {}
        ahead = self._copy() if draft else self
        draws = []
        for index in range(len(draft) + 1):
            if index:
                ahead._advance(draft[index - 1])
            try:
                draws.append(ahead._next_draw())
            except InvalidArgumentError as error:
                self._failures[ahead._position] = error
                break
        return draws + [Draw()] * (len(draft) + 1 - len(draws))

    def choose(self, row: Row) -> Output:
        """Samples the next token, unless the device has, and goes on from it."""
        drawn = row if isinstance(row, Drawn) else sampler.sample_row(row, self._next_draw())
        sampler.check_finite(drawn.is_finite)
        if self._position in self._failures:
            raise self._failures[self._position]
        output = Output(token_id=drawn.token)
        if drawn.scores:
            output.logprobs.CopyFrom(_describe(drawn.token, drawn.scores))
        if self._prompt_logprobs:
            output.prompt_logprobs.extend(self._prompt_logprobs)
            self._prompt_logprobs = []
        if drawn.token in self._ends:
            output.finish_reason = "stop"
        self._advance(drawn.token)
        return output

    def guess_draw(self, ahead: int) -> Draw:
        """Describes a draw from a draft's logits, with the noise that the token so many after the next will get."""
        noise = sampler.uniform(self._seed, self._position + ahead) if self._settings.factor else 0.0
        return self._settings._replace(noise=noise)

    def forced_tokens(self) -> list[int]:
        """Lists the next tokens, as far as the grammar leaves no choice of text."""
        return self._matcher.compute_ff_tokens() if self._matcher else []

    def _copy(self) -> Self:
        other = copy.copy(self)
        other._counts = self._counts.copy()
        other._matcher = self._matcher.deep_copy() if self._matcher else None
        return other

    def _advance(self, token: int) -> None:
        self._position += 1
        if self.params.presence_penalty or self.params.frequency_penalty:
            self._counts[token] += 1
        if len(self._seen) and token not in self._seen:
            self._seen = np.append(self._seen, token)
        if self._matcher and token not in self._ends:
            self._matcher.consume_token(token)

    def _next_draw(self) -> Draw:
        params = self.params
        allowed = self._allowed_tokens()
        adjustments = None
        if params.logit_bias or len(self._seen) or self._counts or allowed is not None:
            penalized = np.fromiter(self._counts, np.intp)
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = params.frequency_penalty * counts + params.presence_penalty
            adjustments = Adjustments(*self._bias, self._seen, params.repetition_penalty, penalized, penalties, allowed)
        return self.guess_draw(0)._replace(adjustments=adjustments, logprobs=params.logprobs)

    def _allowed_tokens(self) -> NDArray[np.uint8] | None:
        """Gives a bit for each token that the grammar and `min_tokens` allow, unless they allow all."""
        is_too_short = self._position - self._prompt_length < self.params.min_tokens
        if not self._matcher and not is_too_short:
            return None
        size = -(-self._vocab_size // 8)
        mask = self._matcher.compute_bitmask()[:size].ljust(size, b"\0") if self._matcher else b"\xff" * size
        allowed = np.frombuffer(mask, np.uint8).copy()
        allowed[-1] &= 0xFF >> -self._vocab_size % 8
        if self._matcher and (self._matcher.is_error() or not allowed.any()):
            problem = self._matcher.get_error().partition("\n")[0] or "no token can continue it"
            raise InvalidArgumentError(f"the schema or pattern cannot be followed: {problem:.300}")
        if is_too_short:
            without_ends = allowed.copy()
            for token in self._ends:
                without_ends[token // 8] &= 0xFF ^ 1 << token % 8
            if without_ends.any():  # Otherwise the grammar is complete.
                return without_ends
        return allowed


def _describe(token: int, scores: Scores) -> TokenLogprobs:
    top = [
        Logprob(token_id=top_token, logprob=max(logprob, LEAST_LOGPROB), rank=rank)
        for rank, (top_token, logprob) in enumerate(zip(scores.top_tokens, scores.top_logprobs, strict=True), 1)
    ]
    place = scores.top_tokens.index(token) if token in scores.top_tokens else scores.likelier
    chosen = Logprob(token_id=token, logprob=max(scores.logprob, LEAST_LOGPROB), rank=place + 1)
    return TokenLogprobs(chosen=chosen, top=top)
