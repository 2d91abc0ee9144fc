"""Guesses from what the model itself has predicted, so that it helps on prose which repeats nothing.

Every row of logits that a step computes goes into a table, under the last one, two and three tokens. That includes the
rows of wrong guesses, so the table knows far more contexts than the text has had. A young table still lacks most, so
the last step's rows stand in: a token is often followed by what the model would have put after its alternatives, or by
one of those alternatives itself.

What the table has learned shows in the timing of replies. It is therefore kept apart by the prefix cache's salt, which
covers the API key and `cache_salt`. Without prefix caching, a request learns only from itself.
"""

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_infer.engine.sampling.logits_processor import LogitsProcessor, Row
from quantmesh_infer.engine.speculation.drafter import Calibration, Guess, Path
from quantmesh_kernels import cpu
from quantmesh_kernels.draws import Drawn

# A prediction gives the likeliest tokens their shares of the probability.
Prediction = Mapping[int, float]

_TOKENS_PER_ROW = 8
_TOKENS_PER_CONTEXT = 12
_TOKENS_WITHOUT_CONTEXT = 32
_MAX_CONTEXT = 3
# An entry is the mean of its rows, until a new one would count for less than this.
_MIN_NEW_WEIGHT = 0.15
_MIN_NEW_WEIGHT_WITHOUT_CONTEXT = 0.005
# The table has two generations of this many entries, which take up to 30 MB each.
_GENERATION_SIZE = 1 << 15
_MAX_GUESSES = 7
_MAX_ALTERNATIVES = 4


class _Weights(NamedTuple):
    """How much each source counts. They were fitted to SmolLM2-1.7B's prose, and a `Calibration` corrects their sum."""

    # These are for the table's entries with no context, then with the last token, and so on.
    contexts: tuple[float, ...]
    # These are for the rows of the guesses that stood in the last token's place, the table's entries after its
    # alternatives, and the alternatives themselves.
    siblings: float
    after_alternatives: float
    alternatives: float


# The index is the length of the longest context that the table has.
_WEIGHTS = (
    _Weights((0.3,), 0.2, 0.12, 0.15),
    _Weights((0.05, 0.42), 0.09, 0.1, 0.15),
    _Weights((0.02, 0.22, 0.32), 0.12, 0.05, 0.1),
    _Weights((0.01, 0.1, 0.15, 0.5), 0.04, 0.02, 0.08),
)


class _Entry(NamedTuple):
    rows: int
    prediction: Prediction


class _LastStep(NamedTuple):
    """What a request's last step has shown of the place of its last token."""

    length: int
    # The other tokens that the model would have put there.
    alternatives: Prediction
    # The prediction after each token that was guessed there.
    siblings: Mapping[int, Prediction]


class TableDrafter:
    """A `Drafter` that remembers the model's predictions."""

    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._recent: dict[Hashable, _Entry] = {}
        self._older: dict[Hashable, _Entry] = {}
        self._last_steps: dict[Request, _LastStep] = {}
        self._calibrations = {is_greedy: Calibration() for is_greedy in (False, True)}

    def guess(self, request: Request, processor: LogitsProcessor, path: Path) -> list[Guess]:
        owner = self._owner(request)
        context = (*request.tokens[-_MAX_CONTEXT:], *path)
        predictions = []
        for key in _keys(owner, context):
            entry = self._find(key)
            if entry is None:
                break
            predictions.append(entry.prediction)
        if not predictions:
            return []
        weights = _WEIGHTS[len(predictions) - 1]
        sources = list(zip(weights.contexts, predictions, strict=True))
        last_step = self._last_steps.get(request)
        if last_step and not path and last_step.length == len(request.tokens):
            sources += self._stand_ins(owner, last_step, weights)
        calibration = self._calibrations[processor.is_greedy]
        return [calibration.guess(token, score) for token, score in _mix(sources, _MAX_GUESSES).items()]

    def learn(self, chunk: Chunk, rows: Sequence[Row]) -> None:
        """Remembers the rows of a decoding chunk that has been sampled from."""
        request = chunk.request
        owner = self._owner(request)
        known = request.tokens[max(0, chunk.stop - _MAX_CONTEXT) : chunk.stop]
        predictions = {path: _prediction_of(row) for path, row in zip([(), *chunk.draft.paths()], rows, strict=True)}
        for path, prediction in predictions.items():
            without_context, *keys = _keys(owner, (*known, *path))
            for key in keys:
                self._add(key, prediction, _MIN_NEW_WEIGHT, _TOKENS_PER_CONTEXT)
        self._add(without_context, predictions[()], _MIN_NEW_WEIGHT_WITHOUT_CONTEXT, _TOKENS_WITHOUT_CONTEXT)
        if len(self._recent) >= _GENERATION_SIZE:
            self._older = self._recent
            self._recent = {}

        accepted = tuple(request.tokens[chunk.stop : -1])
        alternatives = {token: share for token, share in predictions[accepted].items() if token != request.tokens[-1]}
        siblings = {path[-1]: prediction for path, prediction in predictions.items() if path and path[:-1] == accepted}
        self._last_steps[request] = _LastStep(len(request.tokens), alternatives, siblings)

    def forget(self, request: Request) -> None:
        self._last_steps.pop(request, None)

    def _stand_ins(self, owner: Hashable, last_step: _LastStep, weights: _Weights) -> list[tuple[float, Prediction]]:
        """Weighs the predictions after other tokens than the last, by how nearly the model chose those."""
        alternatives = last_step.alternatives
        siblings = [(alternatives.get(token, 0.0) + 0.05, after) for token, after in last_step.siblings.items()]
        after_alternatives = [
            (share, entry.prediction)
            for token, share in list(alternatives.items())[:_MAX_ALTERNATIVES]
            if (entry := self._find((owner, token)))
        ]
        return [
            *_scaled_to(weights.siblings, siblings),
            *_scaled_to(weights.after_alternatives, after_alternatives),
            (weights.alternatives / (sum(alternatives.values()) or 1), alternatives),
        ]

    def _add(self, key: Hashable, prediction: Prediction, min_weight: float, size: int) -> None:
        rows = 1
        if entry := self._find(key):
            rows += entry.rows
            weight = max(1 / rows, min_weight)
            prediction = _mix([(1 - weight, entry.prediction), (weight, prediction)], size)
        self._recent[key] = _Entry(rows, prediction)

    def _owner(self, request: Request) -> Hashable:
        return request.salt if self._is_shared else request.serial

    def _find(self, key: Hashable) -> _Entry | None:
        return self._recent.get(key) or self._older.get(key)


def _keys(owner: Hashable, context: Path) -> list[Hashable]:
    """Gives the table's keys for no context, for the last token, and so on."""
    return [(owner, *context[len(context) - length :]) for length in range(min(_MAX_CONTEXT, len(context)) + 1)]


def _prediction_of(row: Row) -> Prediction:
    """A device that samples gives back only its token."""
    return {row.token: 1.0} if isinstance(row, Drawn) else cpu.likeliest_tokens(row, _TOKENS_PER_ROW, 1.0)


def _scaled_to(total: float, sources: Sequence[tuple[float, Prediction]]) -> list[tuple[float, Prediction]]:
    factor = total / (sum(weight for weight, _ in sources) or 1)
    return [(weight * factor, prediction) for weight, prediction in sources]


def _mix(sources: Iterable[tuple[float, Prediction]], size: int) -> Prediction:
    """Gives the likeliest tokens of a weighted sum of predictions, in order."""
    mixed: dict[int, float] = {}
    for weight, prediction in sources:
        for token, share in prediction.items():
            mixed[token] = mixed.get(token, 0.0) + weight * share
    return dict(sorted(mixed.items(), key=operator.itemgetter(1), reverse=True)[:size])
