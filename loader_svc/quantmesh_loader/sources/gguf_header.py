"""Parses a GGUF header in time and memory that its counts cannot inflate.

"GGUF" | version u32 | tensor count u64 | key count u64 | keys and values | tensor entries | padding | data
"""

import contextlib
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantmesh_loader.settings import Settings
from quantmesh_loader.sources.lfs import refuse_lfs_pointer
from quantmesh_protos.errors import InvalidArgumentError

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")

# These limits are several times what the largest vocabularies and models need.
_MAX_BYTES = 128 << 20
_MAX_STRINGS = 3_000_000
_MAX_ENTRIES = 100_000
# This one applies to a key, a tensor's name and a token.
_MAX_NAME_BYTES = 1 << 16


class TruncatedError(InvalidArgumentError):
    """The file ends inside its header."""


@dataclass(frozen=True)
class TensorEntry:
    """Where a tensor lies. Its shape has the outermost axis first, and its offset is from the start of the file."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    path: Path
    # An array of strings is a list, and any other array is a NumPy array.
    metadata: Settings
    tensors: list[TensorEntry]


def read_header(path: Path, skip_vocabulary: bool = False) -> Header:
    """With `skip_vocabulary`, arrays of strings are left empty, which is several times as quick."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InvalidArgumentError(f"{path} is not a GGUF file; for a safetensors model, give its folder")
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return _Parser(path, data, skip_vocabulary).header()


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap, skip_vocabulary: bool) -> None:
        self._path = path
        self._data = data
        self._skip_vocabulary = skip_vocabulary
        self._position = len(b"GGUF")
        self._strings_left = _MAX_STRINGS

    def header(self) -> Header:
        version = self._scalar("I")
        if version not in (2, 3):
            what = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
            raise InvalidArgumentError(f"{self._path} {what}; little-endian versions 2 and 3 are supported")
        tensor_count = self._scalar("Q")
        key_count = self._scalar("Q")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise self._corrupt(f"it claims {tensor_count} tensors and {key_count} keys")

        values: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._string()
            if key in values:
                raise self._corrupt(f"the key {key!r:.80} occurs twice")
            values[key] = self._value(self._scalar("I"))
        metadata = Settings(str(self._path), values)

        entries = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.count("general.alignment", 32)
        start = self._position + -self._position % alignment
        tensors = [TensorEntry(name, shape, type_id, start + offset) for name, shape, type_id, offset in entries]
        return Header(self._path, metadata, tensors)

    def _tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._string()
        dimensions = self._scalar("I")
        if not 1 <= dimensions <= 4:
            raise self._corrupt(f"the tensor {name!r:.80} has {dimensions} dimensions")
        shape = tuple(reversed([self._scalar("Q") for _ in range(dimensions)]))
        type_id = self._scalar("I")
        offset = self._scalar("Q")
        return name, shape, type_id, offset

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string(longest=_MAX_BYTES)
        if kind != _ARRAY:
            return self._scalar(self._struct_code(kind))
        item_kind = self._scalar("I")
        count = self._scalar("Q")
        if item_kind != _STRING:
            dtype = np.dtype(f"<{self._struct_code(item_kind)}")
            return np.frombuffer(self._take(count * dtype.itemsize), dtype)
        self._strings_left -= count
        if self._strings_left < 0:
            raise self._corrupt(f"it claims an array of {count} strings")
        if self._skip_vocabulary:
            self._skip_strings(count)
            return []
        return [self._string() for _ in range(count)]

    def _skip_strings(self, count: int) -> None:
        end = self._position
        try:
            for _ in range(count):
                end += _LENGTH.size + _LENGTH.unpack_from(self._data, end)[0]
        except (struct.error, OverflowError):
            end = len(self._data) + 1
        self._take(end - self._position)

    def _struct_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self._corrupt(f"a value has the unknown type {kind}")
        return _SCALARS[kind]

    def _scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _string(self, longest: int = _MAX_NAME_BYTES) -> str:
        (size,) = _LENGTH.unpack(self._take(8))
        if size <= _MAX_NAME_BYTES:
            return self._take(size).decode(errors="replace")
        if size <= longest:
            # A long string that is not UTF-8 has a false length, which has run into the weights.
            with contextlib.suppress(UnicodeDecodeError):
                return self._take(size).decode()
        raise self._corrupt(f"it claims a string of {size} bytes")

    def _take(self, size: int) -> bytes:
        start = self._position
        self._position += size
        if self._position > _MAX_BYTES:
            raise self._corrupt(f"it claims a header of over {_MAX_BYTES >> 20} MiB")
        if self._position > len(self._data):
            raise TruncatedError(f"{self._path} is truncated: it ends inside its header; download it again")
        return self._data[start : self._position]

    def _corrupt(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._path} is corrupt: {problem}; download it again")
