"""What the native engine needs of a GPU: room for the KV cache, and a compiled step."""

from quantmesh_infer.engine import devices, machine, rendezvous
from quantmesh_infer.engine.sizing import step_tokens
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.ops import Description, Step, StepConfig
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions

_GPU_RESERVE = 512 << 20  # for graphs, NCCL, and the allocator's gaps


class Gpu:
    """One rank's GPU, which `devices.gpu_problem` has found to work."""

    def __init__(self, shard: Shard, options: ModelOptions, comm: Communicator | None) -> None:
        import torch

        from quantmesh_kernels.gpu.device import INTERPRETED, open_device

        self._options, self._comm, self._real = options, comm, not INTERPRETED
        self.notices: list[str] = []
        manifest, rank = shard.manifest, comm.rank if comm else 0
        index = devices.gpu_index(rank)
        if self._real:
            torch.cuda.set_device(index)
        self._device = open_device(manifest.dtype)
        self.kernels = f"{torch.cuda.get_device_name(index)}, Triton" if self._real else "Triton's interpreter"

        free, total = torch.cuda.mem_get_info(index) if self._real else (machine.available_memory(),) * 2
        allowed, spec = free - round(total * (1 - options.gpu_memory_utilization)), manifest.spec
        widths = 2 * spec.vocab_size + 3 * max(1, spec.experts.active) * (spec.mlp_size + spec.hidden_size)
        needed = manifest.shards[rank].size + 4 * step_tokens(options) * widths + _GPU_RESERVE
        if needed > allowed:
            raise QuantmeshError(
                f"the model needs {needed:,} bytes of the GPU before any KV cache, and may use {max(0, allowed):,}; "
                "raise --gpu-memory-utilization or --tensor-parallel-size, or give --device cpu"
            )
        own_heads = shard.matrices["layers.0.key"].shape[0] // spec.head_size
        self.cache_bytes = (allowed - needed) * spec.kv_heads // own_heads

    def share(self, ranks: int) -> None:
        """A GPU is this rank's alone."""

    def compile(self, describe: Description, settings: StepConfig) -> Step:
        import torch
        import triton

        from quantmesh_kernels.gpu.step import compile_step, warm_up

        ranks = self._comm and rendezvous.join_devices(self._comm, nccl=self._real)
        try:
            step = compile_step(describe, settings, self._device, ranks)
            if self._real:
                warm_up(step, self._options.max_num_seqs, settings.max_tokens)
        except torch.OutOfMemoryError:
            way_out = "lower --gpu-memory-utilization or --kv-cache-memory-bytes"
            raise QuantmeshError(f"the GPU ran out of memory while the model started; {way_out}") from None
        except triton.TritonError as error:  # the self-check does not try every layout and head size
            raise QuantmeshError(
                f"this model's kernels do not compile for the GPU; give --device cpu. {error}"
            ) from error
        return step

    def take_progress(self) -> bool:
        """Nothing can be seen within a step."""
        return False

    def trim_cache(self, first_page: int) -> None:
        """The cache is allocated whole, and no other replica could use its memory."""
