"""Brings rows of a split to the device, where it pays a step ahead."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from raydebias.data.augmentation import Rows
from raydebias.data.dataset import Split

Loaded = TypeVar("Loaded")
# Smaller rows reach a CPU sooner than a thread can hand them over.
PREFETCHED_BYTES = 3 * 64 * 64
_THREAD = ThreadPoolExecutor(1, "raydebias-loader")


def resident(inputs: Tensor, device: torch.device) -> Tensor:
    """`inputs` on the device where they leave room for other trials, and mapped from disk otherwise."""
    if device.type == "cuda" and inputs.nbytes > torch.cuda.mem_get_info(device)[0] // 8:
        return inputs
    return inputs.to(device)


def one_ahead(items: Iterable[Loaded]) -> Iterator[Loaded]:
    """Makes each item before it yields the one before."""
    waiting: deque[Loaded] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > 1:
            yield waiting.popleft()
    yield from waiting


class Loader:
    def __init__(self, split: Split, device: torch.device) -> None:
        self.split = split
        self.device = device
        self._ahead = split.inputs.is_cpu and (device.type == "cuda" or split.inputs[0].nbytes >= PREFETCHED_BYTES)
        self.pending: dict[Tensor, Future[Tensor]] = {}

    def prefetch(self, rows: Tensor, own: Rows) -> None:
        """Start what `load` will be asked for with this very tensor."""
        if self._ahead:
            self.pending[rows] = _THREAD.submit(self._read, rows[own])

    def load(self, rows: Tensor, own: Rows) -> Tensor:
        started = self.pending.pop(rows, None)
        read = started.result() if started else self._read(rows[own])
        return read.to(self.device, non_blocking=True)

    def _read(self, rows: Tensor) -> Tensor:
        stored = self.split.inputs
        positions = self.split.locate(rows)
        if stored.device.type == self.device.type:
            return stored.index_select(0, positions)
        with torch.cuda.device(self.device):  # Or pinning starts CUDA on the first card.
            pinned = torch.empty(len(rows), *stored.shape[1:], dtype=stored.dtype, pin_memory=True)
        return torch.index_select(stored, 0, positions, out=pinned)
