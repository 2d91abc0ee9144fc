"""Runs one rank's part of a model: it maps the shard, sizes the cache, compiles the decoder, and runs batches."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from quantmesh_infer.engine.adapters import Adapters
from quantmesh_infer.engine.backends.cpu import CpuBackend
from quantmesh_infer.engine.backends.gpu_memory import CONTEXT_BYTES
from quantmesh_infer.engine.cache import sizing
from quantmesh_infer.engine.cache.layout import pages_needed, plan_layout
from quantmesh_infer.engine.interface import Backend, StepResults
from quantmesh_infer.engine.sampling import sampler
from quantmesh_infer.model.decoder import declare_caches, declare_states
from quantmesh_infer.model.descriptions import describe_model
from quantmesh_infer.model.shard import Shard, map_shard
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.draws import Draw, Drawn
from quantmesh_kernels.ops import PAGE, AdaptableStep, Floats, StepConfig, UnsupportedOpError
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InternalError, NotFoundError, QuantmeshError, invalid
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime import memory

_TRIM_CACHE = "trim_cache"  # a message between two batches; its values are the first page and state slot to go
_ADAPTERS = "set_adapters"  # likewise; its values are the bytes of some JSON
_PREDICT = "predict"  # marks a batch for the prediction head


class ModelRunner:
    """A `Rank`. With a communicator it is one of several: rank 0 calls `run`, and the others `follow`.

    If it `shares_memory`, a CPU's KV cache is laid out for the most that its machine could ever give it. Whoever
    divides that memory then answers its `claim` with a limit, and admits only requests that fit.
    If it runs `beside` another, the two take turns on that one's threads, or share what one model may have of a GPU.
    """

    def __init__(
        self,
        entry: Entry,
        options: ModelOptions,
        comm: Communicator | None = None,
        shares_memory: bool = False,
        beside: "ModelRunner | None" = None,
    ) -> None:
        self._comm = comm
        self.shard = map_shard(entry, comm.rank if comm else 0, huge_pages=options.device != "cuda")
        self._backend = _open_backend(self.shard, options, comm, beside)
        self.vocab_size = entry.manifest.spec.vocab_size
        self.overlaps = self._backend.overlaps
        try:
            config, cache_notice = self._size_cache(options, shares_memory)
            steps = [self._backend.compile(each, config) for each in describe_model(self.shard, comm)]
        except BaseException as error:
            self.close()
            if isinstance(error, UnsupportedOpError):
                raise invalid("device", f"{error}; choose another device") from None
            raise
        self._step = steps[0]
        self._head = steps[1] if len(steps) > 1 else None
        self.notices = [*self._backend.notices, *filter(None, [cache_notice])]
        self._adapters = Adapters(cast(AdaptableStep, self._step), comm.rank if comm else 0)

    def _size_cache(self, options: ModelOptions, shares_memory: bool) -> tuple[StepConfig, str]:
        """Settles the context, the cache and the step's tokens. Also gives a notice, if a default had to give way."""
        backend = self._backend
        shard = self.shard
        spec = shard.manifest.spec
        dtype = sizing.cache_dtype(shard.manifest.dtype, options)
        length = sizing.context_length(spec, options)
        layout = plan_layout(declare_caches(spec), length, dtype)
        page_bytes = layout.page_bytes(declare_caches(spec), dtype)
        rank_page_bytes = layout.page_bytes(declare_caches(spec, shard), dtype)
        slot_bytes = sizing.slot_bytes(declare_states(spec))
        rank_slot_bytes = sizing.slot_bytes(declare_states(spec, shard))
        if backend.owns_memory:
            default_bytes = backend.cache_bytes * page_bytes // rank_page_bytes
            if spec.HasField("pooling"):  # It keeps nothing, so one context and one step of short inputs are enough.
                useful_pages = pages_needed(layout.windows, length + PAGE * options.max_num_seqs + backend.step_tokens)
                default_bytes = min(default_bytes, useful_pages * page_bytes + options.max_num_seqs * slot_bytes)
        else:
            default_bytes = memory.measure().total // 2 if shares_memory else backend.cache_bytes
        size = sizing.size_cache(options, length, layout.windows, page_bytes, slot_bytes, default_bytes)

        # The ranks may have different memory, so all take the least.
        self.pages, self.max_model_len, self.state_slots, self.step_tokens = self._least_of_ranks(
            size.pages, size.max_model_len, size.state_slots, backend.step_tokens
        )
        size = sizing.CacheSize(self.pages, self.max_model_len, self.state_slots, size.notice)
        self.windows = layout.windows
        self.cache_bytes = size.pages * rank_page_bytes + size.state_slots * rank_slot_bytes
        self.claim = None
        if shares_memory and not backend.owns_memory:  # The states shrink with the pages.
            self.claim = sizing.claim_memory(options, size, layout.windows, self.cache_bytes // size.pages)
        if spec.HasField("encoder"):
            self.step_tokens = max(self.step_tokens, self.max_model_len)
        config = StepConfig(
            self.step_tokens, size.pages, dtype, placements=layout.placements, state_slots=max(1, size.state_slots)
        )
        return config, size.notice

    @property
    def gpu_bytes(self) -> int:
        """What it takes of its GPU, at most."""
        return self._backend.fixed_bytes + self.cache_bytes if self._backend.owns_memory else 0

    @property
    def gpu_share(self) -> float:
        """The same as a share of the card, with what its process takes. On a CPU it is zero."""
        return (self.gpu_bytes + CONTEXT_BYTES) / self._backend.total_bytes if self._backend.owns_memory else 0.0

    @property
    def kernels(self) -> str:
        return self._backend.kernels

    @property
    def threads(self) -> int:
        return self._backend.threads

    def share(self, ranks: int) -> None:
        self._backend.share(ranks)

    def take_progress(self) -> bool:
        return self._backend.take_progress()

    def run(self, batch: Batch) -> Mapping[str, Floats]:
        """Runs a batch on every rank."""
        with self._together():
            self._send(batch)
            return self._step(batch)

    def launch(self, batch: Batch) -> None:
        """Starts a batch on every rank. `collect` must come before the next launch."""
        with self._together():
            self._send(batch)
            self._backend.launch(self._step, batch)

    def collect(self, draws: Callable[[], Sequence[Draw]]) -> Callable[[], StepResults]:
        """Gives what waits for the last launch. On a GPU its logits are sampled there, with these draws."""
        return self._backend.collect(self._step, draws)

    def draw(
        self, batch: Batch, draws: Sequence[Draw], with_head: bool = False
    ) -> tuple[list[Drawn], Mapping[str, Floats]]:
        """Runs a batch through the model, or through its prediction head, and samples from its logits."""
        step = self._head if with_head else self._step
        assert step
        with self._together():
            self._send({**batch, _PREDICT: np.empty(0, np.int32)} if with_head else batch)
            self._backend.launch(step, batch)
        rows, outputs = self._backend.collect(step, lambda: draws)()
        pairs = zip(rows, draws, strict=True)
        return [row if isinstance(row, Drawn) else sampler.carry_out(row, draw) for row, draw in pairs], outputs

    def close(self) -> None:
        self._backend.close()

    def trim_cache(self, first_page: int, first_slot: int) -> None:
        """Has every rank give back its caches' memory from that page and that state slot on."""
        with self._together():
            self._send({_TRIM_CACHE: np.array([first_page, first_slot], np.int32)})
        self._trim_own(first_page, first_slot)

    def set_adapters(self, paths: Mapping[int, Sequence[str]]) -> None:
        """Has every rank hold exactly these adapters: by number, each rank's entry."""
        text = json.dumps(list(paths.items())).encode()
        with self._together():
            self._send({_ADAPTERS: np.frombuffer(text, np.uint8).astype(np.int32)})
            is_gone, lacks_memory = self._set_own_adapters(text)
        if is_gone:
            raise NotFoundError("an adapter's entry has left the store")
        if lacks_memory:
            raise QuantmeshError("the GPU has no room for the adapter; lower the model's --gpu-memory-utilization")

    def follow(self) -> None:
        """Does what rank 0 does, until the communicator fails."""
        while True:
            self.follow_once()

    def follow_once(self) -> None:
        assert self._comm
        message = self._comm.receive_arrays()
        if _TRIM_CACHE in message:
            self._trim_own(*message[_TRIM_CACHE].tolist())
        elif _ADAPTERS in message:
            self._set_own_adapters(message[_ADAPTERS].astype(np.uint8).tobytes())
        else:
            self._backend.launch(self._head if self._head and _PREDICT in message else self._step, message)

    def _send(self, message: Batch) -> None:
        if self._comm:
            self._comm.send_arrays(message)

    def _set_own_adapters(self, text: bytes) -> list[bool]:
        """Tells whether any rank could not find one of them, and whether any has no room for one."""
        rank = self._comm.rank if self._comm else 0
        failures = np.zeros((1, 2), np.int32)
        try:
            self._adapters.keep_only({number: paths[rank] for number, paths in json.loads(text)})
        except NotFoundError:
            failures[0, 0] = 1
        except MemoryError:
            failures[0, 1] = 1
        of_all_ranks = self._comm.all_gather(failures[0]) if self._comm else failures
        return [bool(column.any()) for column in of_all_ranks.T]

    def _trim_own(self, first_page: int, first_slot: int) -> None:
        for step in filter(None, (self._step, self._head)):
            self._backend.trim_cache(step, first_page, first_slot)

    def _least_of_ranks(self, *sizes: int) -> list[int]:
        if not self._comm:
            return list(sizes)
        with self._together():
            least: list[int] = self._comm.all_gather(np.array(sizes, np.int32)).min(axis=0).tolist()
        return least

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """Ends every rank's wait if this one fails. Once one has left an exchange, they can never be in step again."""
        try:
            yield
        except BaseException as error:
            if self._comm:
                self._comm.abort()
                if isinstance(error, RuntimeError):
                    raise InternalError("one of the model's ranks has stopped; load the model again") from error
            raise


def _open_backend(
    shard: Shard, options: ModelOptions, comm: Communicator | None, beside: ModelRunner | None
) -> Backend:
    if options.device != "cuda":
        return beside._backend if beside else CpuBackend(shard, options, comm)
    from quantmesh_infer.engine.backends.gpu import GpuBackend

    return GpuBackend(shard, options, comm, beside.gpu_bytes if beside else 0)
