"""Shows a load's progress on standard error: bars on a terminal, and a line for each quarter elsewhere."""

from typing import Self

from rich import progress
from rich.console import Console

_TITLES = {"download": "Downloading", "convert": "Converting"}
_LEAST_BYTES = 1e6  # that are worth a line


class LoadProgress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
        self._bars = progress.Progress("{task.description}", *columns, console=self._console)
        self._tasks: dict[str, progress.TaskID] = {}
        self._last_line: tuple[str, int] | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not stage:  # a heartbeat
            return
        title = _TITLES[stage]
        if self._console.is_terminal:
            if title not in self._tasks:
                self._bars.start()
                self._tasks[title] = self._bars.add_task(title, total=total)
            self._bars.update(self._tasks[title], completed=done, total=total)
            return
        # A download's total grows as its files begin, so it can be complete more than once.
        line = (title, 4 * done // total if done < total else total)
        if total >= _LEAST_BYTES and line != self._last_line:
            self._last_line = line
            self._console.print(f"{title}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tasks:
            self._bars.stop()
