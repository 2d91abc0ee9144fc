"""Drafts with a checkpoint's own multi-token prediction head (MTP).

The head is one more layer of the `ModelSpec`, so it is sharded like the others, and runs as a second program. Its keys
and values at a position are made from the model's hidden state there and the token that follows. They lie in the
model's own pages.

By default the head runs only when a guess is wanted, so one that does not pay costs no step anything. Until then the
host keeps the latest states that were sampled from, and a draft's first run catches up on them. The head thus sees only
the reply, or after a long pause the end of it, as a text of its own that begins at position 0.

A head that reads the prompt is brought up to date after every step instead. It sees the whole text, and prefix reuse
and preemption cover its keys and values.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quantmesh_infer.engine.cache.manager import SequenceCache
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request import Chunk, Request
from quantmesh_infer.engine.sampling.logits_processor import Row
from quantmesh_infer.engine.scheduler import Scheduler
from quantmesh_infer.engine.speculation.drafter import Path
from quantmesh_infer.engine.speculation.hidden_states import sampled_states
from quantmesh_kernels.batch import PageTable, Segment, make_batch
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.ops import PAGE, Floats

# The host keeps up to this many of a request's hidden states that the head has not read.
_MAX_BACKLOG = 128


@dataclass
class _Context:
    """What the head has seen of a request. Positions are the model's."""

    # The head's keys and values are in this sequence's pages. A request that is preempted gets another.
    sequence: SequenceCache
    # This is the head's position 0.
    first: int
    # The backlog has the states just before this position.
    end: int
    backlog: deque[Floats] = field(default_factory=lambda: deque(maxlen=_MAX_BACKLOG))

    def extend(self, states: Floats) -> None:
        overflows = len(self.backlog) + len(states) > _MAX_BACKLOG
        self.backlog.extend(states)
        self.end += len(states)
        if overflows:
            self.first = self.end - _MAX_BACKLOG

    def segment(self, start: int, count: int) -> Segment:
        # The earlier pages may be shared with other requests, whose heads count their positions differently.
        tables = [PageTable(pages[self.first // PAGE :]) for pages, _ in self.sequence.tables]
        return Segment(start - self.first, count, tables)


class PredictionHead:
    """A `Predictor` that runs on every rank, in the model's own runner."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self.reads_prompt = runner.shard.manifest.spec.head_reads_prompt
        self._runner = runner
        self._running = scheduler.running
        self._cache = scheduler.cache
        # This is the hidden state that the next guess of the current draft starts from.
        self._hidden: Floats = np.empty(0, np.float32)
        self._contexts: dict[Request, _Context] = {}

    def observe(self, chunks: Sequence[Chunk], hidden: Floats) -> None:
        """Takes the hidden states of a step that has been sampled from."""
        if self.reads_prompt:
            self._update_cache(chunks, hidden)
            return
        for chunk, states in sampled_states(chunks, hidden):
            if (sequence := self._running.get(chunk.request)) is None:
                continue
            start = chunk.stop - 1
            context = self._contexts.get(chunk.request)
            if context is None or context.sequence is not sequence or context.end != start:
                context = self._contexts[chunk.request] = _Context(sequence, first=start, end=start)
            context.extend(states)

    def prepare(self, request: Request) -> bool:
        """Tells whether it has the hidden state from which the request's last token was sampled."""
        context = self._contexts.get(request)
        if context is None or context.sequence is not self._running.get(request):
            return False
        return bool(context.backlog) and context.end == len(request.tokens) - 1

    def predict(self, request: Request, path: Path, draw: Draw) -> Row | None:
        context = self._contexts[request]
        if self._cache.reserve_ahead(context.sequence, len(request.tokens), len(path) + 1) <= len(path):
            return None
        if path:
            tokens = list(path[-1:])
            hidden = self._hidden
        else:
            tokens = request.tokens[-len(context.backlog) :]
            hidden = np.concatenate(context.backlog)
            context.backlog.clear()
        segment = context.segment(context.end + len(path) - len(tokens), len(tokens))
        batch = make_batch(tokens, [segment], [len(tokens) - 1]) | {"hidden": hidden}
        [row], outputs = self._runner.run_with_draws(batch, [draw], use_prediction_head=True)
        self._hidden = outputs["hidden"][0]
        return row

    def forget(self, request: Request) -> None:
        self._contexts.pop(request, None)

    def _update_cache(self, chunks: Sequence[Chunk], hidden: Floats) -> None:
        """Writes the head's keys and values for all tokens of a step that has not been committed yet."""
        tokens: list[int] = []
        segments = []
        states = []
        first_row = 0
        for request, start, stop, _, draft in chunks:
            next_tokens = request.tokens[start + 1 : stop + len(draft.tokens) + 1]
            if request in self._running and (count := len(next_tokens)):
                rows = hidden[first_row : first_row + count]
                context = self._contexts[request] = _Context(self._running[request], first=0, end=start + count)
                context.backlog.append(rows[-1].copy())
                tokens += next_tokens
                segments.append(context.segment(start, count))
                states.append(rows)
            first_row += stop - start + len(draft.tokens)
        if tokens:
            batch = make_batch(tokens, segments, []) | {"hidden": np.concatenate(states).ravel()}
            self._runner.run_with_draws(batch, [], use_prediction_head=True)
