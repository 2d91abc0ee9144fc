"""The `Backend` of a CPU: a pool of threads that runs each step in one native call, without the GIL."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from quantmesh_infer.engine.backends import machine
from quantmesh_infer.engine.backends.interface import StepResults
from quantmesh_infer.engine.cache import sizing
from quantmesh_infer.engine.cache.planning import DeviceLimits
from quantmesh_kernels import cpu
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.ops import CacheMemory, Description, Floats, Step, StepConfig
from quantmesh_protos.options import ModelOptions


class CpuBackend:
    """A step has ended when `launch` returns, and the host samples from its logits."""

    is_async = False
    runs_trees = True
    total_bytes = 0
    fixed_bytes = 0

    def __init__(self, options: ModelOptions, comm: Communicator | None) -> None:
        self._cores = machine.usable_cores()
        self._instruction_set = machine.instruction_set()
        self.arithmetic: Sequence[str] = [self._instruction_set]
        self._int8_activations = options.activations == "int8"
        self._requested_threads = options.threads
        self._pool = cpu.Pool(options.threads or self._cores)
        self._outputs: Mapping[str, Floats] = {}
        self.limits = DeviceLimits(sizing.step_tokens(options), machine.available_memory() // 2, is_dedicated=False)
        self.notices: list[str] = []
        local_ranks = comm.neighbours if comm else 1
        if local_ranks > self._cores:
            self.notices.append(
                f"Warning: {local_ranks} ranks share {self._cores} cores, which is slower than fewer ranks"
            )
        self.share_cores(local_ranks)

    def share_cores(self, ranks: int) -> None:
        threads = self._requested_threads or max(1, self._cores // ranks)
        self._pool.want(threads)
        self.threads = threads
        self.kernels = f"{threads} {'thread' if threads == 1 else 'threads'}, {self._instruction_set}"

    def compile(self, descriptions: Sequence[Description], config: StepConfig) -> list[Step]:
        config = replace(config, int8_activations=self._int8_activations)
        first = cpu.compile_step(descriptions[0], config, self._instruction_set, self._pool)
        later = [
            cpu.compile_step(describe, config, self._instruction_set, self._pool, first)
            for describe in descriptions[1:]
        ]
        return [first, *later]

    def compile_tower(self, descriptions: Sequence[tuple[Description, StepConfig]]) -> list[Step]:
        return [self.compile([describe], config)[0] for describe, config in descriptions]

    def launch(self, step: Step, batch: Batch) -> None:
        # Logits are large, so those of the last step are dropped before the next ones are made.
        self._outputs = {}
        self._outputs = step(batch)

    def collect(self, step: Step, draws: Callable[[], Sequence[Draw]]) -> Callable[[], StepResults]:
        outputs = self._outputs
        self._outputs = {}
        return lambda: (list(outputs["logits"]), outputs)

    def close(self) -> None:
        """Does nothing: the threads and the cache go with the last reference to them."""

    def take_progress(self) -> bool:
        return self._pool.take_progress()

    def cache_memory(self, steps: Sequence[Step]) -> tuple[CacheMemory, CacheMemory]:
        native_steps = cast(Sequence[cpu.NativeStep], steps)
        pages = cpu.NativeCacheMemory([step.pages for step in native_steps])
        state_slots = cpu.NativeCacheMemory([step.state_slots for step in native_steps])
        return pages, state_slots

    def fence(self) -> Callable[[], None]:
        return lambda: None

    def trim_cache(self, step: Step, first_page: int, first_slot: int) -> None:
        cast(cpu.NativeStep, step).trim_cache(first_page, first_slot)
