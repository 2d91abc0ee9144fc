"""Writes the grammar of arguments in Python's syntax. This runs in `sandbox.py`.

Templates write a parameter's string without escapes, and so do their models. A quote therefore ends the string only if
the list of calls goes on after it: with a parameter that may still come, with the call of a tool, or with its closing.
llguidance cannot look ahead. Instead, each of those is one lazy lexeme, which competes with more of the string.

A string also ends where the model ends the call too early. The missing parameters are then forced, and the parser
skips that ending.
"""

from typing import Any

from quantmesh_gateway.text.grammars.rules import Rules
from quantmesh_gateway.text.grammars.values import ValueWriter, key_pattern
from quantmesh_gateway.text.json_grammar.json_rules import TRACKED_MEMBERS
from quantmesh_gateway.text.json_grammar.references import Json
from quantmesh_gateway.text.replies.branches import Keywords, Schema
from quantmesh_gateway.text.replies.formats import Parameters
from quantmesh_gateway.text.replies.patterns import as_lark, joined
from quantmesh_gateway.text.replies.syntax import CALL_ENDING, QUOTES, python_text


class KeywordWriter:
    """`ending` is the pattern that follows the last call's arguments."""

    def __init__(self, form: Parameters, ending: str, rules: Rules, schema: Schema, values: ValueWriter) -> None:
        self._form = form
        self._ending = ending
        self._rules = rules
        self._schema = schema
        self._values = values

    def arguments(self, arguments: Json) -> tuple[str, Keywords]:
        """Parameters in any order, each at most once. The rules' parameter has a bit for each that has been written."""
        rules = self._rules
        declared = self._values.declared(arguments)
        rest = self._schema.other_properties(arguments)
        parameters: list[tuple[str | None, Any]] = [*declared.items(), *([] if rest is None else [(None, rest)])]
        needed = min(TRACKED_MEMBERS, self._schema.required_count(arguments))
        once = list(declared)[:TRACKED_MEMBERS]
        keywords = Keywords(required=once[:needed], once=once, repeatable=[key for key, _ in parameters[len(once) :]])
        if not parameters:
            return '""', keywords
        string = rules.add(" | ".join(map(self._string, QUOTES)))
        member = rules.new_name()
        after_value = rules.new_name()
        after_string = rules.new_name() if needed else after_value
        firsts = []
        others = []
        for bit, (key, inner) in enumerate(parameters):
            first = rules.speller.lark(self._form.opening, key=key_pattern(key))
            other = rules.at_once(joined(self._form.separator, self._form.opening), key=key_pattern(key))
            literals = dict.fromkeys(self._values.literal(branch, string) for branch in self._schema.branches(inner))
            plain = " | ".join(each for each in literals if each != string)
            step = f"set_bit({bit}) %if bit_clear({bit})" if bit < len(once) else "_"
            values = [f"({plain}) {after_value}::{step}"] if plain else []
            values += [f"{string} {after_string}::{step}"] if string in literals else []
            firsts += [f"{first} {value}" for value in values]
            others += [f"{other} {value}" for value in values]
        complete = f"is_ones([0:{needed}])" if needed else "true"
        rules.define(f"{member}::_", " | ".join(others))
        rules.define(f"{after_value}::_", f'"" %if {complete} | {member}::_')
        if needed:
            rules.define(f"{after_string}::_", f"{after_value}::_ | {CALL_ENDING} {member}::_ %if not({complete})")
        start = rules.new_name()
        rules.define(f"{start}::_", " | ".join([f'"" %if {complete}', *firsts]))
        return f"{start}::0x0", keywords

    def _string(self, quote: str) -> str:
        """A string that may go on after each of its quotes."""
        rules = self._rules
        text = rules.terminal(f"/{python_text(quote)}/")
        part = rules.terminal(f"{text} /{quote}/")
        start = rules.terminal(f"/{quote}/ {part}")
        if not rules.tags:
            return f"{start} {part}*"
        # Where two sets of tokens overlap, llguidance follows only one of them.
        closing = rules.speller.first_token(self._ending)
        others = rules.any_tag(barred=[closing])
        tags = [others] if others else []
        first_tags = [f"{text} {tag}" for tag in tags]
        if closing is not None and closing in rules.tags:
            tags.append(as_lark([closing]))
            before = rules.terminal(f"{text} & ~/{rules.speller.pieces(self._ending)[0]}/")
            first_tags.append(f"{before} {tags[-1]}")
        tag = rules.add(" | ".join(tags))
        after_tag = rules.add(f"({text} {tag})* {part}")
        opening = rules.terminal(f"/{quote}/ {text}")
        return f"({start} | {opening} {tag} {after_tag}) ({part} | ({' | '.join(first_tags)}) {after_tag})*"
