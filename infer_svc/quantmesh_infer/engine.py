"""A model that generates: schedule, run, sample. One thread at a time may use it."""

import contextlib
import secrets
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantmesh_infer import group, machine
from quantmesh_infer.decoder import Decoder
from quantmesh_infer.sampler import sample
from quantmesh_infer.scheduler import Request, Scheduler
from quantmesh_infer.shard import map_shard
from quantmesh_infer.sizing import pages_for, size_cache, step_tokens
from quantmesh_kernels import cpu
from quantmesh_kernels.link import Link
from quantmesh_kernels.ops import Batch, Floats, Segment, Settings
from quantmesh_protos import sampling
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InternalError, InvalidArgumentError, QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.worker_pb2 import Submit


class Result(NamedTuple):
    """One request's share of a step: a token, or an error."""

    id: Hashable
    token_id: int = 0
    finish_reason: str = ""
    error: QuantmeshError | None = None


class Engine:
    """With a `link`, it is one rank of several. Rank 0 takes the requests, and the others `follow`."""

    def __init__(self, entry: Entry, options: ModelOptions, link: Link | None = None) -> None:
        cache = size_cache(entry.manifest, options, machine.available_memory())
        self.instruction_set = machine.instruction_set()
        self._link = link
        with self._together():  # ranks may have different memory, and must agree
            sizes = np.array([cache.pages, cache.max_model_len], np.int32)
            pages, self.max_model_len = (link.gather(sizes).min(axis=0) if link else sizes).tolist()
        self.vocab_size = entry.manifest.spec.vocab_size
        cores, neighbours = machine.usable_cores(), link.neighbours if link else 1
        self.threads = options.threads or max(1, cores // neighbours)
        self.notices = [cache.notice] if cache.notice else []
        if neighbours > cores:
            self.notices.append(f"Warning: {neighbours} ranks share {cores} cores, which is slower than fewer ranks")
        self._budget = step_tokens(options)
        retained = pages_for(self.max_model_len) if options.enable_prefix_caching else 0
        self.scheduler = Scheduler(pages, options.max_num_seqs, self._budget, retained)
        self._requests: dict[Hashable, Request] = {}
        settings = Settings(self._budget, pages, cache.dtype, options.activations == "int8", self.threads)
        decoder = Decoder(entry.manifest.spec, map_shard(entry, link.rank if link else 0), self.max_model_len, link)
        self._step = cpu.compile_step(decoder, settings, self.instruction_set)

    def follow(self) -> None:
        assert self._link
        while True:
            self._step(group.receive_batch(self._link))

    def _run(self, batch: Batch) -> Floats:
        with self._together():
            if self._link:
                group.send_batch(self._link, batch)
            return self._step(batch)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """Once one rank has left an exchange early, the ranks can never be in step again."""
        try:
            yield
        except BaseException as error:
            if self._link:
                self._link.abort()
                if isinstance(error, RuntimeError):
                    raise InternalError("one of the model's ranks has stopped; load the model again") from error
            raise

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(self, request_id: Hashable, submit: Submit) -> None:
        if request_id in self._requests:
            raise InvalidArgumentError(f"the request id {submit.id} is in use")
        params, tokens = sampling.from_message(submit.sampling), list(submit.prompt_token_ids)
        sampling.check_prompt(tokens, self.vocab_size, self.max_model_len)
        limit = min(self.max_model_len, len(tokens) + (params.max_tokens or self.max_model_len))
        seed = secrets.randbits(63) if params.seed is None else params.seed
        ends = frozenset(submit.end_token_ids)
        self._requests[request_id] = Request(request_id, tokens, limit, params, seed, ends, submit.alone)
        self.scheduler.add(self._requests[request_id])

    def abort(self, request_id: Hashable) -> None:
        if request := self._requests.pop(request_id, None):
            self.scheduler.remove(request)

    def step(self, announce: Callable[[Hashable], None] = lambda _: None) -> list[Result]:
        """`announce` is told of a request that is about to run alone."""
        batch, ready = self.scheduler.schedule()
        if self.scheduler.solo:
            announce(self.scheduler.solo.id)
        logits = self._run(batch)
        self.scheduler.name_pages()
        results = [_extend(request, row) for request, row in zip(ready, logits, strict=True)]
        for result in results:
            if result.finish_reason or result.error:
                self.abort(result.id)
        return results

    def logits(self, tokens: Sequence[int]) -> Floats:
        """For every position. It borrows the cache, so no request may be running."""
        assert not self.busy
        if not 1 <= len(tokens) <= self.max_model_len:
            raise InvalidArgumentError(f"logits takes 1 to {self.max_model_len} tokens, not {len(tokens)}")
        sampling.check_token_ids(tokens, self.vocab_size)
        self.scheduler.pool.forget()
        logits = np.empty((len(tokens), self.vocab_size), np.float32)
        pages = range(pages_for(len(tokens)))
        for start in range(0, len(tokens), self._budget):
            chunk = tokens[start : start + self._budget]
            batch = Batch(chunk, [Segment(start, len(chunk), pages)], range(len(chunk)))
            logits[start : start + len(chunk)] = self._run(batch)
        return logits


def _extend(request: Request, logits: Floats) -> Result:
    try:
        token = sample(logits, request.sampling, request.seed, len(request.tokens))
    except QuantmeshError as error:
        return Result(request.id, error=error)
    request.tokens.append(token)
    request.alone = False
    if token in request.end_token_ids:
        return Result(request.id, token, "stop")
    return Result(request.id, token, "length" if len(request.tokens) == request.limit else "")
