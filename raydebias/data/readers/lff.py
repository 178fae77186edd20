"""The arrays that LfF's generator writes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from raydebias.data.listing import Item, Listing, clean
from raydebias.data.pictures import Picture
from raydebias.errors import InputError


def is_lff(folder: Path) -> bool:
    return (folder / "train" / "images.npy").exists()


def list_lff(folder: Path) -> Listing:
    items = []
    arrays = []
    files = []
    for part, split in (("train", "train"), ("valid", "test")):
        images_file = folder / part / "images.npy"
        attributes_file = folder / part / "attrs.npy"
        files += [images_file, attributes_file]
        try:
            images = np.load(images_file, mmap_mode="r")
            attributes = np.load(attributes_file, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{folder / part} needs images.npy and attrs.npy: {error}") from None
        if attributes.shape != (len(images), 2):
            raise InputError(f"{attributes_file} must hold a label and a bias value for each of {len(images)} images.")
        arrays.append(images)
        items += [
            Item(f"{part}/images.npy, row {row}", clean(label), split, clean(bias))
            for row, (label, bias) in enumerate(attributes.tolist())
        ]

    def pictures() -> Iterator[Picture]:
        for images in arrays:
            scale = 255 if images.dtype.kind == "f" and images.max() <= 1 else 1
            yield from (np.rint(image * scale).astype(np.uint8) for image in images)

    return Listing(items, pictures, files)
