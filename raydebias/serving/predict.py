"""A saved model's predictions for images."""

import copy
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, PngImagePlugin

from raydebias.config.sections import DataSpec
from raydebias.data.batches import as_float
from raydebias.data.listing import Item, Listing, refuse
from raydebias.data.pictures import HEAT_MAP_TEXT, Framing, decode_into, image_files, is_heat_map
from raydebias.data.readers.choose import LABEL_FILES
from raydebias.data.readers.label_file import list_label_file
from raydebias.data.readers.parquet import list_parquet
from raydebias.errors import InputError
from raydebias.models.saved import SavedModel
from raydebias.progress import Meter
from raydebias.serving.explain import explained
from raydebias.store.tables import Row
from raydebias.training.hardware import choose_device

COLUMNS = ("path", "prediction", "confidence")
BATCH_VALUES = 2**21
HEAT_MAP_SIDE = 336


def find_images(places: Sequence[str], spec: DataSpec) -> Listing:
    """Each place is an image, a folder, or a label file, which needs no labels."""
    paths = [Path(place).expanduser() for place in places]
    refuse("These do not exist:", (str(path) for path in paths if not path.exists()))
    parts = [_listed(path, spec) for path in paths]
    items = list(itertools.chain.from_iterable(part.items for part in parts))
    if not items:
        raise InputError(f"There are no images in {', '.join(places)}.")
    return Listing(items, lambda: itertools.chain.from_iterable(part.pictures() for part in parts), [])


def _listed(path: Path, spec: DataSpec) -> Listing:
    if path.is_file() and path.suffix.lower() == ".parquet":
        return list_parquet([path], path.parent, spec, labelled=False)
    if path.is_file() and path.suffix.lower() in LABEL_FILES:
        return list_label_file(path, spec, labelled=False)
    files = image_files(path) if path.is_dir() else [path]
    return Listing.of_files([Item(str(file), "") for file in files], files)


def model_framing(model: SavedModel, page: int | None) -> Framing:
    """How the model's training images were read, but for a page that the user has chosen."""
    framing = Framing.from_record(model.preprocessing)
    return framing._replace(page=page or framing.page)


@torch.no_grad()
def predict(
    model: SavedModel,
    images: Listing,
    unreadable: list[str],
    wanted: str,
    heat_folder: Path | None = None,
    page: int | None = None,
) -> Iterator[tuple[int, Row]]:
    """The position and row of each image that can be read. The others are added to `unreadable`, with their faults."""
    device = choose_device(wanted)
    if next(model.parameters()).device != device:
        model = copy.deepcopy(model).to(device)  # The caller's stays where it is.
    step = max(BATCH_VALUES // int(np.prod(model.input_shape)), 1)
    if heat_folder:
        step = min(step, 8)  # Their gradients need every activation.
    meter = Meter("Predicting", len(images.items))
    pictures = images.pictures()
    for start in range(0, len(images.items), step):
        batch = list(itertools.islice(pictures, step))
        pixels = torch.zeros(len(batch), *model.input_shape, dtype=torch.uint8)
        faults = decode_into(pixels.numpy(), batch, model_framing(model, page))
        inputs = as_float(pixels.to(device), torch.float32)
        best = model(inputs).softmax(dim=1).max(dim=1)
        confidences = best.values.tolist()
        labels = best.indices.tolist()
        if heat_folder:
            heated = explained(model, inputs)
        for at, item in enumerate(images.items[start : start + step]):
            if at in faults:
                unreadable.append(f"{item.name}: {faults[at]}")
                continue
            row: Row = {
                "path": item.name,
                "prediction": model.classes[labels[at]],
                "confidence": round(confidences[at], 6),
            }
            if heat_folder:
                row["heat_map"] = str(_save_heat_map(heated[at], heat_folder, start + at, item.name))
            yield start + at, row
        meter.add(len(batch))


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
