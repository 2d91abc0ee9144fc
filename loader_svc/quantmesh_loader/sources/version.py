"""A checkpoint's version: a digest of its files' content, which is the same on every machine.

It tells apart checkpoints that were replaced or edited. It is no defence against a forgery, so each block gets only a
CRC-32, which is several times faster than SHA-256.

A node that stores only some of a replica's ranks must not read all of the checkpoint. Its version covers the first
block of each file, which has the header, and pages at even distances in the rest. The checksums of its shards cover the
rest of what it reads.
"""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from quantmesh_loader.progress import Report, heartbeat
from quantmesh_loader.sources.source import Source

_BLOCK_BYTES = 1 << 24
_READ_BYTES = 1 << 20

# A version that comes from a sample begins with this.
SAMPLED = "~"
_SAMPLE_BYTES = 1 << 12
_SAMPLES_PER_FILE = 2048
_MIN_SAMPLE_DISTANCE = 1 << 18

# Two threads are enough to keep ahead of a conversion.
_THREADS = 2


@contextlib.contextmanager
def digesting(source: Source, extra: object, report: Report, samples: bool = False) -> Iterator[Callable[[], str]]:
    """Reads the files in the background, and gives a function that waits for the version.

    The checkpoint's Python files count if they may be run. `extra` is any JSON value that should count too.
    """
    named_files = [("weights", file) for file in source.weights]
    if source.projector:
        named_files.append(("projector", source.projector))
    for file in source.side_files(source.trust_remote_code):
        named_files.append((file.relative_to(source.path).as_posix(), file))
    pending: list[tuple[str, int, list[Future[int]]]] = []

    def checksum_piece(file: Path, start: int, size: int) -> int:
        checksum = 0
        with file.open("rb", buffering=0) as opened:
            if size < _BLOCK_BYTES:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            for offset in range(start, start + size, _READ_BYTES):
                checksum = zlib.crc32(os.pread(opened.fileno(), min(size, _READ_BYTES), offset), checksum)
        heartbeat(report)
        return checksum

    def wait_for_digest() -> str:
        files = [(name, size, [block.result() for block in blocks]) for name, size, blocks in pending]
        return (SAMPLED if samples else "") + hashlib.sha256(json.dumps([files, extra]).encode()).hexdigest()

    pool = ThreadPoolExecutor(_THREADS)
    try:
        for name, file in named_files:
            size = file.stat().st_size
            blocks = [pool.submit(checksum_piece, file, *piece) for piece in _pieces(size, samples)]
            pending.append((name, size, blocks))
        yield wait_for_digest
    finally:
        pool.shutdown(cancel_futures=True)


def _pieces(size: int, samples: bool) -> list[tuple[int, int]]:
    """Lists the start and the length of each piece of a file that is read."""
    if not samples:
        return [(start, _BLOCK_BYTES) for start in range(0, size, _BLOCK_BYTES)]
    distance = max(_MIN_SAMPLE_DISTANCE, size // _SAMPLES_PER_FILE // _SAMPLE_BYTES * _SAMPLE_BYTES)
    return [(0, _BLOCK_BYTES), *((start, _SAMPLE_BYTES) for start in range(_BLOCK_BYTES, size, distance))]
