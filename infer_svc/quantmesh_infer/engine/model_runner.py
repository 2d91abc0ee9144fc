"""Runs one rank's part of a model: it maps the shard, sizes the cache, compiles the decoder, and runs batches."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from quantmesh_infer.engine import sizing
from quantmesh_infer.engine.adapters import Adapters
from quantmesh_infer.engine.cache_layout import plan_layout
from quantmesh_infer.engine.cpu_backend import CpuBackend
from quantmesh_infer.engine.gpu_backend import GpuBackend
from quantmesh_infer.engine.interface import Backend
from quantmesh_infer.model.decoder import Decoder, declare_caches, declare_states
from quantmesh_infer.model.encoder import Encoder
from quantmesh_infer.model.shard import map_shard
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.cpu import NativeStep
from quantmesh_kernels.ops import Draws, Floats, Sampled, SamplingStep, StepConfig, UnsupportedOpError
from quantmesh_protos import memory
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import InternalError, NotFoundError, invalid
from quantmesh_protos.options import ModelOptions

_TRIM_CACHE = "trim_cache"  # a message between two batches; its values are the first page and state slot to go
_ADAPTERS = "set_adapters"  # likewise; its values are the bytes of some JSON
_PREDICT = "predict"  # marks a batch for the prediction head


class ModelRunner:
    """A `Rank`. With a communicator it is one of several: rank 0 calls `run`, and the others `follow`.

    If it `shares_memory`, a CPU's KV cache is laid out for the most that its machine could ever give it. Whoever
    divides that memory then answers its `claim` with a limit, and admits only requests that fit.
    If it runs `beside` another, the two take turns on that one's threads.
    """

    def __init__(
        self,
        entry: Entry,
        options: ModelOptions,
        comm: Communicator | None = None,
        shares_memory: bool = False,
        beside: "ModelRunner | None" = None,
    ) -> None:
        spec, shard = entry.manifest.spec, map_shard(entry, comm.rank if comm else 0)
        kind = GpuBackend if options.device == "cuda" else CpuBackend
        self._backend: Backend = beside._backend if beside else kind(shard, options, comm)
        self._comm, backend = comm, self._backend
        self.shard, self.vocab_size = shard, spec.vocab_size
        self.step_tokens = sizing.step_tokens(options)

        dtype, length = sizing.cache_dtype(entry.manifest.dtype, options), sizing.context_length(spec, options)
        layout = plan_layout(declare_caches(spec), length, dtype)
        page_bytes = layout.page_bytes(declare_caches(spec), dtype)
        own_page_bytes = layout.page_bytes(declare_caches(spec, shard), dtype)
        if backend.owns_memory:
            default_bytes = backend.cache_bytes * page_bytes // own_page_bytes
        else:
            default_bytes = memory.measure().total // 2 if shares_memory else backend.cache_bytes
        slot_bytes = sizing.slot_bytes(declare_states(spec))
        size = self._agree(sizing.size_cache(options, length, layout.windows, page_bytes, slot_bytes, default_bytes))
        self.state_slots = size.state_slots
        self.windows, self.pages, self.max_model_len = layout.windows, size.pages, size.max_model_len
        self.notices = [*backend.notices, size.notice] if size.notice else backend.notices
        self.claim = None
        if shares_memory and not backend.owns_memory:
            states = size.state_slots * sizing.slot_bytes(declare_states(spec, shard))  # they shrink with the pages
            self.claim = sizing.claim_memory(options, size, layout.windows, own_page_bytes + states // size.pages)

        if is_encoder := spec.HasField("encoder"):
            self.step_tokens = max(self.step_tokens, self.max_model_len)
        config = StepConfig(
            self.step_tokens, size.pages, dtype, placements=layout.placements, state_slots=max(1, size.state_slots)
        )
        decoder = Decoder(spec, shard, self.max_model_len, comm)
        try:
            self._step = backend.compile(Encoder(spec, shard) if is_encoder else decoder, config)
            self._head = backend.compile(decoder.predict, config) if decoder.has_prediction_head else None
        except UnsupportedOpError as error:
            raise invalid("device", f"{error}; choose another device") from None
        self._adapters = Adapters(cast(NativeStep, self._step), comm.rank if comm else 0)  # none loads for a GPU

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

    def predict(self, batch: Batch) -> Mapping[str, Floats]:
        """Runs a batch through the prediction head, on every rank."""
        assert self._head
        with self._together():
            self._send({**batch, _PREDICT: np.empty(0, np.int32)})
            return self._head(batch)

    def launch(self, batch: Batch, draws: Draws) -> Callable[[], Sampled]:
        """Starts a batch on every rank's GPU, and gives what waits for its tokens."""
        with self._together():
            self._send(batch)
            return cast(SamplingStep, self._step).launch(batch, draws)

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
            found = self._set_own_adapters(text)
        if not found:
            raise NotFoundError("an adapter's entry has left the store")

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
        elif self._head and _PREDICT in message:
            self._head(message)
        else:
            self._backend.follow(self._step, message)

    def _send(self, message: Batch) -> None:
        if self._comm:
            self._comm.send_arrays(message)

    def _set_own_adapters(self, text: bytes) -> bool:
        """Tells whether all ranks found them."""
        rank, found = self._comm.rank if self._comm else 0, np.zeros(1, np.int32)
        with contextlib.suppress(NotFoundError):
            self._adapters.keep_only({number: paths[rank] for number, paths in json.loads(text)})
            found += 1
        return bool((self._comm.all_gather(found) if self._comm else found).all())

    def _trim_own(self, first_page: int, first_slot: int) -> None:
        for step in filter(None, (self._step, self._head)):
            self._backend.trim_cache(step, first_page, first_slot)

    def _agree(self, own: sizing.CacheSize) -> sizing.CacheSize:
        """Takes the least of the ranks' sizes, since they may have different memory."""
        if not self._comm:
            return own
        with self._together():
            sizes = self._comm.all_gather(np.array([own.pages, own.max_model_len, own.state_slots], np.int32))
        pages, max_model_len, state_slots = sizes.min(axis=0).tolist()
        return sizing.CacheSize(pages, max_model_len, state_slots, own.notice)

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
