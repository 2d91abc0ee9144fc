"""What is to be done with a row of logits, and what comes of it. The host's sampler and a device's both read these."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.intp]


class Adjustments(NamedTuple):
    """The changes to a row before it is sampled from, in their order. No token is listed twice in one array."""

    biased: TokenIds
    biases: NDArray[np.float32]
    repeated: TokenIds  # A positive logit is divided by the penalty, and a negative one is multiplied by it.
    repetition_penalty: float
    penalized: TokenIds
    penalties: NDArray[np.float32]  # They are subtracted.
    allowed: NDArray[np.uint8] | None  # One bit for each token, the lowest first. At least one is set.


class Draw(NamedTuple):
    factor: float = 0.0  # Of the logits. Zero takes the likeliest token.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise: float = 0.0  # From 0 to 1.
    adjustments: Adjustments | None = None
    logprobs: int | None = None  # If the token is to be scored, how many of the likeliest ones are scored too.
    given_token: int | None = None  # A prompt's token, which is scored in place of the sampled one.


class Scores(NamedTuple):
    """Log-probabilities under the model's own logits, without any adjustment."""

    logprob: float
    likelier: int  # The number of tokens with a higher logit.
    top_tokens: Sequence[int]
    top_logprobs: Sequence[float]


class Drawn(NamedTuple):
    token: int
    is_finite: bool  # Whether the row's largest logit was. If not, the rest means nothing.
    scores: Scores | None
