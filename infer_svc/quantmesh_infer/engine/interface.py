"""The two engines. They have the same methods, so that a worker and `LLM` need not know which they hold."""

from quantmesh_infer.engine.native_engine import Engine
from quantmesh_infer.engine.vllm_engine import VllmEngine
from quantmesh_kernels.communicator import Communicator
from quantmesh_protos.entry import Entry
from quantmesh_protos.options import ModelOptions

AnyEngine = Engine | VllmEngine


def open_engine(
    entry: Entry, options: ModelOptions, comm: Communicator | None = None, shares_memory: bool = False
) -> AnyEngine:
    return VllmEngine(entry, options) if options.engine == "vllm" else Engine(entry, options, comm, shares_memory)
