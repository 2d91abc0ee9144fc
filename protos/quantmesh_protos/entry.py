"""An entry of the shard store, as its readers see it.

    STORE/KEY/manifest.pb    the index, and then its CRC-32; readers hold a shared flock on it
    STORE/KEY/rank-N.bin     the arrays of one rank, each aligned to ALIGNMENT bytes

An entry for vLLM also has the config and tokenizer files of a model's folder.

The kernel drops a lock when its process dies, so a crashed reader never pins an entry.
"""

import contextlib
import fcntl
import os
import zlib
from pathlib import Path
from typing import Self

from google.protobuf.message import DecodeError

from quantmesh_protos.errors import NotFoundError
from quantmesh_protos.v1.model_pb2 import Manifest

# Raise it with any change to the manifest's meaning, to a packed layout, or to what a reader makes of a checkpoint.
LAYOUT_VERSION = 12
MANIFEST_FILE = "manifest.pb"
ALIGNMENT = 64


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def seal(manifest: Manifest) -> bytes:
    """Gives the content of a manifest's file."""
    data = manifest.SerializeToString()
    return data + _checksum(data)


def unseal(data: bytes) -> Manifest:
    """Reads the content of a manifest's file, or raises ValueError."""
    if data[-4:] == _checksum(data[:-4]):
        with contextlib.suppress(DecodeError):
            return Manifest.FromString(data[:-4])
    raise ValueError("its manifest is damaged, or of another version")


class Entry:
    """An entry that is whole and of this layout version, held against eviction until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = (path / MANIFEST_FILE).open("rb")
        except OSError as error:
            raise NotFoundError(f"no store entry at {path}: {error.strerror}") from None
        try:
            self.manifest = self._lock_and_read()
        except (OSError, ValueError) as error:
            self.close()
            raise NotFoundError(f"the store entry at {path} cannot be used: {error}") from None

    def _lock_and_read(self) -> Manifest:
        fcntl.flock(self._file, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(self._file.fileno()), (self.path / MANIFEST_FILE).stat()):
            raise ValueError("it was evicted")
        manifest = unseal(self._file.read())
        if manifest.layout_version != LAYOUT_VERSION:
            raise ValueError(f"it has layout version {manifest.layout_version}, not {LAYOUT_VERSION}")
        if not manifest.shards or any((self.path / s.file).stat().st_size != s.size for s in manifest.shards):
            raise ValueError("it is incomplete")
        return manifest

    def note_use(self) -> None:
        """Makes it the last in line for eviction."""
        with contextlib.suppress(OSError):  # the store may be read-only
            os.utime(self.path)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
