"""The `Backend` of a GPU: its memory, and the Triton kernels."""

from typing import cast

from quantmesh_infer.engine import devices, machine, rendezvous
from quantmesh_infer.engine.sizing import step_tokens
from quantmesh_infer.model.decoder import declare_states
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.ops import Description, SamplingStep, Step, StepConfig
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import ModelSpec

_GPU_RESERVE = 512 << 20  # for graphs, NCCL, and the allocator's gaps


class GpuBackend:
    """One rank's GPU, which `devices.gpu_problem` has found to work."""

    owns_memory = True
    threads = 1

    def __init__(self, shard: Shard, options: ModelOptions, comm: Communicator | None) -> None:
        import torch

        from quantmesh_kernels.gpu.device import INTERPRETED, open_device

        self._options, self._comm, self._real = options, comm, not INTERPRETED
        self.notices: list[str] = []
        self._has_state = bool(declare_states(shard.manifest.spec))
        manifest, rank = shard.manifest, comm.rank if comm else 0
        index = devices.gpu_index(rank)
        if self._real:
            torch.cuda.set_device(index)
        self._device = open_device(manifest.dtype)
        self.kernels = f"{torch.cuda.get_device_name(index)}, Triton" if self._real else "Triton's interpreter"

        free, total = torch.cuda.mem_get_info(index) if self._real else (machine.available_memory(),) * 2
        allowed, spec = free - round(total * (1 - options.gpu_memory_utilization)), manifest.spec
        widths = 2 * spec.vocab_size + 3 * max(_feed_forward_width(spec, layer) for layer in spec.layers)
        needed = manifest.shards[rank].size + 4 * step_tokens(options) * widths + _GPU_RESERVE
        if needed > allowed:
            raise QuantmeshError(
                f"the model needs {needed:,} bytes of the GPU before any KV cache, and may use {max(0, allowed):,}; "
                "raise --gpu-memory-utilization or --tensor-parallel-size, or give --device cpu"
            )
        self.cache_bytes = allowed - needed

    def share(self, ranks: int) -> None:
        """Does nothing, since a GPU is this rank's alone."""

    def compile(self, describe: Description, config: StepConfig) -> Step:
        import torch
        import triton

        from quantmesh_kernels.gpu.step import compile_step, warm_up

        ranks = self._comm and rendezvous.join_devices(self._comm, nccl=self._real)
        try:
            step = compile_step(describe, config, self._device, ranks)
            if self._real:
                groups = len({place.group for place in config.placements.values()})
                warm_up(step, self._options.max_num_seqs, config.max_tokens, groups, self._has_state)
        except torch.OutOfMemoryError:
            way_out = "lower --gpu-memory-utilization or --kv-cache-memory-bytes"
            raise QuantmeshError(f"the GPU ran out of memory while the model started; {way_out}") from None
        except triton.TritonError as error:  # the self-check does not try every layout and head size
            raise QuantmeshError(
                f"this model's kernels do not compile for the GPU; give --device cpu. {error}"
            ) from error
        return step

    def take_progress(self) -> bool:
        """Reports none, since nothing can be seen within a step."""
        return False

    def follow(self, step: Step, batch: Batch) -> None:
        cast(SamplingStep, step).launch(batch, [])()

    def trim_cache(self, step: Step, first_page: int, first_slot: int) -> None:
        """Does nothing: the cache is allocated whole, and no other replica could use its memory."""


def _feed_forward_width(spec: ModelSpec, layer: ModelSpec.Layer) -> int:
    """Counts the values that one token has at once in a layer's MLP and experts."""
    dense = layer.mlp.size + spec.hidden_size if layer.HasField("mlp") else 0
    return dense + layer.experts.active * (layer.experts.mlp.size + spec.hidden_size)
