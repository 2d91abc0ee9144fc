"""A small model with the same vocabulary, which runs on rank 0 with a cache of its own."""

from collections.abc import Callable, Iterator, Sequence

from quantmesh_infer.engine.cache.layout import pages_needed
from quantmesh_infer.engine.cache.manager import CacheManager, SequenceCache
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.scheduler import Request
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.draws import Draw, Drawn
from quantmesh_kernels.ops import PAGE
from quantmesh_protos.speculation import MOST_DRAFT_TOKENS

_MOST_LAG = 2 * PAGE  # tokens that join the first step of a draft


class DraftModel:
    """A `Predictor`. Requests share one context's worth of pages, and those that find no room get no draft."""

    def __init__(self, runner: ModelRunner, vocab_size: int, context: int) -> None:
        self._runner, self._vocab_size = runner, vocab_size
        pages = min(runner.pages, pages_needed(runner.windows, context))
        self._cache = CacheManager(pages, runner.windows, pages, runner.state_slots)
        self._sequences: dict[Request, SequenceCache] = {}

    def prepare(self, request: Request) -> bool:
        """Computes one step of the tokens that it lags behind by, unless they are few enough to join the draft's."""
        length, cache = len(request.tokens), self._cache
        if request not in self._sequences:
            if not cache.can_start:
                return False
            self._sequences[request] = cache.match(request.block_hashes, (length - 1) // PAGE, length)
            cache.reserve(self._sequences[request], 0)  # its state slot
        own = self._sequences[request]
        if (
            length + MOST_DRAFT_TOKENS > self._runner.max_model_len
            or cache.pages_to_reach(own, length) > cache.pool.free
        ):
            self.forget(request)
            return False
        if length - own.length > _MOST_LAG:
            self._advance(request, min(own.length + self._runner.step_tokens, cache.longest_step(own, length - 1)))
        return length - own.length <= _MOST_LAG and cache.pages_to_reserve(own, length) <= cache.pool.free

    def predict(self, request: Request, draws: Callable[[int], Draw]) -> Iterator[Drawn]:
        sequence = self._sequences[request]
        length = len(request.tokens)
        [guess] = self._advance(request, length, [draws(0)])
        yield guess
        for ahead in range(self._cache.reserve_draft(sequence, length, MOST_DRAFT_TOKENS)):  # None is committed.
            state = sequence.state
            slots = (state.slot if ahead else state.source, state.slot) if state else None
            [guess] = self._run([guess.token], Segment(length + ahead, 1, sequence.tables, slots), [draws(ahead + 1)])
            yield guess

    def forget(self, request: Request) -> None:
        if request in self._sequences:
            self._cache.free(self._sequences.pop(request))

    def _advance(self, request: Request, stop: int, draws: Sequence[Draw] = ()) -> list[Drawn]:
        sequence = self._sequences[request]
        self._cache.reserve(sequence, stop)
        guesses = self._run(request.tokens[sequence.length : stop], sequence.segment(stop), draws)
        self._cache.commit(sequence, stop, request.block_hashes)
        return guesses

    def _run(self, tokens: Sequence[int], segment: Segment, draws: Sequence[Draw]) -> list[Drawn]:
        """With a draw, it guesses the next token. The two models may pad their vocabularies to different sizes."""
        known = [min(token, self._runner.vocab_size - 1) for token in tokens]
        guesses, _ = self._runner.run_and_sample(make_batch(known, [segment], [len(known) - 1] if draws else []), draws)
        return [guess._replace(token=min(guess.token, self._vocab_size - 1)) for guess in guesses]
