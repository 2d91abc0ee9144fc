"""The process of one of the mesh's actors: how it is set up, where it runs, and what it leaves when it dies."""

import contextlib
import faulthandler
import os
from dataclasses import dataclass
from pathlib import Path

from quantmesh_protos.runtime import memory
from quantmesh_protos.runtime.variables import drop_service_links

HOME_VARIABLE = "QUANTMESH_USER_HOME"  # the user's own, where Ray's processes were given another
NICENESS_VARIABLE = "RAY_worker_niceness"  # Ray's default of 15 lets any other program starve a server
_TAIL_BYTES, _TAIL_LINES, _LINE_LENGTH = 1 << 14, 40, 300
_RAY_MARKERS = (":job_id:", ":actor_name:", ":task_name:", ":task_attempt_", ":info_message:")


@dataclass(frozen=True)
class Place:
    pid: int
    node_id: str
    host: str
    stderr: str  # the file that Ray sends it to
    oom_kills: int  # on the node, so far


@dataclass(frozen=True)
class Seat:
    """Where a worker runs: its node, and any cards by Ray's ids. A node's only card is not named."""

    node_id: str
    gpus: tuple[str, ...] = ()
    visible_gpus: tuple[str, ...] = ()  # Those of all its replica's workers on the node.
    opens_card: bool = False  # Whether the native engine runs on a card there. vLLM opens its own.


@dataclass(frozen=True)
class Remains:
    """What is known of a process that has died."""

    last_words: tuple[str, ...] = ()
    out_of_memory: bool = False

    @property
    def cause(self) -> str:
        """Says how the process died, as the end of a sentence about it."""
        if self.out_of_memory:
            return "was killed for lack of memory"
        fatal = [line for line in self.last_words if line.startswith("Fatal Python error: ")]
        return f"crashed: {fatal[-1].partition(': ')[2]}" if fatal else "died"

    def quoted(self) -> str:
        """Gives its last words, to follow that sentence in a log."""
        return "".join([". Its last words:", *(f"\n  | {line}" for line in self.last_words)]) if self.last_words else ""


def prepare() -> None:
    """Sets up an actor's process. Call it first."""
    if home := os.environ.get(HOME_VARIABLE):  # compile caches live there, and users' paths may begin with ~
        os.environ["HOME"] = home
    drop_service_links()
    faulthandler.enable(2, all_threads=False)


def here() -> Place:
    import ray

    node_id, host = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
    return Place(os.getpid(), node_id, host, os.readlink("/proc/self/fd/2"), memory.oom_kills())


def examine(last_seen: Place) -> Remains:
    """Finds what a dead process has left. Call it on the node where that ran."""
    tail, path = "", Path(last_seen.stderr)
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
                tail = file.read().decode(errors="replace")
    lines = [line[:_LINE_LENGTH] for line in tail.splitlines() if line.strip() and not line.startswith(_RAY_MARKERS)]
    printable = (line if line.isprintable() else ascii(line) for line in lines[-_TAIL_LINES:])
    return Remains(tuple(printable), memory.oom_kills() > last_seen.oom_kills)
