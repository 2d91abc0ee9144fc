"""One rank's connection to the others of its replica: it carries rank 0's commands, and lets all agree on a value."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantmesh_infer.engine.ranks.commands import Command, RunBatch, decode, encode
from quantmesh_kernels.communicator import Communicator
from quantmesh_protos.errors import InternalError

if TYPE_CHECKING:
    from quantmesh_infer.engine.ranks.ring import Ring

C = TypeVar("C", bound=Command)
T = TypeVar("T")

_GATHERED = "gathered"
_STOPPED = "one of the model's ranks has stopped; load the model again"


@dataclass(eq=False)
class Turn(Generic[T]):
    """Rank 0's own part of a command. In a pipeline, it waits behind the batches that have not come back yet."""

    command: Any
    work: Callable[[Any], T]
    is_done: bool = False
    result: T | None = None


class RankGroup:
    """`comm` joins the ranks of a stage, and only the first of those has the `ring`. A lone rank has neither."""

    def __init__(
        self, comm: Communicator | None = None, ring: "Ring | None" = None, stage: int = 0, stages: int = 1
    ) -> None:
        self.comm = comm
        self.stages = stages
        self.rank = stage * comm.ranks + comm.rank if comm else stage
        # The batch that rank 0 has run last came back at this time.
        self.arrival_time = 0.0
        self._ring = ring
        self._stage = stage
        self._turns: collections.deque[Turn[Any]] = collections.deque()

    # Rank 0 calls these.

    def submit(self, command: C, work: Callable[[C], T]) -> Turn[T]:
        """Sends a command on its way, and queues this rank's `work` on it. That is done at once if it need not wait."""
        turn = Turn(command, work)
        self._turns.append(turn)
        if self._ring:
            self._ring.send(encode(command))
        self._take_ready_turns()
        return turn

    def finish(self, turn: Turn[T]) -> T:
        while self._turns and not turn.is_done:
            self._take_turn()
        if not turn.is_done:
            raise InternalError(_STOPPED)
        self._take_ready_turns()
        return turn.result  # type: ignore[return-value]

    def run(self, command: C, work: Callable[[C], T]) -> T:
        return self.finish(self.submit(command, work))

    def run_in_stage(self, command: C, work: Callable[[C], T]) -> T:
        """Runs a command at once, and only in rank 0's own stage."""
        with self.abort_on_failure():
            self._tell_stage(command)
            return work(command)

    def drain(self) -> None:
        """Waits until no batch is on its way."""
        while self._turns:
            self._take_turn()

    def _take_ready_turns(self) -> None:
        while self._turns and not self._comes_back(self._turns[0].command):
            self._take_turn()

    def _take_turn(self) -> None:
        turn = self._turns.popleft()
        command = turn.command
        if self._ring and self._comes_back(command):
            with self.abort_on_failure():
                command = decode(self._ring.receive())
            self.arrival_time = time.perf_counter()
        turn.result = self.run_in_stage(command, turn.work)
        turn.is_done = True

    def _comes_back(self, command: Command) -> bool:
        return self._ring is not None and isinstance(command, RunBatch)

    # The other ranks call these.

    @property
    def passes_batches_on(self) -> bool:
        return self._ring is not None

    def receive(self) -> Command:
        """Waits for rank 0's next command. Any but a batch goes on to the next stage at once."""
        if not self._ring:
            assert self.comm
            return decode(self.comm.receive_arrays())
        command = decode(self._ring.receive())
        if not isinstance(command, RunBatch) and self._stage < self.stages - 1:
            self.pass_on(command)
        self._tell_stage(command)
        return command

    def pass_on(self, command: Command) -> None:
        assert self._ring
        self._ring.send(encode(command))

    # Every rank must call these.

    def minimum(self, values: Sequence[int]) -> list[int]:
        """Gives the smallest of each value over all ranks."""
        return [int(column.min()) for column in self._all_gather(np.array(values, np.int32)).T]

    def gather_digests(self, digest: bytes) -> bytes:
        """Joins a digest from each rank, in their order."""
        return self._all_gather(np.frombuffer(digest, np.int32)).tobytes()

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Tells for each flag whether any rank has set it."""
        return [bool(column.any()) for column in self._all_gather(np.array(flags, np.int32)).T]

    def abort(self) -> None:
        """Ends every rank's wait. Any thread may call it."""
        for link in filter(None, [self.comm, self._ring]):
            link.abort()

    @contextlib.contextmanager
    def abort_on_failure(self) -> Iterator[None]:
        """Ends every rank's wait if this one fails. Once one has left an exchange, they can never be in step again."""
        try:
            yield
        except BaseException as error:
            self.abort()
            self._turns.clear()
            if (self.comm or self._ring) and isinstance(error, RuntimeError):
                raise InternalError(_STOPPED) from error
            raise

    def _tell_stage(self, command: Command) -> None:
        if self.comm:
            self.comm.send_arrays(encode(command))

    def _all_gather(self, values: NDArray[np.int32]) -> NDArray[Any]:
        with self.abort_on_failure():
            rows = self.comm.all_gather(values) if self.comm else values[None]
            if self.stages == 1:
                return rows
            joined = self._gather_stages(self._ring, rows.ravel()) if self._ring else np.tile(rows.ravel(), self.stages)
            if self.comm:
                joined = self.comm.all_gather(joined)[0]
            return joined.reshape(self.stages * len(rows), len(values))

    def _gather_stages(self, ring: "Ring", values: NDArray[Any]) -> NDArray[Any]:
        """Goes around the ring twice: first each stage adds its values, and then each gets all of them."""
        earlier = ring.receive()[_GATHERED] if self._stage else values[:0]
        ring.send({_GATHERED: np.concatenate([earlier, values])})
        whole = ring.receive()
        if self._stage < self.stages - 1:
            ring.send(whole)
        return whole[_GATHERED]
