"""Writes the grammar of arguments that are not one JSON object. This runs in `sandbox.py`.

A `ValueError` completes the sentence "the schema ...".
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from quantmesh_gateway.text.grammars.keywords import KeywordWriter
from quantmesh_gateway.text.grammars.rules import ANY_TEXT, FREE_TEXT, NO_TEXT, Rules
from quantmesh_gateway.text.grammars.values import ValueWriter, key_pattern
from quantmesh_gateway.text.json_grammar import references, schemas
from quantmesh_gateway.text.json_grammar.json_rules import TRACKED_MEMBERS
from quantmesh_gateway.text.json_grammar.one_of import settle_one_of
from quantmesh_gateway.text.json_grammar.references import Json
from quantmesh_gateway.text.replies.branches import Keywords, Schema, Slot
from quantmesh_gateway.text.replies.formats import Parameters
from quantmesh_gateway.text.replies.patterns import Speller, escape
from quantmesh_gateway.text.replies.syntax import CALL_ENDING, CDATA_CLOSING, CDATA_OPENING, RawTags

# What a raw value's rule has taken after its closing: nothing, the next parameter's opening, or the call's tail.
_Taken = Literal["nothing", "opening", "tail"]


def parameter_rules(
    fields: Json,
    ending: Sequence[str],
    tokens: Mapping[str, int],
    tags: Sequence[int],
    name: str,
    root: Json,
    lenient: bool,
) -> tuple[str, list[Slot]]:
    """Gives rules among which `name` is a function's arguments, and the function's signature.

    `fields` are those of `Parameters`, and `ending` is the call's tail and the closing of all calls. Raw parameters
    take the first tag of the tail with them.
    """
    form = Parameters(**fields)
    rules = Rules(Speller(tokens), name, tags)
    schema = Schema(root, lenient)
    try:
        settle_one_of(root, lenient)
        body, keywords = _arguments(form, ending, rules, schema)
        rules.define(name, body)
        signature = schema.signature(nested=form.values == "elements")
    except (TypeError, AttributeError, RecursionError):
        raise ValueError("cannot be enforced: it is no JSON schema, or is nested too deep") from None
    if keywords:
        signature[0]["keywords"] = keywords
    schemas.check_rule(f'{name}\n{rules}\n{CALL_ENDING}: ")"')  # The reply's layout has the real one.
    return str(rules), signature


def _arguments(form: Parameters, ending: Sequence[str], rules: Rules, schema: Schema) -> tuple[str, Keywords | None]:
    tail, closing = ending
    arguments, *others = schema.branches(schema.root)
    if others:
        schema.unenforced("a choice among objects")
        arguments = {"type": "object"}
    schema.check(arguments)
    values = ValueWriter(form, rules, schema)
    if form.values == "raw":
        return _RawWriter(form, RawTags.of(form, tail, rules.speller), rules, schema, values).arguments(arguments), None
    if form.values == "python":
        return KeywordWriter(form, tail + closing, rules, schema, values).arguments(arguments)

    def parameter(key: str | None, inner: Any) -> str:
        if form.values == "elements":
            return values.element(key, inner, form.prefix)
        literals = " | ".join(values.literal(branch) for branch in schema.branches(inner))
        return rules.add(f"{rules.speller.lark(form.opening, key=key_pattern(key))} ({literals})")

    return values.members(arguments, parameter, rules.speller.lark(form.separator)), None


class _RawWriter:
    """Writes parameters whose strings have no quotes and no escapes.

    Where the closing tag is plain text, a string may hold it. The string then ends only where the next parameter or the
    call's tail follows that tag. llguidance cannot look ahead, so the string's lexeme takes what follows too. That may
    be a tag that the schema does not allow there. The right one is then forced, and the parser skips the first.
    """

    def __init__(self, form: Parameters, tags: RawTags, rules: Rules, schema: Schema, values: ValueWriter) -> None:
        self._form = form
        self._tags = tags
        self._rules = rules
        self._schema = schema
        self._values = values
        self._spell = rules.speller.lark

    def arguments(self, arguments: Json) -> str:
        """Parameters in any order, each at most once. The rules' parameter has a bit for each that has been written."""
        rules = self._rules
        opening = self._spell(self._tags.opening)
        tail = self._spell(self._tags.tail)
        declared = self._values.declared(arguments)
        rest = self._schema.other_properties(arguments)
        parameters: list[tuple[str | None, Any]] = [*declared.items(), *([] if rest is None else [(None, rest)])]
        if not parameters:
            return tail
        member = rules.new_name()
        after: dict[_Taken, str] = {"nothing": rules.new_name(), "opening": rules.new_name(), "tail": rules.new_name()}
        options = []
        for bit, (key, inner) in enumerate(parameters):
            is_tracked = key is not None and bit < TRACKED_MEMBERS
            step = f"set_bit({bit}) %if bit_clear({bit})" if is_tracked else "_"
            options += [f"{rule} {after[taken]}::{step}" for rule, taken in dict.fromkeys(self._parameter(key, inner))]
        rules.define(f"{member}::_", " | ".join(options))
        needed = min(TRACKED_MEMBERS, self._schema.required_count(arguments))
        complete = f"is_ones([0:{needed}])" if needed else "true"
        is_bounded = rest is None and len(declared) <= TRACKED_MEMBERS
        full = f"is_ones([0:{len(declared)}])" if is_bounded else "not(true)"
        rules.define(f"{after['nothing']}::_", f"{tail} %if {complete} | {opening} {member}::_ %if not({full})")
        rules.define(f"{after['opening']}::_", f"{tail} %if {full} | {member}::_ %if not({full})")
        rules.define(f"{after['tail']}::_", f'"" %if {complete} | {opening} {member}::_ %if not({complete})')
        return f"{after['nothing']}::0x0"

    def _parameter(self, key: str | None, schema: Any) -> Iterator[tuple[str, _Taken]]:
        """Gives the ways to write a parameter, from its key on."""
        form = self._form
        branches = self._schema.branches(schema)
        strings = [branch for branch in branches if branch["type"] == "string"]
        texts = [self._values.raw_text(branch) for branch in strings]

        def named(types: Sequence[str]) -> str:
            return self._spell(self._tags.key + form.padding, key=key_pattern(key), type="|".join(types))

        for branch, (text, is_terminal) in zip(strings, texts, strict=True):
            self._schema.check(branch)
            for rule, taken in self._string(text, is_terminal, "const" in branch):
                yield f"{named(form.types[:1])} {rule}", taken
        if (FREE_TEXT, True) in texts and not form.types:
            return  # Any text will do, and the parser tells its type.
        closing = self._spell(form.padding + form.closing if strings and not form.types else f"~{form.closing}")
        for branch in branches:
            if branch["type"] != "string":
                yield f"{named(form.types[1:])} {self._other_value(branch)} {closing}", "nothing"

    def _string(self, text: str, is_terminal: bool, is_constant: bool) -> Iterator[tuple[str, _Taken]]:
        """Gives the ways to write a string and its closing."""
        form = self._form
        rules = self._rules
        closing = form.padding + form.closing
        followers: dict[_Taken, str] = {"opening": self._tags.opening, "tail": self._tags.tail}
        if is_constant or not self._tags.looks_ahead:
            followers = {"nothing": ""}

        def ended(text: str, closing: str, before: str = "") -> Iterator[tuple[str, _Taken]]:
            if not is_terminal:
                yield f"{before} {text} {rules.by_character(closing)}", "nothing"
                return
            endings = rules.text_until([closing + each for each in followers.values()], text)
            yield from ((f"{before} {ending}", taken) for ending, taken in zip(endings, followers, strict=True))

        if not form.cdata or not is_terminal:
            yield from ended(text, closing)
        else:
            section = f"/{escape(CDATA_OPENING)}/"
            yield from ended(text, CDATA_CLOSING + closing, section)
            if text == FREE_TEXT:
                first = rules.terminal(f"{text} & ~({section} /{ANY_TEXT}/)")
                endings = rules.text_until([closing + each for each in followers.values()], first_text=first)
                yield from zip(endings, followers, strict=True)
            else:
                yield from ended(text, closing)
        if form.padding and text == FREE_TEXT:  # An empty string may have its padding only once.
            yield from ended(NO_TEXT, form.closing)

    def _other_value(self, branch: Json) -> str:
        if branch["type"] not in ("array", "object"):
            return self._values.literal(branch)
        lenient = self._schema.lenient
        part = copy.deepcopy(references.standalone(branch, self._schema.root))
        tags = set(self._rules.tags) - {self._rules.speller.first_token(self._form.closing)}
        value = self._rules.add(schemas.schema_rule(part, lenient, tags))
        return f"({value} | {self._values.literal(branch)})" if self._form.reprs and lenient else value
