"""What engines, and back ends, have in common. Their callers know nothing more of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.draws import Draw, Drawn
from quantmesh_kernels.ops import Description, Floats, Step, StepConfig
from quantmesh_protos.errors import invalid
from quantmesh_protos.v1.worker_pb2 import Load, Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Told, before a step, of a request that begins to run or goes in or out of a step of its own, and whether it is in one.
Announce = Callable[[Hashable, bool], None]
# Gives a row of logits for every position of a sequence, under the adapter of that id or none.
Logits = Callable[[Sequence[int], str], Floats]
# A step's rows of logits, or what a device has drawn from them, and its other outputs.
StepResults = tuple[Sequence[Floats | Drawn], Mapping[str, Floats]]


class Result(NamedTuple):
    """One token of a request, or its failure. A step may give a request several."""

    id: Hashable
    output: Output


@dataclass(frozen=True)
class Capabilities:
    """What an engine may lack. Each is None where it does."""

    logits: Logits | None = None  # it borrows the cache, so no request may be running
    limit_cache: Callable[[int], None] | None = None  # answers its `claim`, in pages
    # Takes all the adapters that it is to hold: by id, each rank's entry. A request for any other fails.
    set_adapters: Callable[[Mapping[str, Sequence[str]]], None] | None = None

    def require_logits(self) -> Logits:
        if self.logits is None:
            raise invalid(
                "engine",
                "this engine gives no logits; it needs the native engine, and a model that generates text",
            )
        return self.logits


class Rank(Protocol):
    """One process's part of a running model, as the controller sees it."""

    vocab_size: int
    max_model_len: int
    notices: list[str]
    claim: Claim | None  # on its node's memory, if it shares that

    @property
    def kernels(self) -> str:
        """What it computes with, for people."""

    def share(self, ranks: int) -> None:
        """Tells it how many ranks compute on this machine's cores. Any thread may call it."""

    def take_progress(self) -> bool:
        """Tells whether a step has moved on since the last call. Any thread may call it."""


class Engine(Rank, Protocol):
    """Rank 0: it takes the requests, and generates their tokens. One thread at a time may use it."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def busy(self) -> bool:
        """Whether it has any request."""

    @property
    def touched_pages(self) -> int:
        """The pages of its `claim` that take memory now."""

    def add(
        self, request_id: Hashable, shared: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        """Queues a request. `matcher` is for its grammar, if it has one."""

    def abort(self, request_id: Hashable) -> None:
        """Ends a request, unless it has ended."""

    def step(self, announce: Announce = ...) -> list[Result]:
        """Runs the model once. A request ends with a result that has a finish reason or a failure."""

    def load(self) -> Load: ...

    def close(self) -> None:
        """Gives back its GPU's memory. It cannot be used afterwards."""


class Backend(Protocol):
    """What the native engine needs of a processor or a GPU."""

    kernels: str
    threads: int  # of the processor, that it computes with
    notices: list[str]
    step_tokens: int  # the most that it has room for in one step
    total_bytes: int  # of a GPU
    fixed_bytes: int  # that the rank takes of a GPU, apart from its KV cache
    cache_bytes: int  # that the KV cache may have by default
    owns_memory: bool  # whether those are this rank's alone, and not its machine's
    overlaps: bool  # whether `launch` returns while the step still runs

    def compile(self, describe: Description, config: StepConfig) -> Step:
        """Records a description. It raises `UnsupportedOpError` for an op that it cannot run."""

    def share(self, ranks: int) -> None: ...

    def take_progress(self) -> bool: ...

    def launch(self, step: Step, batch: Batch) -> None:
        """Starts a batch."""

    def collect(self, step: Step, draws: Callable[[], Sequence[Draw]]) -> Callable[[], StepResults]:
        """Gives what waits for the last launch. A device that samples asks for the `draws`, one for each row.

        The next batch may be launched before the wait.
        """

    def close(self) -> None: ...

    def trim_cache(self, step: Step, first_page: int, first_slot: int) -> None:
        """Gives back the memory of a step's caches from that page and state slot on, if others could use it."""
