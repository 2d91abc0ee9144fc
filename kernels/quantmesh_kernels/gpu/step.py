"""Runs a description on a GPU. Decoding replays CUDA graphs, since Python launches kernels too slowly for it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantmesh_kernels.gpu.batches import Shape, encode
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.recorder import Recorder
from quantmesh_kernels.ops import Batch, Description, Floats, Segment, Step, StepConfig

_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
_GRAPH_WORDS = 1 << 20  # a batch whose page tables are longer runs without a graph


def compile_step(describe: Description, settings: StepConfig, device: Device, group: Any = None) -> Step:
    """`group` is the ranks' process group, if there are several. All must be given the same batches."""
    return _Step(describe, settings, device, group)


def warm_up(step: Step, sequences: int, tokens: int) -> None:
    """Compiles the usual kernels and captures the graphs, so that no request waits for that. It writes to page 0."""
    sizes = [size for size, below in zip(_GRAPH_SIZES, (0, *_GRAPH_SIZES), strict=False) if below < sequences]
    for size in reversed(sizes):  # the smaller graphs then fit the memory of the larger
        step(Batch([0] * size, [Segment(0, 1, [0])] * size, range(size)))
    for count in {min(tokens, each) for each in (16, 64, 128, 256, 512)}:
        step(Batch([0] * count, [Segment(0, count, [0] * count)], [0]))


class _Step:
    def __init__(self, describe: Description, settings: StepConfig, device: Device, group: Any) -> None:
        self._device, self._padding = device, Segment(0, 1, [settings.pages])
        self._recorder = Recorder(device, settings, group)
        self._result = describe(self._recorder)
        self._words = device.empty(_GRAPH_WORDS, dtype=torch.int32)
        self._replays: dict[Shape, Callable[[], Tensor]] = {}
        self._on_gpu = device.place.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if self._on_gpu else None

    @torch.inference_mode()
    def __call__(self, batch: Batch) -> Floats:
        wanted, count = len(batch.selected), len(batch.tokens)
        decoding = len(batch.segments) == count <= _GRAPH_SIZES[-1]
        if decoding:
            extra = min(size for size in _GRAPH_SIZES if size >= count) - count
            selected = [*batch.selected, *[0] * (count + extra - wanted)]
            batch = Batch([*batch.tokens, *[0] * extra], [*batch.segments, *[self._padding] * extra], selected)
        shape, words = encode(batch, self._recorder.run_tokens)
        # Each thread has a current device of its own.
        with torch.cuda.device(self._device.place) if self._on_gpu else contextlib.nullcontext():
            if decoding and len(words) <= _GRAPH_WORDS:
                self._words[: len(words)].copy_(torch.from_numpy(words))
                if shape not in self._replays:
                    self._replays[shape] = self._capture(shape)
                result = self._replays[shape]()
            else:
                result = self._recorder.play(shape.view(self._device.upload(words)), self._result)
            # The type and device are named because the program around `LLM` may have changed torch's defaults.
            copied = torch.empty((wanted, result.shape[1]), dtype=torch.float32, device="cpu", pin_memory=self._on_gpu)
            copied.copy_(result[:wanted])
        rows: Floats = copied.numpy()
        return rows

    def _capture(self, shape: Shape) -> Callable[[], Tensor]:
        def play() -> Tensor:
            return self._recorder.play(shape.view(self._words), self._result)

        if not self._on_gpu:
            return play
        play()  # compiles and connects, which cannot be captured; storing the same keys twice does no harm
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):  # NCCL has threads of its own
            result = play()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
