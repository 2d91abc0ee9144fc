"""Runs a description on a GPU: it takes batches, launches the program, and samples from the logits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantmesh_kernels.batch import Batch
from quantmesh_kernels.draws import Draw, Drawn
from quantmesh_kernels.gpu import sampling
from quantmesh_kernels.gpu.batches import PADDED_SIZES, encode
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.graphs import Graphs
from quantmesh_kernels.gpu.low_rank import Adapters
from quantmesh_kernels.gpu.program import Caches, Context, Program, Runner
from quantmesh_kernels.gpu.recorder import record
from quantmesh_kernels.ops import CacheMemory, Description, Floats, StepConfig

# A larger batch runs without a graph. Its kernels take longer than their launches anyway.
GRAPH_TOKENS = PADDED_SIZES[-1]
GRAPH_ROWS = 256
_GRAPH_WORDS = 1 << 20


def compile_step(describe: Description, config: StepConfig, device: Device, group: Any = None) -> "GpuStep":
    return GpuStep(record(describe, config, device, {}), config, device, group)


class GpuStep:
    """A `Step`, which can also run without being waited for.

    `group` is the process group of several ranks, which must all get the same batches. Programs of one config may share
    their `caches`.
    """

    def __init__(
        self, program: Program, config: StepConfig, device: Device, group: Any = None, caches: Caches | None = None
    ) -> None:
        self._program = program
        self._device = device
        self._group = group
        self._spare_slot = config.state_slots
        self._caches = caches or Caches(device, config)
        for cache in program.needs.caches:
            self._caches.slab(cache)
        for state in program.needs.states:
            self._caches.states(state)
        self._adapters = Adapters(device)
        self._words = device.empty(_GRAPH_WORDS, dtype=torch.int32)
        self._sampled = device.empty(config.max_tokens, dtype=torch.int64)
        most_rows = {name: GRAPH_ROWS if value.is_selected else GRAPH_TOKENS for name, value in program.outputs.items()}
        self._graphs = Graphs(device, most_rows) if device.is_real else None
        self._latest: dict[str, Tensor] = {}

    def __call__(self, batch: Batch) -> dict[str, Floats]:
        self.launch(batch)
        with self._device.current():
            outputs = self._receive_latest()
            self._device.mark()()
        return outputs

    @torch.inference_mode()
    def launch(self, batch: Batch, runner: Runner | None = None) -> None:
        """Queues a batch, and does not wait. With a `runner` for the program's ops, no graph is used."""
        self._latest = {}
        with self._device.current():
            if self._group and batch["tokens"].min() < 0:  # Only rank 0 samples.
                self._group.broadcast([self._sampled]).wait()
            shape, words = encode(batch, self._program.needs, self._spare_slot, self._adapters.slots)
            tokens = len(batch["tokens"])
            rows = len(batch["selected"])
            fits_graph = tokens <= GRAPH_TOKENS and rows <= GRAPH_ROWS and len(words) <= _GRAPH_WORDS
            # Steps with images are few and of many shapes, so a graph would not pay.
            fits_graph &= "image_rows" not in batch
            sent = self._device.send(words, self._words[: len(words)] if fits_graph else None)

            def play() -> dict[str, Tensor]:
                inputs = shape.view(sent)
                context = Context(self._device, inputs, self._caches, self._adapters, self._sampled, self._group)
                return self._program.play(context, runner)

            padded = self._graphs.run(shape, play) if self._graphs and fits_graph and not runner else play()
        for name, value in self._program.outputs.items():
            self._latest[name] = padded[name][: rows if value.is_selected else tokens]

    @torch.inference_mode()
    def sample(self, draws: Sequence[Draw]) -> Callable[[], tuple[list[Drawn], dict[str, Floats]]]:
        """Queues the sampling of the last launch's logits. Gives what waits for that, and for the other outputs."""
        with self._device.current():
            read_drawn = sampling.sample(self._device, self._latest.pop("logits"), draws, self._sampled[: len(draws)])
            outputs = self._receive_latest()
            wait_for_copies = self._device.mark()

        def wait() -> tuple[list[Drawn], dict[str, Floats]]:
            wait_for_copies()
            return read_drawn(), outputs

        return wait

    def cache_memory(self) -> tuple[CacheMemory, CacheMemory]:
        """Gives the pages and the state slots, with those of the programs that share its caches."""
        return self._caches.memory()

    def add_adapter(self, number: int, arrays: Mapping[str, Floats]) -> None:
        try:
            self._adapters.add(number, arrays)
        except torch.OutOfMemoryError:
            raise MemoryError from None
        self._drop_graphs()

    def remove_adapter(self, number: int) -> None:
        self._adapters.remove(number)
        self._drop_graphs()

    def close(self) -> None:
        """Lets go of all its memory on the device, whoever still refers to it. It cannot be used afterwards."""
        self._drop_graphs()
        vars(self).clear()

    def _drop_graphs(self) -> None:
        """Graphs hold the addresses of the adapters' tables."""
        if self._graphs:
            with self._device.current():
                self._device.mark()()
                self._graphs.clear()

    def _receive_latest(self) -> dict[str, Floats]:
        outputs = {name: self._device.receive(rows.float()) for name, rows in self._latest.items()}
        self._latest = {}
        return outputs
