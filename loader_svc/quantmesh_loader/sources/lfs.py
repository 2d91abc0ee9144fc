"""Recognizes a file that a clone without Git LFS has left as a pointer."""

from pathlib import Path

from quantmesh_protos.errors import InvalidArgumentError


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise InvalidArgumentError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
