"""Shows a load's progress on standard error: bars on a terminal, and a line for each part elsewhere."""

import time
from typing import Self

from rich import progress
from rich.console import Console

from quantmesh_loader.progress import HUB_WAIT

_TITLES = {"download": "Downloading", "convert": "Converting", "calibrate": "Calibrating", "plan": "Planning"}
_IN_BYTES = ("download", "convert")
# A smaller download or conversion is not worth a line.
_LEAST_BYTES = 1e6
# A bar averages its speed over this time.
_ESTIMATE_SECONDS = 600
# Without a terminal, a stage prints a line for each of this many parts. Calibration is slow, so it prints more.
_PARTS = 4
_CALIBRATION_PARTS = 10


class LoadProgress:
    """Takes the loader's reports when it is called. Leaving its `with` block ends the bars."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        columns = (progress.BarColumn(), "{task.fields[amount]}", progress.TimeRemainingColumn())
        self._bars = progress.Progress(
            "{task.description}", *columns, console=self._console, speed_estimate_period=_ESTIMATE_SECONDS
        )
        self._tasks: dict[str, progress.TaskID] = {}
        # For each stage, this holds the time of its first report and how much was done by then.
        self._starts: dict[str, tuple[float, int]] = {}
        self._last_line: tuple[str, int] | None = None
        # This is how many seconds of the latest wait for the Hub have passed.
        self._waited: int | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        # A report without a stage is only a heartbeat.
        if not stage:
            return
        if stage == HUB_WAIT:
            self._show_wait(done, total)
        elif self._console.is_terminal:
            self._show_bar(stage, done, total)
        else:
            self._show_line(stage, done, total)

    def _show_bar(self, stage: str, done: int, total: int) -> None:
        amount = _describe_amount(stage, done, total)
        if stage not in self._tasks:
            self._bars.start()
            self._tasks[stage] = self._bars.add_task(_TITLES[stage], total=total, amount=amount)
        self._bars.update(self._tasks[stage], completed=done, total=total, amount=amount)

    def _show_line(self, stage: str, done: int, total: int) -> None:
        began, done_at_start = self._starts.setdefault(stage, (time.monotonic(), done))
        in_bytes = stage in _IN_BYTES
        parts = _CALIBRATION_PARTS if stage == "calibrate" else _PARTS
        # A download's total grows as its files begin, so it can be complete more than once, each time with a line.
        line = (stage, parts * done // total if done < total else total)
        if line == self._last_line or (in_bytes and total < _LEAST_BYTES):
            return
        self._last_line = line
        amount = _describe_amount(stage, done, total)
        if not in_bytes and done_at_start < done < total:
            seconds_left = (time.monotonic() - began) * (total - done) / (done - done_at_start)
            amount += f", about {seconds_left / 60:.1f} min left"
        self._console.print(f"{_TITLES[stage]}: {amount}")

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


def _describe_amount(stage: str, done: int, total: int) -> str:
    if stage in _IN_BYTES:
        return f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
    return f"{done / total:.0%}"
