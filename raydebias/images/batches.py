"""Batches of training rows: how they reach the device, and how each image is changed at random there."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn import functional as F

from raydebias.config.sections import TrainSpec
from raydebias.images.dataset import Split

WIDEST_CROP = 4 / 3
# From RGB to brightness and two axes of colour, about which the hue turns.
YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
HUE_TURNS = 0.25  # For each unit of jitter, as in SimCLR.
Rows = slice | list[int]
Loaded = TypeVar("Loaded")
# Smaller rows reach a CPU sooner than a thread can hand them over.
PREFETCHED_BYTES = 3 * 64 * 64
_THREAD = ThreadPoolExecutor(1, "raydebias-loader")


@dataclass(frozen=True)
class Batch:
    rows: Tensor  # Positions in the training set.
    inputs: Tensor  # Float images in [0, 1], or a frozen backbone's features.
    labels: Tensor


@dataclass(frozen=True)
class BiasBatch(Batch):
    """What a method gets only if it declares that it reads bias labels."""

    bias: Tensor


@dataclass(frozen=True)
class DrawnBatch(Batch):
    """Of a stackable method. Any of its tensors may have a leading axis of trials."""

    drawn: dict[str, Tensor]  # This step's share of all that was drawn for the pass.


def as_float(inputs: Tensor, dtype: torch.dtype) -> Tensor:
    if inputs.dtype != torch.uint8:
        return inputs.to(dtype)
    wide = torch.promote_types(dtype, torch.float32)  # A CPU's direct cast to bf16 is not vectorised.
    return inputs.to(wide).mul_(1 / 255).to(dtype)


def augment(images: Tensor, train: TrainSpec, rng: np.random.Generator, count: int, own: Rows) -> Tensor:
    """`images` are the `own` rows of a batch of `count`. Draws are for all of it, so that workers agree on them."""
    if train.flip or train.shift:
        shifts = rng.integers(-train.shift, train.shift + 1, (2, count))
        flips = rng.random(count) < 0.5 if train.flip else np.zeros(count, bool)
        images = shift(images, shifts[:, own], flips[own])
    if train.resized_crop < 1:
        draws = rng.random((4, count))
        images = resized_crop(as_float(images, torch.float32), train.resized_crop, draws[:, own])
    if train.jitter:
        changes = train.jitter * rng.uniform(-1, 1, (4, count))
        images = jitter(as_float(images, torch.float32), changes[:, own])
    return images


def shift(images: Tensor, shifts: np.ndarray, flips: np.ndarray) -> Tensor:
    """Move each image up and left by its two `shifts`, repeating the border, and mirror those with `flips`."""
    count, channels, height, width = images.shape
    if images.is_cpu:  # NumPy copies a window a line at a time, and torch a value at a time.
        most = int(np.abs(shifts).max())
        padded = F.pad(images, (most,) * 4, "replicate").numpy()
        windows = sliding_window_view(padded, (height, width), (2, 3))
        moved = windows[np.arange(count), :, shifts[0] + most, shifts[1] + most]
        moved[flips] = moved[flips, ..., ::-1]
        return torch.from_numpy(moved)
    rows = (np.arange(height) + shifts[0, :, None]).clip(0, height - 1)
    columns = (np.arange(width) + shifts[1, :, None]).clip(0, width - 1)
    columns = np.where(flips[:, None], columns[:, ::-1], columns)
    down = torch.from_numpy(rows * width).to(images.device, non_blocking=True)
    across = torch.from_numpy(columns).to(images.device, non_blocking=True)
    pixels = (down[:, :, None] + across[:, None, :]).view(count, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, pixels).view(images.shape)


def resized_crop(images: Tensor, least: float, draws: np.ndarray) -> Tensor:
    """Enlarge a box of at least `least` of the area. Four `draws` from 0 to 1 give its area, shape and place."""
    area = least + (1 - least) * draws[0]
    aspect = np.minimum(WIDEST_CROP, 1 / area) ** (2 * draws[1] - 1)
    sides = np.sqrt([area * aspect, area / aspect])
    affine = np.zeros((len(images), 2, 3))
    affine[:, 0, 0], affine[:, 1, 1] = sides
    affine[:, :, 2] = ((1 - sides) * (2 * draws[2:] - 1)).T
    grid = F.affine_grid(_like(affine, images), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def jitter(images: Tensor, changes: np.ndarray) -> Tensor:
    """Change each image's brightness, contrast, saturation and hue: together, one affine map of its colours."""
    brightness, contrast, saturation = 1 + changes[:3]
    angle = 2 * math.pi * HUE_TURNS * changes[3]
    turn = np.zeros((len(images), 3, 3))
    turn[:, 0, 0] = 1
    turn[:, 1, 1] = turn[:, 2, 2] = saturation * np.cos(angle)
    turn[:, 2, 1] = saturation * np.sin(angle)
    turn[:, 1, 2] = -turn[:, 2, 1]
    colours = _like((brightness * contrast)[:, None, None] * np.linalg.inv(YIQ) @ turn @ YIQ, images)
    grey = (images.mean(dim=(2, 3)) * _like(np.outer(brightness * (1 - contrast), YIQ[0]), images)).sum(dim=1)
    return torch.baddbmm(grey[:, None, None], colours, images.flatten(2)).clamp_(0, 1).view(images.shape)


def _like(values: np.ndarray, images: Tensor) -> Tensor:
    return torch.from_numpy(values).to(images.dtype).to(images.device, non_blocking=True)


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
