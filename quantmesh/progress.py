"""Shows a load's progress on standard error: bars on a terminal, and a line for each quarter elsewhere."""

from typing import Self

from rich import progress
from rich.console import Console

_TITLES = {"download": "Downloading", "convert": "Converting"}


class LoadProgress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
        self._bars = progress.Progress("{task.description}", *columns, console=self._console)
        self._tasks: dict[str, progress.TaskID] = {}
        self._last_line: tuple[str, int] | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        title = _TITLES[stage]
        if self._console.is_terminal:
            if title not in self._tasks:
                self._bars.start()
                self._tasks[title] = self._bars.add_task(title, total=total)
            self._bars.update(self._tasks[title], completed=done, total=total)
        elif (line := (title, 4 * done // total)) != self._last_line:
            self._last_line = line
            self._console.print(f"{title}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tasks:
            self._bars.stop()
