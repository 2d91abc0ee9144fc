"""The format of a service's log, in which every line begins with its time."""

import logging
from datetime import datetime


class _TimedLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        return "\n".join(f"{time} {line}" for line in super().format(record).splitlines())


def log_with_times() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_TimedLines())
    logging.basicConfig(handlers=[handler], force=True)
