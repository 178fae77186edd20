"""A saved model's predictions for image files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from raydebias.data.batches import as_float
from raydebias.data.listing import refuse
from raydebias.data.pictures import decode_into, image_files
from raydebias.errors import InputError
from raydebias.models.saved import SavedModel
from raydebias.progress import Progress, advance
from raydebias.store.tables import Row

COLUMNS = ("path", "prediction", "confidence")
BATCH_VALUES = 2**22


def find_images(places: Sequence[str]) -> list[Path]:
    paths = [Path(place).expanduser() for place in places]
    refuse("These do not exist:", (str(path) for path in paths if not path.exists()))
    files = [file for path in paths for file in (image_files(path) if path.is_dir() else [path])]
    if not files:
        raise InputError(f"There are no images in {', '.join(places)}.")
    return files


@torch.no_grad()
def predict(model: SavedModel, files: Sequence[Path], unreadable: list[str]) -> Iterator[Row]:
    """A row for each image that can be read. The others are added to `unreadable`, each with its fault."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model.to(device)
    step = max(BATCH_VALUES // int(np.prod(model.input_shape)), 1)
    for start in range(0, len(files), step):
        batch = files[start : start + step]
        pixels = np.zeros((len(batch), *model.input_shape), np.uint8)
        faults = decode_into(pixels, batch)
        logits = model(as_float(torch.from_numpy(pixels).to(device), torch.float32))
        confidences, labels = (values.tolist() for values in logits.softmax(dim=1).max(dim=1))
        for row, path in enumerate(batch):
            if row in faults:
                unreadable.append(f"{path}: {faults[row]}")
            else:
                yield dict(
                    zip(COLUMNS, (str(path), model.classes[labels[row]], round(confidences[row], 6)), strict=True)
                )
        advance(Progress("Predicting", start + len(batch), len(files)))
