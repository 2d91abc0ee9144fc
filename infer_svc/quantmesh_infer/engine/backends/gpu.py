"""The `Backend` of a GPU: its memory, and the Triton kernels. Importing it imports torch."""

import functools
import gc
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import torch
import triton

from quantmesh_infer.engine.backends import gpu_memory, gpu_records, machine, visible_gpus
from quantmesh_infer.engine.backends.interface import StepResults
from quantmesh_infer.engine.cache import sizing
from quantmesh_infer.engine.cache.layout import plan_layout
from quantmesh_infer.engine.cache.planning import DeviceLimits
from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_infer.model.decoder import declare_caches
from quantmesh_infer.model.descriptions import describe_model
from quantmesh_infer.model.shard import Shard, blank_shard
from quantmesh_kernels.batch import Batch
from quantmesh_kernels.communicator import Communicator
from quantmesh_kernels.draws import Draw
from quantmesh_kernels.gpu import device as gpu_device
from quantmesh_kernels.gpu import model_check
from quantmesh_kernels.gpu.program import Caches, Program
from quantmesh_kernels.gpu.recorder import Uploaded, record
from quantmesh_kernels.gpu.step import GpuStep
from quantmesh_kernels.ops import CacheMemory, Description, Floats, Step, StepConfig
from quantmesh_protos.entry import stage_ranks
from quantmesh_protos.errors import QuantmeshError
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.v1.model_pb2 import Manifest


def open_card(rank: int, dtype: str) -> gpu_device.Device:
    """Opens a rank's GPU, and makes it this thread's current one."""
    if not gpu_device.INTERPRETED:
        torch.cuda.set_device(visible_gpus.gpu_index(rank))
    return gpu_device.open_device(dtype)


def warm_up() -> None:
    """Does the slow parts of a start that are the same for every model: it opens the card, and starts Triton."""
    device = open_card(0, "bfloat16")
    gpu_records.software()
    if device.is_real:
        model_check.start_triton(device)


def compile_ahead(manifest: Manifest, options: ModelOptions, rank: int) -> None:
    """Compiles a model's kernels from the plan of its entry, unless an earlier start has checked them."""
    device = open_card(rank, manifest.dtype)
    if gpu_device.INTERPRETED:
        return
    spec = manifest.spec
    dtype = sizing.cache_dtype(manifest.dtype, options)
    length = sizing.context_length(spec, options)
    placements = plan_layout(declare_caches(spec), length, dtype).placements
    config = StepConfig(sizing.step_tokens(options), 1, dtype, placements=placements)
    # With no process group nothing is exchanged, so the description needs only to know its rank.
    stage = stage_ranks(manifest, rank)
    comm = cast(Communicator, SimpleNamespace(rank=stage.index(rank))) if len(stage) > 1 else None
    for index, describe in enumerate(describe_model(blank_shard(manifest, rank), comm)):
        if gpu_records.read(_check_record(device, manifest, rank, dtype, index)) is None:
            model_check.compile_kernels(describe, config, device)


def _card_name(device: gpu_device.Device) -> str:
    return torch.cuda.get_device_name(device.place) if device.is_real else "Triton's interpreter"


def _check_record(device: gpu_device.Device, manifest: Manifest, rank: int, kv_dtype: str, program: int | str) -> Path:
    """Names the record of a program's check. Models of the same blocks, shapes and formats share one."""
    digest = hashlib.sha256(manifest.spec.SerializeToString(deterministic=True))
    digest.update(manifest.shards[rank].SerializeToString(deterministic=True))
    return gpu_records.card_record(_card_name(device), manifest.dtype, kv_dtype, program, digest.hexdigest())


def _run_tower_step(step: GpuStep, batch: Batch) -> Mapping[str, Floats]:
    try:
        return step(batch)
    except torch.OutOfMemoryError:
        raise MemoryError from None


class GpuBackend:
    """One rank's GPU, which `devices.gpu_problem` has found to work. A draft model has `draft_bytes` of its share."""

    is_async = True
    runs_trees = False
    threads = 1
    # The interpreter compiles nothing that could be wrong, and would take hours over the check.
    checks_kernels = not gpu_device.INTERPRETED

    def __init__(self, shard: Shard, options: ModelOptions, comm: Communicator | None, draft_bytes: int = 0) -> None:
        self._manifest = shard.manifest
        self._rank = shard.rank
        self._comm = comm
        self._device = open_card(self._rank, shard.manifest.dtype)
        self._uploaded: Uploaded = {}
        self._steps: list[GpuStep] = []
        self._tower_steps: list[GpuStep] = []
        self._process_group = None
        self.kernels = f"{_card_name(self._device)}, Triton" if self._device.is_real else "Triton's interpreter"
        self.arithmetic: Sequence[str] = [self.kernels, *gpu_records.software()]

        self.total_bytes = self._measure_memory()[1]
        share = round(self.total_bytes * options.gpu_memory_utilization) - gpu_memory.CONTEXT_BYTES - draft_bytes
        free = gpu_memory.wait_for_free_bytes(lambda: self._measure_memory()[0], share)
        budget = gpu_memory.plan_budget(shard.manifest, self._rank, options, share, free)
        self.limits = DeviceLimits(budget.step_tokens, budget.cache_bytes, is_dedicated=True)
        self.fixed_bytes = budget.fixed_bytes
        self.notices = [budget.notice] if budget.notice else []

    def share_cores(self, ranks: int) -> None:
        """Does nothing, since the GPU's driver divides its time."""

    def compile(self, descriptions: Sequence[Description], config: StepConfig) -> list[Step]:
        if self._comm and not self._process_group:
            self._process_group = rendezvous.join_devices(self._comm, nccl=self._device.is_real)
        caches = Caches(self._device, config)
        return [self._compile_one(describe, config, caches) for describe in descriptions]

    def _compile_one(self, describe: Description, config: StepConfig, caches: Caches) -> Step:
        try:
            program = record(describe, config, self._device, self._uploaded)
            if self.checks_kernels:
                self._check_kernels(describe, program, config, len(self._steps))
            # The caches need the room that the uploads and the check have taken.
            torch.cuda.empty_cache()
            self._steps.append(GpuStep(program, config, self._device, self._process_group, caches))
        except torch.OutOfMemoryError:
            way_out = "lower --gpu-memory-utilization or --kv-cache-memory-bytes"
            raise QuantmeshError(f"the GPU ran out of memory while the model started; {way_out}") from None
        except (triton.TritonError, model_check.WrongResultError) as error:
            raise QuantmeshError(f"this model's kernels fail on the GPU; give --device cpu. {error}") from error
        return self._steps[-1]

    def compile_tower(self, descriptions: Sequence[tuple[Description, StepConfig]]) -> list[Step]:
        while self._tower_steps:
            self._tower_steps.pop().close()
        try:
            for index, (describe, config) in enumerate(descriptions):
                program = record(describe, config, self._device, self._uploaded)
                if self.checks_kernels:
                    self._check_kernels(describe, program, config, f"tower {index}")
                self._tower_steps.append(GpuStep(program, config, self._device))
        except torch.OutOfMemoryError:
            raise MemoryError from None
        except (triton.TritonError, model_check.WrongResultError) as error:
            raise QuantmeshError(f"this model's vision tower fails on the GPU; give --device cpu. {error}") from error
        return [functools.partial(_run_tower_step, step) for step in self._tower_steps]

    def launch(self, step: Step, batch: Batch) -> None:
        cast(GpuStep, step).launch(batch)

    def collect(self, step: Step, draws: Callable[[], Sequence[Draw]]) -> Callable[[], StepResults]:
        return cast(GpuStep, step).sample(draws())

    def take_progress(self) -> bool:
        """Reports none, since nothing can be seen within a step."""
        return False

    def cache_memory(self, steps: Sequence[Step]) -> tuple[CacheMemory, CacheMemory]:
        return cast(GpuStep, steps[0]).cache_memory()

    def fence(self) -> Callable[[], None]:
        with self._device.current():
            return self._device.mark()

    def trim_cache(self, step: Step, first_page: int, first_slot: int) -> None:
        """Does nothing: the cache is allocated whole, within the model's own share."""

    def close(self) -> None:
        for steps in (self._steps, self._tower_steps):
            while steps:
                steps.pop().close()
        self._uploaded.clear()
        self._process_group = None
        if self._device.is_real:
            gc.collect()
            torch.cuda.empty_cache()

    def _measure_memory(self) -> tuple[int, int]:
        """Gives the card's free and total bytes."""
        if not self._device.is_real:
            available = machine.available_memory()
            return available, available
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self._device.place)
        return free, total

    def _check_kernels(self, describe: Description, program: Program, config: StepConfig, name: int | str) -> None:
        """Checks a program's fast kernels. An op whose kernel fails, now or at an earlier start, gets a plain one."""
        path = _check_record(self._device, self._manifest, self._rank, config.kv_dtype, name)
        known = gpu_records.read(path) or {"tokens": 0, "failures": {}}
        failures: dict[str, str] = known["failures"]
        if known["tokens"] < config.max_tokens:
            if self._device.is_real:
                model_check.compile_kernels(describe, config, self._device)
            found = model_check.find_failures(program, config, self._device)
            failures |= {repr(kind): failure for kind, failure in found.items()}
            gpu_records.write(path, {"tokens": config.max_tokens, "failures": failures})
        if failures:
            program.plain_kinds |= {op.kind for op in program.ops if repr(op.kind) in failures}
        for failure in failures.values():
            self.notices.append(f"Warning: on this GPU, {failure}, so a plain and slower kernel takes its place")
