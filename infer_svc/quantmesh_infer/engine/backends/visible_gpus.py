"""Which of the machine's GPUs this process sees, and which of those are its own."""

import os
from collections.abc import Sequence

_OWN_GPUS = "QUANTMESH_OWN_GPUS"  # Their indexes among the visible ones.


def show_gpus(own: Sequence[str], on_node: Sequence[str]) -> None:
    """Lets this worker see the GPUs of all its replica's workers on this node, and notes which are its own.

    Both are Ray's ids, and both are empty on a node with one GPU. NCCL must see the neighbours to map their memory.
    CUDA reads the variables once, so nothing in this process may have used it yet.
    """
    if own:
        visible = list(dict.fromkeys(map(str, on_node)))
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ",".join(visible)
        os.environ[_OWN_GPUS] = ",".join(str(visible.index(str(gpu))) for gpu in own)
    else:
        os.environ[_OWN_GPUS] = "0"


def own_gpus() -> list[int]:
    return [int(index) for index in os.environ.get(_OWN_GPUS, "").split(",") if index]


def gpu_index(rank: int) -> int:
    """The index of a rank's GPU. Without Ray, the ranks take the visible GPUs in order."""
    own = own_gpus()
    return own[0] if own else rank
