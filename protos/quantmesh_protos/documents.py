"""Reads the text, JSON and YAML that users write. A key given twice is an error, since one value would be lost.

Every file of options goes to the YAML parser, whatever its name is, because JSON is a subset of YAML. That parser
refuses a key that is written with more than 1,024 characters.
"""

import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from quantmesh_protos.errors import InvalidArgumentError

_JSON_EXPONENT = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+")
# This is how PyYAML's messages name text that it was given directly.
_UNNAMED_SOURCE = re.compile(r'"<unicode string>", ')
_SLASH_COMMENT = re.compile(r"(^|\s)//\s")
_MERGE_KEY = "<<"


def read_text_file(path: Path) -> str:
    """Reads a file in any of JSON's Unicode encodings. It gives no byte order mark, and "\\n" for every line ending."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError as error:
        raise InvalidArgumentError(f"{path} cannot be read: it is not UTF-8 text ({error}); save it as UTF-8") from None


def read_document(path: Path) -> Any:
    """Reads a YAML or JSON file."""
    text = read_text_file(path)
    if not text.strip():
        raise InvalidArgumentError(f"{path} is empty")
    return parse_yaml(str(path), text)


def parse_yaml(origin: str, text: str) -> Any:
    """Parses YAML or JSON. `origin` names the text in an error."""
    try:
        return yaml.load(text, _Loader)
    except (ValueError, TypeError, yaml.YAMLError, RecursionError) as error:
        problem = _UNNAMED_SOURCE.sub("", " ".join(str(error).split()))
        raise InvalidArgumentError(f"{origin} is not valid YAML or JSON: {problem}{_likely_cause(error)}") from None


def parse_json(origin: str, text: str) -> Any:
    """Parses strict JSON. `origin` names the text in an error."""
    try:
        return json.loads(text, object_pairs_hook=_with_unique_keys)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{origin} is not valid JSON: {error}") from None


def _likely_cause(error: Exception) -> str:
    """Names a mistake that the parser's message does not show. The result is appended to that message."""
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return ""
    text = error.problem_mark.buffer or ""
    if text.lstrip("\N{BYTE ORDER MARK} \r\n").startswith("```"):
        return "; remove the lines with ```, which belong to Markdown"
    if "\N{NO-BREAK SPACE}" in text:
        line = text.partition("\N{NO-BREAK SPACE}")[0].count("\n") + 1
        return f"; line {line} has a no-break space, so type its spaces again"
    if _SLASH_COMMENT.search(text):
        return "; a comment begins with #, and not with //"
    if "'\\t'" in str(error):
        return "; indent with spaces, and not with tabs"
    if "${" in str(error) and "flow" in str(error):
        return "; between brackets or braces, a value with ${NAME} needs quotes"
    return ""


def _with_unique_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key} is given twice")
        values[key] = value
    return values


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and reads the three things that JSON has and PyYAML's YAML 1.1 lacks."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _with_unique_keys((key.value, value) for key, value in node.value if key.value != _MERGE_KEY)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        """Joins the pair of escapes by which JSON writes a character such as an emoji."""
        text = str(super().construct_scalar(node))
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def scan_to_next_token(self) -> None:
        """Takes a tab for a space where indentation has no meaning."""
        super().scan_to_next_token()
        while self._is_outside_blocks and self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()

    def scan_plain(self) -> yaml.ScalarToken:
        """Takes JSON's 1e-5 for a number. In an indented block such a word stays text, as the commit 12e3456 must."""
        token: yaml.ScalarToken = super().scan_plain()
        if self._is_outside_blocks and _JSON_EXPONENT.fullmatch(token.value):
            # YAML 1.1 needs a point and a signed exponent. Seventeen digits keep every float64.
            token.value = f"{float(token.value):.16e}"
        return token

    @property
    def _is_outside_blocks(self) -> bool:
        return bool(self.indent < 0)
