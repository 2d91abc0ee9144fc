"""Puts each tool result beside its own call.

Clients match them by id, and may send results in any order or after other messages. Most templates show no ids, so
the model can only go by position.
"""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantmesh_gateway.text.conversation import Json

NO_RESULT = "(no result)"


@dataclass
class _Call:
    """A call, with the id that the client gave it. Its `fields` may have another, to make it unique."""

    fields: Json
    given_id: str | None
    result: Json | None = None


def match_results(messages: Sequence[Json]) -> list[Json]:
    """Gives copies of the messages, in which a message's calls are followed by their results, in the same order.

    Each call gets an id that no other has, and its result gets that id and the function's name. A result whose call is
    not in the history stays where it is, without an id.
    """
    matcher = _Matcher()
    turns: list[tuple[Json, list[_Call]]] = []
    for message in messages:
        if message["role"] != "tool":
            turns.append((message, matcher.add_calls(message.get("tool_calls", []))))
        elif not (call := matcher.find(message)):
            turns.append(({key: value for key, value in message.items() if key != "tool_call_id"}, []))
        elif call.result:
            call.result["content"] += f"\n{message['content']}"
        else:
            call.result = dict(message)
    return [matched for message, calls in turns for matched in _with_results(message, calls)]


def short_id(seed: str) -> str:
    """Gives an id of the form that Mistral's templates demand. It is the same on every turn, for the prefix cache."""
    return hashlib.sha256(ascii(seed).encode()).hexdigest()[:9]


class _Matcher:
    """Finds the call of each result, while a history is read from its start."""

    def __init__(self) -> None:
        self._call_count = 0
        # Some clients use an id again, so these lists hold only the calls of the latest message that has it.
        self._by_id: dict[str, deque[_Call]] = {}
        # These hold the calls of the latest message that has any.
        self._by_name: dict[str, deque[_Call]] = {}
        self._in_order: deque[_Call] = deque()
        self._without_id: deque[_Call] = deque()

    def add_calls(self, given: list[Json]) -> list[_Call]:
        calls = []
        by_id: dict[str, deque[_Call]] = {}
        by_name: dict[str, deque[_Call]] = {}
        for fields in given:
            self._call_count += 1
            given_id = str(fields["id"]) if "id" in fields else None
            if given_id is None or given_id in by_id or given_id in self._by_id:
                fields = fields | {"id": short_id(f"call {self._call_count}")}
            call = _Call(fields, given_id)
            calls.append(call)
            by_name.setdefault(fields["function"]["name"], deque()).append(call)
            if given_id is not None:
                by_id.setdefault(given_id, deque()).append(call)
        if calls:
            self._by_id |= by_id
            self._by_name = by_name
            self._in_order = deque(calls)
            self._without_id = deque(call for call in calls if call.given_id is None)
        return calls

    def find(self, result: Json) -> _Call | None:
        """Finds a result's call by its id. Where one side has none, the function's name decides, or else the order."""
        given_id = str(result.get("tool_call_id") or "")
        if given_id in self._by_id:
            same_id = self._by_id[given_id]
            while len(same_id) > 1 and same_id[0].result:
                same_id.popleft()
            return same_id[0]
        named = _first_unanswered(self._by_name.get(str(result.get("name")), deque()))
        if named and not (given_id and named.given_id):
            return named
        return _first_unanswered(self._without_id if given_id else self._in_order)


def _first_unanswered(calls: deque[_Call]) -> _Call | None:
    while calls and calls[0].result:
        calls.popleft()
    return calls[0] if calls else None


def _with_results(message: Json, calls: list[_Call]) -> Iterator[Json]:
    yield message | ({"tool_calls": [call.fields for call in calls]} if calls else {})
    answered_count = max((index + 1 for index, call in enumerate(calls) if call.result), default=0)
    for call in calls[:answered_count]:
        # A gap would make the next result look like this call's.
        result = call.result or {"role": "tool", "content": NO_RESULT}
        yield result | {"tool_call_id": call.fields["id"], "name": call.fields["function"]["name"]}
