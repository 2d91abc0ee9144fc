"""Expands `${NAME}` in a mesh file, and refuses the ways in which other programs spell a variable."""

import contextlib
import json
import os
import re
from typing import Any

from quantmesh_protos.errors import invalid

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"(?P<escaped>\$\$\{{)|\$\{{(?P<name>{_NAME})\}}|\$\{{[^}}]*\}}*")
# A password may hold "$" or "%", so these count only as a whole value, or as a whole part of a path or a pair.
_FOREIGN_SPELLINGS = re.compile(
    rf"""(?: ^ | (?<=[/=-]) )
    (?: \$(?:env:)?({_NAME}) | %({_NAME})% | \$\(([^)]*)\) | \{{\{{([^}}]*)\}}\}} | \{{env[:.]({_NAME})\}} )
    (?= $ | [/\\:] )
    | ^ (?: (?:os\.environ|os\.getenv|process\.env)[/.\[(]["']?({_NAME})["']?[\])]? | env:({_NAME}) | <([^<>]+)> ) $
    """,
    re.VERBOSE,
)
# These options hold text for a model, in which a word such as <end> is no placeholder.
_TEXT_OPTIONS = ("default_system_prompt", "default_chat_template_kwargs", "override_generation_config")


def expand(option: str, value: Any) -> Any:
    """Expands every string in an option's value. The file is parsed first, so a variable's text stays one value."""
    if isinstance(value, list):
        return [expand(option, item) for item in value]
    if isinstance(value, dict):
        return {expand(option, key): _expand_setting(option, item) for key, item in value.items()}
    if _is_left_alone(option, value):
        return value
    if option not in _TEXT_OPTIONS and (found := _FOREIGN_SPELLINGS.search(value)):
        raise invalid(option, f"{found[0]} is not expanded; write {_respell(found[found.lastindex or 0])}")
    return _REFERENCE.sub(lambda reference: _look_up(option, reference), value)


def escape(option: str, value: Any) -> Any:
    """Writes a value so that `expand` gives it back."""
    if isinstance(value, list):
        return [escape(option, item) for item in value]
    if isinstance(value, dict):
        return {escape(option, key): escape(option, item) for key, item in value.items()}
    return value if _is_left_alone(option, value) else value.replace("${", "$${")


def refuse_unexpanded(option: str, value: str) -> None:
    """Refuses a flag or a variable whose value is a placeholder, which a shell or a container has failed to expand."""
    if found := re.search(r"\$\{.*\}", value) or _FOREIGN_SPELLINGS.search(value):
        raise invalid(option, f"{found[0]} is a placeholder that nothing has expanded; give the value itself")


def _expand_setting(option: str, value: Any) -> Any:
    """Expands a value in a mapping. The keys of kwargs have no declared types, so their values are read as JSON."""
    expanded = expand(option, value)
    if option.endswith("_kwargs") and isinstance(value, str) and expanded != value:
        with contextlib.suppress(ValueError):
            return json.loads(expanded)
    return expanded


def _is_left_alone(option: str, value: Any) -> bool:
    """Tells whether a value is no text, or is an inline chat template."""
    return not isinstance(value, str) or (option == "chat_template" and ("{{" in value or "{%" in value))


def _look_up(option: str, reference: re.Match[str]) -> str:
    if reference["escaped"]:
        return "${"
    if not (name := reference["name"]):
        spelled = reference[0].partition(":-")[0]
        raise invalid(option, f"{reference[0]:.80} is not expanded; write {_respell(spelled)}, or $${{ for a plain ${{")
    # A secret that came from a file often ends in a newline.
    value = os.environ.get(name, "").strip()
    if not value:
        state = "empty" if name in os.environ else "not set"
        raise invalid(option, f"the variable {name} is {state}; set it, or write $${{{name}}} for that text itself")
    return value


def _respell(placeholder: str) -> str:
    """Writes another program's placeholder as `${NAME}`."""
    names = re.findall(_NAME, placeholder)
    return f"${{{names[-1] if names else 'NAME'}}}"
