"""Reads the text, JSON and YAML that users write. A key given twice is an error, since one value would be lost."""

import io
import json
from pathlib import Path
from typing import Any

import yaml

from quantmesh_protos.errors import InvalidArgumentError


def read_text_file(path: Path) -> str:
    """The text without a byte order mark, and with "\\n" for every line ending."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError as error:
        raise InvalidArgumentError(f"{path} cannot be read: it is not UTF-8 text ({error}); save it as UTF-8") from None


def read_document(path: Path) -> Any:
    text = read_text_file(path)
    if not text.strip():
        raise InvalidArgumentError(f"{path} is empty")
    return parse_document(str(path), text, text.lstrip().startswith("{") and path.suffix not in (".yaml", ".yml"))


def parse_document(origin: str, text: str, is_json: bool) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique) if is_json else yaml.load(text, _Yaml)
    except (ValueError, TypeError, yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split()).replace('"<unicode string>", ', "")
        problem += _likely_cause(text, error)
        raise InvalidArgumentError(f"{origin} is not valid {'JSON' if is_json else 'YAML'}: {problem}") from None


def _likely_cause(text: str, error: Exception) -> str:
    """Names a slip that the parser's own message does not show, as the end of that message."""
    if text.lstrip().startswith("```"):
        return "; remove the lines with ```, which belong to Markdown"
    if "\N{NO-BREAK SPACE}" in text:
        line = text.partition("\N{NO-BREAK SPACE}")[0].count("\n") + 1
        return f"; line {line} has a no-break space, so type its spaces again"
    if "'\\t'" in str(error):
        return "; indent with spaces, and not with tabs"
    if "${" in str(error) and "flow" in str(error):
        return "; between brackets or braces, a value with ${NAME} needs quotes"
    return ""


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key} is given twice")
        values[key] = value
    return values


class _Yaml(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, index) for index, (key, _) in enumerate(node.value) if key.value != "<<"])
        return super().construct_mapping(node, deep)
