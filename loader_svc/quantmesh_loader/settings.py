"""Typed access to a checkpoint's settings, with errors that name the file and the key."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from quantmesh_protos.errors import InvalidArgumentError

T = TypeVar("T")

# The kernels take no width or position above this.
_MAX_COUNT = 1 << 24
_TYPE_NAMES = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Settings:
    """The keys of a config, with where each came from. A null counts as absent. A key without a default is required."""

    origin: str
    values: Mapping[str, Any]
    # A key that did not come from `origin` has its origin here.
    origins: Mapping[str, str] = field(default_factory=dict)
    # In the file, each key has this before it. Errors show it.
    prefix: str = ""

    @classmethod
    def from_json(cls, path: Path) -> Self:
        """Reads a JSON file. If there is none, the settings are empty."""
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
            # An escape can spell a lone surrogate, which could not be encoded later.
            json.dumps(values, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise InvalidArgumentError(f"{path} does not hold a JSON object")
        return cls(str(path), values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def origin_of(self, key: str) -> str:
        return self.origins.get(key, self.origin)

    def cite(self, key: str) -> str:
        """Quotes a key with its value and origin, for an error message."""
        return f"{key}={json.dumps(self.values.get(key)):.60} ({self.origin_of(key)})"

    def error(self, problem: str, key: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.origin_of(key)}: {problem}")

    def over(self, lower: "Settings | Mapping[str, Any]") -> "Settings":
        """Layers these settings over `lower`, which fills in the keys that are not here at all, not even as null."""
        below = lower if isinstance(lower, Settings) else Settings(self.origin, lower)
        origins = {key: layer.origin_of(key) for layer in (below, self) for key in layer.values}
        return Settings(self.origin, {**below.values, **self.values}, origins)

    def updated(self, values: Mapping[str, Any]) -> "Settings":
        """Returns these settings with other values for some keys."""
        return Settings(self.origin, values).over(self)

    def under(self, prefix: str) -> "Settings":
        """Returns the keys that begin with `prefix` and a dot, with that beginning removed."""
        prefix += "."
        values = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Settings(self.origin, values, prefix=prefix)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._value(key, default)
        if not isinstance(value, kind):
            raise self._wrong_value_error(key, _TYPE_NAMES.get(kind, "an array"), value)
        return value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_COUNT) -> int:
        value = self._value(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong_value_error(key, f"a whole number from {least} to {most}", value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if type(value) not in (int, float) or not 0 <= value < 1e38 or not math.isfinite(value):
            raise self._wrong_value_error(key, "a number that is not negative", value)
        return float(value)

    def group_size(self, columns: int) -> int:
        """Reads `group_size`, in which -1 stands for a whole row."""
        size = self._value("group_size", None)
        if type(size) is not int or (size < 1 and size != -1):
            raise self._wrong_value_error("group_size", "a positive whole number, or -1 for a whole row", size)
        return columns if size == -1 else min(size, columns)

    def section(self, key: str) -> Self:
        """Returns the nested object under a key. If there is none, the settings are empty."""
        return type(self)(f"{self.origin_of(key)}: {key}", self.get(key, dict, {}))

    def _wrong_value_error(self, key: str, wanted: str, value: Any) -> InvalidArgumentError:
        return self.error(f"{self.prefix}{key} should be {wanted}, not {value!r:.60}", key)

    def _value(self, key: str, default: Any) -> Any:
        if key not in self and default is None:
            raise self.error(f"{self.prefix}{key} is missing")
        return self.values[key] if key in self else default
