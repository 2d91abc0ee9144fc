"""Keeps intermediate tensors on disk, so that they take no memory and a killed run can resume from them."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


class Scratch:
    """A mapping from names to tensors, with a file for each. A file appears only when it is complete."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return (self.folder / name).exists()

    def __getitem__(self, name: str) -> torch.Tensor:
        return load_file(self.folder / name)["values"]

    def __setitem__(self, name: str, values: torch.Tensor) -> None:
        partial = self.folder / f"{name}.partial"
        save_file({"values": values.contiguous()}, partial)
        partial.replace(self.folder / name)

    def discard(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
