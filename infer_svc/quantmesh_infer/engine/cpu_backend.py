"""The `Backend` of a processor: its threads, and the native kernels."""

from dataclasses import replace
from typing import cast

from quantmesh_infer.engine import machine
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels import cpu
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.ops import Description, Step, StepConfig
from quantmesh_protos.options import ModelOptions


class CpuBackend:
    owns_memory = False

    def __init__(self, shard: Shard, options: ModelOptions, comm: Communicator | None) -> None:
        cores, neighbours = machine.usable_cores(), comm.neighbours if comm else 1
        self._int8, self._instruction_set = options.activations == "int8", machine.instruction_set()
        self._fixed, self._cores, self._pool = options.threads, cores, cpu.Pool(options.threads or cores)
        self.cache_bytes = machine.available_memory() // 2
        self.notices: list[str] = []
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

    def follow(self, step: Step, batch: Batch) -> None:
        step(batch)

    def take_progress(self) -> bool:
        return self._pool.take_progress()

    def trim_cache(self, step: Step, first_page: int, first_slot: int) -> None:
        cast(cpu.NativeStep, step).trim_cache(first_page, first_slot)
