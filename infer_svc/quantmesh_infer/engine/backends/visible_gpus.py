"""Which of the machine's GPUs this process sees, and which of those are assigned to it."""

import os
from collections.abc import Sequence

# This variable lists the assigned GPUs by their indexes among the visible ones.
_ASSIGNED_GPUS = "QUANTMESH_OWN_GPUS"


def show_gpus(assigned: Sequence[str], on_node: Sequence[str]) -> None:
    """Lets this worker see the GPUs of all its replica's workers on this node, and notes which are assigned to it.

    Both lists hold Ray's ids, and both are empty on a node with one GPU. NCCL must see the neighbours to map their
    memory. CUDA reads the variables once, so nothing in this process may have used it yet.
    """
    if not assigned:
        os.environ[_ASSIGNED_GPUS] = "0"
        return
    visible = list(dict.fromkeys(map(str, on_node)))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    os.environ["HIP_VISIBLE_DEVICES"] = ",".join(visible)
    os.environ[_ASSIGNED_GPUS] = ",".join(str(visible.index(str(gpu))) for gpu in assigned)


def assigned_gpus() -> list[int]:
    """Lists the indexes of this worker's GPUs. Without Ray, none is assigned."""
    return [int(index) for index in os.environ.get(_ASSIGNED_GPUS, "").split(",") if index]


def gpu_index(rank: int) -> int:
    """Gives the index of a rank's GPU. Without Ray, the ranks take the visible GPUs in order."""
    assigned = assigned_gpus()
    return assigned[0] if assigned else rank
