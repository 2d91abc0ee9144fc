"""Drafts with a small model of the same vocabulary, which runs on rank 0 with a cache of its own."""

from collections.abc import Sequence

from quantmesh_infer.engine.cache.layout import pages_needed
from quantmesh_infer.engine.cache.manager import CacheManager, SequenceCache
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request import Request
from quantmesh_infer.engine.sampling.logits_processor import Row
from quantmesh_infer.engine.speculation.drafter import Path
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.ops import PAGE
from quantmesh_protos.speculation import MAX_DRAFT_TOKENS

# Up to this many tokens that the draft model has not seen yet are computed in the first step of a draft.
_MAX_LAG = 2 * PAGE


class DraftModel:
    """A `Predictor`. Requests share one context's worth of pages, and those that find no room get no draft."""

    def __init__(self, runner: ModelRunner, context: int) -> None:
        self._runner = runner
        pages = min(runner.pages, pages_needed(runner.windows, context))
        self._cache = CacheManager(pages, runner.windows, pages, runner.state_slots, runner.prefixes)
        self._sequences: dict[Request, SequenceCache] = {}

    def prepare(self, request: Request) -> bool:
        """Computes one step of the tokens that it lags behind by, unless they are few enough to join the draft's."""
        length = len(request.tokens)
        cache = self._cache
        if request not in self._sequences:
            if not cache.can_start:
                return False
            self._sequences[request] = cache.match(request.block_hashes, (length - 1) // PAGE, length, use_store=True)
            cache.reserve_state(self._sequences[request])
        sequence = self._sequences[request]
        is_too_long = length + MAX_DRAFT_TOKENS > self._runner.max_model_len
        if is_too_long or cache.pages_to_reach(sequence, length) > cache.pool.free:
            self.forget(request)
            return False
        if sequence.unread and not cache.restore(sequence):
            self.forget(request)
            return False
        if sequence.unread:
            return False
        if length - sequence.length > _MAX_LAG:
            stop = min(sequence.length + self._runner.step_tokens, cache.max_stop(sequence, length - 1))
            self._advance(request, stop)
        return length - sequence.length <= _MAX_LAG and cache.pages_to_reserve(sequence, length) <= cache.pool.free

    def predict(self, request: Request, path: Path, draw: Draw) -> Row | None:
        sequence = self._sequences[request]
        length = len(request.tokens)
        if not path:
            # A request that was preempted, or that waited for a slot, may come back without a new token.
            return self._advance(request, length, [draw])[0] if sequence.length < length else None
        if self._cache.reserve_ahead(sequence, length, len(path)) < len(path):
            return None
        # The guesses are never committed, so the next draft overwrites their keys, values and state.
        slots = None
        if self._cache.states and (state := sequence.state):
            if not self._cache.states.preserve_source(state):
                return None
            source = state.slot if len(path) > 1 else state.source
            slots = (source, state.slot)
        return self._run(path[-1:], Segment(length + len(path) - 1, 1, sequence.tables, slots), [draw])[0]

    def forget(self, request: Request) -> None:
        if request in self._sequences:
            self._cache.free(self._sequences.pop(request))
            self._runner.send_saves()

    def _advance(self, request: Request, stop: int, draws: Sequence[Draw] = ()) -> Sequence[Row]:
        """Computes and commits the request's known tokens up to `stop`."""
        sequence = self._sequences[request]
        self._cache.reserve(sequence, stop)
        rows = self._run(request.tokens[sequence.length : stop], sequence.segment(stop), draws)
        self._cache.commit(sequence, stop, request.block_hashes)
        return rows

    def _run(self, tokens: Sequence[int], segment: Segment, draws: Sequence[Draw]) -> Sequence[Row]:
        """Runs one segment. Given a draw, it also gives the row for the next token."""
        # The two models may pad their vocabularies to different sizes.
        clamped = [min(token, self._runner.vocab_size - 1) for token in tokens]
        selected = [len(tokens) - 1] if draws else []
        rows, _ = self._runner.run_with_draws(make_batch(clamped, [segment], selected), draws)
        return rows
