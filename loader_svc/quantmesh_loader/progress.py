"""How a load tells its caller that it is getting on."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

# Told the stage, the bytes done and the bytes in all. An empty stage is a heartbeat: progress with nothing to show.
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
        before: list[int] = []
        while not finished.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):  # a file was renamed meanwhile
                now = [file.stat().st_mtime_ns for file in folder.glob(pattern)]
                if now != before:
                    heartbeat(report)
                before = now

    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
