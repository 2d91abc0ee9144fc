"""Fits a conversation to what its chat template takes, so that nothing in it is refused or left out."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence

from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.probe import EFFORTS, THOUGHT_KEYS, PastCalls, Traits
from quantmesh_gateway.text.replies.writer import to_json, write_calls
from quantmesh_protos.reply_formats import HERMES

SPELLED_TAGS = ("<tools>", "</tools>", "<tool_response>", "</tool_response>")  # what is added for some templates
_EXAMPLE = {"name": "the function", "arguments": {"an argument": "its value"}}
_NO_DESCRIPTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_MOVED = "moved"  # marks a message that was given the user's role


def fit(messages: Sequence[Json], functions: Mapping[str, Json], traits: Traits) -> tuple[list[Json], list[Json]]:
    """Gives the template's `messages` and `tools`."""
    fitted = [dict(message) for message in messages]
    if traits.calls and traits.calls.short_ids:
        fitted = list(map(_with_short_ids, fitted))
    if traits.past_calls and traits.past_calls.singly:
        fitted = list(_one_call_at_a_time(fitted))
    for message in fitted:
        _fit_calls(message, traits)
        _fit_thought(message, traits)
        if message["role"] == "tool" and not traits.shows_results:
            message |= {
                "role": "user",
                "content": f"<tool_response>\n{message['content']}\n</tool_response>",
                _MOVED: True,
            }
    fitted = _join_moved(_fit_system(fitted, traits))
    listed = [_described(each) if traits.needs_descriptions else each for each in functions.values()]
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
        return owner | {key: hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    calls = {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]} if "tool_calls" in message else {}
    return shortened(message, "tool_call_id") | calls


def _one_call_at_a_time(messages: list[Json]) -> Iterator[Json]:
    """Gives each call a message of its own, which its result follows."""
    rest = list(reversed(messages))
    while rest:
        message = rest.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        places = {str(call["id"]): at for at, call in enumerate(calls) if "id" in call}
        answers: dict[int, list[Json]] = {}
        for at, result in enumerate(results):
            answers.setdefault(places.get(str(result.get("tool_call_id")), min(at, len(calls) - 1)), []).append(result)
        for at, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if at else message) | {"tool_calls": [call]}
            yield from answers.get(at, ())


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
    if way.null_content:
        message["content"] = None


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
            message |= {"role": "user", _MOVED: True}
    return messages


def _join_moved(messages: list[Json]) -> list[Json]:
    """Joins a message that was given the user's role to the user's beside it, since some templates insist on turns."""
    joined: list[Json] = []
    follows_moved = False
    for message in messages:
        moved = bool(message.pop(_MOVED, False))
        if message["role"] == "user" and joined and joined[-1]["role"] == "user" and (moved or follows_moved):
            joined[-1]["content"] += f"\n{message['content']}"
        else:
            joined.append(message)
        follows_moved = moved
    return joined


def _add_guide(first: Json, functions: list[Json], traits: Traits) -> None:
    """Describes the tools in the first message, for a template that knows nothing of them."""
    listed, example = "\n".join(map(to_json, functions)), write_calls(traits.calls or HERMES, [_EXAMPLE])
    guide = f"You can call these functions:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"
    text = first["content"] or ""
    first["content"] = f"{text}\n\n{guide}" if first["role"] == "system" else f"{guide}\n\n{text}"
