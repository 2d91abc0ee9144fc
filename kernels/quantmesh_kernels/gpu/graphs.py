"""Replays a program's launches as CUDA graphs, since Python launches the kernels of a small step too slowly.

Nothing is captured ahead of time. A shape's first batch runs without a graph, which also compiles its kernels, and its
second is captured.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from quantmesh_kernels.gpu.device import Device

Play = Callable[[], dict[str, Tensor]]

_MOST_SHAPES = 128  # Beyond them, the one that has gone unused for longest is forgotten.
_CAPTURE_LOCK = threading.Lock()


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: dict[str, Tensor]


@functools.cache
def _capture_stream(place: torch.device) -> torch.cuda.Stream:
    """All captures share one stream, since torch keeps a workspace for cuBLAS on each stream for good."""
    return torch.cuda.Stream(place)


class Graphs:
    """One program's graphs. They share their memory, so a replay's outputs last only until the next replay."""

    def __init__(self, device: Device, most_rows: dict[str, int]) -> None:
        self._device = device
        self._most_rows = most_rows  # Of each output.
        self._buffers: dict[str, Tensor] = {}
        self.clear()

    def clear(self) -> None:
        self._graphs: collections.OrderedDict[Hashable, _Graph | None] = collections.OrderedDict()
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, shape: Hashable, play: Play) -> dict[str, Tensor]:
        if shape not in self._graphs:
            outputs = play()
            for name in outputs.keys() - self._buffers.keys():
                self._buffers[name] = self._device.empty(self._most_rows[name], outputs[name].shape[1])
            self._graphs[shape] = None
            if len(self._graphs) > _MOST_SHAPES:
                self._graphs.popitem(last=False)
            return outputs
        captured = self._graphs[shape] or self._capture(play)
        self._graphs[shape] = captured
        self._graphs.move_to_end(shape)
        captured.graph.replay()
        return captured.outputs

    def _capture(self, play: Play) -> _Graph:
        if not any(self._graphs.values()):  # Torch closes a pool when its last graph goes.
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would wait for the running step, and empty the allocator's cache.
        with _CAPTURE_LOCK, torch.cuda.stream(_capture_stream(self._device.place)):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL has threads of its own.
            try:
                outputs = {name: self._buffers[name][: len(rows)].copy_(rows) for name, rows in play().items()}
            finally:
                graph.capture_end()
        return _Graph(graph, outputs)
