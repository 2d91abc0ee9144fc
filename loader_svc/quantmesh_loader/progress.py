"""How a load reports its progress to its caller."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

# A callback that is given the stage, the bytes done and the total. An empty stage is a heartbeat, which shows nothing.
Report = Callable[[str, int, int], None]

# The stage in which a load waits because the Hub has asked it to. It counts seconds.
HUB_WAIT = "hub-wait"

_POLL_SECONDS = 1


def ignore_progress(stage: str, done: int, total: int) -> None:
    """A `Report` for work that nobody follows."""


def heartbeat(report: Report) -> None:
    report("", 0, 0)


@contextlib.contextmanager
def following_writes(folder: Path, pattern: str, report: Report) -> Iterator[None]:
    """Counts writes to the matching files as progress, for a load that waits for whichever process makes them."""
    finished = threading.Event()

    def follow() -> None:
        previous_times: list[int] = []
        while not finished.wait(_POLL_SECONDS):
            # A file may be renamed between the listing and its stat.
            with contextlib.suppress(OSError):
                times = [file.stat().st_mtime_ns for file in folder.glob(pattern)]
                if times != previous_times:
                    heartbeat(report)
                previous_times = times

    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
