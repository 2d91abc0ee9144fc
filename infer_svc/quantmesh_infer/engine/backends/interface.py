"""What the model runner needs of a device. A new kind of device implements `Backend`, and adds no step loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from quantmesh_infer.engine.cache.planning import DeviceLimits
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.draws import Draw, Drawn
from quantmesh_kernels.ops import CacheMemory, Description, Floats, Step, StepConfig

# A step's rows of logits, or the tokens that the device has sampled from them, and then all of its named outputs.
StepResults = tuple[Sequence[Floats | Drawn], Mapping[str, Floats]]


class Backend(Protocol):
    """One rank's CPU threads or GPU."""

    # What it computes with, for people to read.
    kernels: str
    # This names whatever of the device and its software can change the bits of a result.
    arithmetic: Sequence[str]
    # The CPU threads that it computes with.
    threads: int
    notices: list[str]
    limits: DeviceLimits
    # The size of a GPU's memory. It is 0 on a CPU.
    total_bytes: int
    # What the rank takes of a GPU apart from its KV cache. It is 0 on a CPU.
    fixed_bytes: int
    # Whether `launch` returns while the step still runs.
    is_async: bool
    # Whether a batch's segments may be trees. Otherwise every draft is a chain.
    runs_trees: bool

    def compile(self, descriptions: Sequence[Description], config: StepConfig) -> list[Step]:
        """Records a model's descriptions. The later ones share the KV caches of the first.

        It raises `UnsupportedOpError` for an op that it cannot run.
        """

    def compile_tower(self, descriptions: Sequence[tuple[Description, StepConfig]]) -> list[Step]:
        """Records descriptions that this rank runs by itself, in place of those of the last call.

        It and its steps raise `MemoryError` if the device has no room.
        """

    def share_cores(self, ranks: int) -> None:
        """Takes its part of the machine's cores from the next step on, given how many ranks compute on them."""

    def take_progress(self) -> bool:
        """Tells whether a step has moved on since the last call."""

    def launch(self, step: Step, batch: Batch) -> None:
        """Starts a batch."""

    def collect(self, step: Step, draws: Callable[[], Sequence[Draw]]) -> Callable[[], StepResults]:
        """Gives a function that waits for the last launch. The next batch may be launched before that is called.

        A device that samples calls `draws` to learn what to do with each row of logits.
        """

    def cache_memory(self, steps: Sequence[Step]) -> tuple[CacheMemory, CacheMemory]:
        """Gives the pages and the state slots of the steps that were compiled together."""

    def fence(self) -> Callable[[], None]:
        """Gives a function that waits for all that has been launched so far. Any thread may call that."""

    def trim_cache(self, step: Step, first_page: int, first_slot: int) -> None:
        """Gives back the memory of a step's caches from that page and state slot on, if others could use it."""

    def close(self) -> None:
        """Gives back the device's memory."""
