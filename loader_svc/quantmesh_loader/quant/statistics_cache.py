"""Keeps calibration's statistics on disk, and hands them from node to node.

CACHE/calibration/DIGEST/        finished statistics, named for their content
CACHE/calibration/KEY            a link to the statistics that one checkpoint and one text gave on this node
CACHE/calibration/KEY.partial/   a run that is under way or was killed, from which the next one resumes
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from quantmesh_loader import writing
from quantmesh_loader.progress import Report, following_writes
from quantmesh_loader.quant.statistics import digest_statistics
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.runtime.cache_folder import cache_folder

# A run keeps its intermediate tensors in this subfolder.
SCRATCH = "scratch"
# Statistics travel between nodes in pieces of this size.
_PIECE_BYTES = 1 << 24


def root() -> Path:
    return cache_folder() / "calibration"


def explained_writes() -> contextlib.AbstractContextManager[None]:
    return writing.explained(root(), f"calibration's statistics in {root()}", "set XDG_CACHE_HOME to another folder")


def find_or_gather(key: str, digest: str, gather: Callable[[Path], None], report: Report) -> Path:
    """Gives the folder of that `digest`, or else of that `key`. If there is neither, `gather` fills a new one."""
    link = root() / key
    partial = root() / f"{key}.partial"
    if digest and (root() / digest).is_dir():
        return root() / digest
    if link.is_dir():
        return link.resolve()
    with explained_writes(), _locked(key, report):
        if not link.is_dir():
            with _removed_on_failure(partial):
                (partial / SCRATCH).mkdir(parents=True, exist_ok=True)
                gather(partial)
                shutil.rmtree(partial / SCRATCH)
                final = root() / digest_statistics(partial)
                _publish(partial, final)
            link.unlink(missing_ok=True)
            link.symlink_to(final.name)
    return link.resolve()


@contextlib.contextmanager
def _locked(key: str, report: Report) -> Iterator[None]:
    """Holds the right to gather one key's statistics. While another run has it, its progress counts as this one's."""
    root().mkdir(parents=True, exist_ok=True)
    path = root() / f"{key}.lock"
    while True:
        with path.open("a") as lock:
            with following_writes(root(), f"{key}.partial/{SCRATCH}/*", report):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.fstat(lock.fileno()).st_nlink:  # The run before this one has removed the file.
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


@contextlib.contextmanager
def _removed_on_failure(partial: Path) -> Iterator[None]:
    """Removes a run that cannot succeed as it is. One that is only interrupted stays, so that the next can go on."""
    try:
        with explained_writes():
            yield
    except (writing.WriteError, InvalidArgumentError):
        shutil.rmtree(partial, ignore_errors=True)
        raise


def list_pieces(digest: str) -> list[tuple[str, int]]:
    """Lists the file name and offset of each piece of some statistics. The list is empty if this node lacks them."""
    files = sorted(_folder_of(digest).glob("*"))
    return [(file.name, offset) for file in files for offset in range(0, file.stat().st_size or 1, _PIECE_BYTES)]


def read_piece(digest: str, name: str, offset: int) -> bytes:
    with (_folder_of(digest) / Path(name).name).open("rb") as file:
        return os.pread(file.fileno(), _PIECE_BYTES, offset)


def write_piece(digest: str, name: str, offset: int, data: bytes, is_last: bool) -> None:
    """Stores a piece that came from another node. The last piece publishes the folder."""
    partial = _folder_of(digest).with_suffix(".received")
    with _removed_on_failure(partial):
        partial.mkdir(parents=True, exist_ok=True)
        with open(os.open(partial / Path(name).name, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if is_last:
            _publish(partial, _folder_of(digest))


def _folder_of(digest: str) -> Path:
    assert re.fullmatch("[0-9a-f]+", digest)
    return root() / digest


def _publish(partial: Path, final: Path) -> None:
    try:
        partial.rename(final)
    except OSError:
        if not final.is_dir():
            raise
        shutil.rmtree(partial, ignore_errors=True)  # Another run has given the same statistics.
