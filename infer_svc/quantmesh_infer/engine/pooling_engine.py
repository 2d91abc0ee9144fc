"""The engine of embedding models and cross-encoders: it packs sequences into steps, and pools their hidden states.

It serves encoders and decoders that pool alike, on any back end. The gateway normalizes the vectors.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from quantmesh_infer.engine.cache.layout import pages_for
from quantmesh_infer.engine.cache.manager import CacheManager, SequenceCache
from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.engine.interface import Announce, Capabilities, Result
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.queue_order import QueueOrder
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.model.encoder import POSITION_EMBEDDINGS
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
    """One input of a request."""

    request_id: Hashable
    tokens: list[int]
    # The tokens from this position on have the second token type.
    second_start: int
    # The hidden states at these positions are averaged.
    pooled_positions: range
    is_last_of_request: bool
    priority: int
    caller: str
    cache: SequenceCache | None = None
    hidden_states: list[Floats] = field(default_factory=list)
    # No two have the same group, so that one caller's inputs run in the order in which they came.
    group: Hashable = field(default_factory=object)


class _Chunk(NamedTuple):
    """One sequence's part of a step."""

    sequence: _Sequence
    cache: SequenceCache
    start: int
    stop: int

    @property
    def pooled_positions(self) -> range:
        pooled = self.sequence.pooled_positions
        return range(max(self.start, pooled.start), min(self.stop, pooled.stop))


class PoolingEngine:
    """An `Engine` whose request is all of a group's prompts."""

    capabilities = Capabilities()
    # Its cache never holds more than one context and one step, so it asks nothing of the node.
    claim: Claim | None = None
    touched_pages = 0

    def __init__(self, runner: ModelRunner) -> None:
        self.vocab_size = runner.vocab_size
        self.max_model_len = runner.max_model_len
        self.notices = runner.notices
        self._runner = runner
        self._spec = runner.shard.manifest.spec
        self._cache = CacheManager(runner.pages, runner.windows, 0, runner.state_slots)
        self._queue = QueueOrder[_Sequence]()
        # The last step cut this sequence. No other holds pages between steps, so it goes on first.
        self._unfinished: _Sequence | None = None
        # Each unfinished request has the vectors of its finished sequences here.
        self._vectors: dict[Hashable, list[Floats]] = {}

    @property
    def kernels(self) -> str:
        return self._runner.kernels

    @property
    def busy(self) -> bool:
        return bool(self._queue)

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
        running = min(1, len(self._vectors))
        pool = self._cache.pool
        return Load(running=running, waiting=len(self._vectors) - running, used_pages=pool.used, total_pages=pool.limit)

    def add(
        self, request_id: Hashable, group: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        lengths = [len(prompt.tokens) for prompt in group.prompts]
        if not lengths or min(lengths) < 1 or max(lengths) > self.max_model_len:
            raise InvalidArgumentError(f"each input should have 1 to {self.max_model_len} tokens")
        for prompt in group.prompts:
            sampling.check_token_ids(prompt.tokens, self.vocab_size)
        self._vectors[request_id] = []
        for prompt, second_start in zip(group.prompts, group.second_starts or lengths, strict=True):
            pooled_positions = self._pooled_positions(len(prompt.tokens))
            is_last = prompt is group.prompts[-1]
            self._queue.add(
                _Sequence(
                    request_id, prompt.tokens, second_start, pooled_positions, is_last, group.priority, group.caller
                )
            )

    def abort(self, request_id: Hashable) -> None:
        if self._vectors.pop(request_id, None) is None:
            return
        for sequence in [sequence for sequence in self._queue if sequence.request_id == request_id]:
            self._queue.remove(sequence)
            if sequence.cache:
                self._cache.free(sequence.cache)
                self._unfinished = None

    def step(self, announce: Announce = lambda *_: None) -> list[Result]:
        chunks = self._schedule()
        hidden = self._runner.run(self._batch(chunks))["hidden"]
        results = []
        self._unfinished = None
        for chunk in chunks:
            rows = len(chunk.pooled_positions)
            chunk.sequence.hidden_states.append(hidden[:rows])
            hidden = hidden[rows:]
            self._cache.commit(chunk.cache, chunk.stop)
            if chunk.stop == len(chunk.sequence.tokens):
                results += self._finish(chunk.sequence, chunk.cache)
            else:
                self._unfinished = chunk.sequence
        return results

    def _pooled_positions(self, length: int) -> range:
        if self._spec.pooling.kind == ModelSpec.Pooling.FIRST:
            return range(1)
        if self._spec.pooling.kind == ModelSpec.Pooling.LAST:
            return range(length - 1, length)
        return range(length)

    def _schedule(self) -> list[_Chunk]:
        """Takes whole sequences while they fit. Only the first may be cut, and an encoder's never has to be."""
        chunks: list[_Chunk] = []
        budget = self._runner.step_tokens
        waiting = (sequence for sequence in self._queue if sequence is not self._unfinished)
        for sequence in itertools.chain(filter(None, [self._unfinished]), waiting):
            length = len(sequence.tokens)
            has_pages = pages_for(length) * len(self._runner.windows) <= self._cache.pool.free
            if chunks and not (length <= budget and has_pages and self._cache.can_start):
                break
            if sequence.cache is None:
                sequence.cache = self._cache.match([], 0, length)
            start = sequence.cache.length
            stop = min(start + budget, self._cache.max_stop(sequence.cache, length))
            self._cache.reserve(sequence.cache, stop)
            chunks.append(_Chunk(sequence, sequence.cache, start, stop))
            budget -= stop - start
            if stop < length:
                break
        return chunks

    def _batch(self, chunks: list[_Chunk]) -> Batch:
        tokens: list[int] = []
        selected: list[int] = []
        for chunk in chunks:
            offset = len(tokens) - chunk.start
            selected += range(chunk.pooled_positions.start + offset, chunk.pooled_positions.stop + offset)
            tokens += chunk.sequence.tokens[chunk.start : chunk.stop]
        batch = make_batch(tokens, [chunk.cache.segment(chunk.stop) for chunk in chunks], selected)
        if self._spec.HasField("encoder"):
            batch[POSITION_EMBEDDINGS] = self._position_embeddings(chunks, batch).ravel()
        return batch

    def _position_embeddings(self, chunks: list[_Chunk], batch: Batch) -> Floats:
        """Gives the sum of each token's position embedding and token type embedding."""
        tables = self._runner.shard.vectors
        encoder = self._spec.encoder
        positions = token_positions(batch)
        second_starts = np.repeat([chunk.sequence.second_start for chunk in chunks], batch["lengths"])
        token_types = np.minimum(positions >= second_starts, encoder.token_types - 1)
        sums: Floats = tables["positions"][positions + encoder.first_position] + tables["token_types"][token_types]
        return sums

    def _finish(self, sequence: _Sequence, cache: SequenceCache) -> list[Result]:
        """Pools a sequence that has been computed. After a request's last one, it gives all of its vectors."""
        self._queue.remove(sequence)
        self._cache.free(cache)
        self._vectors[sequence.request_id].append(np.concatenate(sequence.hidden_states).mean(axis=0))
        if not sequence.is_last_of_request:
            return []
        vectors = np.stack(self._vectors.pop(sequence.request_id))
        return [Result(sequence.request_id, Output(vectors=vectors.tobytes(), finish_reason="stop"))]
