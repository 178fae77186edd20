"""What each plain cue reads of each image: its pixels, its file, and the label file's other columns."""

import os
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.images.decoding.pixels import chunks, facts_of
from raydebias.images.decoding.store import Chunk, PictureStore
from raydebias.images.readers.split_names import split_in
from raydebias.images.table import Images, clean
from raydebias.progress import Meter

REGIONS = ("of the whole picture", "at the centre", "at the border")
CORNERS = ("top left", "top right", "bottom left", "bottom right")
CELLS = 7  # A corner is a quarter of the side, seen as this many cells each way.
IN_A_REGION = {"brightness": 1, "colour": 2, "saturation": 1}
# How many numbers each measure has.
WIDTHS = {
    **{f"{what} {where}": width for where in REGIONS for what, width in IN_A_REGION.items()},
    "sharpness": 1,
    **{f"the {corner} corner": 4 * CELLS**2 for corner in CORNERS},
}
# From RGB to brightness, red against green, and yellow against blue.
OPPONENTS = torch.tensor([[0.299, 0.587, 0.114], [1, -1, 0], [0.5, 0.5, -1]])
# Raise this whenever a picture would give other numbers.
VERSION = 1
BATCH_PIXELS = 2**18  # Few enough to stay in a CPU's cache.


def measures(images: Images) -> dict[str, np.ndarray]:
    """A generated benchmark's are not stored: its small pictures are quicker to measure than to look up."""
    numbers = np.concatenate(list(map(_in_batches, chunks(images)))) if images.generated else _stored(images)
    ends = np.cumsum(list(WIDTHS.values()))
    return dict(zip(WIDTHS, np.split(numbers, ends[:-1], axis=1), strict=True))


def _stored(images: Images) -> np.ndarray:
    store = PictureStore("measures", *images.framing.key, WIDTHS, VERSION)
    new = images.where([key not in store for key in images.keys])
    meter = Meter("Measuring images", len(new), quiet_seconds=1)
    for chunk in chunks(new):
        store.add(chunk.keys, _in_batches(chunk))
        meter.add(len(chunk.keys))
    return store.get(images.keys)


def _in_batches(chunk: Chunk) -> np.ndarray:
    pixels = torch.from_numpy(chunk.pixels())
    batch_size = max(BATCH_PIXELS // pixels.shape[-1] ** 2, 1)
    return torch.cat([_measure(batch / 255) for batch in pixels.split(batch_size)]).numpy()


def _measure(images: Tensor) -> Tensor:
    """The numbers of each image, in the order of WIDTHS."""
    colours = torch.einsum("oc,nchw->nohw", OPPONENTS, images)
    highest = images.amax(dim=1, keepdim=True)
    lowest = images.amin(dim=1, keepdim=True)
    saturation = (highest - lowest) / highest.clamp(min=0.05)
    edges = _edges(colours[:, :1])
    means = _region_means(torch.cat([colours, saturation], dim=1))
    sharpness = edges.mean(dim=(2, 3))
    corners = _corners(torch.cat([colours, edges], dim=1))
    return torch.cat([means, sharpness, *corners], dim=1)


def _edges(grey: Tensor) -> Tensor:
    """The size of the Laplacian."""
    padded = F.pad(grey, (1, 1, 1, 1), mode="replicate")
    around = padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1] + padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]
    return (around - 4 * grey).abs()


def _region_means(planes: Tensor) -> Tensor:
    side = planes.shape[-1]
    inward = torch.minimum(torch.arange(side), torch.arange(side).flip(0))
    depth = torch.minimum(inward[:, None], inward).flatten()
    masks = torch.stack([depth >= 0, depth >= side // 3, depth < side // 8]).float()
    weights = masks / masks.sum(dim=1, keepdim=True)
    return (planes.flatten(2) @ weights.T).mT.flatten(1)


def _corners(planes: Tensor) -> list[Tensor]:
    quarter = planes.shape[-1] // 4
    ends = (slice(None, quarter), slice(-quarter, None))
    corners = []
    for down in ends:
        for across in ends:
            cells = F.adaptive_avg_pool2d(planes[..., down, across], CELLS)
            # Without the corner's mean, which the border's measures have already.
            corners.append((cells - cells.mean(dim=(2, 3), keepdim=True)).flatten(1))
    return corners


class Column(NamedTuple):
    name: str
    values: np.ndarray  # Numbers as (image, dimension), or one text for each image.
    given: bool = False  # The user wrote it, so it may be the labels or a running number under another name.

    def of(self, rows: np.ndarray) -> "Column":
        return self._replace(values=self.values[rows])


def cue_columns(images: Images) -> list[Column]:
    columns = [Column(name, values) for name, values in measures(images).items()]
    if not images.files:
        return columns
    columns += _of_files(facts_of(images))
    columns.append(Column("sub-folder", _sub_folders(images.names, images.classes), given=True))
    for number, name in enumerate(images.extra_columns):
        texts = np.array([item.extra[number][:200] for item in images.items])
        columns.append(Column(f"the column '{name}'", _ranked(texts), given=True))
    return columns


def _of_files(facts: np.ndarray) -> list[Column]:
    width = np.log(facts["width"].astype(float))
    height = np.log(facts["height"].astype(float))
    return [
        Column("size and shape", np.stack([width + height, width - height], axis=1)),
        Column("file format", facts["format"]),
        Column("camera tag", facts["camera"]),
    ]


def _sub_folders(names: list[str], classes: list[str]) -> np.ndarray:
    """Without the folders that all images share, and those named after a class or a split, which give the labels."""
    labelling = {name.casefold() for name in (*classes, "..")}
    paths = [PurePosixPath(name).parts[:-1] for name in names]
    shared = len(os.path.commonprefix(paths))  # noqa: RUF071 (of tuples, so whole folders)
    folders = []
    for parts in paths:
        own = [part for part in parts[shared:] if clean(part).casefold() not in labelling and not split_in(part)]
        folders.append("/".join(own))
    return np.array(folders)


def _ranked(texts: np.ndarray) -> np.ndarray:
    """Where most values are rare, as measurements, dates and ids are, their order is all that can tell."""
    values, numbers, counts = np.unique(texts, return_inverse=True, return_counts=True)
    if np.median(counts[numbers]) >= 5:
        return texts
    try:
        measurements = np.array([float(text or 0) for text in values], np.float32)
    except ValueError:
        return numbers[:, None].astype(float)
    return np.nan_to_num(measurements)[numbers, None]
