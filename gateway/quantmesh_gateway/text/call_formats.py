"""How each family of models writes tool calls. One row gives both the grammar and the parser.

calls = opening call (separator call)* closing
call  = head ARGUMENTS tail
"""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantmesh_gateway.text.conversation import Json

SPACE = r"[ \n\t]{0,16}"  # bounded, or a small model may write nothing else
_NAME = rf'"name"{SPACE}:{SPACE}"NAME"{SPACE},{SPACE}'
_ARGUMENTS = rf'{SPACE}\{{{SPACE}{_NAME}"arguments"{SPACE}:{SPACE}'
SPELLED_TAGS = ("<tools>", "</tools>", "<tool_response>", "</tool_response>")  # what `spell_out_tools` adds
_SHORT_ID = r"[a-zA-Z0-9]{9}"


class Marker(str):
    """Text that the model writes as one token, where its vocabulary has that token."""


Parts = tuple[str, ...]  # markers, and regular expressions in which NAME stands for the function's name


@dataclass(frozen=True)
class CallFormat:
    marker: Marker  # begins the first call
    head: Parts
    tail: Parts
    separator: Parts
    opening: Parts = ()  # after the marker
    closing: Parts = ()
    marker_optional: bool = False  # a reply may also begin with a head
    short_ids: bool = False  # the templates insist on nine letters and digits

    @property
    def markers(self) -> set[str]:
        return {part for part in (self.marker, *self.head, *self.tail) if isinstance(part, Marker)}

    def head_pattern(self, names: str) -> str:
        return "".join(re.escape(p) if isinstance(p, Marker) else p.replace("NAME", names) for p in self.head)

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"


HERMES = CallFormat(
    marker=Marker("<tool_call>"),
    head=(_ARGUMENTS,),
    tail=(rf"{SPACE}\}}{SPACE}", Marker("</tool_call>")),
    separator=(SPACE, Marker("<tool_call>")),
)
LLAMA = CallFormat(
    marker=Marker("<|python_tag|>"),
    head=(rf'{SPACE}\{{{SPACE}(?:"type": ?"function",{SPACE})?{_NAME}"(?:parameters|arguments)"{SPACE}:{SPACE}',),
    tail=(rf"{SPACE}\}}",),
    separator=(r"[;,\n]",),
    marker_optional=True,
)
MISTRAL = CallFormat(
    marker=Marker("[TOOL_CALLS]"),
    opening=(rf"{SPACE}\[",),
    head=(_ARGUMENTS,),
    tail=(rf'(?:, ?"id": ?"{_SHORT_ID}")?{SPACE}\}}',),
    separator=(",",),
    closing=(rf"{SPACE}\]",),
    short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    marker=Marker("[TOOL_CALLS]"),
    head=("NAME", Marker("[ARGS]")),
    tail=(),
    separator=(Marker("[TOOL_CALLS]"),),
    short_ids=True,
)
MISTRAL_IDS = CallFormat(
    marker=Marker("[TOOL_CALLS]"),
    head=("NAME", Marker("[CALL_ID]"), _SHORT_ID, Marker("[ARGS]")),
    tail=(),
    separator=(Marker("[TOOL_CALLS]"),),
    short_ids=True,
)

# The first sign that a chat template holds tells its format.
_SIGNS = {
    "[CALL_ID]": MISTRAL_IDS,
    "[ARGS]": MISTRAL_ARGS,
    "[TOOL_CALLS]": MISTRAL,
    "[AVAILABLE_TOOLS]": MISTRAL,
    "<tool_call>": HERMES,
    "<|python_tag|>": LLAMA,
    "<|start_header_id|>": LLAMA,
}


def shows_tools(template: str) -> bool:
    return bool(re.search(r"\{[{%][^}]*\btools\b", template))


def format_of(template: str) -> CallFormat:
    return next((found for sign, found in _SIGNS.items() if sign in template and shows_tools(template)), HERMES)


def shorten_ids(messages: Sequence[Json]) -> None:
    """Gives tool calls ids that the template accepts. A history may have been made with another model."""
    for message in messages:
        for owner, key in ((message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))):
            if key in owner and not re.fullmatch(_SHORT_ID, given := str(owner[key])):
                owner[key] = hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def spell_out_tools(messages: Sequence[Json], functions: Mapping[str, Json]) -> list[Json]:
    """For a template that knows nothing of tools: the tools, calls and results as plain text, in Hermes's format."""
    plain: list[Json] = []
    for message in messages:
        role, text = message["role"], message["content"]
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        if message["role"] == "tool" and plain and plain[-1]["role"] == "user":  # some templates insist on turns
            text = f"{plain.pop()['content']}\n{text}"
        plain.append({**message, "role": role, "content": "\n".join(filter(None, [text, *calls]))})
    if functions:
        listed = "\n".join(map(_json, functions.values()))
        guide = (
            f"You can call these functions:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n"
            '<tool_call>\n{"name": "the function", "arguments": {"an argument": "its value"}}\n</tool_call>'
        )
        first = plain[0]["content"]  # not a new system message, which some templates refuse
        plain[0]["content"] = f"{first}\n\n{guide}" if plain[0]["role"] == "system" else f"{guide}\n\n{first}"
    return plain


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
