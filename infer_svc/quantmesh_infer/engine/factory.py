"""Opens the engine that a model's options ask for."""

from quantmesh_infer.engine.interface import Engine
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.native_engine import NativeEngine
from quantmesh_infer.engine.vllm_engine import VllmEngine
from quantmesh_kernels.communicator import Communicator
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions


def open_engine(
    entry: Entry, options: ModelOptions, comm: Communicator | None = None, shares_memory: bool = False
) -> Engine:
    """Opens rank 0. `ModelRunner` says what the last two arguments are for."""
    if options.engine == "vllm":
        return VllmEngine(entry, options)
    return NativeEngine(ModelRunner(entry, options, comm, shares_memory), options)
