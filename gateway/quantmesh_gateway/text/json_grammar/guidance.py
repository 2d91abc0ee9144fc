"""Asks llguidance about rules and schemas. This runs in `sandbox.py`.

A rule here is the body of a Lark rule, and any further rules that it needs.
"""

import functools
import json
import re
from typing import Any

from llguidance import LLMatcher, LLTokenizer

Json = dict[str, Any]

WHITESPACE = r" |\n[ \t]{0,32}"  # It is bounded, or a small model may write nothing else.
_ESCAPES = {"json_allow_general_unicode_escapes": True}
_BYTES = LLTokenizer("byte")
_TOKEN_SET = re.compile(r"<\[[0-9,-]+\]>")
_TOO_LARGE = re.compile(r"symbols\.len\(\)|grammar size .*too big")


def json_rule(schema: Json, lenient: bool, **options: Any) -> str:
    """Gives llguidance's own rule for a schema. If `lenient`, it leaves out the keywords that it does not have."""
    settings = {"whitespace_pattern": WHITESPACE, "lenient": lenient, **_escapes(), **options}
    return f"%json {json.dumps(schema | {'x-guidance': settings})}"


@functools.cache
def _escapes() -> Json:
    """vLLM requires an llguidance from before `_ESCAPES`, which refuses options that it does not know."""
    return {} if problem(f"%json {json.dumps({'x-guidance': _ESCAPES})}") else _ESCAPES


def problem(rule: str) -> str:
    """Gives the cause, without llguidance's listing of the grammar. It is empty if the rule compiles."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    if not failed:
        return ""
    report = re.split(r"\n +\d+ \| ", messages[0])[0]
    if found := re.search(r"regex parse error:\n(.*)\n(?s:.*)error: (.*)", report):
        return f"{found[2]}, in the pattern {found[1].strip():.200}"
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", report).split())


def is_stuck(rule: str, text: bytes = b"") -> bool:
    """Tells whether the rule leaves no way to write `text` and go on."""
    matcher = LLMatcher(_BYTES, f"start: {rule}", log_level=0)
    if matcher.try_consume_tokens(list(text)) < len(text):
        return True
    matcher.compute_bitmask()
    return matcher.get_error().startswith("NoExtension")


def has_too_many_symbols(grammar: str) -> bool:
    """Tells whether a whole grammar is too large. llguidance only finds out as it makes a matcher, and panics."""
    stand_ins: dict[str, int] = {}  # Each set of the model's tokens becomes a token of the vocabulary that is at hand.
    in_bytes = _TOKEN_SET.sub(lambda found: f"<[{stand_ins.setdefault(found[0], len(stand_ins) % 256)}]>", grammar)
    return bool(_TOO_LARGE.search(LLMatcher(_BYTES, in_bytes, log_level=0).get_error().partition("\n")[0]))


def is_unsatisfiable(schema: Json) -> bool:
    """Tells whether llguidance can prove that no value is valid."""
    return problem(json_rule(schema, lenient=True)).startswith("Unsatisfiable")
