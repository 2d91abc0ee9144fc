"""Drafts with a small model of the same vocabulary, which runs on rank 0 with a cache of its own."""

from collections.abc import Callable, Iterator, Sequence

from quantmesh_infer.engine.cache.layout import pages_needed
from quantmesh_infer.engine.cache.manager import CacheManager, SequenceCache
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request import Request
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.draws import Draw, Drawn
from quantmesh_kernels.ops import PAGE
from quantmesh_protos.speculation import MAX_DRAFT_TOKENS

# Up to this many tokens that the draft model has not seen yet are computed in the first step of a draft.
_MAX_LAG = 2 * PAGE


class DraftModel:
    """A `Predictor`. Requests share one context's worth of pages, and those that find no room get no draft."""

    def __init__(self, runner: ModelRunner, vocab_size: int, context: int) -> None:
        self._runner = runner
        self._vocab_size = vocab_size
        pages = min(runner.pages, pages_needed(runner.windows, context))
        self._cache = CacheManager(pages, runner.windows, pages, runner.state_slots)
        self._sequences: dict[Request, SequenceCache] = {}

    def prepare(self, request: Request) -> bool:
        """Computes one step of the tokens that it lags behind by, unless they are few enough to join the draft's."""
        length = len(request.tokens)
        cache = self._cache
        if request not in self._sequences:
            if not cache.can_start:
                return False
            self._sequences[request] = cache.match(request.block_hashes, (length - 1) // PAGE, length)
            cache.reserve_state(self._sequences[request])
        sequence = self._sequences[request]
        is_too_long = length + MAX_DRAFT_TOKENS > self._runner.max_model_len
        if is_too_long or cache.pages_to_reach(sequence, length) > cache.pool.free:
            self.forget(request)
            return False
        if length - sequence.length > _MAX_LAG:
            stop = min(sequence.length + self._runner.step_tokens, cache.max_stop(sequence, length - 1))
            self._advance(request, stop)
        return length - sequence.length <= _MAX_LAG and cache.pages_to_reserve(sequence, length) <= cache.pool.free

    def predict(self, request: Request, draws: Callable[[int], Draw]) -> Iterator[Drawn]:
        sequence = self._sequences[request]
        length = len(request.tokens)
        [guess] = self._advance(request, length, [draws(0)])
        yield guess
        # The guesses are never committed, so the next draft overwrites their keys, values and state.
        for ahead in range(self._cache.reserve_draft(sequence, length, MAX_DRAFT_TOKENS)):
            slots = None
            if state := sequence.state:
                source = state.slot if ahead else state.source
                slots = (source, state.slot)
            [guess] = self._run([guess.token], Segment(length + ahead, 1, sequence.tables, slots), [draws(ahead + 1)])
            yield guess

    def forget(self, request: Request) -> None:
        if request in self._sequences:
            self._cache.free(self._sequences.pop(request))

    def _advance(self, request: Request, stop: int, draws: Sequence[Draw] = ()) -> list[Drawn]:
        """Computes and commits the request's known tokens up to `stop`."""
        sequence = self._sequences[request]
        self._cache.reserve(sequence, stop)
        guesses = self._run(request.tokens[sequence.length : stop], sequence.segment(stop), draws)
        self._cache.commit(sequence, stop, request.block_hashes)
        return guesses

    def _run(self, tokens: Sequence[int], segment: Segment, draws: Sequence[Draw]) -> list[Drawn]:
        """Runs one segment. Given a draw, it also guesses the next token."""
        # The two models may pad their vocabularies to different sizes, so ids are clamped in both directions.
        clamped = [min(token, self._runner.vocab_size - 1) for token in tokens]
        selected = [len(tokens) - 1] if draws else []
        guesses, _ = self._runner.run_and_sample(make_batch(clamped, [segment], selected), draws)
        return [guess._replace(token=min(guess.token, self._vocab_size - 1)) for guess in guesses]
