"""Finds out how a chat template treats tools and reasoning, by rendering small chats through it.

A marker alone cannot tell the format of calls, since formats that differ share one. So the template writes some calls,
and the format that parses them back is the template's.
"""

import itertools
import json
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import regex

from quantmesh_gateway.text.conversation import Json, ToolUse
from quantmesh_gateway.text.prompts.traits import (
    EFFORTS,
    THOUGHT_KEYS,
    CallStyle,
    Render,
    SystemPlace,
    TemplateTraits,
    ToolsPlace,
)
from quantmesh_gateway.text.replies.formats import CallFormat, ReasoningFormat
from quantmesh_gateway.text.replies.function_schema import FunctionSchema
from quantmesh_gateway.text.replies.known_formats import CALL_FORMATS, HERMES, REASONING_FORMATS
from quantmesh_gateway.text.replies.parser import ReplyParser
from quantmesh_gateway.text.replies.patterns import PatternCompiler, alternatives, concatenate, escape
from quantmesh_gateway.text.replies.shape import ReplyShape

Format = TypeVar("Format", CallFormat, ReasoningFormat)

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_QUESTION = "probequestion"
_THOUGHT = "probethought"
_ANSWER = "probeanswer"
_RESULT = "proberesult"
_RULE = "proberule"
_USER: Json = {"role": "user", "content": _QUESTION}
_SYSTEM: Json = {"role": "system", "content": _RULE}
_ASSISTANT: Json = {"role": "assistant", "content": _ANSWER}
_CALLS = {"probe_one": {"text": "a b", "count": 7}, "probe_two": {"text": "c"}}
_PROPERTIES = {"text": {"type": "string", "description": "text"}, "count": {"type": "integer", "description": "count"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_SIGNATURE = FunctionSchema(_SCHEMA, lenient=True).signature(nested=False)
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe", "parameters": _SCHEMA}} for name in _CALLS
]
_WITHOUT_TOKENS = PatternCompiler({})


def probe(
    render: Render, source: str, added_tokens: Collection[str], tool_call_parser: str, reasoning_parser: str
) -> TemplateTraits:
    """Finds a template's traits. Each parser is "auto", "none" or the name of a format."""
    template = _Prober(render)
    if not template.prompt():
        # Some templates are only for chats with tools.
        template = _Prober(lambda messages, variables: render(messages, {"tools": _TOOLS} | variables))
    # A format that the user named holds even if the template shows no sign of it.
    named_calls = _named(CALL_FORMATS, tool_call_parser)
    named_reasoning = _named(REASONING_FORMATS, reasoning_parser)
    if not template.prompt():
        return TemplateTraits(named_calls, named_reasoning)

    template.needs_thought = not template.after_question(_ASSISTANT)
    candidates = _candidates(REASONING_FORMATS, reasoning_parser)
    reasoning = template.reasoning_format(candidates, source, added_tokens) or named_reasoning
    # The tags of channels must be parsed in any case, or they would be in the answer.
    parses_reasoning = reasoning_parser != "none" or (reasoning and reasoning.answer_opening)

    tools_place = template.tools_place()
    call_format, call_style = template.call_format(_candidates(CALL_FORMATS, tool_call_parser), reasoning)
    if not call_format and tools_place == "unknown":
        # The template knows nothing of tools, so the prompt will teach the model a format.
        call_format = HERMES if tool_call_parser == "auto" else None
        call_style = None
    elif not call_format and not call_style:
        call_format = _hinted_format(render, added_tokens, tool_call_parser)

    return TemplateTraits(
        call_format=None if tool_call_parser == "none" else call_format or named_calls,
        reasoning_format=reasoning if parses_reasoning else None,
        tools_place=tools_place,
        needs_descriptions=not render([_USER], {"tools": [{"type": "function", "function": {"name": "probe_one"}}]}),
        call_style=call_style,
        shows_results=bool(call_style or tools_place != "unknown") and template.shows_results(call_style),
        system_place=template.system_place(),
        needs_thought=template.needs_thought,
        thought_key=template.thought_key(call_style),
        thought_beside_text=template.takes_thought_beside_text(call_style),
        switches=template.switches(),
        efforts=reasoning.efforts if reasoning and reasoning.efforts else template.efforts(source),
    )


def _candidates(rows: Sequence[Format], parser: str) -> list[Format]:
    return [row for row in rows if parser in ("auto", "none") or parser in row.names]


def _named(rows: Sequence[Format], parser: str) -> Format | None:
    return next((row for row in rows if parser in row.names), None)


def _hinted_format(render: Render, added_tokens: Collection[str], parser: str) -> CallFormat | None:
    """Finds the format of a template that shows the tools but writes no calls."""
    prompt = render([_USER], {"tools": _TOOLS, "add_generation_prompt": True})
    evidence = "\n".join([prompt, *added_tokens])
    for row in _candidates(CALL_FORMATS, parser):
        if row.hints and all(hint in evidence for hint in row.hints):
            return row
    return None


class _Prober:
    """Renders small chats through one template. Each method's text is empty if the template refuses."""

    def __init__(self, render: Render) -> None:
        self.needs_thought = False
        self._render_as_given = render

    def _render(self, messages: list[Json], variables: Json) -> str:
        if self.needs_thought:
            empty_thought = {THOUGHT_KEYS[0]: ""}
            messages = [empty_thought | message if message["role"] == "assistant" else message for message in messages]
        return self._render_as_given(messages, variables)

    def prompt(self, **variables: Any) -> str:
        return self._render([_USER], {"add_generation_prompt": True, **variables})

    def after_question(self, *messages: Json) -> str:
        """Gives the text that the messages add after a question."""
        return self._render([_USER, *messages], {"tools": _TOOLS}).rpartition(_QUESTION)[2]

    def _after_calls(self, style: CallStyle, *later_messages: Json, **fields: Any) -> str:
        """Gives the text for a message with calls and the given fields, and for any later messages."""
        calls = []
        for index, (name, arguments) in enumerate(_CALLS.items()):
            function = {"name": name, "arguments": json.dumps(arguments) if style.arguments_as_text else arguments}
            calls.append({"id": f"probe000{index}", "type": "function", "function": function})
        if style.one_per_message or later_messages:
            calls = calls[:1]
        message = {"role": "assistant", "content": None if style.null_content else "", **fields, "tool_calls": calls}
        return self.after_question(message, *later_messages)

    def reasoning_format(
        self, rows: list[ReasoningFormat], source: str, added_tokens: Collection[str]
    ) -> ReasoningFormat | None:
        answered = self.after_question(_ASSISTANT)
        prompt = self.prompt()
        evidence = "\n".join([source, answered, prompt, self.prompt(enable_thinking=False)])
        for row in rows:
            if row.answer_opening:
                if regex.search(_WITHOUT_TOKENS.regex(row.answer_opening) + _ANSWER, answered):
                    return row
            elif row.closing in evidence or row.opening in prompt or {row.opening, row.closing} <= set(added_tokens):
                return row
        return None

    def tools_place(self) -> ToolsPlace:
        if "probe_one" in self.prompt(tools=_TOOLS):
            return "variable"
        in_system_message = self._render([_SYSTEM | {"tools": json.dumps(_TOOLS)}, _USER], {})
        return "system key" if "probe_one" in in_system_message else "unknown"

    def call_format(
        self, rows: list[CallFormat], reasoning: ReasoningFormat | None
    ) -> tuple[CallFormat | None, CallStyle | None]:
        """Finds a way to pass calls, and the format in which the template's text for them parses back the same."""
        answered = _without_tags(self.after_question(_ASSISTANT), reasoning)
        first_working_style = None
        for one_per_message, null_content, arguments_as_text in itertools.product((False, True), repeat=3):
            style = CallStyle(arguments_as_text, null_content, one_per_message)
            expected = dict(itertools.islice(_CALLS.items(), 1 if one_per_message else None))
            text = self._after_calls(style)
            if not all(name in text for name in expected):
                continue
            first_working_style = first_working_style or style
            for row in rows:
                start = _find_calls(row, text, expected)
                # Before the calls, there may be nothing that the model would not write before an answer too.
                if start is not None and answered.startswith(_without_tags(text[:start], reasoning)):
                    return row, style
        return None, first_working_style

    def shows_results(self, style: CallStyle | None) -> bool:
        result = {"role": "tool", "tool_call_id": "probe0000", "content": _RESULT}
        return _RESULT in (self._after_calls(style, result) if style else self.after_question(_ASSISTANT, result))

    def system_place(self) -> SystemPlace:
        if _RULE not in self._render([_SYSTEM, _USER], {}):
            return "nowhere"
        with_late_system = self._render([_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER], {})
        return "anywhere" if with_late_system.count(_RULE) > 1 else "first"

    def thought_key(self, style: CallStyle | None) -> str:
        for key in THOUGHT_KEYS:
            if _THOUGHT in self.after_question(_ASSISTANT | {key: _THOUGHT}):
                return key
            if style and _THOUGHT in self._after_calls(style, **{key: _THOUGHT}):
                return key
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]
        text = self.after_question({"role": "assistant", "content": parts})
        # A template that knows nothing of parts prints the whole list, with its keys.
        return "content" if _THOUGHT in text and "thinking" not in text else THOUGHT_KEYS[0]

    def takes_thought_beside_text(self, style: CallStyle | None) -> bool:
        return not style or bool(self._after_calls(style, content=_ANSWER, thinking=_THOUGHT))

    def switches(self) -> tuple[str, ...]:
        return tuple(name for name in _THINKING_SWITCHES if self.prompt(**{name: True}) != self.prompt(**{name: False}))

    def efforts(self, source: str) -> tuple[str, ...]:
        if "reasoning_effort" not in source:
            return EFFORTS
        return tuple(effort for effort in EFFORTS if self.prompt(reasoning_effort=effort))


def _find_calls(row: CallFormat, text: str, expected: Json) -> int | None:
    """Finds where a text has exactly the expected calls in a format."""
    marker = f"(?:{escape(row.marker)}){'?' if row.marker_optional else ''}"
    head = _WITHOUT_TOKENS.regex(concatenate(row.opening, row.head), name="probe_one")
    found = regex.search(marker + head, text)
    if not found:
        return None
    shape = ReplyShape(call_format=row, tools=ToolUse(dict.fromkeys(_CALLS, _SCHEMA)))
    parser = ReplyParser(shape, dict.fromkeys(_CALLS, _SIGNATURE))
    calls = parser.push(text[found.start() :], ended=True).calls
    try:
        parsed = {call.name: json.loads(call.arguments) for call in calls}
    except ValueError:
        return None
    return found.start() if parsed == expected and parser.calls_closed else None


def _without_tags(text: str, reasoning: ReasoningFormat | None) -> str:
    """Takes whitespace out of a text, and the tags of thoughts and channels."""
    tags: list[str] = []
    if reasoning:
        tags += [reasoning.opening, reasoning.closing]
        tags += [*alternatives(reasoning.answer_opening), *alternatives(reasoning.answer_closing)]
        tags.append(reasoning.channel_separator)
    patterns = [_WITHOUT_TOKENS.regex(tag) for tag in tags if tag]
    return regex.sub("|".join([*patterns, r"\s"]), "", text)
