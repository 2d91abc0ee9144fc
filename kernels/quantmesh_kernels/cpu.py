"""The `cpu` back end: records a description once, then runs each step in one native call, without the GIL."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from quantmesh_kernels import _native, adapters
from quantmesh_kernels.batch import Batch, Segment, make_batch
from quantmesh_kernels.cpu_recorder import Recorder, bind
from quantmesh_kernels.ops import Description, Floats, Linear, Ops, StepConfig
from quantmesh_kernels.packing import PackedWeight

Pool = _native.Pool


def instruction_sets() -> list[str]:
    """Lists the instruction sets that this processor can run, fastest first."""
    return _native.instruction_sets()


def has_fast_int16() -> bool:
    """Whether this processor attends faster over an int16 KV cache than over floats."""
    return instruction_sets()[0] not in ("neon", "portable")


def likeliest_tokens(logits: Floats, count: int, sharpness: float) -> dict[int, float]:
    """Gives the likeliest tokens in order, with their softmax of `sharpness` times the logits among themselves.

    It is empty if the largest logit is not finite.
    """
    return _native.likeliest_tokens(logits, count, sharpness)


def takes_int8(weight: PackedWeight) -> bool:
    """Whether the integer kernels can run it."""
    return bind(weight).fits_int8


class NativeStep:
    """A `Step` that a native program runs."""

    def __init__(self, program: _native.Program) -> None:
        self._program = program
        self._shapes = program.output_shapes()
        self.op_count = program.op_count()
        self.pages = program.pages
        self.state_slots = program.state_slots

    def __call__(self, batch: Batch) -> dict[str, Floats]:
        outputs = {
            name: np.empty((len(batch[rows]), width), np.float32) for name, (rows, width) in self._shapes.items()
        }
        self._program.run(batch, outputs)
        return outputs

    def add_adapter(self, number: int, arrays: Mapping[str, Floats]) -> None:
        """Lets batches name an adapter by that number. `adapters.py` describes its arrays."""
        self._program.add_adapter(number, adapters.by_matrix(arrays))

    def remove_adapter(self, number: int) -> None:
        self._program.remove_adapter(number)

    def trim_cache(self, first_page: int, first_slot: int) -> None:
        """Gives the memory of the caches back to the system, from that page and that state slot on."""
        self._program.trim_cache(first_page, first_slot)


class NativeCacheMemory:
    """A `CacheMemory` over the pages, or the state slots, of steps that share their numbers."""

    batch_items = 1

    def __init__(self, parts: Sequence[_native.CacheMemory]) -> None:
        self._parts = []
        self.item_bytes = 0
        for part in parts:
            self._parts.append((part, slice(self.item_bytes, self.item_bytes + part.item_bytes)))
            self.item_bytes += part.item_bytes

    def read(self, index: int, item: NDArray[np.uint8]) -> None:
        for part, columns in self._parts:
            part.read(index, item[columns])

    def write(self, indexes: Sequence[int], items: NDArray[np.uint8]) -> None:
        for index, item in zip(indexes, items, strict=True):
            for part, columns in self._parts:
                part.write(index, item[columns])


def compile_step(
    describe: Description,
    config: StepConfig,
    instruction_set: str | None = None,
    pool: Pool | None = None,
    caches_of: NativeStep | None = None,
) -> NativeStep:
    """Records a description. A `pool` takes the place of `config.threads`, and its owner can resize it.

    With `caches_of`, it shares the KV caches of that step, which has the same config.
    """
    program = _native.Program(
        instruction_set or instruction_sets()[0],
        pool or Pool(config.threads),
        config.max_tokens,
        config.pages,
        config.state_slots,
        _native.Type[config.kv_dtype],
    )
    if caches_of:
        program.share_caches(caches_of._program)
    program.finish(describe(Recorder(program, config)))
    return NativeStep(program)


class Products:
    """Single products on one pool of threads, for a model that something else runs."""

    # Tokens are multiplied this many at a time, since every product keeps buffers of its own.
    _TOKENS = 64

    def __init__(self, threads: int) -> None:
        self._pool = Pool(threads)

    def compile(self, weight: PackedWeight) -> Callable[[Floats], Floats]:
        rows, columns = weight.shape

        def describe(ops: Ops[int]) -> dict[str, int]:
            return {"y": ops.linear(ops.select(ops.input("x", columns)), [Linear(weight)])[0]}

        step = compile_step(describe, StepConfig(self._TOKENS, pages=1), pool=self._pool)

        def multiply(x: Floats) -> Floats:
            result = np.empty((len(x), rows), np.float32)
            for start in range(0, len(x), self._TOKENS):
                inputs = x[start : start + self._TOKENS]
                batch = make_batch([0] * len(inputs), [Segment(0, len(inputs), [])], range(len(inputs)))
                result[start : start + len(inputs)] = step(batch | {"x": inputs.reshape(-1)})["y"]
            return result

        return multiply
