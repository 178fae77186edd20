"""Plain numbers about each picture's pixels, computed once for each picture."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raydebias.data.dataset import Dataset
from raydebias.data.picture_store import PictureStore
from raydebias.progress import Meter

REGIONS = ("of the whole picture", "at the centre", "at the border")
CORNERS = ("top left", "top right", "bottom left", "bottom right")
CELLS = 7  # A corner is a quarter of the side, seen as this many cells each way.
WIDTHS = {
    **{
        f"{what} {where}": width
        for where in REGIONS
        for what, width in (("brightness", 1), ("colour", 2), ("saturation", 1))
    },
    "sharpness": 1,
    **{f"a mark in the {corner} corner": 4 * CELLS**2 for corner in CORNERS},
}
# From RGB to brightness, red against green, and yellow against blue.
OPPONENTS = torch.tensor([[0.299, 0.587, 0.114], [1, -1, 0], [0.5, 0.5, -1]])
# Raise this whenever a picture would give other numbers.
VERSION = 1


def measures(dataset: Dataset, splits: tuple[str, ...]) -> dict[str, np.ndarray]:
    store, parts = PictureStore("measures", *dataset.framing.key, WIDTHS, VERSION), []
    for split in splits:
        keys = dataset.keys(split)
        new = [row for row, key in enumerate(keys) if key not in store]
        meter = Meter("Measuring images", len(new), 1)
        for chunk in dataset.chunks(split, new):
            parts_of_chunk = torch.from_numpy(chunk.pixels()).split(8)
            store.add(chunk.keys, torch.cat([_measure(part / 255) for part in parts_of_chunk]).numpy())
            meter.add(len(chunk.keys))
        parts.append(store.get(keys))
    return dict(zip(WIDTHS, np.split(np.concatenate(parts), np.cumsum([*WIDTHS.values()])[:-1], axis=1), strict=True))


def _measure(images: Tensor) -> Tensor:
    side, colours = images.shape[-1], torch.einsum("oc,nchw->nohw", OPPONENTS, images)
    highest = images.amax(dim=1, keepdim=True)
    planes = torch.cat([colours, (highest - images.amin(dim=1, keepdim=True)) / highest.clamp(min=0.05)], dim=1)
    inward = torch.minimum(torch.arange(side), torch.arange(side).flip(0))
    depth = torch.minimum(inward[:, None], inward).flatten()
    masks = torch.stack([depth >= 0, depth >= side // 3, depth < side // 8]).float()
    means = (planes.flatten(2) @ (masks / masks.sum(dim=1, keepdim=True)).T).mT.flatten(1)
    grey = F.pad(colours[:, :1], (1, 1, 1, 1), mode="replicate")
    edges = (
        grey[..., :-2, 1:-1] + grey[..., 2:, 1:-1] + grey[..., 1:-1, :-2] + grey[..., 1:-1, 2:] - 4 * colours[:, :1]
    ).abs()
    ends, planes = (slice(None, side // 4), slice(-(side // 4), None)), torch.cat([colours, edges], dim=1)
    cells = (F.adaptive_avg_pool2d(planes[..., down, across], CELLS) for down in ends for across in ends)
    # Without the corner's mean, so that a plain background is no mark.
    corners = ((each - each.mean(dim=(2, 3), keepdim=True)).flatten(1) for each in cells)
    return torch.cat([means, edges.mean(dim=(2, 3)), *corners], dim=1)
