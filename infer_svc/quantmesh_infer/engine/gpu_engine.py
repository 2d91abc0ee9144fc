"""The native engine on a GPU, which samples there, and plans the next step while one runs."""

import time
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from quantmesh_infer.engine.interface import Announce, Result
from quantmesh_infer.engine.native_engine import NativeEngine, accept
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_infer.engine.scheduler import Chunk
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.ops import Draws
from quantmesh_protos.failures import is_last
from quantmesh_protos.v1.worker_pb2 import Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GpuEngine(NativeEngine):
    """While all requests decode, the next step differs only in its tokens, which are filled in when they are known."""

    _planned: tuple[list[Chunk], Batch] | None = None

    def add(
        self, request_id: Hashable, shared: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        self._planned = None
        super().add(request_id, shared, submit, matcher)

    def abort(self, request_id: Hashable) -> None:
        self._planned = None
        super().abort(request_id)

    def step(self, announce: Announce = lambda *_: None) -> list[Result]:
        if self._planned:
            (chunks, batch), self._planned = self._planned, None
            batch["tokens"][:] = [chunk.request.tokens[-1] for chunk in chunks]
        else:
            chunks = self._schedule(announce)
            batch = self.scheduler.batch(chunks)
        began = time.perf_counter()
        wait = self._runner.launch(batch, self._draws(chunks))
        if not self._is_steady(chunks):
            rows = wait()
            self._fit_prefill_budget(batch, time.perf_counter() - began)
            return self._commit(chunks, self._sample_all(chunks, rows))

        self._plan_ahead(chunks)
        results, self._progressed = [], True
        for chunk, row in zip(chunks, wait(), strict=True):
            if isinstance(row, int):
                output = accept(chunk.request, self._processors[chunk.request].accept(row))
            else:
                [output] = self._sample(chunk, [row])
            results.append(Result(chunk.request.id, output))
            if is_last(output):
                self.abort(chunk.request.id)
        return results

    def _draws(self, chunks: Sequence[Chunk]) -> Draws:
        return [
            self._processors[chunk.request].draw() if position == len(chunk.request.tokens) - 1 else None
            for chunk in chunks
            for position in chunk.wanted
        ]

    def _is_steady(self, chunks: Sequence[Chunk]) -> bool:
        """Tells whether every request is in the step with its last token, and will want another."""
        return len(chunks) == len(self._requests) and all(
            start == len(request.tokens) - 1 < request.limit - 2 and not request.alone
            for request, start, _, _, _ in chunks
        )

    def _plan_ahead(self, chunks: Sequence[Chunk]) -> None:
        """Commits the running step, which has no draft to roll back, and plans the next with stand-in tokens."""
        for chunk in chunks:
            self.scheduler.commit(chunk.request, chunk.stop)
            chunk.request.append(0)
        preemptions = self.scheduler.preemptions
        following = self.scheduler.schedule()
        if self.scheduler.preemptions == preemptions:
            self._planned = following, self.scheduler.batch(following)
        for chunk in chunks:
            chunk.request.tokens.pop()
