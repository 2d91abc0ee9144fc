"""Reads the server-sent events of a streamed reply."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import httpx2


def json_events(response: httpx2.Response) -> Iterator[dict[str, Any]]:
    """Yields each event's JSON object as it arrives. Other events, such as OpenAI's `[DONE]`, are skipped."""
    for event in httpx2.EventSource(response):
        if event.data.lstrip().startswith("{"):
            yield json.loads(event.data)


def has_output(choice: Mapping[str, Any]) -> bool:
    """Tells whether a chunk's choice shows that the model has run. Empty ones open a stream and keep it alive."""
    delta = choice.get("delta") or {}
    has_delta = any(value for name, value in delta.items() if name != "role")
    return bool(has_delta or choice.get("text") or choice.get("finish_reason"))
