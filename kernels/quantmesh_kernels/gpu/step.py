"""Runs a description on a GPU. Decoding replays CUDA graphs, since Python launches kernels too slowly for it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantmesh_kernels.batch import Batch, PageTable, Segment, make_batch
from quantmesh_kernels.gpu.batches import Shape, encode, pad_decoding
from quantmesh_kernels.gpu.device import Device
from quantmesh_kernels.gpu.recorder import Recorder
from quantmesh_kernels.gpu.sampling import ON_HOST, Sampler
from quantmesh_kernels.ops import Description, Draws, Floats, Sampled, SamplingStep, Step, StepConfig

_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
_GRAPH_WORDS = 1 << 20  # a batch whose page tables are longer runs without a graph


def compile_step(describe: Description, config: StepConfig, device: Device, group: Any = None) -> SamplingStep:
    """Records a description. `group` is the process group of several ranks, which must all get the same batches."""
    return _Step(describe, config, device, group)


def warm_up(step: Step, sequences: int, tokens: int, cache_groups: int, has_state: bool) -> None:
    """Compiles the usual kernels and captures the graphs, so that no request waits. It writes to page and slot 0."""

    def prompt(length: int) -> Segment:
        return Segment(0, length, [PageTable([0] * length)] * cache_groups, (-1, 0) if has_state else None)

    sizes = [size for size, below in zip(_GRAPH_SIZES, (0, *_GRAPH_SIZES), strict=False) if below < sequences]
    for size in reversed(sizes):  # the smaller graphs then fit the memory of the larger
        step(make_batch([0] * size, [prompt(1)] * size, range(size)))
    for count in {min(tokens, each) for each in (16, 64, 128, 256, 512)}:
        step(make_batch([0] * count, [prompt(count)], [0]))


class _Step:
    def __init__(self, describe: Description, config: StepConfig, device: Device, group: Any) -> None:
        self._device, self._spare_page, self._spare_slot = device, config.pages, config.state_slots
        self._recorder = Recorder(device, config, group)
        self._outputs = describe(self._recorder)
        self._words = device.empty(_GRAPH_WORDS, dtype=torch.int32)
        self._replays: dict[Shape, Callable[[], dict[str, Tensor]]] = {}
        self._on_gpu = device.place.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if self._on_gpu else None

    @torch.inference_mode()
    def __call__(self, batch: Batch) -> dict[str, Floats]:
        with self._on_device():
            return {name: self._download(output) for name, output in self._play(batch).items()}

    @torch.inference_mode()
    def launch(self, batch: Batch, draws: Draws) -> Callable[[], Sampled]:
        with self._on_device():
            sampler = Sampler(draws, self._device) if draws else None  # first, since an upload waits for the launches
            logits = self._play(batch)["logits"]
            tokens = sampler(logits) if sampler else logits[:1, :1]

        @torch.inference_mode()
        def wait() -> Sampled:
            with self._on_device():
                sampled: Sampled = tokens.tolist()[: len(draws)]
                if rows := [row for row, draw in enumerate(draws) if draw is None or sampled[row] == ON_HOST]:
                    for row, own in zip(rows, self._download(logits[rows]), strict=True):
                        sampled[row] = own
                return sampled

        return wait

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Each thread has a current device of its own."""
        return torch.cuda.device(self._device.place) if self._on_gpu else contextlib.nullcontext()

    def _play(self, batch: Batch) -> dict[str, Tensor]:
        recorder, wanted, count = self._recorder, len(batch["selected"]), len(batch["tokens"])
        decoding = len(batch["lengths"]) == count <= _GRAPH_SIZES[-1]
        if decoding and (wanted != count or count not in _GRAPH_SIZES):
            size = min(size for size in _GRAPH_SIZES if size >= count)
            batch = pad_decoding(batch, size, recorder.cache_groups, self._spare_page, self._spare_slot)
        shape, words = encode(batch, recorder.cache_groups, recorder.input_names, recorder.run_tokens)
        if decoding and len(words) <= _GRAPH_WORDS:
            self._words[: len(words)].copy_(torch.from_numpy(words))
            if shape not in self._replays:
                self._replays[shape] = self._capture(shape)
            outputs = self._replays[shape]()
        else:
            outputs = recorder.play(shape.view(self._device.upload(words)), self._outputs)
        return {name: output[:wanted] for name, output in outputs.items()}

    def _download(self, tensor: Tensor) -> Floats:
        # The type and device are named because the program around `LLM` may have changed torch's defaults.
        copied = torch.empty(tensor.shape, dtype=torch.float32, device="cpu", pin_memory=self._on_gpu)
        copied.copy_(tensor)
        rows: Floats = copied.numpy()
        return rows

    def _capture(self, shape: Shape) -> Callable[[], dict[str, Tensor]]:
        def play() -> dict[str, Tensor]:
            return self._recorder.play(shape.view(self._words), self._outputs)

        # A first run compiles and connects, which cannot be captured. Storing the same keys twice does no harm, but
        # a state must not advance twice, so that run's states go to the spare slot.
        rehearsal = shape.view(self._words.clone())
        if "states" in rehearsal.arrays:
            rehearsal.arrays["states"][3::4] = self._spare_slot
        if self._on_gpu or "states" in rehearsal.arrays:  # so that the interpreter tests that too
            self._recorder.play(rehearsal, self._outputs)
        if not self._on_gpu:
            return play
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):  # NCCL has threads of its own
            result = play()

        def replay() -> dict[str, Tensor]:
            graph.replay()
            return result

        return replay
