"""A checkpoint's own prediction head (MTP).

Its keys and values lie in the model's own pages, so prefix reuse and preemption cover them. The entry at a position is
made from the model's hidden state there and the token that follows.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.scheduler import Chunk, Request, Scheduler
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.draws import Draw, Drawn
from quantmesh_kernels.ops import Floats


class PredictionHead:
    """A `Predictor`."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._runner, self._running = runner, scheduler.running
        self._last: dict[Request, tuple[int, Floats]] = {}  # a position, and the model's hidden state there

    def follow(self, chunks: Sequence[Chunk], hidden: Floats) -> None:
        """Stores the entries of a step that has been sampled from, and not yet committed."""
        tokens: list[int] = []
        segments, states, row = [], [], 0
        for request, start, stop, _, draft in chunks:
            following = request.tokens[start + 1 : stop + len(draft) + 1]
            if count := len(following):
                tokens += following
                segments.append(Segment(start, count, self._running[request].tables))
                states.append(hidden[row : row + count])
                self._last[request] = start + count - 1, hidden[row + count - 1].copy()
            row += stop - start + len(draft)
        if tokens:
            batch = make_batch(tokens, segments, []) | {"hidden": np.concatenate(states).ravel()}
            self._runner.run_and_sample(batch, [], use_prediction_head=True)

    def prepare(self, request: Request) -> bool:
        return request in self._last and self._last[request][0] == len(request.tokens) - 2

    def predict(self, request: Request, draws: Callable[[int], Draw]) -> Iterator[Drawn]:
        position, hidden = self._last[request]
        token = request.tokens[-1]
        for ahead in itertools.count():
            batch = make_batch([token], [Segment(position + ahead, 1, self._running[request].tables)], [0])
            [guess], outputs = self._runner.run_and_sample(batch | {"hidden": hidden}, [draws(ahead)], use_prediction_head=True)
            yield guess
            hidden = outputs["hidden"][0]
            token = guess.token

    def forget(self, request: Request) -> None:
        self._last.pop(request, None)
