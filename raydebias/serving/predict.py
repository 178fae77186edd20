"""A saved model's predictions for images."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from raydebias.data.batches import as_float
from raydebias.data.decoding import chunks
from raydebias.data.listing import Images, Item
from raydebias.data.pictures import HEAT_MAP_TEXT, decode_into, is_heat_map
from raydebias.progress import Meter
from raydebias.serving.explain import explained
from raydebias.serving.runnable import Runnable
from raydebias.store.tables import Row

COLUMNS = ("path", "prediction", "confidence", "heat_map", "unfamiliar")
HEAT_MAP_SIDE = 336


def predict(model: Runnable, images: Images, heat_folder: Path | None = None) -> tuple[list[Row], list[str]]:
    """A row for each image that can be read, and the others' faults. Nothing is cached."""
    step = model.batch_size
    if heat_folder:
        step = min(step, 8)  # Their gradients need every activation.
    side = model.framing.size
    meter = Meter("Predicting", len(images))
    pictures = images.pictures()
    rows = []
    unreadable = []
    for start in range(0, len(images), step):
        batch = list(itertools.islice(pictures, step))
        pixels = torch.zeros(len(batch), 3, side, side, dtype=torch.uint8)
        faults = decode_into(pixels.numpy(), batch, model.framing)
        if heat_folder:
            assert model.saved is not None
            device = next(model.saved.parameters()).device
            heated = explained(model.saved, as_float(pixels.to(device), torch.float32))
        for at, row in enumerate(_rows(model, pixels, images.items[start : start + step])):
            if at in faults:
                unreadable.append(f"{row['path']}: {faults[at]}")
                continue
            if heat_folder:
                row["heat_map"] = str(_save_heat_map(heated[at], heat_folder, start + at, row["path"]))
            rows.append(row)
        meter.add(len(batch))
    return rows, unreadable


def predict_decoded(model: Runnable, images: Images) -> list[Row]:
    meter = Meter("Predicting", len(images))
    rows: list[Row] = []
    for chunk in chunks(images, model.batch_size):
        rows += _rows(model, torch.from_numpy(chunk.pixels()), images.items[len(rows) : len(rows) + len(chunk.keys)])
        meter.add(len(chunk.keys))
    return rows


def _rows(model: Runnable, pixels: Tensor, items: list[Item]) -> Iterator[Row]:
    outputs = model(pixels)
    best = outputs.logits.softmax(dim=1).max(dim=1)
    for at, item in enumerate(items):
        flag = ""
        if outputs.unfamiliar is not None:
            flag = "yes" if outputs.unfamiliar[at] else "no"
        confidence = round(float(best.values[at]), 6)
        yield {
            "path": item.name,
            "prediction": model.classes[best.indices[at]],
            "confidence": confidence,
            "unfamiliar": flag,
        }


def unfamiliar_share(rows: Collection[Row]) -> float | None:
    """None where the model cannot tell."""
    flags = [row["unfamiliar"] == "yes" for row in rows if row["unfamiliar"]]
    return sum(flags) / len(flags) if flags else None


def _save_heat_map(pixels: torch.Tensor, folder: Path, position: int, name: str) -> Path:
    """Numbered, since images in different folders may share a name."""
    safe_name = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(name).stem)[:80]
    stem = f"{position}-{safe_name}"
    path = folder / f"{stem}.png"
    numbers = itertools.count(2)
    while path.is_symlink() or (path.exists() and not is_heat_map(path)):  # A picture of the user's own.
        path = folder / f"{stem}-{next(numbers)}.png"
    folder.mkdir(parents=True, exist_ok=True)
    side = max(HEAT_MAP_SIDE, pixels.shape[-1])
    mark = PngImagePlugin.PngInfo()
    mark.add_text(*HEAT_MAP_TEXT)  # So that it is never listed as one of the user's images.
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((side, side)).save(path, pnginfo=mark)
    return path
