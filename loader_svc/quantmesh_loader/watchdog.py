"""Tells a load's process that hangs from one that is only slow.

A load hangs if it is stopped for 10 s, idle for 60 s, or without progress for 10 minutes. A wait that the Hub asks for
is reported as progress, and so is a wait behind another load that is working. Reading from a disk and writing to one
count as progress too, so a slow disk ends no load.
"""

import contextlib
import time

import psutil

_STOPPED_SECONDS = 10

# An idle process neither computes nor waits for a disk.
_IDLE_SECONDS = 60

# A busy process does one of those, but has no progress to report.
_BUSY_SECONDS = 600

# A longer gap between two checks means that the watcher itself stood still, as it does under Ctrl-Z.
_LONGEST_GAP_SECONDS = 2


class Watchdog:
    """Follows one load's process. Call `check` about once a second."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._last_check = time.monotonic()
        self._cpu_seconds = 0.0
        self._disk_bytes = 0
        self._seconds_without_progress = 0.0
        self._seconds_idle = 0.0

    def note_progress(self) -> None:
        self._seconds_without_progress = 0.0
        self._seconds_idle = 0.0

    def check(self) -> str | None:
        """Says how the process hangs, if it does."""
        now = time.monotonic()
        elapsed = min(now - self._last_check, _LONGEST_GAP_SECONDS)
        self._last_check = now
        self._seconds_without_progress += elapsed
        self._seconds_idle += elapsed
        try:
            status = self._process.status()
            times = self._process.cpu_times()
        except psutil.NoSuchProcess:
            return None
        # Some kernels do not count I/O.
        with contextlib.suppress(AttributeError, psutil.Error):
            counters = self._process.io_counters()
            if counters.read_bytes + counters.write_bytes > self._disk_bytes:
                self._disk_bytes = counters.read_bytes + counters.write_bytes
                self.note_progress()
        cpu_seconds = times.user + times.system
        if cpu_seconds > self._cpu_seconds or status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
            self._cpu_seconds = cpu_seconds
            self._seconds_idle = 0.0

        is_stopped = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        if is_stopped and self._seconds_idle > _STOPPED_SECONDS:
            return f"was frozen for {_STOPPED_SECONDS} s"
        if self._seconds_idle > _IDLE_SECONDS or self._seconds_without_progress > _BUSY_SECONDS:
            return f"made no progress for {self._seconds_without_progress:.0f} s"
        return None
