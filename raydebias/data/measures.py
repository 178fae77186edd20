"""Plain numbers about each picture's pixels, computed once for each picture."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.data.chunks import Chunk
from raydebias.data.decoding import chunks
from raydebias.data.listing import Images
from raydebias.data.picture_store import PictureStore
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
