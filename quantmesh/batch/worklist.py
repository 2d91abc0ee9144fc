"""The lines that are still to be answered. They are kept in a temporary SQLite file, so memory does not grow."""

import dataclasses
import sqlite3
from collections.abc import Iterable, Iterator

from quantmesh.batch.lines import Line
from quantmesh_protos.errors import InvalidArgumentError

_SCHEMA = """
    CREATE TABLE lines (number INTEGER PRIMARY KEY, id TEXT UNIQUE, custom_id, url, body, problem, sort_key);
    CREATE INDEX by_custom_id ON lines (custom_id);
    CREATE INDEX by_prefix ON lines (sort_key);
"""


class Worklist:
    def __init__(self) -> None:
        # With an empty name, SQLite makes a private file that goes when the process does.
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)
        self.total = 0

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM lines").fetchone()[0])

    def __iter__(self) -> Iterator[Line]:
        """Yields the lines so that those with a common prefix are neighbours, and find it in the prefix cache."""
        return (Line(*row) for row in self._database.execute("SELECT * FROM lines ORDER BY sort_key, number"))

    def fill(self, lines: Iterable[Line], origin: str) -> None:
        """Takes a file's lines. A file in which none is a request is refused as a whole."""
        for line in lines:
            same_id = "SELECT number FROM lines WHERE custom_id = ? AND problem = ''"
            if not line.problem and (first := self._database.execute(same_id, [line.custom_id]).fetchone()):
                line = Line(line.number, line.id, line.custom_id, problem=f"custom_id: line {first[0]} has the same")
            self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?)", dataclasses.astuple(line))
            self.total += 1
        self._database.commit()
        if not self._database.execute("SELECT 1 FROM lines WHERE problem = ''").fetchone():
            first = self._database.execute("SELECT number, problem FROM lines ORDER BY number").fetchone()
            reason = f"; in line {first[0]}, {first[1]}" if first else ""
            raise InvalidArgumentError(f"{origin} has no request, as one JSON object on a line{reason}")

    def strike(self, line_id: str) -> bool:
        """Removes a line that has its result, and tells whether it was there."""
        return bool(self._database.execute("DELETE FROM lines WHERE id = ?", [line_id]).rowcount)

    def close(self) -> None:
        self._database.close()
