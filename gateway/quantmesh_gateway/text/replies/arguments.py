"""Reads a call's arguments as they stream, and passes them on as JSON. The grammar has made them well formed."""

import contextlib
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any

import regex

from quantmesh_gateway.text.replies.branches import Keywords, Signature, Slot
from quantmesh_gateway.text.replies.cursor import Cursor, Waiting
from quantmesh_gateway.text.replies.formats import CallFormat, Parameters
from quantmesh_gateway.text.replies.patterns import GAP, GEMMA_QUOTE, any_of, choices, escape, joined
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_gateway.text.replies.syntax import (
    ANY_KEY,
    CDATA_CLOSING,
    CDATA_OPENING,
    GEMMA_KEY,
    ITEM,
    NUMBER,
    PYTHON_STRING,
    RawTags,
    any_key,
    first_tag,
)

_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = rf"(?:{NUMBER})(?=[^0-9.eE+-])|true|false|null|{'|'.join(_WORDS)}"
_SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"""
_ANY_ESCAPE = r"\\(?s:.)"
_STARTS = {"{": {"object"}, "[": {"array"}, "t": {"boolean"}, "f": {"boolean"}, "n": {"null"}}
_EMPTY = {"string": '""', "array": "[]", "object": "{}"}  # what an empty element is, by the first type that it may have
_ANY_KEYWORDS = Keywords(required=[], once=[], repeatable=[None])
_KEY_WITHOUT_TOKENS = any_key(barred=r"\ud800-\udfff")


class ArgumentReader:
    """`spell` replaces the stand-ins in a text. Each reader tells whether it got to the end of its part."""

    def __init__(
        self, cursor: Cursor, shape: ReplyShape, spell: Callable[[str], str], emit: Callable[[str], object]
    ) -> None:
        self._cursor = cursor
        self._speller = shape.speller
        self._tools = shape.tools
        self._spell = spell
        self._emit = emit

    def read(self, call: CallFormat, signature: Signature) -> Waiting[bool]:
        if not call.parameters:
            return self._json_object()
        return self._parameters(call, call.parameters, signature)

    def _json_object(self) -> Waiting[bool]:
        cursor = self._cursor
        depth = 0
        in_string = False
        if not (yield from cursor.take(r"\s*(?=\{)")):
            return False
        while (yield from cursor.seek(r'["\\]' if in_string else r'["{}]', lambda text: self._emit(self._spell(text)))):
            if not (sign := (yield from cursor.take(r"\\.|[^\\]"))):
                break
            self._emit(sign[0])
            in_string ^= sign[0] == '"'
            depth += (sign[0] == "{") - (sign[0] == "}")
            if not depth:
                return True
        return False

    def _parameters(self, call: CallFormat, form: Parameters, signature: Signature) -> Waiting[bool]:
        cursor = self._cursor
        arguments = signature[0]
        written: set[str] = set()
        tail = first_tag(choices(call.tail)[0])
        tags = RawTags.of(form, tail, self._speller)
        start = self._speller.regex(tags.opening)
        end = self._speller.regex(tail)
        opening = self._speller.regex(form.opening + form.padding, key=_key(arguments), type="(?P<type>[a-z]+)")
        separator = comma = ""
        self._emit("{")
        while True:
            if form.values == "raw" and tags.looks_ahead:  # The grammar may have overruled a tag; see parameters.py.
                yield from cursor.take(f"{start}(?={end})|{end}(?={start})")
            if not (found := (yield from cursor.take(separator + opening))):
                break
            self._emit(f"{comma}{_quoted(found['key'])}: ")
            separator = self._speller.regex(form.separator)
            comma = ", "
            slot = _member(signature, arguments, found["key"])
            if form.values == "elements":
                whole = yield from self._element(self._speller.regex(form.prefix), signature, slot)
            elif form.values == "python":
                written.add(found["key"])
                whole = yield from self._keyword(call, form, arguments.get("keywords", _ANY_KEYWORDS), written)
            elif form.values == "gemma":
                whole = yield from self._literal(is_gemma=True)
            else:
                types = slot["types"]
                if form.types:
                    types = ["string"] if found["type"] == form.types[0] else []
                whole = yield from self._raw(form, types, f"(?={start}|{end})" if tags.looks_ahead else "")
            if not whole:
                return False
        if whole := bool((yield from cursor.take(f"(?={end})"))):
            self._emit("}")
        return whole

    def _raw(self, form: Parameters, types: Collection[str], follower: str) -> Waiting[bool]:
        cursor = self._cursor
        closing = self._speller.regex(form.closing) + follower
        if "string" not in types:
            return (yield from self._typed_value(GAP + closing, types))
        if form.cdata and (yield from cursor.take(escape(CDATA_OPENING))):
            return (yield from self._string(escape(CDATA_CLOSING) + closing))
        if form.padding and (yield from cursor.take(closing)):
            self._emit('""')
            return True
        closing = escape(form.padding) + closing
        return (yield from self._string(closing) if len(types) == 1 else self._typed_value(closing, types))

    def _typed_value(self, closing: str, types: Collection[str]) -> Waiting[bool]:
        """Reads a value whose type shows only at its end. The strings in a list or an object may hold the closing."""
        cursor = self._cursor
        parts: list[str] = []
        has_strings = "string" not in types and (yield from cursor.take(r"(?=\s*[\[{])"))
        while (yield from cursor.seek(f"[\"']|{closing}" if has_strings else closing, parts.append)):
            if (yield from cursor.take(closing)):
                self._emit(_typed(self._spell("".join(parts)), types))
                return True
            if not (quote := (yield from cursor.take("[\"']"))):
                break
            parts.append(quote[0])
            while (yield from cursor.seek(rf"\\|{quote[0]}", parts.append)):
                sign = yield from cursor.take(f"{_ANY_ESCAPE}|{quote[0]}")
                parts.append(sign[0] if sign else "")
                if not sign or sign[0] == quote[0]:
                    break
        return False

    def _string(self, closing: str) -> Waiting[bool]:
        self._emit('"')
        yield from self._cursor.seek(closing, self._emit_text)
        if whole := bool((yield from self._cursor.take(closing))):
            self._emit('"')
        return whole

    def _emit_text(self, text: str) -> None:
        self._emit(_quoted(self._spell(text))[1:-1])

    def _element(self, prefix: str, signature: Signature, slot: Slot) -> Waiting[bool]:
        """Reads an element from after its opening tag. Each tag follows `prefix`."""
        cursor = self._cursor
        parents: list[tuple[Slot, bool]] = []  # the open lists and objects, each with whether it is a list
        closing = f"{prefix}</[^>]*>"
        is_open = True  # The last thing read was the opening tag of the element that `slot` describes.
        while is_open or parents:
            if is_open and (first := (yield from cursor.take(f"(?={prefix}<{_key(slot)}>)"))):
                parents.append((slot, first["key"] == ITEM and "array" in slot["types"]))
                self._emit("[" if parents[-1][1] else "{")
            elif is_open:
                is_open = False
                if not (yield from self._leaf(closing, slot["types"])):
                    return False
                continue
            parent, is_list = parents[-1]
            if child := (yield from cursor.take(f"{prefix}<{_key(parent)}>")):
                key = child["key"]
                self._emit(("" if is_open else ", ") + ("" if is_list else f"{_quoted(key)}: "))
                slot = signature[parent["items"]] if is_list else _member(signature, parent, key)
                is_open = True
            elif (yield from cursor.take(closing)):
                self._emit("]" if parents.pop()[1] else "}")
            else:
                return False
        return True

    def _leaf(self, closing: str, types: Collection[str]) -> Waiting[bool]:
        if (yield from self._cursor.take(closing)):
            self._emit(next((empty for kind, empty in _EMPTY.items() if kind in types), "null"))
            return True
        return (yield from self._string(closing) if set(types) == {"string"} else self._typed_value(closing, types))

    def _keyword(self, call: CallFormat, form: Parameters, keywords: Keywords, written: set[str]) -> Waiting[bool]:
        """Reads a parameter's value in Python's syntax. `keywords.py` says where its string ends."""
        if not (quote := (yield from self._cursor.take("[\"']"))):
            return (yield from self._literal(is_gemma=False))
        spell = self._speller.regex
        names = any_of([*self._tools.functions, *self._tools.barred])
        ending = spell((*joined(call.tail, call.closing), *joined(call.tail, call.separator, call.head)), name=names)
        followers = [ending]
        if keys := [*(key for key in keywords["once"] if key not in written), *keywords["repeatable"]]:
            patterns = (_KEY_WITHOUT_TOKENS if key is None else escape(key) for key in keys)
            followers.append(spell(joined(form.separator, form.opening), key="|".join(patterns)))
        whole = yield from self._python_string(quote[0], followers)
        if whole and not written.issuperset(keywords["required"]):
            yield from self._cursor.take(ending)  # The grammar has overruled it.
        return whole

    def _literal(self, is_gemma: bool) -> Waiting[bool]:
        """Reads a value in Gemma's syntax or in Python's. Only its strings, keys and constants differ from JSON's."""
        cursor = self._cursor
        quote = self._speller.regex(GEMMA_QUOTE) if is_gemma else "[\"']"
        depth = 0
        while True:
            if opening := (yield from cursor.take(rf"\s*({quote})")):
                if not (yield from self._string(quote) if is_gemma else self._python_string(opening[1])):
                    return False
            elif is_gemma and depth and (key := (yield from cursor.take(rf"{GAP}({GEMMA_KEY}):"))):
                self._emit(f"{_quoted(key[1])}: ")
            elif sign := (yield from cursor.take(rf"\s*({_SCALAR}|[][{{}},:])")):
                self._emit(_WORDS.get(sign[1], sign[1]) + (" " if sign[1] in ",:" else ""))
                depth += (sign[1] in "[{") - (sign[1] in "]}")
            else:
                return False
            if not depth:
                return True

    def _python_string(self, quote: str, followers: Sequence[str] = ("",)) -> Waiting[bool]:
        """Reads a string from after its first quote, up to a quote before one of the `followers`."""
        cursor = self._cursor
        self._emit('"')
        while (yield from cursor.seek(rf"\\|{quote}", self._emit_text)):
            if (yield from cursor.take(quote)):
                for follower in followers:
                    if (yield from cursor.take(f"(?={follower})")):
                        self._emit('"')
                        return True
                self._emit_text(quote)
                continue
            # The longest is tried first, since each can be the start of the one before.
            for pattern in (_SURROGATE_PAIR, _ESCAPE, _ANY_ESCAPE):
                if found := (yield from cursor.take(pattern)):
                    self._emit_text(_unescape(self._spell(found[0])))
                    break
            else:
                break
        return False


def _key(slot: Slot) -> str:
    """Matches an object's keys. An undeclared one is matched lazily, or it could run on through stand-ins."""
    return f"(?P<key>{'|'.join([*map(escape, slot['members']), f'{ANY_KEY}?'])})"


def _member(signature: Signature, parent: Slot, key: str) -> Slot:
    return signature[parent["members"].get(key, parent["others"])]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unescape(text: str) -> str:
    plain = regex.sub(_ESCAPE, lambda found: found[0].encode().decode("unicode_escape"), text)
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _typed(text: str, types: Collection[str]) -> str:
    """Gives a raw value as JSON: as what it spells if its parameter may be that, and otherwise as a string."""
    readers: tuple[Callable[[str], Any], ...] = (json.loads, _python_value)
    for read in readers:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text.strip())
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            kinds = _STARTS.get(written[0], {"integer", "number"} if isinstance(value, int) else {"number"})
            if not isinstance(value, str) and (not types or "string" not in types or kinds & set(types)):
                return written.encode(errors="replace").decode()
    return _quoted(text)


def _python_value(text: str) -> Any:
    """Reads a Python literal, in which JSON's constants may stand too."""

    def as_json(found: regex.Match[str]) -> str:
        return _WORDS.get(found[0]) or _quoted(_unescape(found[0][1:-1]))

    return json.loads(regex.sub(f"{PYTHON_STRING}|{'|'.join(_WORDS)}", as_json, text))
