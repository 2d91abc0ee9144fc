"""Reads a call's arguments as they stream, and passes them on as JSON. The grammar has made them well formed."""

from collections.abc import Callable, Collection, Sequence

from quantmesh_gateway.text.replies.cursor import Cursor, ParseStep
from quantmesh_gateway.text.replies.formats import CallFormat, ParameterFormat
from quantmesh_gateway.text.replies.function_schema import KeywordArguments, Signature, TypeNode
from quantmesh_gateway.text.replies.literals import JSON_CONSTANTS, PYTHON_ESCAPE, json_string, raw_to_json, unescape
from quantmesh_gateway.text.replies.patterns import GAP, GEMMA_QUOTE, alternatives, any_of, concatenate, escape
from quantmesh_gateway.text.replies.shape import ReplyShape
from quantmesh_gateway.text.replies.syntax import (
    ANY_ESCAPE,
    ANY_KEY,
    CDATA_CLOSING,
    CDATA_OPENING,
    GEMMA_KEY,
    ITEM,
    NUMBER,
    RawDelimiters,
    any_key,
    first_tag,
)

_ANY_QUOTE = "[\"']"
_SCALAR = rf"(?:{NUMBER})(?=[^0-9.eE+-])|true|false|null|{'|'.join(JSON_CONSTANTS)}"
_SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# An empty XML element has the value of the first of these types that its schema allows.
_EMPTY_VALUES = {"string": '""', "array": "[]", "object": "{}"}
_ANY_KEYWORDS = KeywordArguments(required=[], once=[], repeatable=[None])
_KEY_WITHOUT_PLACEHOLDERS = any_key(barred=r"\ud800-\udfff")


class ArgumentReader:
    """Reads arguments from `cursor`, and passes their JSON to `emit` piece by piece.

    Each method that reads something returns whether it got to the end of it.
    """

    def __init__(self, cursor: Cursor, shape: ReplyShape, emit: Callable[[str], object]) -> None:
        compiler = shape.compiler
        self._cursor = cursor
        self._compiler = compiler
        self._regex = compiler.regex
        self._tools = shape.tools
        self._emit = emit
        self._tag_texts = {ord(compiler.placeholders[token_id]): text for text, token_id in compiler.tokens.items()}

    def read(self, call_format: CallFormat, signature: Signature) -> ParseStep[bool]:
        if not call_format.parameters:
            return self._read_json_object()
        return self._read_parameters(call_format, call_format.parameters, signature)

    def _expand(self, text: str) -> str:
        """Replaces each placeholder by the text of its tag."""
        return text.translate(self._tag_texts)

    def _emit_json(self, text: str) -> None:
        self._emit(self._expand(text))

    def _emit_string_part(self, text: str) -> None:
        self._emit(json_string(self._expand(text))[1:-1])

    def _read_json_object(self) -> ParseStep[bool]:
        cursor = self._cursor
        if not (yield from cursor.take(r"\s*(?=\{)")):
            return False
        depth = 0
        in_string = False
        while (yield from cursor.seek(r'["\\]' if in_string else r'["{}]', self._emit_json)):
            found = yield from cursor.take(r"\\.|[^\\]")
            if not found:
                break
            self._emit(found[0])
            if found[0] == '"':
                in_string = not in_string
            elif found[0] == "{":
                depth += 1
            elif found[0] == "}":
                depth -= 1
            if not depth:
                return True
        return False

    def _read_parameters(
        self, call_format: CallFormat, parameters: ParameterFormat, signature: Signature
    ) -> ParseStep[bool]:
        cursor = self._cursor
        root = signature[0]
        tail = first_tag(alternatives(call_format.tail)[0])
        delimiters = RawDelimiters.of(parameters, tail, self._compiler)
        next_parameter = self._regex(delimiters.opening)
        end_of_call = self._regex(tail)
        after_raw_value = f"(?={next_parameter}|{end_of_call})" if delimiters.looks_ahead else ""
        opening = self._regex(parameters.opening + parameters.padding, key=_key_regex(root), type="(?P<type>[a-z]+)")

        seen_keys: set[str] = set()
        self._emit("{")
        while True:
            if parameters.values == "raw" and delimiters.looks_ahead:
                # Skip a tag that the grammar overruled; see `grammars/raw_parameters.py`.
                yield from cursor.take(f"{next_parameter}(?={end_of_call})|{end_of_call}(?={next_parameter})")
            separator = self._regex(parameters.separator) if seen_keys else ""
            found = yield from cursor.take(separator + opening)
            if not found:
                break
            self._emit(f"{', ' if seen_keys else ''}{json_string(found['key'])}: ")
            seen_keys.add(found["key"])

            node = _member_node(signature, root, found["key"])
            if parameters.values == "elements":
                value = self._read_element(self._regex(parameters.prefix), signature, node)
            elif parameters.values == "python":
                value = self._read_keyword(call_format, parameters, root.get("keywords", _ANY_KEYWORDS), seen_keys)
            elif parameters.values == "gemma":
                value = self._read_literal(is_gemma=True)
            else:
                types = node["types"]
                if parameters.types:
                    types = ["string"] if found["type"] == parameters.types[0] else []
                value = self._read_raw_value(parameters, types, after_raw_value)
            if not (yield from value):
                return False

        if not (yield from cursor.peek(end_of_call)):
            return False
        self._emit("}")
        return True

    def _read_raw_value(self, parameters: ParameterFormat, types: Collection[str], lookahead: str) -> ParseStep[bool]:
        cursor = self._cursor
        closing = self._regex(parameters.closing) + lookahead
        if "string" not in types:
            return (yield from self._read_whole_value(GAP + closing, types))
        if parameters.cdata and (yield from cursor.take(escape(CDATA_OPENING))):
            return (yield from self._read_string(escape(CDATA_CLOSING) + closing))
        if parameters.padding and (yield from cursor.take(closing)):
            self._emit('""')
            return True
        return (yield from self._read_unquoted(escape(parameters.padding) + closing, types))

    def _read_unquoted(self, closing: str, types: Collection[str]) -> ParseStep[bool]:
        """Reads a value without quotes. It streams only if it can be nothing but a string."""
        if set(types) == {"string"}:
            return self._read_string(closing)
        return self._read_whole_value(closing, types)

    def _read_whole_value(self, closing: str, types: Collection[str]) -> ParseStep[bool]:
        """Reads a value whose type shows only at its end. The strings in a list or an object may hold the closing."""
        cursor = self._cursor
        parts: list[str] = []
        is_container = "string" not in types and (yield from cursor.peek(r"\s*[\[{]"))
        while (yield from cursor.seek(f"{_ANY_QUOTE}|{closing}" if is_container else closing, parts.append)):
            if (yield from cursor.take(closing)):
                self._emit(raw_to_json(self._expand("".join(parts)), types))
                return True
            quote = yield from cursor.take(_ANY_QUOTE)
            if not quote:
                break
            parts.append(quote[0])
            yield from self._copy_quoted(quote[0], parts)
        return False

    def _copy_quoted(self, quote: str, parts: list[str]) -> ParseStep[None]:
        """Adds the rest of a quoted string to `parts`, as it was written."""
        while (yield from self._cursor.seek(rf"\\|{quote}", parts.append)):
            found = yield from self._cursor.take(f"{ANY_ESCAPE}|{quote}")
            if not found:
                return
            parts.append(found[0])
            if found[0] == quote:
                return

    def _read_string(self, closing: str) -> ParseStep[bool]:
        """Streams a string without escapes, up to `closing`."""
        self._emit('"')
        yield from self._cursor.seek(closing, self._emit_string_part)
        if not (yield from self._cursor.take(closing)):
            return False
        self._emit('"')
        return True

    def _read_element(self, prefix: str, signature: Signature, node: TypeNode) -> ParseStep[bool]:
        """Reads an XML element from after its opening tag. Each tag follows `prefix`.

        It keeps a stack and does not recurse, so that no depth of nesting can overflow Python's.
        """
        cursor = self._cursor
        closing = f"{prefix}</[^>]*>"
        # These are the open lists and objects, each with whether it is a list.
        parents: list[tuple[TypeNode, bool]] = []
        # This holds while the last thing read is the opening tag of the element that `node` describes.
        just_opened = True
        while just_opened or parents:
            if just_opened:
                first_child = yield from cursor.peek(f"{prefix}<{_key_regex(node)}>")
                if not first_child:
                    if not (yield from self._read_leaf(closing, node["types"])):
                        return False
                    just_opened = False
                    continue
                is_list = first_child["key"] == ITEM and "array" in node["types"]
                parents.append((node, is_list))
                self._emit("[" if is_list else "{")

            parent, is_list = parents[-1]
            if child := (yield from cursor.take(f"{prefix}<{_key_regex(parent)}>")):
                comma = "" if just_opened else ", "
                self._emit(comma if is_list else f"{comma}{json_string(child['key'])}: ")
                node = signature[parent["items"]] if is_list else _member_node(signature, parent, child["key"])
                just_opened = True
            elif (yield from cursor.take(closing)):
                parents.pop()
                self._emit("]" if is_list else "}")
            else:
                return False
        return True

    def _read_leaf(self, closing: str, types: Collection[str]) -> ParseStep[bool]:
        if (yield from self._cursor.take(closing)):
            self._emit(next((empty for name, empty in _EMPTY_VALUES.items() if name in types), "null"))
            return True
        return (yield from self._read_unquoted(closing, types))

    def _read_keyword(
        self, call_format: CallFormat, parameters: ParameterFormat, keywords: KeywordArguments, seen_keys: set[str]
    ) -> ParseStep[bool]:
        """Reads a parameter's value in Python's syntax. `grammars/keywords.py` explains where its string ends."""
        quote = yield from self._cursor.take(_ANY_QUOTE)
        if not quote:
            return (yield from self._read_literal(is_gemma=False))

        last_call = concatenate(call_format.tail, call_format.closing)
        next_call = concatenate(call_format.tail, call_format.separator, call_format.head)
        call_ending = self._regex((*last_call, *next_call), name=any_of([*self._tools.functions, *self._tools.barred]))
        followers = [call_ending]
        possible_keys = [*(key for key in keywords["once"] if key not in seen_keys), *keywords["repeatable"]]
        if possible_keys:
            key_regex = "|".join(_KEY_WITHOUT_PLACEHOLDERS if key is None else escape(key) for key in possible_keys)
            followers.append(self._regex(concatenate(parameters.separator, parameters.opening), key=key_regex))

        is_complete = yield from self._read_python_string(quote[0], followers)
        if is_complete and not seen_keys.issuperset(keywords["required"]):
            # The model may have ended the call too early. The grammar then overruled that ending.
            yield from self._cursor.take(call_ending)
        return is_complete

    def _read_literal(self, is_gemma: bool) -> ParseStep[bool]:
        """Reads a value in Gemma's syntax or in Python's. Only its strings, keys and constants differ from JSON's."""
        cursor = self._cursor
        quote = self._regex(GEMMA_QUOTE) if is_gemma else _ANY_QUOTE
        depth = 0
        while True:
            if opening := (yield from cursor.take(rf"\s*({quote})")):
                string = self._read_string(quote) if is_gemma else self._read_python_string(opening[1])
                if not (yield from string):
                    return False
            elif is_gemma and depth and (key := (yield from cursor.take(rf"{GAP}({GEMMA_KEY}):"))):
                self._emit(f"{json_string(key[1])}: ")
            elif found := (yield from cursor.take(rf"\s*({_SCALAR}|[][{{}},:])")):
                symbol = found[1]
                self._emit(JSON_CONSTANTS.get(symbol, symbol) + (" " if symbol in (",", ":") else ""))
                if symbol in ("[", "{"):
                    depth += 1
                elif symbol in ("]", "}"):
                    depth -= 1
            else:
                return False
            if not depth:
                return True

    def _read_python_string(self, quote: str, followers: Sequence[str] = ("",)) -> ParseStep[bool]:
        """Reads a string from after its first quote, up to a quote before one of the `followers`."""
        cursor = self._cursor
        self._emit('"')
        while (yield from cursor.seek(rf"\\|{quote}", self._emit_string_part)):
            if not (yield from cursor.take(quote)):
                if not (yield from self._read_escape()):
                    return False
                continue
            for follower in followers:
                if (yield from cursor.peek(follower)):
                    self._emit('"')
                    return True
            self._emit_string_part(quote)
        return False

    def _read_escape(self) -> ParseStep[bool]:
        # The longest is tried first, since each can be the start of the one before.
        for pattern in (_SURROGATE_PAIR, PYTHON_ESCAPE, ANY_ESCAPE):
            if found := (yield from self._cursor.take(pattern)):
                self._emit_string_part(unescape(self._expand(found[0])))
                return True
        return False


def _key_regex(node: TypeNode) -> str:
    """Matches an object's keys. An undeclared one is matched lazily, or it could run on through placeholders."""
    options = [*map(escape, node["members"]), f"{ANY_KEY}?"]
    return f"(?P<key>{'|'.join(options)})"


def _member_node(signature: Signature, parent: TypeNode, key: str) -> TypeNode:
    return signature[parent["members"].get(key, parent["others"])]
