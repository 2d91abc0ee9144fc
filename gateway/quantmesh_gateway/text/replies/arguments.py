"""Reads a call's arguments as they stream, and passes them on as JSON. The grammar has made them well formed."""

import contextlib
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

import regex

from quantmesh_gateway.text.replies.cursor import Cursor, Waiting
from quantmesh_gateway.text.replies.patterns import ANY_KEY, GEMMA_QUOTE, Speller, escape
from quantmesh_gateway.text.replies.syntax import KEYWORD_STRING, NUMBER, PYTHON_STRING
from quantmesh_protos.reply_formats import Parameters

Types = Mapping[str, Collection[str]]  # the JSON types that a function's parameters may have, by name

_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = rf"(?:{NUMBER})(?=[^0-9.eE+-])|true|false|null|{'|'.join(_WORDS)}"
_ESCAPES = regex.compile(r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})""")
_STARTS = {"{": {"object"}, "[": {"array"}, "t": {"boolean"}, "f": {"boolean"}, "n": {"null"}}


class ArgumentReader:
    """`spell` replaces the stand-ins in a text. Each reader tells whether it got to the end of its part."""

    def __init__(
        self, cursor: Cursor, speller: Speller, spell: Callable[[str], str], emit: Callable[[str], object]
    ) -> None:
        self._cursor, self._speller, self._spell, self._emit = cursor, speller, spell, emit

    def read(self, form: Parameters | None, types: Types) -> Waiting[bool]:
        return self._parameters(form, types) if form else self._json_object()

    def _json_object(self) -> Waiting[bool]:
        cursor, depth, in_string = self._cursor, 0, False
        if not (yield from cursor.take(r"\s*(?=\{)")):
            return False
        while (yield from cursor.seek(r'["\\]' if in_string else r'["{}]', self._emit)):
            if not (sign := (yield from cursor.take(r"\\.|[^\\]"))):
                break
            self._emit(sign[0])
            in_string ^= sign[0] == '"'
            depth += (sign[0] == "{") - (sign[0] == "}")
            if not depth:
                return True
        return False

    def _parameters(self, form: Parameters, types: Types) -> Waiting[bool]:
        keys = f"(?P<key>{'|'.join([*map(escape, types), ANY_KEY])})"
        opening = self._speller.regex(form.opening + form.padding, key=keys, type="(?P<type>[a-z]+)")
        separator, comma = "", ""
        self._emit("{")
        while found := (yield from self._cursor.take(separator + opening)):
            self._emit(f"{comma}{_quoted(found['key'])}: ")
            separator, comma = self._speller.regex(form.separator), ", "
            if form.values != "raw":
                whole = yield from self._literal(form.values == "gemma", keyword=True)
            elif form.types:
                whole = yield from self._raw(form, {"string"} if found["type"] == form.types[0] else ())
            else:
                whole = yield from self._raw(form, types.get(found["key"], ()))
            if not whole:
                return False
        self._emit("" if self._cursor.ended else "}")
        return not self._cursor.ended

    def _raw(self, form: Parameters, types: Collection[str]) -> Waiting[bool]:
        closing = f"(?:{escape(form.padding)})?{self._speller.regex(form.closing)}"
        if form.cdata and (yield from self._cursor.take(escape("<![CDATA["))):
            return (yield from self._string(f"(?:{escape(']]>')})?{closing}"))
        if set(types) == {"string"}:
            return (yield from self._string(closing))
        parts: list[str] = []
        yield from self._cursor.seek(closing, parts.append)
        if whole := bool((yield from self._cursor.take(closing))):
            self._emit(_typed(self._spell("".join(parts)), types))
        return whole

    def _string(self, closing: str) -> Waiting[bool]:
        self._emit('"')
        yield from self._cursor.seek(closing, lambda text: self._emit(_quoted(self._spell(text))[1:-1]))
        if whole := bool((yield from self._cursor.take(closing))):
            self._emit('"')
        return whole

    def _literal(self, is_gemma: bool, keyword: bool = False) -> Waiting[bool]:
        """Reads a value in Gemma's syntax or in Python's. Only its strings, keys and constants differ from JSON's."""
        cursor, quote, depth = self._cursor, self._speller.regex(GEMMA_QUOTE), 0
        while True:
            string = f"(?:{KEYWORD_STRING})(?=[,)])" if keyword and not depth else PYTHON_STRING
            if is_gemma and depth and (key := (yield from cursor.take(rf"\s*({ANY_KEY}):"))):
                self._emit(f"{_quoted(key[1])}: ")
            elif is_gemma and (yield from cursor.take(rf"\s*{quote}")):
                if not (yield from self._string(quote)):
                    return False
            elif not is_gemma and (text := (yield from cursor.take(rf"\s*({string})"))):
                self._emit(_quoted(_unescape(self._spell(text[1][1:-1]))))
            elif sign := (yield from cursor.take(rf"\s*({_SCALAR}|[][{{}},:])")):
                self._emit(_WORDS.get(sign[1], sign[1]) + (" " if sign[1] in ",:" else ""))
                depth += (sign[1] in "[{") - (sign[1] in "]}")
            else:
                return False
            if not depth:
                return True


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unescape(text: str) -> str:
    plain = _ESCAPES.sub(lambda found: found[0].encode().decode("unicode_escape"), text)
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
