"""The `Backend` of a processor: its threads, and the native kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from quantmesh_infer.engine.backends import machine
from quantmesh_infer.engine.cache import sizing
from quantmesh_infer.engine.interface import StepResults
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels import cpu
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.ops import Description, Floats, Step, StepConfig
from quantmesh_protos.options import ModelOptions


class CpuBackend:
    owns_memory = False
    overlaps = False
    total_bytes = fixed_bytes = 0

    def __init__(self, shard: Shard, options: ModelOptions, comm: Communicator | None) -> None:
        cores, neighbours = machine.usable_cores(), comm.neighbours if comm else 1
        self._int8, self._instruction_set = options.activations == "int8", machine.instruction_set()
        self._fixed, self._cores, self._pool = options.threads, cores, cpu.Pool(options.threads or cores)
        self.cache_bytes = machine.available_memory() // 2
        self.step_tokens = sizing.step_tokens(options)
        self.notices: list[str] = []
        self._outputs: Mapping[str, Floats] = {}
        if neighbours > cores:
            self.notices.append(f"Warning: {neighbours} ranks share {cores} cores, which is slower than fewer ranks")
        self.share(neighbours)

    def share(self, ranks: int) -> None:
        """Takes this rank's part of the cores from the next step on, given how many ranks the machine has."""
        self.threads = threads = self._fixed or max(1, self._cores // ranks)
        self._pool.want(threads)
        self.kernels = f"{threads} {'thread' if threads == 1 else 'threads'}, {self._instruction_set}"

    def compile(self, describe: Description, config: StepConfig) -> Step:
        return cpu.compile_step(
            describe, replace(config, int8_activations=self._int8), self._instruction_set, self._pool
        )

    def launch(self, step: Step, batch: Batch) -> None:
        self._outputs = {}  # The last ones go first, since logits are large.
        self._outputs = step(batch)

    def collect(self, step: Step, draws: Callable[[], Sequence[Draw]]) -> Callable[[], StepResults]:
        outputs, self._outputs = self._outputs, {}
        return lambda: (list(outputs["logits"]), outputs)

    def close(self) -> None:
        """Does nothing: the threads and the cache go with the last reference to them."""

    def take_progress(self) -> bool:
        return self._pool.take_progress()

    def trim_cache(self, step: Step, first_page: int, first_slot: int) -> None:
        cast(cpu.NativeStep, step).trim_cache(first_page, first_slot)
