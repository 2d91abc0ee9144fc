"""A checkpoint's version: a digest of its files' content, which is the same on every machine.

It tells apart checkpoints that were replaced or edited. It is no defence against a forgery, so each block gets only a
CRC-32, which is several times faster than SHA-256.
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

# Two threads are enough to keep ahead of a conversion.
_THREADS = 2


@contextlib.contextmanager
def digesting(source: Source, extra: object, report: Report) -> Iterator[Callable[[], str]]:
    """Reads the files in the background, and gives a function that waits for the version.

    The checkpoint's Python files count if they may be run. `extra` is any JSON value that should count too.
    """
    named_files = [("weights", file) for file in source.weights]
    if source.projector:
        named_files.append(("projector", source.projector))
    for file in source.side_files(source.trust_remote_code):
        named_files.append((file.relative_to(source.path).as_posix(), file))
    pending: list[tuple[str, int, list[Future[int]]]] = []

    def checksum_block(file: Path, start: int) -> int:
        checksum = 0
        with file.open("rb", buffering=0) as opened:
            for offset in range(start, start + _BLOCK_BYTES, _READ_BYTES):
                checksum = zlib.crc32(os.pread(opened.fileno(), _READ_BYTES, offset), checksum)
        heartbeat(report)
        return checksum

    def wait_for_digest() -> str:
        files = [(name, size, [block.result() for block in blocks]) for name, size, blocks in pending]
        return hashlib.sha256(json.dumps([files, extra]).encode()).hexdigest()

    pool = ThreadPoolExecutor(_THREADS)
    try:
        for name, file in named_files:
            size = file.stat().st_size
            blocks = [pool.submit(checksum_block, file, start) for start in range(0, size, _BLOCK_BYTES)]
            pending.append((name, size, blocks))
        yield wait_for_digest
    finally:
        pool.shutdown(cancel_futures=True)
