"""Reads the JSON and YAML that users write. A key that is given twice is an error, since one value would be lost."""

import json
from pathlib import Path
from typing import Any

import yaml

from quantmesh_protos.errors import InvalidArgumentError


def read_document(path: Path) -> Any:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None
    if not text.strip():
        raise InvalidArgumentError(f"{path} is empty")
    return parse_document(str(path), text, text.lstrip().startswith("{") and path.suffix not in (".yaml", ".yml"))


def parse_document(origin: str, text: str, is_json: bool) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique) if is_json else yaml.load(text, _Yaml)
    except (ValueError, TypeError, yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split()).replace('"<unicode string>", ', "")
        raise InvalidArgumentError(f"{origin} is not valid {'JSON' if is_json else 'YAML'}: {problem}") from None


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
