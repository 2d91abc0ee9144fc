"""A checkpoint's own prediction head (MTP).

Its keys and values lie in the model's own pages, so prefix reuse and preemption cover them. The entry at a position is
made from the model's hidden state there and the token that follows.
"""

from collections.abc import Generator, Sequence

import numpy as np

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.scheduler import Chunk, Request, Scheduler
from quantmesh_kernels.batch import Segment, make_batch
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
            self._runner.predict(make_batch(tokens, segments, []) | {"hidden": np.concatenate(states).ravel()})

    def prepare(self, request: Request) -> bool:
        return request in self._last and self._last[request][0] == len(request.tokens) - 2

    def predict(self, request: Request) -> Generator[Floats, int, None]:
        (position, hidden), token = self._last[request], request.tokens[-1]
        while True:
            batch = make_batch([token], [Segment(position, 1, self._running[request].tables)], [0])
            outputs = self._runner.predict(batch | {"hidden": hidden})
            position, hidden = position + 1, outputs["hidden"][0]
            token = yield outputs["logits"][0]

    def forget(self, request: Request) -> None:
        self._last.pop(request, None)
