"""Recognizes a file that a clone without Git LFS has left as a pointer."""

from pathlib import Path

from quantmesh_protos.errors import InvalidArgumentError

_POINTER_START = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_POINTER_START)) == _POINTER_START:
            raise InvalidArgumentError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
