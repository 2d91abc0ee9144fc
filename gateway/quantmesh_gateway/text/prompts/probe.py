"""Finds out how a chat template treats tools and thoughts, by rendering small chats through it."""

import itertools
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import regex

from quantmesh_gateway.text.conversation import Json, ToolUse
from quantmesh_gateway.text.replies.branches import Schema
from quantmesh_gateway.text.replies.formats import CALL_FORMATS, HERMES, THOUGHT_FORMATS, CallFormat, ThoughtFormat
from quantmesh_gateway.text.replies.parser import ReplyParser
from quantmesh_gateway.text.replies.patterns import Speller, choices, escape, joined
from quantmesh_gateway.text.replies.shape import ReplyShape

Format = TypeVar("Format", CallFormat, ThoughtFormat)
# Takes the messages and further variables. Gives the text, or "" if the template refuses.
Render = Callable[[list[Json], Json], str]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_SWITCHES = ("enable_thinking", "thinking")
_QUESTION, _THOUGHT, _ANSWER, _RESULT, _RULE = (
    f"probe{word}" for word in ("question", "thought", "answer", "result", "rule")
)
_USER: Json = {"role": "user", "content": _QUESTION}
_SYSTEM: Json = {"role": "system", "content": _RULE}
_CALLS = {"probe_one": {"text": "a b", "count": 7}, "probe_two": {"text": "c"}}
_PROPERTIES = {key: {"type": kind, "description": key} for key, kind in (("text", "string"), ("count", "integer"))}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_SIGNATURE = Schema(_SCHEMA, lenient=True).signature(nested=False)
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe", "parameters": _SCHEMA}} for name in _CALLS
]
_PLAIN = Speller({})


@dataclass(frozen=True)
class PastCalls:
    """How a template takes the calls in a history."""

    as_text: bool = False  # their arguments, and not as a mapping
    null_content: bool = False  # it writes them only where the content is null
    singly: bool = False  # one in a message


@dataclass(frozen=True)
class Traits:
    """The defaults are those of a template that is given everything as it is."""

    calls: CallFormat | None = None  # None: the format is unknown, or is not to be parsed
    thoughts: ThoughtFormat | None = None
    tools: Literal["variable", "system key", "unknown"] = "variable"  # where it takes them
    needs_descriptions: bool = False
    past_calls: PastCalls | None = PastCalls()  # None: it writes none
    shows_results: bool = True
    system: Literal["anywhere", "first", "nowhere"] = "anywhere"
    thought_key: str = THOUGHT_KEYS[0]  # or "content", where a thought is one of its parts
    needs_thought: bool = False  # in each of the assistant's messages, even if it is empty
    thought_beside_text: bool = True  # in a message with calls
    switches: tuple[str, ...] = ()  # variables that turn thinking on and off
    efforts: tuple[str, ...] = EFFORTS  # that it accepts


def probe(render: Render, source: str, tokens: Collection[str], call_parser: str, thought_parser: str) -> Traits:
    """`tokens` are the vocabulary's added ones. A parser is "auto", "none" or a format's name."""
    found = _Probe(render)
    if not found.prompt():  # some templates are only for chats with tools
        found = _Probe(lambda messages, variables: render(messages, {"tools": _TOOLS} | variables))
    if not found.prompt():
        return Traits(_named(CALL_FORMATS, call_parser, None), _named(THOUGHT_FORMATS, thought_parser, None))
    found.needs_thought = not found.after_question({"role": "assistant", "content": _ANSWER})
    thoughts = found.thought_format(_candidates(THOUGHT_FORMATS, thought_parser), source, tokens)
    thoughts = _named(THOUGHT_FORMATS, thought_parser, thoughts)
    tools = found.place_of_tools()
    calls, past_calls = found.call_format(_candidates(CALL_FORMATS, call_parser), thoughts)
    if not calls and tools == "unknown":  # the prompt then teaches the model a format
        calls = HERMES if call_parser == "auto" else None
        past_calls = None
    elif not calls and not past_calls:
        said = "\n".join([render([_USER], {"tools": _TOOLS, "add_generation_prompt": True}), *tokens])
        fits = (
            row for row in _candidates(CALL_FORMATS, call_parser) if row.signs and all(s in said for s in row.signs)
        )
        calls = next(fits, None)
    return Traits(
        calls=None if call_parser == "none" else _named(CALL_FORMATS, call_parser, calls),
        thoughts=thoughts if thought_parser != "none" or (thoughts and thoughts.answer_opening) else None,
        tools=tools,
        needs_descriptions=not render([_USER], {"tools": [{"type": "function", "function": {"name": "probe_one"}}]}),
        past_calls=past_calls,
        shows_results=bool(past_calls or tools != "unknown") and found.shows_results(past_calls),
        system=found.place_of_system(),
        needs_thought=found.needs_thought,
        thought_key=found.thought_key(past_calls),
        thought_beside_text=not past_calls or bool(found.after_calls(past_calls, content=_ANSWER, thinking=_THOUGHT)),
        switches=tuple(name for name in _SWITCHES if found.prompt(**{name: True}) != found.prompt(**{name: False})),
        efforts=thoughts.efforts if thoughts and thoughts.efforts else found.efforts(source),
    )


def _candidates(rows: Sequence[Format], parser: str) -> list[Format]:
    return [row for row in rows if parser in ("auto", "none") or parser in row.names]


def _named(rows: Sequence[Format], parser: str, found: Format | None) -> Format | None:
    """A format that the user named holds even if the template shows no sign of it."""
    return found or next((row for row in rows if parser in row.names), None)


class _Probe:
    def __init__(self, render: Render) -> None:
        self.needs_thought = False
        self._template = render

    def _render(self, messages: list[Json], variables: Json) -> str:
        empty = {THOUGHT_KEYS[0]: ""} if self.needs_thought else {}
        return self._template([empty | each if each["role"] == "assistant" else each for each in messages], variables)

    def prompt(self, **variables: Any) -> str:
        return self._render([_USER], {"add_generation_prompt": True, **variables})

    def after_question(self, *messages: Json) -> str:
        return self._render([_USER, *messages], {"tools": _TOOLS}).rpartition(_QUESTION)[2]

    def after_calls(self, way: PastCalls, *later: Json, **fields: Any) -> str:
        functions = [
            {"name": name, "arguments": json.dumps(given) if way.as_text else given} for name, given in _CALLS.items()
        ]
        calls = [{"id": f"probe000{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
        message = {"role": "assistant", "content": None if way.null_content else "", **fields}
        return self.after_question(message | {"tool_calls": calls[:1] if way.singly or later else calls}, *later)

    def thought_format(self, rows: list[ThoughtFormat], source: str, tokens: Collection[str]) -> ThoughtFormat | None:
        answered = self.after_question({"role": "assistant", "content": _ANSWER})
        said = "\n".join([source, answered, self.prompt(), self.prompt(enable_thinking=False)])
        for row in rows:
            if row.answer_opening:
                if regex.search(_PLAIN.regex(row.answer_opening) + _ANSWER, answered):
                    return row
            elif row.closing in said or row.opening in self.prompt() or {row.opening, row.closing} <= set(tokens):
                return row
        return None

    def place_of_tools(self) -> Literal["variable", "system key", "unknown"]:
        if "probe_one" in self.prompt(tools=_TOOLS):
            return "variable"
        keyed = self._render([_SYSTEM | {"tools": json.dumps(_TOOLS)}, _USER], {})
        return "system key" if "probe_one" in keyed else "unknown"

    def call_format(
        self, rows: list[CallFormat], thoughts: ThoughtFormat | None
    ) -> tuple[CallFormat | None, PastCalls | None]:
        """Finds a way to pass calls, and the format in which the template's text for them parses back the same."""
        answered = _untagged(self.after_question({"role": "assistant", "content": _ANSWER}), thoughts)
        first_way = None
        for singly, null_content, as_text in itertools.product((False, True), repeat=3):
            way = PastCalls(as_text, null_content, singly)
            wanted = dict(itertools.islice(_CALLS.items(), 1 if singly else None))
            text = self.after_calls(way)
            if not all(name in text for name in wanted):
                continue
            first_way = first_way or way
            for row in rows:
                start = _find_calls(row, text, wanted)
                # Before the calls, there may be nothing that the model would not write before an answer too.
                if start is not None and answered.startswith(_untagged(text[:start], thoughts)):
                    return row, way
        return None, first_way

    def shows_results(self, way: PastCalls | None) -> bool:
        result = {"role": "tool", "tool_call_id": "probe0000", "content": _RESULT}
        if way:
            return _RESULT in self.after_calls(way, result)
        return _RESULT in self.after_question({"role": "assistant", "content": _ANSWER}, result)

    def place_of_system(self) -> Literal["anywhere", "first", "nowhere"]:
        if _RULE not in self._render([_SYSTEM, _USER], {}):
            return "nowhere"
        late = self._render([_SYSTEM, _USER, {"role": "assistant", "content": _ANSWER}, _SYSTEM, _USER], {})
        return "anywhere" if late.count(_RULE) > 1 else "first"

    def thought_key(self, way: PastCalls | None) -> str:
        for key in THOUGHT_KEYS:
            plain = self.after_question({"role": "assistant", "content": _ANSWER, key: _THOUGHT})
            if _THOUGHT in plain or (way and _THOUGHT in self.after_calls(way, **{key: _THOUGHT})):
                return key
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]
        text = self.after_question({"role": "assistant", "content": parts})
        return "content" if _THOUGHT in text and "thinking" not in text else THOUGHT_KEYS[0]

    def efforts(self, source: str) -> tuple[str, ...]:
        if "reasoning_effort" not in source:
            return EFFORTS
        return tuple(effort for effort in EFFORTS if self.prompt(reasoning_effort=effort))


def _find_calls(row: CallFormat, text: str, wanted: Json) -> int | None:
    """Finds where a text has exactly these calls in a format."""
    marker = escape(row.marker)
    head = _PLAIN.regex(joined(row.opening, row.head), name="probe_one")
    if not (found := regex.search(f"(?:{marker}){'?' if row.marker_optional else ''}{head}", text)):
        return None
    parser = ReplyParser(
        ReplyShape(calls=row, tools=ToolUse(dict.fromkeys(_CALLS, _SCHEMA))), dict.fromkeys(_CALLS, _SIGNATURE)
    )
    calls = parser.push(text[found.start() :], ended=True).calls
    try:
        same = {call.name: json.loads(call.arguments) for call in calls} == wanted
    except ValueError:
        return None
    return found.start() if same and parser.calls_closed else None


def _untagged(text: str, form: ThoughtFormat | None) -> str:
    """Takes whitespace out of a text, and the tags of thoughts and channels."""
    tags = (form.opening, form.closing, form.answer_opening, form.answer_closing, form.joint) if form else ()
    return regex.sub(
        "|".join([*(_PLAIN.regex(each) for tag in tags for each in choices(tag) if each), r"\s"]), "", text
    )
