"""Opens the engine that a model's options ask for."""

from quantmesh_infer.engine.gpu_engine import GpuEngine
from quantmesh_infer.engine.interface import Engine
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.native_engine import NativeEngine
from quantmesh_infer.engine.pooling_engine import PoolingEngine
from quantmesh_infer.engine.vllm_engine import VllmEngine
from quantmesh_kernels.communicator import Communicator
from quantmesh_protos.entry import Entry
from quantmesh_protos.errors import invalid
from quantmesh_protos.options import ModelOptions


def open_engine(
    entry: Entry,
    options: ModelOptions,
    comm: Communicator | None = None,
    shares_memory: bool = False,
    draft: Entry | None = None,
) -> Engine:
    """Opens rank 0. `ModelRunner` says what `comm` and `shares_memory` are for. `draft` holds the draft model."""
    if options.engine == "vllm":
        return VllmEngine(entry, options)
    runner = ModelRunner(entry, options, comm, shares_memory)
    if entry.manifest.spec.HasField("pooling"):
        if options.speculation.is_demanded:
            raise invalid("speculative_config", "this model generates no text; leave the option out")
        return PoolingEngine(runner)
    if options.device == "cuda":
        return GpuEngine(runner, options)
    draft_options = ModelOptions(model=options.model, max_num_seqs=1, device="cpu")
    return NativeEngine(runner, options, ModelRunner(draft, draft_options, beside=runner) if draft else None)
