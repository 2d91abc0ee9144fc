"""Drafts with a checkpoint's own multi-token prediction head (MTP).

The head is one more layer of the `ModelSpec`, so it is quantized and sharded like the others. It runs as a second
program, once the next token is known. Its keys and values lie in the model's own pages, so prefix reuse and preemption
cover them. Those at a position are made from the model's hidden state there and the token that follows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_infer.engine.sampling.logits_processor import Row
from quantmesh_infer.engine.scheduler import Scheduler
from quantmesh_infer.engine.speculation.drafter import Path
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.ops import Floats


class _HiddenState(NamedTuple):
    position: int
    values: Floats


class PredictionHead:
    """A `Predictor` that runs on every rank, in the model's own runner."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._running = scheduler.running
        self._cache = scheduler.cache
        # This is the hidden state that the next guess of the current draft starts from.
        self._hidden: Floats = np.empty(0, np.float32)
        # For each request, this is the model's last hidden state whose next token is known.
        self._last_states: dict[Request, _HiddenState] = {}

    def update_cache(self, chunks: Sequence[Chunk], hidden: Floats) -> None:
        """Writes the head's keys and values for a step that has been sampled from, and not yet committed."""
        tokens: list[int] = []
        segments = []
        states = []
        first_row = 0
        for request, start, stop, _, draft in chunks:
            next_tokens = request.tokens[start + 1 : stop + len(draft.tokens) + 1]
            if count := len(next_tokens):
                rows = hidden[first_row : first_row + count]
                tokens += next_tokens
                segments.append(Segment(start, count, self._running[request].tables))
                states.append(rows)
                self._last_states[request] = _HiddenState(start + count - 1, rows[-1].copy())
            first_row += stop - start + len(draft.tokens)
        if tokens:
            batch = make_batch(tokens, segments, []) | {"hidden": np.concatenate(states).ravel()}
            self._runner.run_with_draws(batch, [], use_prediction_head=True)

    def prepare(self, request: Request) -> bool:
        """Tells whether it has the hidden state from which the request's last token was sampled."""
        return request in self._last_states and self._last_states[request].position == len(request.tokens) - 2

    def predict(self, request: Request, path: Path, draw: Draw) -> Row | None:
        sequence = self._running[request]
        position, hidden = self._last_states[request]
        if self._cache.reserve_ahead(sequence, len(request.tokens), len(path) + 1) <= len(path):
            return None
        segment = Segment(position + len(path), 1, sequence.tables)
        batch = make_batch(path[-1:] or request.tokens[-1:], [segment], [0])
        batch["hidden"] = self._hidden if path else hidden
        [row], outputs = self._runner.run_with_draws(batch, [draw], use_prediction_head=True)
        self._hidden = outputs["hidden"][0]
        return row

    def forget(self, request: Request) -> None:
        self._last_states.pop(request, None)
