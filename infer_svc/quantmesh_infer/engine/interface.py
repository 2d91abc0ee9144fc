"""What the native, pooling and vLLM engines have in common. Their callers know nothing more of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from quantmesh_infer.engine.cache.sizing import Claim
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_kernels.ops import Floats
from quantmesh_protos.errors import invalid
from quantmesh_protos.v1.worker_pb2 import Load, Output, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

# An engine calls this before a step, for each request that begins to run and each that enters or leaves a step of its
# own. The arguments are the request's id, and whether it has the step to itself. A crash can then be blamed on it.
Announce = Callable[[Hashable, bool], None]
# Takes a sequence and an adapter's id, or "" for none. Gives a row of logits for every position.
Logits = Callable[[Sequence[int], str], Floats]


class Result(NamedTuple):
    """One token of a request, or its failure. A step may give a request several."""

    id: Hashable
    output: Output


@dataclass(frozen=True)
class Capabilities:
    """The optional features of an engine. Each is None in an engine that lacks it."""

    # This borrows the KV cache, so no request may be running.
    logits: Logits | None = None
    # Sets how many pages of its `claim` the engine may use.
    limit_cache: Callable[[int], None] | None = None
    # Takes every adapter that it is to hold, by id, with its entry on each rank. A request for any other fails.
    set_adapters: Callable[[Mapping[str, Sequence[str]]], None] | None = None
    # Estimates how many tokens of a group's first prompt need not be computed. Any thread may call it.
    count_cached: Callable[[RequestGroup], int] | None = None
    # Gives back the memory of the finished requests' pages, beyond one context's worth.
    release_idle_pages: Callable[[], None] | None = None
    # Waits until the finished requests' pages are in the store. Call it before the engine stops.
    finish_saving: Callable[[], None] | None = None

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
    # What its KV cache asks of the node's memory, if it shares that with other replicas.
    claim: Claim | None

    @property
    def kernels(self) -> str:
        """What it computes with, for people to read."""

    def share_cores(self, ranks: int) -> None:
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
        self, request_id: Hashable, group: RequestGroup, submit: Submit, matcher: "LLMatcher | None" = None
    ) -> None:
        """Queues one output of a group. `matcher` follows its grammar, if it has one."""

    def abort(self, request_id: Hashable) -> None:
        """Ends a request, unless it has ended."""

    def step(self, announce: Announce = ...) -> list[Result]:
        """Runs the model once. A request ends with a result that has a finish reason or a failure."""

    def load(self) -> Load:
        """Counts its requests, pages, preemptions and draft tokens."""

    def close(self) -> None:
        """Gives back its GPU's memory. It cannot be used afterwards."""
