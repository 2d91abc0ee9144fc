"""A low-rank adapter as the kernels read it. It adds `up @ down` to some of a model's matrices.

    NAME.down   [rank, input]
    NAME.up     [panel, rank, 64], with the adapter's scale in it, and zeros after the last row

Both are float32, and NAME is a `Linear`'s.
"""

from collections.abc import Mapping

import numpy as np

from quantmesh_kernels.ops import Floats
from quantmesh_kernels.panels import PANEL


def pack_adapter(name: str, down: Floats, up: Floats) -> dict[str, Floats]:
    """`up` is `[output, rank]`."""
    panels = np.pad(up, ((0, -len(up) % PANEL), (0, 0))).reshape(-1, PANEL, up.shape[1]).swapaxes(1, 2)
    return {f"{name}.down": np.ascontiguousarray(down), f"{name}.up": np.ascontiguousarray(panels)}


def by_matrix(arrays: Mapping[str, Floats]) -> dict[str, tuple[int, Floats, Floats]]:
    """Gives each matrix's rank and its two arrays, flat."""
    downs = {name.removesuffix(".down"): array for name, array in arrays.items() if name.endswith(".down")}
    return {name: (len(down), down.reshape(-1), arrays[f"{name}.up"].reshape(-1)) for name, down in downs.items()}
