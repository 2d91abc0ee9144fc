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

# JSON has no infinity, so log-probabilities are clamped to this.
MIN_LOGPROB = -9999.0

# A position's logits, or what the device has drawn from them.
Row = Floats | Drawn


class LogitsProcessor:
    """Adjusts one output's logits, and chooses its tokens."""

    def __init__(self, group: RequestGroup, submit: Submit, matcher: "LLMatcher | None") -> None:
        params = group.params
        if group.grammar and not matcher:
            raise InvalidArgumentError("a grammar came before its vocabulary")
        prompt = group.prompts[submit.prompt]
        resumed = submit.resumed_token_ids
        self._params = params
        self._settings = sampler.sampler_settings(params)
        self._matcher = matcher
        self._seed = submit.seed
        self._vocab_size = group.vocab_size
        self._end_tokens = group.end_token_ids
        self._bias = group.logit_bias
        self._prompt_length = len(prompt.tokens)
        # This is the position of the next token.
        self._position = len(prompt.tokens) + len(resumed)

        # The presence and frequency penalties count the output's tokens.
        self._counts_tokens = bool(params.presence_penalty or params.frequency_penalty)
        self._output_counts = Counter(resumed if self._counts_tokens else ())
        # The repetition penalty applies to the prompt's tokens too. Without that penalty, this stays empty.
        self._seen_tokens = np.empty(0, np.intp)
        if params.repetition_penalty != 1:
            self._seen_tokens = np.union1d(prompt.distinct_tokens, resumed) if resumed else prompt.distinct_tokens

        # The prompt's scores wait here for the first output.
        self._prompt_logprobs: list[TokenLogprobs] = []
        # These are the errors of the draws that a device was last given, by position.
        self._deferred_errors: dict[int, InvalidArgumentError] = {}

    def prompt_draw(self, token: int) -> Draw:
        """Describes the scoring of a prompt's token."""
        return Draw(logprobs=self._params.prompt_logprobs or 0, given_token=token)

    def score_prompt(self, row: Row, token: int) -> None:
        drawn = row if isinstance(row, Drawn) else sampler.sample_row(row, self.prompt_draw(token))
        sampler.check_finite(drawn.is_finite)
        assert drawn.scores
        self._prompt_logprobs.append(_logprobs_message(token, drawn.scores))

    def draws(self, draft: Sequence[int]) -> list[Draw]:
        """Describes the draw of the next token, and the draw after each token of the draft if that is accepted.

        A draw that the grammar makes impossible fails only when `choose` gets to it.
        """
        self._deferred_errors = {}
        lookahead = self._copy() if draft else self
        draws = []
        for index in range(len(draft) + 1):
            if index:
                lookahead._advance(draft[index - 1])
            try:
                draws.append(lookahead._next_draw())
            except InvalidArgumentError as error:
                self._deferred_errors[lookahead._position] = error
                break
        unreachable = len(draft) + 1 - len(draws)
        return draws + [Draw()] * unreachable

    def choose(self, row: Row) -> Output:
        """Samples the next token, unless the device has, and goes on from it."""
        drawn = row if isinstance(row, Drawn) else sampler.sample_row(row, self._next_draw())
        sampler.check_finite(drawn.is_finite)
        if self._position in self._deferred_errors:
            raise self._deferred_errors[self._position]
        output = Output(token_id=drawn.token)
        if drawn.scores:
            output.logprobs.CopyFrom(_logprobs_message(drawn.token, drawn.scores))
        if self._prompt_logprobs:
            output.prompt_logprobs.extend(self._prompt_logprobs)
            self._prompt_logprobs = []
        if drawn.token in self._end_tokens:
            output.finish_reason = "stop"
        self._advance(drawn.token)
        return output

    def draw_ahead(self, offset: int) -> Draw:
        """Describes a draw with no adjustments, and with the noise of the token that lies `offset` after the next."""
        is_greedy = not self._settings.factor
        noise = 0.0 if is_greedy else sampler.uniform(self._seed, self._position + offset)
        return self._settings._replace(noise=noise)

    @property
    def is_greedy(self) -> bool:
        return not self._settings.factor

    def forced_tokens(self) -> list[int]:
        """Lists the next tokens, as far as the grammar leaves no choice of text."""
        return self._matcher.compute_ff_tokens() if self._matcher else []

    def _copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate._output_counts = self._output_counts.copy()
        duplicate._matcher = self._matcher.deep_copy() if self._matcher else None
        return duplicate

    def _advance(self, token: int) -> None:
        self._position += 1
        if self._counts_tokens:
            self._output_counts[token] += 1
        if len(self._seen_tokens) and token not in self._seen_tokens:
            self._seen_tokens = np.append(self._seen_tokens, token)
        if self._matcher and token not in self._end_tokens:
            self._matcher.consume_token(token)

    def _next_draw(self) -> Draw:
        return self.draw_ahead(0)._replace(adjustments=self._adjustments(), logprobs=self._params.logprobs)

    def _adjustments(self) -> Adjustments | None:
        params = self._params
        allowed = self._allowed_tokens()
        if not (params.logit_bias or len(self._seen_tokens) or self._output_counts or allowed is not None):
            return None
        biased, biases = self._bias
        counts = np.fromiter(self._output_counts.values(), np.float32)
        return Adjustments(
            biased=biased,
            biases=biases,
            repeated=self._seen_tokens,
            repetition_penalty=params.repetition_penalty,
            penalized=np.fromiter(self._output_counts, np.intp),
            penalties=params.frequency_penalty * counts + params.presence_penalty,
            allowed=allowed,
        )

    def _allowed_tokens(self) -> NDArray[np.uint8] | None:
        """Gives a bit for each token that the grammar and `min_tokens` allow, unless they allow all."""
        is_too_short = self._position - self._prompt_length < self._params.min_tokens
        if not self._matcher and not is_too_short:
            return None
        allowed = self._grammar_mask()
        if not is_too_short:
            return allowed
        without_ends = allowed.copy()
        for token in self._end_tokens:
            without_ends[token // 8] &= 0xFF ^ (1 << (token % 8))
        # If only an end token can follow, the grammar is complete, and that overrides `min_tokens`.
        return without_ends if without_ends.any() else allowed

    def _grammar_mask(self) -> NDArray[np.uint8]:
        """Gives a bit for each token that the grammar allows. Without a grammar, every token's bit is set."""
        size = -(-self._vocab_size // 8)
        mask = self._matcher.compute_bitmask()[:size].ljust(size, b"\0") if self._matcher else b"\xff" * size
        allowed = np.frombuffer(mask, np.uint8).copy()
        padding_bits = -self._vocab_size % 8
        allowed[-1] &= 0xFF >> padding_bits
        if self._matcher and (self._matcher.is_error() or not allowed.any()):
            problem = self._matcher.get_error().partition("\n")[0] or "no token can continue it"
            raise InvalidArgumentError(f"the schema or pattern cannot be followed: {problem:.300}")
        return allowed


def _logprobs_message(token: int, scores: Scores) -> TokenLogprobs:
    top = [
        Logprob(token_id=top_token, logprob=max(logprob, MIN_LOGPROB), rank=rank)
        for rank, (top_token, logprob) in enumerate(zip(scores.top_tokens, scores.top_logprobs, strict=True), 1)
    ]
    place = scores.top_tokens.index(token) if token in scores.top_tokens else scores.likelier
    chosen = Logprob(token_id=token, logprob=max(scores.logprob, MIN_LOGPROB), rank=place + 1)
    return TokenLogprobs(chosen=chosen, top=top)
