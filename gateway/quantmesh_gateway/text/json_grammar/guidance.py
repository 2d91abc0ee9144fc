"""Asks llguidance about rules and schemas. This runs in the sandbox.

A rule here is the body of a Lark rule, and any further rules that it needs.
"""

import functools
import json
import re
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from quantmesh_gateway.text.json_grammar.references import Json

# Whitespace is bounded, or a small model may write nothing else.
WHITESPACE = r" |\n[ \t]{0,32}"
_ESCAPES = {"json_allow_general_unicode_escapes": True}
_BYTE_TOKENIZER = LLTokenizer("byte")
_TOKEN_SET = re.compile(r"<\[[0-9,-]+\]>")
_TOO_LARGE = re.compile(r"symbols\.len\(\)|grammar size .*too big")


def json_rule(schema: Json, lenient: bool, **options: Any) -> str:
    """Gives llguidance's own rule for a schema. If `lenient`, it leaves out the keywords that it does not have."""
    settings = {"whitespace_pattern": WHITESPACE, "lenient": lenient, **_escape_options(), **options}
    return f"%json {json.dumps(schema | {'x-guidance': settings})}"


@functools.cache
def _escape_options() -> Json:
    """Gives `_ESCAPES` if llguidance has it. vLLM requires an older one, which refuses options that it lacks."""
    return {} if problem(f"%json {json.dumps({'x-guidance': _ESCAPES})}") else _ESCAPES


def problem(rule: str) -> str:
    """Says why a rule does not compile, without llguidance's listing of the grammar. It is empty if the rule does."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    if not failed:
        return ""
    report = re.split(r"\n +\d+ \| ", messages[0])[0]
    if found := re.search(r"regex parse error:\n(.*)\n(?s:.*)error: (.*)", report):
        return f"{found[2]}, in the pattern {found[1].strip():.200}"
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", report).split())


def is_stuck(rule: str, text: bytes = b"") -> bool:
    """Tells whether the rule leaves no way to write `text` and go on."""
    matcher = LLMatcher(_BYTE_TOKENIZER, f"start: {rule}", log_level=0)
    if matcher.try_consume_tokens(list(text)) < len(text):
        return True
    matcher.compute_bitmask()
    return matcher.get_error().startswith("NoExtension")


def has_too_many_symbols(grammar: str) -> bool:
    """Tells whether a whole grammar is too large. llguidance only finds out as it makes a matcher, and panics."""
    # The model's vocabulary is not at hand, so each set of its tokens is replaced by one token of the byte vocabulary.
    byte_of_set: dict[str, int] = {}

    def as_byte(token_set: re.Match[str]) -> str:
        byte = byte_of_set.setdefault(token_set[0], len(byte_of_set) % 256)
        return f"<[{byte}]>"

    error = LLMatcher(_BYTE_TOKENIZER, _TOKEN_SET.sub(as_byte, grammar), log_level=0).get_error()
    return bool(_TOO_LARGE.search(error.partition("\n")[0]))


def is_unsatisfiable(schema: Json) -> bool:
    """Tells whether llguidance can prove that no value is valid."""
    return problem(json_rule(schema, lenient=True)).startswith("Unsatisfiable")
