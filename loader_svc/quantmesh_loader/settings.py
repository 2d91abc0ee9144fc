"""Typed access to a checkpoint's settings, with errors that name the file and the key."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from quantmesh_protos.errors import InvalidArgumentError

T = TypeVar("T")

_MAX_COUNT = 1 << 24  # the kernels' limit on any width or position
_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Settings:
    """A null counts as absent. A key without a default is required."""

    origin: str
    values: Mapping[str, Any]

    @classmethod
    def from_json(cls, path: Path) -> Self:
        """Empty if there is no such file."""
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise InvalidArgumentError(f"{path} does not hold a JSON object")
        return cls(str(path), values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.origin}: {problem}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._value(key, default)
        if not isinstance(value, kind):
            raise self.error(f"{key} should be {_KINDS.get(kind, 'an array')}, not {value!r:.60}")
        return value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_COUNT) -> int:
        value = self._value(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.error(f"{key} should be a whole number from {least} to {most}, not {value!r:.60}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if type(value) not in (int, float) or not 0 <= value < 1e38 or not math.isfinite(value):
            raise self.error(f"{key} should be a number that is not negative, not {value!r:.60}")
        return float(value)

    def section(self, key: str) -> Self:
        return type(self)(f"{self.origin}: {key}", self.get(key, dict, {}))

    def _value(self, key: str, default: Any) -> Any:
        if key not in self and default is None:
            raise self.error(f"{key} is missing")
        return self.values[key] if key in self else default
