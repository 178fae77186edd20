"""Data that a Python program holds, written to the cache as a Parquet file that the usual reader takes."""

import hashlib
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from raydebias.data.image_formats import deep_png, upright_turn
from raydebias.data.listing import Item, Listing, clean
from raydebias.errors import InputError
from raydebias.store import cache

FORMS = "a path, a benchmark's name, (images, labels) or (images, labels, bias) arrays, or a torch Dataset"
NAME = "memory.parquet"
_SCHEMA = pa.schema([("image", pa.binary()), ("label", pa.string()), ("bias", pa.string())])


def stored_source(data: Any) -> Path:
    """The same data always gets the same path, so that a search on it resumes."""
    rows, names = _examples(data), getattr(data, "classes", None)
    (root := cache.cache_root() / "memory").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        with pq.ParquetWriter(path := Path(scratch, NAME), _SCHEMA) as writer:
            cells = (_cells(index, row, names) for index, row in enumerate(rows))
            while chunk := list(itertools.islice(cells, 256)):
                writer.write_table(pa.Table.from_arrays(list(map(list, zip(*chunk, strict=True))), schema=_SCHEMA))
        with path.open("rb") as file:
            key = hashlib.file_digest(file, "sha256").hexdigest()[:20]
        return cache.entry("memory", key, lambda folder: path.rename(folder / NAME)) / NAME


def list_unlabelled(images: Any) -> Listing:
    """Images to predict, named by their positions. Labels that come with them are passed over."""
    arrays = np.ndarray | torch.Tensor
    if isinstance(images, tuple) and len(images) in (2, 3) and np.ndim(images[1]) == 1:
        images = images[0]
    if isinstance(images, Image.Image) or (isinstance(images, arrays) and _is_one_image(images.shape)):
        images = [images]
    if not isinstance(images, arrays | list | tuple | torch.utils.data.Dataset) or getattr(images, "ndim", 1) == 0:
        raise InputError(f"images are paths, arrays, Pillow images or a torch Dataset, not {type(images).__name__}.")
    rows = (row[0] if isinstance(row, tuple) else row for row in _items(images))
    if not (files := [as_png(image, index) for index, image in enumerate(rows)]):
        raise InputError("There are no images.")
    return Listing([Item(str(index), "") for index in range(len(files))], lambda: iter(files), [])


def _is_one_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and 3 in (shape[0], shape[2]))


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, torch.utils.data.IterableDataset) or not isinstance(data, torch.utils.data.Dataset):
        return iter(data)
    if not hasattr(data, "__len__"):
        raise InputError("A torch Dataset needs a __len__.")
    return (data[index] for index in range(len(data)))


def _examples(data: Any) -> Iterable[Any]:
    if isinstance(data, torch.utils.data.Dataset):
        return _items(data)
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise InputError(f"data is {FORMS}, not {type(data).__name__}.")
    if not all(np.iterable(column) and hasattr(column, "__len__") and not isinstance(column, str) for column in data):
        raise InputError(f"data is {FORMS}. This one holds {', '.join(type(part).__name__ for part in data)}.")
    if len({len(column) for column in data}) > 1:
        raise InputError(
            f"data needs a label for each image, and its lengths are {', '.join(str(len(c)) for c in data)}."
        )
    return zip(*data, strict=True)


def _cells(index: int, row: Any, names: Any) -> tuple[bytes, str, str]:
    if not isinstance(row, tuple | list) or len(row) not in (2, 3):
        raise InputError(f"Item {index} of the data must be (image, label) or (image, label, bias).")
    label, bias = (_scalar(value, index) for value in (*row[1:], None)[:2])
    if isinstance(names, list | tuple) and type(label) is int and 0 <= label < len(names):
        label = names[label]
    return as_png(row[0], index), clean(label), "" if bias == -1 else clean(bias)


def _scalar(value: Any, index: int) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, str | int | float | None):
        raise InputError(f"Item {index} of the data needs one name or number as a label, not {type(value).__name__}.")
    return value


def as_png(image: Any, index: int) -> bytes:
    """From a Pillow image, or an array of shape (H, W), (H, W, C) or (C, H, W)."""
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu().float() if image.is_floating_point() else image.cpu()
    if not isinstance(image, Image.Image):
        return _array_as_png(np.asarray(image), index)
    image.load()
    turn = upright_turn(image)
    image = image.copy() if turn is None else image.transpose(turn)
    if image.mode in ("F", "I"):
        return _array_as_png(np.asarray(image), index)
    return _png(image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV") else image)


def _png(image: Image.Image) -> bytes:
    image.save(data := io.BytesIO(), "png", compress_level=1)
    return data.getvalue()


def _array_as_png(array: np.ndarray, index: int) -> bytes:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if (
        array.dtype.kind not in "buif"
        or not array.size
        or array.ndim < 2
        or array.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise InputError(
            f"Image {index} must be a Pillow image, or numbers of shape (H, W), (H, W, C) or (C, H, W) "
            f"with 1, 3 or 4 channels. It is {array.dtype} of shape {array.shape}."
        )
    if array.dtype.kind == "u" and array.itemsize == 2:  # Their range is chosen as that of files is.
        return deep_png(np.atleast_3d(array))
    top = 1 if array.dtype.kind in "bf" else 255
    if not (array.min() >= -1e-4 and array.max() <= top + 1e-4):
        raise InputError(
            f"Image {index} has {array.dtype} values from {array.min():.3g} to {array.max():.3g}. Give whole numbers "
            "from 0 to 255, uint16, or floats from 0 to 1, and do not normalise them: the model does. "
            "Other values, such as a scanner's, can be given as TIFF or DICOM files."
        )
    pixels = np.rint(array * (255 / top)).astype(np.uint8)
    return _png(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
