"""The process of one of the mesh's actors: how it is set up, where it runs, and why it died."""

import contextlib
import faulthandler
import os
from dataclasses import dataclass
from pathlib import Path

from quantmesh_protos.runtime import memory
from quantmesh_protos.runtime.log_times import log_with_times
from quantmesh_protos.runtime.variables import drop_service_links

# An embedded Ray gives its processes a private home folder. This variable tells them the user's real one.
HOME_VARIABLE = "QUANTMESH_USER_HOME"

# These limit how much of a dead process's standard error is quoted in the log.
_TAIL_BYTES = 1 << 14
_TAIL_LINES = 40
_LINE_LENGTH = 300

# Ray writes lines with these prefixes to an actor's standard error, for its own log monitor.
_RAY_MARKERS = (":job_id:", ":actor_name:", ":task_name:", ":task_attempt_", ":info_message:")
_FATAL_ERROR_PREFIX = "Fatal Python error: "


@dataclass(frozen=True)
class ProcessInfo:
    """Identifies an actor's process, with what is needed to find out later why it died."""

    pid: int
    node_id: str
    host: str
    # Ray sends the process's standard error to this file.
    stderr: str
    # The kernel has killed this many processes on the node for lack of memory.
    oom_kills: int


@dataclass(frozen=True)
class WorkerSlot:
    """Where a worker runs: its node, and any GPUs by Ray's ids. A node's only GPU is not named."""

    node_id: str
    gpus: tuple[str, ...] = ()
    # These are the GPUs of all the workers that its replica has on the node.
    visible_gpus: tuple[str, ...] = ()
    # This is true if the native engine runs on a GPU there. vLLM opens its GPUs itself.
    opens_card: bool = False


@dataclass(frozen=True)
class CrashReport:
    """What is known of a process that has died."""

    stderr_tail: tuple[str, ...] = ()
    out_of_memory: bool = False

    @property
    def cause(self) -> str:
        """Says how the process died, as the end of a sentence about it."""
        if self.out_of_memory:
            return "was killed for lack of memory"
        for line in reversed(self.stderr_tail):
            if line.startswith(_FATAL_ERROR_PREFIX):
                return f"crashed: {line.removeprefix(_FATAL_ERROR_PREFIX)}"
        return "died"

    def quote_stderr(self) -> str:
        """Formats the end of its standard error, to follow that sentence in a log."""
        if not self.stderr_tail:
            return ""
        return ". Its last words:" + "".join(f"\n  | {line}" for line in self.stderr_tail)


def prepare() -> None:
    """Sets up an actor's process. Call it first."""
    log_with_times()
    # Compile caches live in the user's home folder, and users' paths may begin with ~.
    if home := os.environ.get(HOME_VARIABLE):
        os.environ["HOME"] = home
    drop_service_links()
    faulthandler.enable(2, all_threads=False)


def current() -> ProcessInfo:
    """Describes this process, which must have joined Ray."""
    import ray

    return ProcessInfo(
        pid=os.getpid(),
        node_id=ray.get_runtime_context().get_node_id(),
        host=ray.util.get_node_ip_address(),
        stderr=os.readlink("/proc/self/fd/2"),
        oom_kills=memory.oom_kills(),
    )


def read_crash_report(last_seen: ProcessInfo) -> CrashReport:
    """Finds out why a process died. Call it on the node where that process ran."""
    lines = []
    for line in _read_tail(Path(last_seen.stderr)).splitlines():
        if line.strip() and not line.startswith(_RAY_MARKERS):
            shortened = line[:_LINE_LENGTH]
            lines.append(shortened if shortened.isprintable() else ascii(shortened))
    return CrashReport(tuple(lines[-_TAIL_LINES:]), out_of_memory=memory.oom_kills() > last_seen.oom_kills)


def _read_tail(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
                return file.read().decode(errors="replace")
    return ""
