"""A recorded description: a list of ops over values, and the caches that they keep."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantmesh_kernels.gpu.batches import Inputs, Needs
from quantmesh_kernels.gpu.cache_memory import GpuCacheMemory
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.low_rank import Adapters
from quantmesh_kernels.gpu.matrices import Stack
from quantmesh_kernels.ops import PAGE, KvCache, StateCache, StepConfig


@dataclass(eq=False)
class Value:
    """A float32 matrix, except that what only products read may have the device's type. Its rows may be strided."""

    width: int
    is_selected: bool = False  # Whether it has a row for each selected token, and not for each token.
    is_only_operand: bool = True


class Caches:
    """The memory of a program's KV caches and recurrent states. Each is allocated when it is first asked for."""

    def __init__(self, device: Device, config: StepConfig) -> None:
        self._device = device
        self._config = config
        self._slabs: dict[int, Tensor] = {}
        self._states: dict[StateCache, Tensor] = {}

    def slab(self, cache: KvCache) -> Tensor:
        index = self._config.place(cache).slab
        if index not in self._slabs:
            shape = (2, self._config.pages, cache.heads, PAGE, cache.head_size)
            self._slabs[index] = self._device.empty(*shape, dtype=getattr(torch, self._config.kv_dtype))
        return self._slabs[index]

    def states(self, cache: StateCache) -> Tensor:
        """Gives all the slots of a state. The last one takes what the padding of a batch writes."""
        if cache not in self._states:
            self._states[cache] = self._device.empty(self._config.state_slots + 1, cache.rows, cache.columns)
        return self._states[cache]

    def memory(self) -> tuple[GpuCacheMemory, GpuCacheMemory]:
        """Gives the pages and the state slots of all that has been allocated."""
        keys_and_values = [half for slab in self._slabs.values() for half in slab]
        return GpuCacheMemory(self._device, keys_and_values), GpuCacheMemory(self._device, [*self._states.values()])


class Context(NamedTuple):
    """What an op runs with, beside its own inputs."""

    device: Device
    inputs: Inputs
    caches: Caches
    adapters: Adapters
    sampled: Tensor  # The tokens of the step before.
    group: Any  # The ranks' process group. Without it, each rank runs by itself, and its results mean nothing.


@dataclass(frozen=True, eq=False)
class Op:
    run: Callable[..., Any]  # From a context and the inputs' tensors, it gives one tensor or a sequence of them.
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    operand: Value | None = None  # The input, if any, that it only multiplies by a matrix.
    # An op with a kind has fast kernels and plain ones, and may run twice. Ops of one kind launch the same kernels.
    kind: Hashable = None
    name: str = ""  # For people.
    stacks: Sequence[Stack] = ()


Runner = Callable[[Op, Context, list[Tensor]], Any]


@dataclass
class Program:
    ops: list[Op]
    outputs: Mapping[str, Value]
    needs: Needs
    plain_kinds: set[Hashable] = field(default_factory=set)  # Those whose fast kernels have failed their check.

    def __post_init__(self) -> None:
        """Drops the ops whose results nothing reads, such as those that a later op has taken over."""
        kept = []
        self._dead_after: dict[Op, list[Value]] = {}
        live = set(self.outputs.values())
        for value in live:
            value.is_only_operand = False
        for op in reversed(self.ops):
            if live.isdisjoint(op.outputs):
                continue
            kept.append(op)
            self._dead_after[op] = [value for value in dict.fromkeys((*op.inputs, *op.outputs)) if value not in live]
            live.update(op.inputs)
            for value in op.inputs:
                value.is_only_operand &= value is op.operand
        self.ops = kept[::-1]

    def play(self, context: Context, runner: Runner | None = None) -> dict[str, Tensor]:
        """Launches every op. A `runner` is called to run each, in place of `run_op`."""
        runner = runner or self.run_op
        tensors: dict[Value, Tensor] = {}
        for op in self.ops:
            made = runner(op, context, [tensors[value] for value in op.inputs])
            tensors.update(zip(op.outputs, [made] if isinstance(made, Tensor) else made, strict=True))
            del made
            for value in self._dead_after[op]:
                del tensors[value]
        return {name: tensors[value] for name, value in self.outputs.items()}

    def run_op(self, op: Op, context: Context, arguments: list[Tensor]) -> Any:
        if self.plain_kinds and op.kind in self.plain_kinds:
            context = context._replace(device=context.device.plain())
        return op.run(context, *arguments)
