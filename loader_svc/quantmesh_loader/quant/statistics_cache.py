"""Keeps calibration's statistics on disk, and hands them from node to node.

CACHE/calibration/DIGEST/        finished statistics, named for their content
CACHE/calibration/KEY            a link to those that one checkpoint and one text gave here
CACHE/calibration/KEY.partial/   a run that is under way or was killed, from which the next goes on
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from quantmesh_loader.progress import Report, following_writes
from quantmesh_loader.quant.statistics import digest_statistics
from quantmesh_protos.cache_folder import cache_folder
from quantmesh_protos.errors import QuantmeshError

SCRATCH = "scratch"  # within a run's folder
_PIECE_BYTES = 1 << 24


def root() -> Path:
    return cache_folder() / "calibration"


def find_or_gather(key: str, digest: str, gather: Callable[[Path], None], report: Report) -> Path:
    """Gives the folder of that `digest`, or else of that `key`. If there is neither, `gather` fills a new one."""
    link, partial = root() / key, root() / f"{key}.partial"
    if digest and (root() / digest).is_dir():
        return root() / digest
    if link.is_dir():
        return link.resolve()
    try:
        root().mkdir(parents=True, exist_ok=True)
        lock = (root() / f"{key}.lock").open("w")
    except OSError as error:
        raise QuantmeshError(f"calibration cannot write to {root()}: {error.strerror}; set XDG_CACHE_HOME") from None
    with lock:
        with following_writes(root(), f"{partial.name}/{SCRATCH}/*", report):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not link.is_dir():
            (partial / SCRATCH).mkdir(parents=True, exist_ok=True)
            gather(partial)
            shutil.rmtree(partial / SCRATCH)
            link.unlink(missing_ok=True)
            link.symlink_to(digest_statistics(partial))
            _publish(partial, root() / os.readlink(link))
    return link.resolve()


def list_pieces(digest: str) -> list[tuple[str, int]]:
    """Lists the names and offsets in which a folder is read. Empty if this node lacks it."""
    files = sorted(_checked(digest).glob("*"))
    return [(file.name, at) for file in files for at in range(0, file.stat().st_size or 1, _PIECE_BYTES)]


def read_piece(digest: str, name: str, offset: int) -> bytes:
    with (_checked(digest) / Path(name).name).open("rb") as file:
        return os.pread(file.fileno(), _PIECE_BYTES, offset)


def write_piece(digest: str, name: str, offset: int, data: bytes, is_last: bool) -> None:
    (partial := _checked(digest).with_suffix(".received")).mkdir(parents=True, exist_ok=True)
    with open(os.open(partial / Path(name).name, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if is_last:
        _publish(partial, _checked(digest))


def _checked(digest: str) -> Path:
    assert re.fullmatch("[0-9a-f]+", digest)
    return root() / digest


def _publish(partial: Path, final: Path) -> None:
    with contextlib.suppress(OSError):  # another run has given the same
        partial.rename(final)
    shutil.rmtree(partial, ignore_errors=True)
