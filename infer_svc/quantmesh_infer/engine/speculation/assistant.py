"""Drafts with Gemma 4's assistant, a small model that attends to the caches of the model itself.

It keeps nothing between steps but each request's last hidden state, so it costs a step nothing until a guess is wanted.
All guesses of a draft have the position of the request's last token, and see only the keys and values that the model
has committed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_infer.engine.sampling.logits_processor import Row
from quantmesh_infer.engine.scheduler import Scheduler
from quantmesh_infer.engine.speculation.drafter import Path
from quantmesh_infer.engine.speculation.hidden_states import sampled_states
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.ops import PAGE, Floats


class _HiddenState(NamedTuple):
    # The request had this many tokens once its last was sampled from this state.
    length: int
    values: Floats


class Assistant:
    """A `Predictor` that runs on every rank, in the model's own runner."""

    reads_prompt = False

    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._running = scheduler.running
        ropes = runner.shard.manifest.spec.assistant.ropes
        self._ropes = [(np.array(rope.frequencies, np.float32), rope.magnitude) for rope in ropes]
        self._last_states: dict[Request, _HiddenState] = {}
        # These are the inputs of the current draft's next guess.
        self._inputs: dict[str, Floats] = {}

    def observe(self, chunks: Sequence[Chunk], hidden: Floats) -> None:
        """Takes the hidden states of a step that has been sampled from."""
        for chunk, states in sampled_states(chunks, hidden):
            if chunk.request in self._running:
                self._last_states[chunk.request] = _HiddenState(len(chunk.request.tokens), states[-1])

    def prepare(self, request: Request) -> bool:
        """Tells whether it has the state that the request's last token came from, and a cache to attend to."""
        state = self._last_states.get(request)
        sequence = self._running[request]
        if state is None or state.length != len(request.tokens) or not sequence.length:
            return False
        # A sliding window keeps what the next token sees, which may be one position less than the last one saw.
        windows = zip(self._runner.windows, sequence.tables, strict=True)
        return all(table.skipped * PAGE <= max(0, sequence.length - window) for window, table in windows)

    def predict(self, request: Request, path: Path, draw: Draw) -> Row | None:
        sequence = self._running[request]
        if not path:
            self._inputs = self._rope_tables(len(request.tokens) - 1) | {"hidden": self._last_states[request].values}
        batch = make_batch(path[-1:] or request.tokens[-1:], [Segment(sequence.length - 1, 1, sequence.tables)], [0])
        [row], outputs = self._runner.run_with_draws(batch | self._inputs, [draw], use_prediction_head=True)
        self._inputs["hidden"] = outputs["hidden"][0]
        return row

    def forget(self, request: Request) -> None:
        self._last_states.pop(request, None)

    def _rope_tables(self, position: int) -> dict[str, Floats]:
        tables = {}
        for index, (frequencies, magnitude) in enumerate(self._ropes):
            angles = np.float32(position) * frequencies
            tables[f"rope.{index}"] = np.concatenate([np.cos(angles), np.sin(angles)]) * np.float32(magnitude)
        return tables
