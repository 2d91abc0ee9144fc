"""Shows a load's progress on standard error: bars on a terminal, and a line for each part elsewhere."""

import time
from typing import Self

from rich import progress
from rich.console import Console

from quantmesh_loader.progress import HUB_WAIT

_TITLES = {"download": "Downloading", "convert": "Converting", "calibrate": "Calibrating", "plan": "Planning"}
_IN_BYTES = ("download", "convert")
_LEAST_BYTES = 1e6  # that are worth a line
_ESTIMATE_SECONDS = 600  # over which a bar averages its speed


class LoadProgress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        columns = (progress.BarColumn(), "{task.fields[amount]}", progress.TimeRemainingColumn())
        self._bars = progress.Progress(
            "{task.description}", *columns, console=self._console, speed_estimate_period=_ESTIMATE_SECONDS
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._starts: dict[str, tuple[float, int]] = {}  # when each stage was first heard of, and how far it was
        self._last_line: tuple[str, int] | None = None
        self._waited: int | None = None  # of the latest wait for the Hub

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not stage:  # a heartbeat
            return
        if stage == HUB_WAIT:
            self._show_wait(done, total)
            return
        title, in_bytes = _TITLES[stage], stage in _IN_BYTES
        amount = f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB" if in_bytes else f"{done / total:.0%}"
        if self._console.is_terminal:
            if title not in self._tasks:
                self._bars.start()
                self._tasks[title] = self._bars.add_task(title, total=total, amount=amount)
            self._bars.update(self._tasks[title], completed=done, total=total, amount=amount)
            return
        # A download's total grows as its files begin, so it can be complete more than once.
        line = (title, (10 if stage == "calibrate" else 4) * done // total if done < total else total)
        began, first = self._starts.setdefault(stage, (time.monotonic(), done))
        if (total >= _LEAST_BYTES or not in_bytes) and line != self._last_line:
            self._last_line = line
            if not in_bytes and first < done < total:
                amount += f", about {(time.monotonic() - began) * (total - done) / (done - first) / 60:.1f} min left"
            self._console.print(f"{title}: {amount}")

    def _show_wait(self, waited: int, seconds: int) -> None:
        """Prints one line for each wait. Its first report may have been dropped."""
        if waited < seconds and (self._waited is None or waited <= self._waited):
            self._console.print(f"Waiting for {seconds - waited} s, as the Hub asks")
        self._waited = waited

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tasks:
            self._bars.stop()
