"""Tells a load's process that hangs from one that is only slow."""

import time

import psutil

_STOPPED_SECONDS = 10
_IDLE_SECONDS = 60  # in which it neither computes nor waits for a disk
_BUSY_SECONDS = 600  # in which it does, and has no progress to report
_LONGEST_STEP_SECONDS = 2  # after a longer gap, it was the watcher that stood still, as under Ctrl-Z


class Watchdog:
    """Follows one load's process. Call `check` about once a second."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._checked = time.monotonic()
        self._cpu_seconds = 0.0
        self._without_progress = 0.0
        self._without_work = 0.0

    def note_progress(self) -> None:
        self._without_progress = self._without_work = 0.0

    def check(self) -> str | None:
        """Says how the process hangs, if it does."""
        now = time.monotonic()
        step = min(now - self._checked, _LONGEST_STEP_SECONDS)
        self._checked = now
        self._without_progress += step
        self._without_work += step
        try:
            status, times = self._process.status(), self._process.cpu_times()
        except psutil.NoSuchProcess:
            return None
        cpu_seconds = times.user + times.system
        if cpu_seconds > self._cpu_seconds or status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
            self._cpu_seconds, self._without_work = cpu_seconds, 0.0

        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) and self._without_work > _STOPPED_SECONDS:
            return f"was frozen for {_STOPPED_SECONDS} s"
        if self._without_work > _IDLE_SECONDS or self._without_progress > _BUSY_SECONDS:
            return f"made no progress for {self._without_progress:.0f} s"
        return None
