"""Writes a command's output. It appears whole or not at all, and never takes the place of something of the user's."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from quantmesh_protos.errors import InvalidArgumentError, QuantmeshError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(QuantmeshError):
    """The system refused a write."""


@contextlib.contextmanager
def explained(place: Path, what: str, way_out: str) -> Iterator[None]:
    """Turns a failed write of `what`, somewhere in the folder `place`, into one sentence. Failed reads pass."""
    try:
        try:
            yield
        except SafetensorError as error:
            # The library gives the system's error only as a part of its text.
            match = re.search(r"\(os error (\d+)\)", str(error))
            if not match:
                raise
            number = int(match[1])
            raise OSError(number, os.strerror(number), str(place)) from None
    except OSError as error:
        file = Path(str(error.filename)) if error.filename else None
        is_about_place = file is not None and (file.is_relative_to(place) or place.is_relative_to(file))
        if not (is_about_place or error.errno in _NO_ROOM):
            raise
        remedy = f"free some space there, or {way_out}" if error.errno in _NO_ROOM else way_out
        raise WriteError(f"{what} cannot be written: {error.strerror}; {remedy}") from None


def check_new_file(target: Path) -> None:
    if os.path.lexists(target):
        raise InvalidArgumentError(f"{target} exists; name a new file")


def check_new_folder(target: Path) -> None:
    if not os.path.lexists(target):
        return
    if not target.is_dir():
        raise InvalidArgumentError(f"{target} exists and is not an empty folder; name a new one")
    if names := sorted(os.listdir(target)):
        raise InvalidArgumentError(f"{target} is not an empty folder, since it holds {names[0]}; name a new one")


@contextlib.contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """Gives a path to write to. Afterwards the file is moved to `target`, unless something else has appeared there."""
    with _staging(target.parent, target) as staging:
        yield staging / target.name
        _flush(staging)
        _move_file(staging / target.name, target)


@contextlib.contextmanager
def new_folder(target: Path, last: str) -> Iterator[Path]:
    """Gives a folder to write files to, which then becomes `target`.

    An empty folder of the user's stays in place, since it may be a mount point or a shell's working folder. The files
    are then moved into it, and the one named `last` after the others.
    """
    exists = target.is_dir()
    with _staging(target if exists else target.parent, target) as staging:
        yield staging
        _flush(staging)
        if exists:
            _move_files(staging, target, last)
            return
        if os.path.lexists(target):
            raise _appeared_error(target)
        staging.rename(target)  # Unlike a file, a folder cannot be renamed over anything that holds data.


@contextlib.contextmanager
def _staging(parent: Path, target: Path) -> Iterator[Path]:
    """Makes a hidden folder in `parent`, and any parents that are missing. What is not used is removed again."""
    staging = parent.absolute() / f".quantmesh-{uuid.uuid4().hex[:8]}.partial"
    missing = [folder for folder in staging.parents if not os.path.lexists(folder)]
    try:
        with explained(staging, str(target), "name another place"):
            staging.mkdir(parents=True)
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        # A parent that now holds the output cannot be removed, and stays.
        with contextlib.suppress(OSError):
            for folder in filter(Path.exists, missing):
                folder.rmdir()


def _flush(folder: Path) -> None:
    """Syncs the files, since some file systems, such as NFS, report a full disk only then."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _move_file(source: Path, target: Path) -> None:
    """Claims the name first, because a rename replaces a file and not every file system has hard links."""
    try:
        target.touch(exist_ok=False)
    except FileExistsError:
        raise _appeared_error(target) from None
    source.replace(target)


def _move_files(staging: Path, target: Path, last: str) -> None:
    if others := [path for path in target.iterdir() if path.name != staging.name]:
        raise _appeared_error(others[0])
    moved: list[Path] = []
    try:
        for path in sorted(staging.iterdir(), key=lambda path: path.name == last):
            _move_file(path, target / path.name)
            moved.append(target / path.name)
    except BaseException:
        for path in moved:
            path.unlink()
        raise


def _appeared_error(path: Path) -> InvalidArgumentError:
    return InvalidArgumentError(f"{path} appeared while the output was being written, and was kept; name a new place")
