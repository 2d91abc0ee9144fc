"""Copies pages and state slots between a GPU and main memory, on a stream of its own, so that no step waits for it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantmesh_kernels.gpu.device import Device

# A write launches a kernel for each region, so it should move about this much.
_BATCH_BYTES = 16 << 20


@functools.cache
def _copy_stream(place: torch.device) -> torch.cuda.Stream:
    """Torch hands its streams out in turn. With another priority, this is never the one that captures graphs."""
    return torch.cuda.Stream(place, priority=-1)


class GpuCacheMemory:
    """A `CacheMemory`. Each region is a contiguous tensor, whose first dimension counts the items."""

    def __init__(self, device: Device, regions: Sequence[Tensor]) -> None:
        self._device = device
        self._regions = [region.flatten(1).view(torch.uint8) for region in regions]
        self._widths = [region.shape[1] for region in self._regions]
        self.item_bytes = sum(self._widths)
        self.batch_items = max(1, _BATCH_BYTES // max(1, self.item_bytes))

    def read(self, index: int, item: NDArray[np.uint8]) -> None:
        # A stage has no region if none of its layers keeps this kind of cache.
        if not self._regions:
            return
        with self._copying():
            torch.from_numpy(item).copy_(torch.cat([region[index] for region in self._regions]))

    def write(self, indexes: Sequence[int], items: NDArray[np.uint8]) -> None:
        if not self._regions:
            return
        with self._copying():
            rows = torch.tensor(indexes, device=self._device.place)
            parts = torch.from_numpy(items).to(self._device.place).split(self._widths, dim=1)
            for region, part in zip(self._regions, parts, strict=True):
                region.index_copy_(0, rows, part)

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        """Waits at its end for what was queued within it. It raises `MemoryError` if the card has no room to copy."""
        device = self._device
        stream = torch.cuda.stream(_copy_stream(device.place)) if device.is_real else contextlib.nullcontext()
        with torch.inference_mode(), device.current(), stream:
            try:
                yield
            except torch.OutOfMemoryError:
                raise MemoryError from None
            finally:
                device.mark()()
