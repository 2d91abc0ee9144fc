"""Fits a conversation to what its chat template takes, so that nothing in it is refused or left out.

Each result goes beside its call, the roles into an order that the template takes, and each schema into what it can
show. A template that knows nothing of tools gets their descriptions, calls and results as text.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.prompts import turns
from quantmesh_gateway.text.prompts.call_text import CallTexts
from quantmesh_gateway.text.prompts.shown_schemas import SchemaView, without_grammars
from quantmesh_gateway.text.prompts.tool_results import match_results, short_id
from quantmesh_gateway.text.prompts.traits import EFFORTS, THOUGHT_KEYS, Render, SystemPlace, TemplateTraits
from quantmesh_gateway.text.prompts.turns import MOVED_TO_USER, TurnRules
from quantmesh_gateway.text.replies.known_formats import HERMES
from quantmesh_gateway.text.replies.writer import to_json, write_calls

# This module adds these tags to the text, for templates that cannot show tools or results.
ADDED_TAGS = ("<tools>", "</tools>", "<tool_response>", "</tool_response>")
_EXAMPLE_CALL = {"name": "the function", "arguments": {"an argument": "its value"}}
_FUNCTION_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_PROBE_FUNCTION: Json = {"name": "probe_one", **_FUNCTION_DEFAULTS}

# This takes the template's `messages` and `tools`, and gives the prompt.
RunTemplate = Callable[[list[Json], list[Json]], str]


class HistoryFitter:
    """Fits conversations to one template. It finds out what more it must know by rendering small chats."""

    def __init__(self, render_probe: Render, source: str, traits: TemplateTraits) -> None:
        self._render_probe = render_probe
        self._source = source
        self._traits = traits
        self._turn_rules = functools.cache(self._probe_turns)
        self._schema_view = SchemaView(self._probe_parameters, turns.quoted_words(source))

    def render(
        self, messages: Sequence[Json], functions: Mapping[str, Json], run: RunTemplate
    ) -> tuple[str, list[Json]]:
        """Gives the prompt, and the messages that the template got."""
        shown = [without_grammars(function) for function in functions.values()]
        if self._traits.tools_place == "variable":
            shown = [self._schema_view.fit(function) for function in shown]
        return self._fit_and_run(messages, shown, self._turn_rules(bool(shown)), run)

    def _fit_and_run(
        self, messages: Sequence[Json], functions: list[Json], rules: TurnRules, run: RunTemplate
    ) -> tuple[str, list[Json]]:
        call_texts = CallTexts(rules.call_lead)
        fitted = _fit_messages(messages, self._traits, rules, call_texts)
        fitted, tools = _place_tools(fitted, functions, self._traits)
        prompt = call_texts.put_back(run(fitted, tools))
        if prompt is None:
            # The texts could not be put before their calls, so they get messages of their own.
            return self._fit_and_run(messages, functions, dataclasses.replace(rules, call_lead=""), run)
        return prompt, fitted

    def _probe_turns(self, with_tools: bool) -> TurnRules:
        functions = [_PROBE_FUNCTION] if with_tools else []
        return turns.probe_turns(lambda messages: self._probe(messages, functions), self._source)

    def _probe_parameters(self, parameters: Json) -> str:
        return self._probe([{"role": "user", "content": "probe"}], [_PROBE_FUNCTION | {"parameters": parameters}])

    def _probe(self, messages: list[Json], functions: list[Json]) -> str:
        def run(fitted: list[Json], tools: list[Json]) -> str:
            return self._render_probe(fitted, {"tools": tools or None, "add_generation_prompt": True})

        prompt, _ = self._fit_and_run(messages, functions, TurnRules(), run)
        return prompt


def effort_variables(effort: str | None, traits: TemplateTraits) -> Json:
    """Sets the template's thinking switches, and gives it the nearest effort that it accepts."""
    if not effort:
        return {}
    switches = dict.fromkeys(traits.switches, effort != "none")
    if effort in EFFORTS and traits.efforts:
        wanted = EFFORTS.index(effort)
        # Of two that are equally near, the higher is taken.
        effort = min(reversed(traits.efforts), key=lambda accepted: abs(EFFORTS.index(accepted) - wanted))
    return {**switches, "reasoning_effort": effort}


def _fit_messages(
    messages: Sequence[Json], traits: TemplateTraits, rules: TurnRules, call_texts: CallTexts
) -> list[Json]:
    """Gives copies of the messages, as the template takes them."""
    turns.check_roles(messages, rules)
    fitted = match_results(messages)
    if messages[-1]["role"] == "tool" and fitted[-1]["role"] == "assistant":
        # A late result has gone back to its call. The reply must not look like the rest of a later message.
        fitted.append({"role": "user", "content": ""})
    if traits.call_format and traits.call_format.short_ids:
        fitted = [_with_short_ids(message) for message in fitted]
    if traits.call_style and traits.call_style.one_per_message:
        fitted = list(_one_call_per_message(fitted))
    for message in fitted:
        _fit_calls(message, traits)
        _fit_result(message, traits)

    drops_system = rules.system_needs_last_user and fitted[-1]["role"] != "user"
    fitted = _fit_system(fitted, "nowhere" if drops_system else traits.system_place)
    fitted = turns.fit_turns(fitted, rules)
    for message in fitted:
        call_texts.take_out(message)
        if "tool_calls" in message and traits.call_style and traits.call_style.null_content:
            message["content"] = None
        _fit_thought(message, traits)
    return fitted


def _place_tools(messages: list[Json], functions: list[Json], traits: TemplateTraits) -> tuple[list[Json], list[Json]]:
    """Puts the functions where the template takes them, and gives its `messages` and `tools`."""
    if traits.needs_descriptions:
        functions = [_with_defaults(function) for function in functions]
    if not functions or traits.tools_place == "variable":
        return messages, [{"type": "function", "function": function} for function in functions]
    if traits.tools_place == "system key":
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        messages[0]["tools"] = to_json(functions)
    else:
        _describe_tools(messages[0], functions, traits)
    return messages, []


def _with_defaults(function: Json) -> Json:
    return function | {key: value for key, value in _FUNCTION_DEFAULTS.items() if key not in function}


def _describe_tools(first_message: Json, functions: list[Json], traits: TemplateTraits) -> None:
    """Describes the tools in the first message, for a template that knows nothing of them."""
    listed = "\n".join(map(to_json, functions))
    example = write_calls(traits.call_format or HERMES, [_EXAMPLE_CALL])
    guide = f"You can call these functions:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"
    text = first_message["content"] or ""
    first_message["content"] = f"{text}\n\n{guide}" if first_message["role"] == "system" else f"{guide}\n\n{text}"


def _with_short_ids(message: Json) -> Json:
    """Gives tool calls ids that the template accepts. A history may have been made with another model."""

    def shortened(fields: Json, key: str) -> Json:
        if key not in fields or re.fullmatch(r"[a-zA-Z0-9]{9}", str(fields[key])):
            return fields
        return fields | {key: short_id(str(fields[key]))}

    if "tool_calls" in message:
        message = message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
    return shortened(message, "tool_call_id")


def _one_call_per_message(messages: list[Json]) -> Iterator[Json]:
    """Gives each call a message of its own, which its result follows."""
    results = {message.get("tool_call_id"): message for message in messages if message["role"] == "tool"}
    for message in messages:
        if message["role"] == "tool" and "tool_call_id" in message:
            continue
        if "tool_calls" not in message:
            yield message
        for index, call in enumerate(message.get("tool_calls", ())):
            # The first call keeps the message's text and reasoning.
            fields = message if index == 0 else {"role": "assistant", "content": ""}
            yield fields | {"tool_calls": [call]}
            if call["id"] in results:
                yield results[call["id"]]


def _fit_calls(message: Json, traits: TemplateTraits) -> None:
    if "tool_calls" not in message:
        return
    if traits.call_style is None:
        functions = [call["function"] for call in message.pop("tool_calls")]
        as_text = write_calls(traits.call_format or HERMES, functions)
        message["content"] = "\n".join(filter(None, [message["content"], as_text]))
    elif traits.call_style.arguments_as_text:
        message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]


def _with_arguments_as_text(call: Json) -> Json:
    function = call["function"]
    if isinstance(function["arguments"], str):
        return call
    return call | {"function": function | {"arguments": to_json(function["arguments"])}}


def _fit_result(message: Json, traits: TemplateTraits) -> None:
    """Makes a result the user's message if the template shows no results, or if its call is not in the history.

    A result without its call would be refused, dropped, or taken for the result of another call.
    """
    if message["role"] == "tool" and not (traits.shows_results and "tool_call_id" in message):
        message["content"] = f"<tool_response>\n{message['content']}\n</tool_response>"
        message |= {"role": "user", MOVED_TO_USER: True}


def _fit_thought(message: Json, traits: TemplateTraits) -> None:
    if message["role"] != "assistant":
        return
    thought = next((message[key] for key in THOUGHT_KEYS if message.get(key) and isinstance(message[key], str)), None)
    if traits.needs_thought:
        message.setdefault(THOUGHT_KEYS[0], "")
    if thought is None:
        return
    if "tool_calls" in message and message["content"] and not traits.thought_beside_text:
        thought = f"{thought}\n\n{message['content']}"
        message["content"] = ""
    if traits.thought_key == "content":
        text_parts = [{"type": "text", "text": message["content"]}] if message["content"] else []
        message["content"] = [{"type": "thinking", "thinking": thought}, *text_parts]
    else:
        message[traits.thought_key] = thought


def _fit_system(messages: list[Json], place: SystemPlace) -> list[Json]:
    """Joins the system messages at the start. Those that the template would refuse or drop become the user's."""
    if place == "anywhere":
        return messages
    leading = turns.count_leading_system(messages)
    if leading > 1:
        text = "\n\n".join(message["content"] for message in messages[:leading])
        messages = [messages[0] | {"content": text}, *messages[leading:]]
    for message in messages[1:] if place == "first" else messages:
        if message["role"] == "system":
            message |= {"role": "user", MOVED_TO_USER: True}
    return messages
