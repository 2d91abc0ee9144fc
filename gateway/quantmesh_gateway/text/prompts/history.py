"""Fits a conversation to what its chat template takes, so that nothing in it is refused or left out."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.prompts import turns
from quantmesh_gateway.text.prompts.call_text import CallTexts
from quantmesh_gateway.text.prompts.probe import EFFORTS, THOUGHT_KEYS, PastCalls, Render, Traits
from quantmesh_gateway.text.prompts.shown_schemas import SchemaView, without_grammars
from quantmesh_gateway.text.prompts.tool_results import match_results, short_id
from quantmesh_gateway.text.prompts.turns import MOVED, TurnRules
from quantmesh_gateway.text.replies.formats import HERMES
from quantmesh_gateway.text.replies.writer import to_json, write_calls

SPELLED_TAGS = ("<tools>", "</tools>", "<tool_response>", "</tool_response>")  # what is added for some templates
_EXAMPLE = {"name": "the function", "arguments": {"an argument": "its value"}}
_NO_DESCRIPTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_PROBE_FUNCTION: Json = {"name": "probe_one", **_NO_DESCRIPTION}

# Takes the template's `messages` and `tools`, and gives the prompt.
Run = Callable[[list[Json], list[Json]], str]


class HistoryFitter:
    """Fits conversations to one template. It finds out what more it must know by rendering small chats."""

    def __init__(self, render: Render, source: str, traits: Traits) -> None:
        self._render = render
        self._source = source
        self._traits = traits
        self._turn_rules = functools.cache(self._probe_turns)
        self._schemas = SchemaView(self._render_parameters, turns.quoted_words(source))

    def fill(self, messages: Sequence[Json], functions: Mapping[str, Json], run: Run) -> tuple[str, list[Json]]:
        """Gives the prompt, and the messages that the template got."""
        listed = [without_grammars(function) for function in functions.values()]
        if self._traits.tools == "variable":
            listed = [self._schemas.fit(function) for function in listed]
        return _fill(messages, listed, self._traits, self._turn_rules(bool(listed)), run)

    def _probe_turns(self, with_tools: bool) -> TurnRules:
        functions = [_PROBE_FUNCTION] if with_tools else []
        return turns.probe_turns(lambda messages: self._try(messages, functions), self._source)

    def _render_parameters(self, parameters: Json) -> str:
        return self._try([{"role": "user", "content": "probe"}], [_PROBE_FUNCTION | {"parameters": parameters}])

    def _try(self, messages: list[Json], functions: list[Json]) -> str:
        def run(fitted: list[Json], tools: list[Json]) -> str:
            return self._render(fitted, {"tools": tools or None, "add_generation_prompt": True})

        return _fill(messages, functions, self._traits, TurnRules(), run)[0]


def _fill(
    messages: Sequence[Json], functions: list[Json], traits: Traits, rules: TurnRules, run: Run
) -> tuple[str, list[Json]]:
    texts = CallTexts(rules.call_lead)
    fitted, tools = _fit(messages, functions, traits, rules, texts)
    prompt = texts.put_back(run(fitted, tools))
    if prompt is None:  # The texts then get messages of their own.
        return _fill(messages, functions, traits, dataclasses.replace(rules, call_lead=""), run)
    return prompt, fitted


def _fit(
    messages: Sequence[Json], functions: list[Json], traits: Traits, rules: TurnRules, texts: CallTexts
) -> tuple[list[Json], list[Json]]:
    """Gives the template's `messages` and `tools`."""
    turns.check_roles(messages, rules)
    fitted = match_results(messages)
    if messages[-1]["role"] == "tool" and fitted[-1]["role"] == "assistant":
        # A late result has gone back to its call. The reply must not look like the rest of a later message.
        fitted.append({"role": "user", "content": ""})
    if traits.calls and traits.calls.short_ids:
        fitted = list(map(_with_short_ids, fitted))
    if traits.past_calls and traits.past_calls.singly:
        fitted = list(_one_call_at_a_time(fitted))
    for message in fitted:
        _fit_calls(message, traits)
        # A result without its call would be refused, dropped, or taken for the result of another call.
        if message["role"] == "tool" and not (traits.shows_results and "tool_call_id" in message):
            message["content"] = f"<tool_response>\n{message['content']}\n</tool_response>"
            message |= {"role": "user", MOVED: True}
    if rules.system_needs_last_user and fitted[-1]["role"] != "user":
        traits = dataclasses.replace(traits, system="nowhere")
    fitted = turns.fit_turns(_fit_system(fitted, traits), rules)
    for message in fitted:
        texts.take_out(message)
        if "tool_calls" in message and traits.past_calls and traits.past_calls.null_content:
            message["content"] = None
        _fit_thought(message, traits)
    listed = [_described(each) if traits.needs_descriptions else each for each in functions]
    if not listed or traits.tools == "variable":
        return fitted, [{"type": "function", "function": each} for each in listed]
    if traits.tools == "system key":
        fitted = fitted if fitted[0]["role"] == "system" else [{"role": "system", "content": ""}, *fitted]
        fitted[0]["tools"] = to_json(listed)
    else:
        _add_guide(fitted[0], listed, traits)
    return fitted, []


def effort_variables(effort: str | None, traits: Traits) -> Json:
    """Sets the template's own switch, and gives it the nearest effort that it accepts."""
    if not effort:
        return {}
    switches = dict.fromkeys(traits.switches, effort != "none")
    if effort in EFFORTS and traits.efforts:
        wanted = EFFORTS.index(effort)
        effort = min(reversed(traits.efforts), key=lambda each: abs(EFFORTS.index(each) - wanted))
    return {**switches, "reasoning_effort": effort}


def _described(function: Json) -> Json:
    return function | {key: value for key, value in _NO_DESCRIPTION.items() if key not in function}


def _with_short_ids(message: Json) -> Json:
    """Gives tool calls ids that the template accepts. A history may have been made with another model."""

    def shortened(owner: Json, key: str) -> Json:
        if key not in owner or re.fullmatch(r"[a-zA-Z0-9]{9}", given := str(owner[key])):
            return owner
        return owner | {key: short_id(given)}

    calls = {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]} if "tool_calls" in message else {}
    return shortened(message, "tool_call_id") | calls


def _one_call_at_a_time(messages: list[Json]) -> Iterator[Json]:
    """Gives each call a message of its own, which its result follows."""
    results = {message.get("tool_call_id"): message for message in messages if message["role"] == "tool"}
    for message in messages:
        if message["role"] == "tool" and "tool_call_id" in message:
            continue
        if "tool_calls" not in message:
            yield message
        for index, call in enumerate(message.get("tool_calls", ())):
            yield ({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}
            if call["id"] in results:
                yield results[call["id"]]


def _fit_calls(message: Json, traits: Traits) -> None:
    if "tool_calls" not in message:
        return
    way: PastCalls | None = traits.past_calls
    if way is None:
        written = write_calls(traits.calls or HERMES, [call["function"] for call in message.pop("tool_calls")])
        message["content"] = "\n".join(filter(None, [message["content"], written]))
        return
    if way.as_text:
        message["tool_calls"] = [call | {"function": _with_text(call["function"])} for call in message["tool_calls"]]


def _with_text(function: Json) -> Json:
    return (
        function if isinstance(function["arguments"], str) else function | {"arguments": to_json(function["arguments"])}
    )


def _fit_thought(message: Json, traits: Traits) -> None:
    thought = next((message[key] for key in THOUGHT_KEYS if message.get(key) and isinstance(message[key], str)), None)
    if message["role"] == "assistant" and traits.needs_thought:
        message.setdefault(THOUGHT_KEYS[0], "")
    if message["role"] != "assistant" or thought is None:
        return
    if "tool_calls" in message and message["content"] and not traits.thought_beside_text:
        thought, message["content"] = f"{thought}\n\n{message['content']}", ""
    if traits.thought_key == "content":
        text = [{"type": "text", "text": message["content"]}] if message["content"] else []
        message["content"] = [{"type": "thinking", "thinking": thought}, *text]
    else:
        message[traits.thought_key] = thought


def _fit_system(messages: list[Json], traits: Traits) -> list[Json]:
    """Joins the system messages at the start. Those that the template would refuse or drop become the user's."""
    if traits.system == "anywhere":
        return messages
    leading = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if leading > 1:
        text = "\n\n".join(message["content"] for message in messages[:leading])
        messages = [messages[0] | {"content": text}, *messages[leading:]]
    for message in messages[traits.system == "first" :]:
        if message["role"] == "system":
            message |= {"role": "user", MOVED: True}
    return messages


def _add_guide(first: Json, functions: list[Json], traits: Traits) -> None:
    """Describes the tools in the first message, for a template that knows nothing of them."""
    listed, example = "\n".join(map(to_json, functions)), write_calls(traits.calls or HERMES, [_EXAMPLE])
    guide = f"You can call these functions:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"
    text = first["content"] or ""
    first["content"] = f"{text}\n\n{guide}" if first["role"] == "system" else f"{guide}\n\n{text}"
