"""A small model with the same vocabulary, which runs on rank 0 with a cache of its own."""

from collections.abc import Generator, Sequence

from quantmesh_infer.engine.cache_layout import pages_needed
from quantmesh_infer.engine.cache_manager import CacheManager, SequenceCache
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.scheduler import Request
from quantmesh_kernels.batch import Segment, make_batch
from quantmesh_kernels.ops import PAGE, Floats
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

    def predict(self, request: Request) -> Generator[Floats, int, None]:
        own, length = self._sequences[request], len(request.tokens)
        token = yield self._advance(request, length, wants_logits=True)[0]
        for ahead in range(self._cache.reserve_draft(own, length, MOST_DRAFT_TOKENS)):  # these are never committed
            state = (own.state.slot if ahead else own.state.source, own.state.slot) if own.state else None
            token = yield self._run([token], Segment(length + ahead, 1, own.tables, state), wants_logits=True)[0]

    def forget(self, request: Request) -> None:
        if request in self._sequences:
            self._cache.free(self._sequences.pop(request))

    def _advance(self, request: Request, stop: int, wants_logits: bool = False) -> Floats:
        own = self._sequences[request]
        self._cache.reserve(own, stop)
        logits = self._run(request.tokens[own.length : stop], own.segment(stop), wants_logits)
        self._cache.commit(own, stop, request.block_hashes)
        return logits

    def _run(self, tokens: Sequence[int], segment: Segment, wants_logits: bool) -> Floats:
        """The two models may pad their vocabularies to different sizes."""
        known = [min(token, self._runner.vocab_size - 1) for token in tokens]
        batch = make_batch(known, [segment], [len(known) - 1] if wants_logits else [])
        return self._runner.run(batch)["logits"][:, : self._vocab_size]
