"""The engine of embedding models and cross-encoders: it packs sequences into steps, and pools their hidden states."""

import collections
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from quantmesh_infer.engine.cache.layout import pages_for
from quantmesh_infer.engine.cache.manager import CacheManager, SequenceCache
from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.engine.interface import Announce, Capabilities, Result
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.model.encoder import PLACES
from quantmesh_kernels.batch import Batch, make_batch, token_positions
from quantmesh_kernels.ops import Floats
from quantmesh_protos import sampling
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import ModelSpec
from quantmesh_protos.v1.worker_pb2 import Load, Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(eq=False)
class _Sequence:
    request: Hashable
    tokens: list[int]
    second_start: int  # of the tokens of the second type
    pooled: range  # the positions whose states count
    is_last: bool  # of its request
    cache: SequenceCache | None = None
    states: list[Floats] = field(default_factory=list)


_Part = tuple[_Sequence, SequenceCache, range]  # the positions that a step computes


class PoolingEngine:
    """An `Engine` whose request is all of a group's prompts. They run in the order in which they came."""

    capabilities = Capabilities()
    claim: Claim | None = None  # its cache never holds more than one context and one step
    touched_pages = 0

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._spec = runner, runner.shard.manifest.spec
        self.vocab_size, self.max_model_len, self.notices = runner.vocab_size, runner.max_model_len, runner.notices
        self._cache = CacheManager(runner.pages, runner.windows, 0, runner.state_slots)
        self._waiting: collections.deque[_Sequence] = collections.deque()
        self._vectors: dict[Hashable, list[Floats]] = {}  # so far, by request

    @property
    def kernels(self) -> str:
        return self._runner.kernels

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    @property
    def gpu_share(self) -> float:
        return self._runner.gpu_share

    def close(self) -> None:
        self._runner.close()

    def share_cores(self, ranks: int) -> None:
        self._runner.share_cores(ranks)

    def take_progress(self) -> bool:
        return self._runner.take_progress()

    def load(self) -> Load:
        running, pool = min(1, len(self._vectors)), self._cache.pool
        return Load(running=running, waiting=len(self._vectors) - running, used_pages=pool.used, total_pages=pool.limit)

    def add(
        self, request_id: Hashable, shared: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        lengths = [len(prompt.tokens) for prompt in shared.prompts]
        if not lengths or min(lengths) < 1 or max(lengths) > self.max_model_len:
            raise InvalidArgumentError(f"each input should have 1 to {self.max_model_len} tokens")
        for prompt in shared.prompts:
            sampling.check_token_ids(prompt.tokens, self.vocab_size)
        self._vectors[request_id] = []
        for prompt, second_start in zip(shared.prompts, shared.second_starts or lengths, strict=True):
            every, kind = range(len(prompt.tokens)), self._spec.pooling.kind
            pooled = {ModelSpec.Pooling.FIRST: every[:1], ModelSpec.Pooling.LAST: every[-1:]}.get(kind, every)
            self._waiting.append(
                _Sequence(request_id, prompt.tokens, second_start, pooled, prompt is shared.prompts[-1])
            )

    def abort(self, request_id: Hashable) -> None:
        if self._vectors.pop(request_id, None) is not None:
            if (first := self._waiting[0]).request == request_id and first.cache:
                self._cache.free(first.cache)
            self._waiting = collections.deque(each for each in self._waiting if each.request != request_id)

    def step(self, announce: Announce = lambda *_: None) -> list[Result]:
        parts = self._schedule()
        wanted = [range(max(own.start, each.pooled.start), min(own.stop, each.pooled.stop)) for each, _, own in parts]
        states, results = self._runner.run(self._batch(parts, wanted))["hidden"], []
        for (sequence, cache, positions), rows in zip(parts, wanted, strict=True):
            sequence.states.append(states[: len(rows)])
            states = states[len(rows) :]
            self._cache.commit(cache, positions.stop)
            if positions.stop == len(sequence.tokens):
                results += self._finish(self._waiting.popleft(), cache)
        return results

    def _schedule(self) -> list[_Part]:
        """Takes whole sequences while they fit. Only the first may be cut, and an encoder's never has to be."""
        parts: list[_Part] = []
        room, cache = self._runner.step_tokens, self._cache
        for sequence in self._waiting:
            length = len(sequence.tokens)
            has_pages = pages_for(length) * len(self._runner.windows) <= cache.pool.free
            if parts and not (length <= room and has_pages and cache.can_start):
                break
            own = sequence.cache = sequence.cache or cache.match([], 0, length)
            positions = range(own.length, min(own.length + room, cache.longest_step(own, length)))
            cache.reserve(own, positions.stop)
            parts.append((sequence, own, positions))
            room -= len(positions)
            if positions.stop < length:
                break
        return parts

    def _batch(self, parts: list[_Part], wanted: list[range]) -> Batch:
        tokens: list[int] = []
        selected: list[int] = []
        for (sequence, _, positions), rows in zip(parts, wanted, strict=True):
            offset = len(tokens) - positions.start
            selected += range(rows.start + offset, rows.stop + offset)
            tokens += sequence.tokens[positions.start : positions.stop]
        batch = make_batch(tokens, [cache.segment(positions.stop) for _, cache, positions in parts], selected)
        if self._spec.HasField("encoder"):
            tables, encoder, own = self._runner.shard.vectors, self._spec.encoder, token_positions(batch)
            is_second = own >= np.repeat([sequence.second_start for sequence, *_ in parts], batch["lengths"])
            types = np.minimum(is_second, encoder.token_types - 1)
            batch[PLACES] = (tables["positions"][own + encoder.first_position] + tables["token_types"][types]).ravel()
        return batch

    def _finish(self, sequence: _Sequence, cache: SequenceCache) -> list[Result]:
        self._cache.free(cache)
        self._vectors[sequence.request].append(np.concatenate(sequence.states).mean(axis=0))
        if not sequence.is_last:
            return []
        vectors = np.stack(self._vectors.pop(sequence.request))
        return [Result(sequence.request, Output(vectors=vectors.tobytes(), finish_reason="stop"))]
