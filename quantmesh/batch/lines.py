"""Reads a file in OpenAI's batch format, one line at a time."""

import hashlib
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantmesh_protos import limits
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.request_json import parse_json

ID_PREFIX = "batch_req_"
_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    *(f"{version}/{route}" for route in ("rerank", "score") for version in ("/v1", "")),
    "/v2/rerank",
)
_KEYS = ("custom_id", "method", "url", "body")
# These fields make up a prompt, and are in the order in which a template writes them.
_PROMPT_FIELDS = ("model", "cache_salt", "tools", "instructions", "messages", "prompt", "input")
_SORT_BLOCK_BYTES = 64


@dataclass(frozen=True)
class Line:
    """A request, or the reason why a line is none."""

    number: int
    # This names the line's place and content, so a result shows which line it belongs to.
    id: str
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str = ""
    # Prompts with a common beginning have keys with a common beginning.
    sort_key: bytes = b""


def read_lines(path: Path, priority: int) -> Iterator[Line]:
    """Yields each line that is not blank. A request without a priority of its own gets this one."""
    with path.open("rb") as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")
        for number, line in enumerate(iter(lambda: _read_line(text), ""), start=1):
            # Files that were joined may each have had a byte order mark.
            if content := line.lstrip("\N{BYTE ORDER MARK}").strip():
                yield _parse(number, content.encode(errors="surrogateescape"), priority)


def _read_line(text: io.TextIOWrapper) -> str:
    """Reads a line. Of one that is too long, it keeps just enough to have it refused."""
    line = text.readline(limits.BODY_BYTES + 2)
    rest = line
    while rest and not rest.endswith("\n"):
        rest = text.readline(limits.BODY_BYTES)
    return line


def _parse(number: int, content: bytes, priority: int) -> Line:
    line_id = f"{ID_PREFIX}{number}_{hashlib.sha256(content).hexdigest()[:16]}"
    custom_id = None
    try:
        if len(content) > limits.BODY_BYTES:
            raise InvalidArgumentError(f"a line may have {limits.BODY_BYTES:,} bytes at most")
        request = parse_json("the line", content)
        if not isinstance(request, dict):
            raise InvalidArgumentError("a line should be one JSON object, with custom_id, method, url and body")
        if not isinstance(request.get("custom_id"), str):
            raise invalid("custom_id", "give a string")
        custom_id = request["custom_id"]
        body = _checked_body(request)
    except InvalidArgumentError as error:
        return Line(number, line_id, custom_id, problem=str(error))
    if body.get("priority") is None:
        body["priority"] = priority
    return Line(number, line_id, custom_id, request["url"], _encode(body), sort_key=_sort_key(body))


def _checked_body(request: dict[str, Any]) -> dict[str, Any]:
    for key in request.keys() - _KEYS:
        raise invalid(f"{key:.40}", f"a line has only {', '.join(_KEYS)}; a request's fields go in its body")
    if request.get("method", "POST") != "POST":
        raise invalid("method", "give POST")
    if request.get("url") not in _ROUTES:
        raise invalid("url", f"give one of {', '.join(_ROUTES)}")
    body = request.get("body")
    if not isinstance(body, dict):
        raise invalid("body", "give an object")
    if body.get("stream"):
        raise invalid("stream", "a batch has whole replies; leave it out")
    return body


def _sort_key(body: dict[str, Any]) -> bytes:
    prompt = _encode([body.get(name) for name in _PROMPT_FIELDS])
    blocks = (prompt[start : start + _SORT_BLOCK_BYTES] for start in range(0, len(prompt), _SORT_BLOCK_BYTES))
    return b"".join(zlib.crc32(block).to_bytes(4) for block in blocks)


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
