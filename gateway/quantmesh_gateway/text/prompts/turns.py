"""Finds out which orders of roles a chat template takes, and brings a history into one of them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from quantmesh_gateway.text.conversation import Json
from quantmesh_gateway.text.prompts.traits import THOUGHT_KEYS
from quantmesh_protos.errors import invalid

# This key marks a message that was given the user's role.
MOVED_TO_USER = "moved"

_STANDARD_ROLES = ("system", "user", "assistant", "tool")
_EMPTY_TEXTS = ("", " ", ".")
_TAG = re.compile(r"<|\[[A-Z_]+\]")


@dataclass(frozen=True)
class TurnRules:
    """The orders of roles that a template takes. The defaults are those of one that takes any history.

    Attributes:
        alternates: The user's messages and the assistant's answers must come in turn.
        opens_with_user: Only a system message may come before the user's first.
        needs_user: There must be a message of the user.
        system_needs_last_user: It shows the system's text only if the last message is the user's.
        text_beside_calls: It shows a message's text and calls before the results, and then goes on as without the text.
        call_lead: Where it does not, but text can precede calls in a turn, this stands before the first call's name.
        empty_answer: The least that it takes as the assistant's text.
        roles: The further roles that it may know. This is None if it shows any role.
    """

    alternates: bool = False
    opens_with_user: bool = False
    needs_user: bool = False
    system_needs_last_user: bool = False
    text_beside_calls: bool = True
    call_lead: str = ""
    empty_answer: str = ""
    roles: frozenset[str] | None = None


def probe_turns(render: Callable[[list[Json]], str], source: str) -> TurnRules:
    """Finds a template's rules. `render` fits calls and results to it, and gives "" if it refuses."""

    def shows(*kinds: str) -> bool:
        """Tells whether the text of each message is in the prompt."""
        text = render([_probe_message(kind, f"probe{index}text") for index, kind in enumerate(kinds)])
        return all(f"probe{index}text" in text for index in range(len(kinds)))

    if not shows("user", "assistant", "user"):
        return TurnRules()
    user = _probe_message("user", "probe")
    empty_answers = (text for text in _EMPTY_TEXTS if render([user, _probe_message("assistant", text), user]))
    alternates = not (shows("user", "user") and shows("user", "assistant", "assistant", "user"))
    takes_calls = shows("user", "call", "tool")
    opens_with_user = not shows("assistant", "user") or (takes_calls and not shows("call", "tool", "assistant", "user"))
    keeps_system = shows("system", "user", "assistant") or not shows("system", "user")
    text_beside_calls = _shows_text_beside_calls(render)
    return TurnRules(
        alternates=alternates,
        opens_with_user=opens_with_user,
        needs_user=not shows("system", "assistant") or not shows("system"),
        system_needs_last_user=not keeps_system,
        text_beside_calls=text_beside_calls,
        call_lead="" if text_beside_calls else _call_lead(render),
        empty_answer=next(empty_answers, ""),
        roles=None if shows("user", "assistant", "probe_role") else quoted_words(source),
    )


def _shows_text_beside_calls(render: Callable[[list[Json]], str]) -> bool:
    user, call, result = (_probe_message(kind, f"probe{kind}") for kind in ("user", "call", "tool"))
    before, _, after = render([user, call | {"content": "probebeside"}, result]).partition("probetool")
    shows_both = "probebeside" in before and "probecall" in before
    return shows_both and after == render([user, call, result]).partition("probetool")[2]


def _call_lead(render: Callable[[list[Json]], str]) -> str:
    """Finds what calls have between the place where an answer would begin and the first function's name."""
    user, call, result, answer = (_probe_message(kind, "probe") for kind in ("user", "call", "tool", "assistant"))
    leads = set()
    for *earlier, last in ([user], [user, call, result]):
        history = [*earlier, last | {"content": "probelast"}]
        answered = render([*history, answer | {"content": "probeanswer"}, user]).partition("probelast")[2]
        called = render([*history, call, result]).partition("probelast")[2]
        opening, has_answer, _ = answered.partition("probeanswer")
        call_opening, has_name, _ = called.partition("probe_one")
        if not (has_answer and has_name and call_opening.startswith(opening)):
            return ""
        leads.add(call_opening.removeprefix(opening))
    lead, *others = leads
    # Without a tag, as in Llama 3's bare JSON, a call after text would be read as more text.
    return lead if not others and _TAG.match(lead.lstrip()) else ""


def quoted_words(source: str) -> frozenset[str]:
    """Gives the words that a template may compare something with."""
    return frozenset(re.findall(r"""["'](\w+)(?=["'])""", source))


def _probe_message(kind: str, text: str) -> Json:
    """Makes a message of a role, or for the kind "call" an assistant's message that has the text as an argument."""
    if kind != "call":
        return {"role": kind, "content": text}
    call = {"type": "function", "function": {"name": "probe_one", "arguments": {"text": text}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def check_roles(messages: Sequence[Json], rules: TurnRules) -> None:
    """Refuses a role that the template does not know, since many leave such a message out."""
    for index, message in enumerate(messages):
        role = message["role"]
        # Granite's roles can have a name after a space, as in "document 1".
        if role not in _STANDARD_ROLES and rules.roles is not None and role.partition(" ")[0] not in rules.roles:
            raise invalid(
                f"messages[{index}].role",
                f"this model's chat template has no role {role!r:.40}; use system, user, assistant or tool",
            )


def fit_turns(messages: list[Json], rules: TurnRules) -> list[Json]:
    """Joins neighbours, and adds empty turns, only where the template would refuse the history or lose a part of it."""
    if not (rules.text_beside_calls or rules.call_lead):
        messages = list(_with_text_apart(messages))
    runs: list[list[Json]] = []
    for message in messages:
        if runs and _are_one_turn(runs[-1][-1], message, rules):
            runs[-1].append(message)
        else:
            runs.append([message])
    joined = [_join_messages(run) for run in runs]

    start = count_leading_system(joined)
    opens_with_user = start < len(joined) and joined[start]["role"] == "user"
    lacks_opening = rules.opens_with_user and not opens_with_user
    lacks_query = rules.needs_user and not any(map(_is_query, joined))
    would_repeat_user = rules.alternates and opens_with_user
    if lacks_opening or (lacks_query and not would_repeat_user):
        joined.insert(start, {"role": "user", "content": ""})
    if rules.alternates:
        joined = _with_missing_turns(joined)
    for message in joined:
        if message["role"] == "assistant" and "tool_calls" not in message:
            message["content"] = message["content"] or rules.empty_answer
    return joined


def count_leading_system(messages: list[Json]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _with_text_apart(messages: list[Json]) -> Iterator[Json]:
    """Gives the text beside calls a message of its own, before them."""
    for message in messages:
        if "tool_calls" not in message:
            yield message
            continue
        if message["content"].strip():
            yield {"role": "assistant", "content": message["content"]}
        yield message | {"content": ""}


def _is_query(message: Json) -> bool:
    """Tells whether a message is the user's. Qwen3.5's template does not count one that looks like a tool's result."""
    if message["role"] != "user":
        return False
    return not re.fullmatch(r"(?s)<tool_response>.*</tool_response>", message["content"].strip())


def _are_one_turn(first: Json, second: Json, rules: TurnRules) -> bool:
    if first["role"] == second["role"] == "user":
        return rules.alternates or MOVED_TO_USER in first or MOVED_TO_USER in second
    if not first["role"] == second["role"] == "assistant" or "tool_calls" in first:
        return False
    if "tool_calls" in second:
        return bool(rules.call_lead) or (rules.alternates and rules.text_beside_calls)
    return rules.alternates


def _join_messages(run: list[Json]) -> Json:
    joined = {key: value for message in run for key, value in message.items() if key != MOVED_TO_USER}
    if len(run) == 1:
        return joined
    separator = "\n" if any(MOVED_TO_USER in message for message in run) else "\n\n"
    for key in ("content", *THOUGHT_KEYS):
        if texts := [message[key] for message in run if message.get(key) and isinstance(message[key], str)]:
            joined[key] = separator.join(texts)
    return joined


def _with_missing_turns(messages: list[Json]) -> list[Json]:
    """Adds the missing turns. Mistral's templates count neither calls nor results, and so want an answer after them."""
    filled: list[Json] = []
    is_users_turn = True
    for message in messages:
        if message["role"] == "user" and not is_users_turn:
            filled.append({"role": "assistant", "content": ""})
        elif message["role"] == "assistant" and is_users_turn:
            filled.append({"role": "user", "content": ""})
        if message["role"] in ("user", "assistant"):
            is_users_turn = message["role"] == "assistant" and "tool_calls" not in message
        filled.append(message)
    return filled
