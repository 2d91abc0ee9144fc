"""Writes the grammar of parameters whose strings have no quotes and no escapes. This runs in the sandbox.

Where the closing tag is plain text, a string may hold it. The string then ends only where the next parameter or the
call's tail follows that tag. llguidance cannot look ahead, so the string's lexeme takes what follows too. That may be a
tag that the schema does not allow there. The right one is then forced, and the parser skips the first.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from quantmesh_gateway.text.grammars.rules import ANY_TEXT, FREE_TEXT, NO_TEXT, ReplyRules
from quantmesh_gateway.text.grammars.values import ValueWriter, all_bits_set, key_pattern, mark_written
from quantmesh_gateway.text.json_grammar import references, schemas
from quantmesh_gateway.text.json_grammar.json_rules import TRACKED_MEMBERS
from quantmesh_gateway.text.json_grammar.references import Json
from quantmesh_gateway.text.replies.formats import ParameterFormat
from quantmesh_gateway.text.replies.function_schema import FunctionSchema
from quantmesh_gateway.text.replies.patterns import escape
from quantmesh_gateway.text.replies.syntax import CDATA_CLOSING, CDATA_OPENING, RawDelimiters

# After its closing, a value's rule has consumed nothing, the next parameter's opening, or the call's tail.
_Consumed = Literal["nothing", "opening", "tail"]
# One way to write something is an expression, with what it consumes after the closing.
_Option = tuple[str, _Consumed]


class RawParameterWriter:
    """Writes one function's raw parameters."""

    def __init__(
        self,
        parameters: ParameterFormat,
        delimiters: RawDelimiters,
        rules: ReplyRules,
        schema: FunctionSchema,
        values: ValueWriter,
    ) -> None:
        self._format = parameters
        self._delimiters = delimiters
        self._rules = rules
        self._schema = schema
        self._values = values
        self._lark = rules.compiler.lark

    def arguments(self, arguments: Json) -> str:
        """Matches the parameters in any order, each at most once, and then the first tag of the call's tail.

        The rules take a bit mask, which has a bit for each parameter that has been written.
        """
        rules = self._rules
        opening = self._lark(self._delimiters.opening)
        tail = self._lark(self._delimiters.tail)
        parameters = self._values.all_members(arguments)
        if not parameters:
            return tail

        member = rules.new_name()
        after: dict[_Consumed, str] = {
            "nothing": rules.new_name(),
            "opening": rules.new_name(),
            "tail": rules.new_name(),
        }
        options = []
        for bit, (key, schema) in enumerate(parameters):
            for expression, consumed in dict.fromkeys(self._parameter(key, schema)):
                options.append(f"{expression} {after[consumed]}::{mark_written(bit, key)}")
        rules.define(f"{member}::_", " | ".join(options))

        is_complete = all_bits_set(self._values.required_count(arguments))
        are_all_tracked = len(parameters) <= TRACKED_MEMBERS and all(key is not None for key, _ in parameters)
        is_full = all_bits_set(len(parameters)) if are_all_tracked else "not(true)"
        rules.define(f"{after['nothing']}::_", f"{tail} %if {is_complete} | {opening} {member}::_ %if not({is_full})")
        rules.define(f"{after['opening']}::_", f"{tail} %if {is_full} | {member}::_ %if not({is_full})")
        rules.define(f"{after['tail']}::_", f'"" %if {is_complete} | {opening} {member}::_ %if not({is_complete})')
        return f"{after['nothing']}::0x0"

    def _parameter(self, key: str | None, schema: Any) -> Iterator[_Option]:
        """Gives the ways to write a parameter, from its key on."""
        type_words = self._format.types
        branches = self._schema.branches(schema)
        string_branches = [branch for branch in branches if branch["type"] == "string"]
        texts = [self._values.raw_text(branch) for branch in string_branches]

        for branch, (text, is_terminal) in zip(string_branches, texts, strict=True):
            self._schema.check(branch)
            for expression, consumed in self._string(text, is_terminal, is_constant="const" in branch):
                yield f"{self._key(key, type_words[:1])} {expression}", consumed
        if (FREE_TEXT, True) in texts and not type_words:
            # Any text will do, and the parser tells its type.
            return

        before_closing = self._format.padding if string_branches and not type_words else "~"
        closing = self._lark(before_closing + self._format.closing)
        for branch in branches:
            if branch["type"] != "string":
                yield f"{self._key(key, type_words[1:])} {self._other_value(branch)} {closing}", "nothing"

    def _key(self, key: str | None, type_words: Sequence[str]) -> str:
        return self._lark(self._delimiters.key + self._format.padding, key=key_pattern(key), type="|".join(type_words))

    def _string(self, text: str, is_terminal: bool, is_constant: bool) -> Iterator[_Option]:
        """Gives the ways to write a string and its closing."""
        rules = self._rules
        padded_closing = self._format.padding + self._format.closing
        followers: dict[_Consumed, str] = {"opening": self._delimiters.opening, "tail": self._delimiters.tail}
        if is_constant or not self._delimiters.looks_ahead:
            followers = {"nothing": ""}

        def delimiters(closing: str) -> list[str]:
            return [closing + follower for follower in followers.values()]

        def closed(text: str, closing: str, opening: str = "") -> Iterator[_Option]:
            if not is_terminal:
                yield f"{opening} {text} {rules.by_character(closing)}", "nothing"
                return
            for rule, consumed in zip(rules.text_until(delimiters(closing), text), followers, strict=True):
                yield f"{opening} {rule}", consumed

        may_use_cdata = self._format.cdata and is_terminal
        cdata_opening = f"/{escape(CDATA_OPENING)}/"
        if may_use_cdata:
            yield from closed(text, CDATA_CLOSING + padded_closing, cdata_opening)
        if may_use_cdata and text == FREE_TEXT:
            unlike_cdata = rules.terminal(f"{text} & ~({cdata_opening} /{ANY_TEXT}/)")
            yield from zip(
                rules.text_until(delimiters(padded_closing), first_text=unlike_cdata), followers, strict=True
            )
        else:
            yield from closed(text, padded_closing)
        if self._format.padding and text == FREE_TEXT:
            # An empty string may have its padding only once.
            yield from closed(NO_TEXT, self._format.closing)

    def _other_value(self, branch: Json) -> str:
        """Matches a value that is not a string."""
        if branch["type"] not in ("array", "object"):
            return self._values.literal(branch)
        lenient = self._schema.lenient
        standalone = copy.deepcopy(references.standalone(branch, self._schema.root))
        tags = set(self._rules.tags) - {self._rules.compiler.first_token(self._format.closing)}
        as_json = self._rules.add(schemas.schema_rule(standalone, lenient, tags))
        return f"({as_json} | {self._values.literal(branch)})" if self._format.reprs and lenient else as_json
