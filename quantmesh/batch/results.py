"""The output of a batch, which is also its only record of progress. A line counts once it ends in a newline."""

import fcntl
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantmesh.batch.lines import ID_PREFIX, Line
from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError

_OPENING = f'{{"id": "{ID_PREFIX}'.encode()


class ResultFile:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InvalidArgumentError(f"{path} is not a file, and a batch needs one to go on after a stop")
        self._path = path
        self._file = path.open("a+b")
        self.errors = 0
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise QuantmeshError(f"another run-batch is writing {path}") from None

    def resume(self, strike: Callable[[str], bool]) -> None:
        """Reports each earlier result's id to `strike`, and drops a last line that was cut short.

        Results that belong to other requests are never mixed with new ones, nor overwritten.
        """
        self._file.seek(0)
        whole_bytes = 0
        for number, line in enumerate(self._file, start=1):
            # After a power cut, a file may end in zeros.
            opening = line.rstrip(b"\0")[: len(_OPENING)]
            if not line.endswith(b"\n") and _OPENING.startswith(opening):
                self._file.truncate(whole_bytes)
                return
            result = _parse(line) if opening == _OPENING else None
            if not result or not strike(result["id"]):
                raise InvalidArgumentError(
                    f"line {number} of {self._path} is not a result of this input as it is now; "
                    "name another output file, or delete that one"
                )
            self.errors += bool(result.get("error"))
            whole_bytes += len(line)

    def write_refusal(self, line: Line) -> None:
        self._write(line, None, {"code": "invalid_request", "message": f"line {line.number}: {line.problem}"})

    def write_response(self, line: Line, status: int, request_id: str, body: Any) -> None:
        error = None
        if status != 200:
            given = body.get("error") or {}
            error = {"code": given.get("code") or given.get("type"), "message": given.get("message")}
        self._write(line, {"status_code": status, "request_id": request_id, "body": body}, error)

    def close(self) -> None:
        self._file.close()

    def _write(self, line: Line, response: Any, error: Any) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self.errors += bool(error)


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None
