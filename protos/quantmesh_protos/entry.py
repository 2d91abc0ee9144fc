"""An entry of the shard store, as its readers see it.

    STORE/KEY/manifest.pb    the index, and then its CRC-32; readers hold a shared flock on it
    STORE/KEY/rank-N.bin     the arrays of one of this node's ranks, each aligned to ALIGNMENT bytes

An entry for vLLM also has the config and tokenizer files of a model's folder.

The kernel drops a lock when its process dies, so a crashed reader never pins an entry. Entries are plain files, because
`multiprocessing.shared_memory` unlinks a segment when a reader exits.
"""

import contextlib
import fcntl
import os
import zlib
from pathlib import Path
from typing import Self

from google.protobuf.message import DecodeError

from quantmesh_protos.errors import NotFoundError
from quantmesh_protos.v1.model_pb2 import Manifest, ModelSpec

# Raise this with any change to the manifest's meaning, to a packed layout, or to how a checkpoint is read.
LAYOUT_VERSION = 17
MANIFEST_FILE = "manifest.pb"
# In a shard, this goes before the names of an assistant's tensors.
ASSISTANT_PREFIX = "assistant."
# This goes before those of a vision tower.
VISION_PREFIX = "vision."
ALIGNMENT = 64

_CHECKSUM_BYTES = 4


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")


def seal(manifest: Manifest) -> bytes:
    """Serializes a manifest and appends its checksum, which makes the content of its file."""
    data = manifest.SerializeToString()
    return data + _checksum(data)


def unseal(data: bytes) -> Manifest:
    """Reads the content of a manifest's file, or raises ValueError."""
    message = data[:-_CHECKSUM_BYTES]
    if data[-_CHECKSUM_BYTES:] == _checksum(message):
        with contextlib.suppress(DecodeError):
            return Manifest.FromString(message)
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
        stored = stored_shards(manifest).values()
        if not stored or any((self.path / shard.file).stat().st_size != shard.size for shard in stored):
            raise ValueError("it is incomplete")
        return manifest

    def note_use(self) -> None:
        """Makes the entry the last in line for eviction, unless the store is read-only."""
        with contextlib.suppress(OSError):
            os.utime(self.path)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stored_shards(manifest: Manifest) -> dict[int, Manifest.Shard]:
    """Gives the shards that an entry has files for, by rank."""
    return {rank: shard for rank, shard in enumerate(manifest.shards) if shard.file}


def runs_only_on_cpu(spec: ModelSpec) -> bool:
    """Tells whether a model needs ops that only the CPU back end has. Every such family has a residual of its own."""
    return spec.WhichOneof("residual") is not None


def has_ngram_table(spec: ModelSpec) -> bool:
    return any(layer.HasField("ngrams") for layer in spec.layers)


def stage_ranks(manifest: Manifest, rank: int) -> range:
    """Gives the ranks among which a rank's layers are split, itself included."""
    size = max(1, len(manifest.shards) // (len(manifest.layer_cuts) + 1))
    return range(rank - rank % size, rank - rank % size + size)


def stage_layers(manifest: Manifest, rank: int) -> range:
    """Gives the layers that a rank runs."""
    bounds = [0, *manifest.layer_cuts, len(manifest.spec.layers)]
    stage = rank // len(stage_ranks(manifest, rank))
    index = (stage - 1) % (len(bounds) - 1)
    return range(bounds[index], bounds[index + 1])


def has_head(spec: ModelSpec) -> bool:
    """Says whether a model has a prediction head or an assistant, which runs as a second program."""
    return spec.HasField("assistant") or any(layer.HasField("prediction") for layer in spec.layers[-1:])
