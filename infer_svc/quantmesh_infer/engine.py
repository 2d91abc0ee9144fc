"""A model that generates: schedule, run, sample. One thread at a time may use it."""

import secrets
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from quantmesh_infer import machine
from quantmesh_infer.decoder import Decoder
from quantmesh_infer.sampler import sample
from quantmesh_infer.scheduler import Request, Scheduler
from quantmesh_infer.shard import map_shard
from quantmesh_infer.sizing import pages_for, size_cache
from quantmesh_kernels import cpu
from quantmesh_kernels.ops import Batch, Floats, Segment, Settings
from quantmesh_protos import sampling
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.worker_pb2 import Submit

# Enough to spread the cost of unpacking weights, and few enough that running streams do not wait long for a step.
STEP_TOKENS = 512


class Result(NamedTuple):
    """One request's share of a step: a token, or an error."""

    id: Hashable
    token_id: int = 0
    finish_reason: str = ""
    error: QuantmeshError | None = None


class Engine:
    def __init__(self, entry: Entry, options: ModelOptions) -> None:
        cache = size_cache(entry.manifest, options, machine.available_memory())
        self.vocab_size = entry.manifest.spec.vocab_size
        self.max_model_len = cache.max_model_len
        self.notice = cache.notice
        self.instruction_set = machine.instruction_set()
        self.threads = options.threads or machine.usable_cores()
        self._budget = max(STEP_TOKENS, options.max_num_seqs)
        self.scheduler = Scheduler(cache.pages, options.max_num_seqs, self._budget)
        self._requests: dict[Hashable, Request] = {}
        settings = Settings(self._budget, cache.pages, cache.dtype, options.activations == "int8", self.threads)
        decoder = Decoder(entry.manifest.spec, map_shard(entry), cache.max_model_len)
        self._run = cpu.compile_step(decoder, settings, self.instruction_set)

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
        self._requests[request_id] = Request(request_id, tokens, limit, params, seed, frozenset(submit.end_token_ids))
        self.scheduler.add(self._requests[request_id])

    def abort(self, request_id: Hashable) -> None:
        if request := self._requests.pop(request_id, None):
            self.scheduler.remove(request)

    def step(self) -> list[Result]:
        batch, ready = self.scheduler.schedule()
        logits = self._run(batch)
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
    if token in request.end_token_ids:
        return Result(request.id, token, "stop")
    return Result(request.id, token, "length" if len(request.tokens) == request.limit else "")
