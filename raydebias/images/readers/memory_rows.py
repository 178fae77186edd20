"""The rows of data that a Python program holds: arrays, a pandas frame, or a torch or Hugging Face Dataset."""

import bisect
import io
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from raydebias.errors import InputError
from raydebias.images.decoding.formats import deep_png, upright_turn
from raydebias.images.readers.columns import LABEL_NAMES, PATH_NAMES, squeezed
from raydebias.images.readers.split_names import SPLIT_NAMES, split_in
from raydebias.images.table import clean

# Each cell is a picture's file, or text.
Cells = dict[str, bytes | str]
FORMS = (
    "a path, a benchmark's name, (images, labels) or (images, labels, bias), a pandas frame, "
    "or a torch or Hugging Face Dataset"
)
PICTURE_NAMES = (*PATH_NAMES, "pixels", "pixelvalues", "x")
_BATCH_ROWS = 64
# For each column of class numbers, each number's name.
ClassNames = Mapping[str, Mapping[int, Any]]


def _is_a(data: Any, package: str, *kinds: str) -> bool:
    """Without importing the package: a caller who holds one has."""
    module = sys.modules.get(package)
    return isinstance(data, tuple(getattr(module, kind) for kind in kinds if hasattr(module, kind)))


def is_table(data: Any) -> bool:
    hub_kinds = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return _is_a(data, "pandas", "DataFrame") or _is_a(data, "datasets", *hub_kinds)


def labelled_rows(data: Any) -> Iterator[Cells]:
    if is_table(data):
        return _table_rows(data)
    if not isinstance(data, torch.utils.data.Dataset):
        return (_labelled_row(index, item, {}) for index, item in enumerate(_zipped(data)))
    named = zip(_items(data), item_class_names(data), strict=False)
    return (_labelled_row(index, item, names) for index, (item, names) in enumerate(named))


def unlabelled_rows(images: Any) -> Iterator[Cells]:
    if is_table(images):
        return _table_rows(images)
    arrays = np.ndarray | torch.Tensor
    if isinstance(images, Image.Image | bytes) or (isinstance(images, arrays) and _is_one_image(images.shape)):
        images = [images]
    if not isinstance(images, arrays | list | tuple | torch.utils.data.Dataset) or getattr(images, "ndim", 1) == 0:
        raise InputError(
            f"images are paths, arrays, Pillow images, a pandas frame or a Dataset, not {type(images).__name__}."
        )
    return (_unlabelled_row(index, item) for index, item in enumerate(_items(images)))


def _is_one_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and 3 in (shape[0], shape[2]))


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, torch.utils.data.IterableDataset) or not isinstance(data, torch.utils.data.Dataset):
        return iter(data)
    if not hasattr(data, "__len__"):
        raise InputError("A torch Dataset needs a __len__.")
    return (data[index] for index in range(len(data)))


def _zipped(data: Any) -> Iterable[Any]:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise InputError(f"data is {FORMS}, not {type(data).__name__}.")
    if not all(map(_is_column, data)):
        raise InputError(f"data is {FORMS}. This one holds {', '.join(type(part).__name__ for part in data)}.")
    if len({len(column) for column in data}) > 1:
        lengths = ", ".join(str(len(column)) for column in data)
        raise InputError(f"data needs a label for each image, and its lengths are {lengths}.")
    columns = [_cells_of(column) if _is_a(column, "pandas", "Series") else column for column in data]
    return zip(*columns, strict=True)


def _is_column(part: Any) -> bool:
    return np.iterable(part) and hasattr(part, "__len__") and not isinstance(part, str) and not is_table(part)


def _cells_of(column: Any) -> list[Any]:
    """Of a pandas column, with None for each of its several kinds of gap."""
    return [None if missing else cell for cell, missing in zip(column, column.isna(), strict=True)]


def _table_rows(table: Any) -> Iterator[Cells]:
    if _is_a(table, "pandas", "DataFrame"):
        return _frame_rows(table)
    if not isinstance(table, dict):
        return _hub_rows(table)
    if len(table) == 1:  # Hugging Face calls data with no splits `train`.
        return _hub_rows(*table.values())
    unknown = [str(name) for name in table if split_in(str(name)) not in SPLIT_NAMES]
    if unknown:
        raise InputError(
            f"The data has splits that are not train, validation or test: {', '.join(unknown)}. "
            "Rename them, or leave them out."
        )
    return _rows_with_splits(table)


def _rows_with_splits(parts: Mapping[Any, Any]) -> Iterator[Cells]:
    for name, part in parts.items():
        split = split_in(str(name))
        for row in _hub_rows(part):
            yield row | {"split": split}


def _frame_rows(frame: Any) -> Iterator[Cells]:
    if all(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()  # A named index, such as the paths, is a column too.
    if frame.columns.has_duplicates:
        raise InputError(f"Two of the frame's columns are named '{frame.columns[frame.columns.duplicated()][0]}'.")
    columns = [_cells_of(frame[name]) for name in frame.columns]
    for index, cells in enumerate(zip(*columns, strict=True)):
        yield _named_row(index, dict(zip(frame.columns, cells, strict=True)), {})


def _hub_rows(dataset: Any) -> Iterator[Cells]:
    """As they are stored: no picture is decoded, and no transform is applied."""
    names = hub_class_names(dataset)
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    for index, cells in enumerate(rows):
        yield _named_row(index, cells, names)


def _labelled_row(index: int, item: Any, names: ClassNames) -> Cells:
    if isinstance(item, Mapping):
        return _named_row(index, item, names)
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise InputError(f"Item {index} of the data must be (image, label), (image, label, bias) or a dict.")
    label = _one_value(item[1], index)
    bias = _one_value(item[2], index) if len(item) == 3 else None
    return {
        "image": _image(item[0], index),
        "label": _text(label, names.get("label", {})),
        "bias": "" if bias == -1 else clean(bias),
    }


def _unlabelled_row(index: int, item: Any) -> Cells:
    if isinstance(item, Mapping) and not is_hub_picture(item):
        return _named_row(index, item, {})
    image = item[0] if isinstance(item, tuple) else item
    return {"image": _image(image, index)}


def _named_row(index: int, cells: Mapping[Any, Any], names: ClassNames) -> Cells:
    """Columns of other things than pictures and single values, such as boxes or embeddings, are left out."""
    row: Cells = {}
    for column, cell in cells.items():
        name = str(column)
        value = _plain(cell)
        if _is_picture(name, cell):
            row[name] = as_file(cell, index)
        elif not isinstance(value, list | tuple | Mapping):
            row[name] = _text(value, names.get(name, {}))
        elif squeezed(name) in LABEL_NAMES:
            row[name] = str(value)  # The reader refuses several labels.
    return row


def _is_picture(column: str, cell: Any) -> bool:
    if isinstance(cell, Image.Image | bytes) or is_hub_picture(cell):
        return True
    return (
        isinstance(cell, np.ndarray | torch.Tensor | list) and squeezed(column) in PICTURE_NAMES and np.ndim(cell) > 1
    )


def _image(image: Any, index: int) -> bytes | str:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else as_file(image, index)


def _plain(value: Any) -> Any:
    """NumPy's and torch's single numbers and vectors as Python's. Larger arrays become an empty list."""
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value
    if np.prod(value.shape) == 1:
        return value.item()
    return value.tolist() if value.ndim == 1 else []


def _one_value(cell: Any, index: int) -> Any:
    value = _plain(cell)
    if not isinstance(value, str | int | float | None):
        raise InputError(f"Item {index} of the data needs one name or number as a label, not {type(cell).__name__}.")
    return value


def _text(value: Any, names: Mapping[int, Any]) -> str:
    return clean(names.get(value, value) if type(value) is int else value)


def hub_class_names(dataset: Any) -> ClassNames:
    """Hugging Face marks no label with -1."""
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping):
        return {}
    return {name: {-1: "", **dict(enumerate(kind.names))} for name, kind in features.items() if hasattr(kind, "names")}


def item_class_names(data: Any) -> Iterator[ClassNames]:
    """For each item, since joined folders number their classes each in their own way."""
    if isinstance(data, IterableDataset):
        return itertools.repeat(_own_names(data))
    owners = [_owner(data, index) for index in range(len(data))]
    parts = {id(owner): owner for owner in owners}
    names = {key: _own_names(part) for key, part in parts.items()}
    known = [found for found in names.values() if found]
    if len(known) < len(names) and any(found != known[0] for found in known):
        raise InputError(
            "The parts of the ConcatDataset have different `classes`, and one has none, so its labels are unknown. "
            "Give that part `classes` too."
        )
    shared = known[0] if known else {}
    return (names[id(owner)] or shared for owner in owners)


def _owner(data: Any, index: int) -> Any:
    """The Dataset whose classes an item's label counts."""
    if hasattr(data, "classes"):
        return data
    if isinstance(data, Subset):
        return _owner(data.dataset, int(data.indices[index]))
    if isinstance(data, ConcatDataset):
        index %= len(data)
        part = bisect.bisect_right(data.cumulative_sizes, index)
        start = data.cumulative_sizes[part - 1] if part else 0
        return _owner(data.datasets[part], index - start)
    return data


def _own_names(data: Any) -> ClassNames:
    classes = getattr(data, "classes", None)
    if not isinstance(classes, list | tuple | np.ndarray):
        return hub_class_names(data)
    names = dict(enumerate(classes))
    if getattr(data, "target_transform", None) is None or not hasattr(data, "class_to_idx"):
        return {"label": names}
    # torchvision's `classes` name the labels from before its target_transform. Merged classes have no name.
    labels = [np.ravel(data.target_transform(number)).tolist() for number in names]
    renamed = {label[0]: name for label, name in zip(labels, classes, strict=True) if len(label) == 1}
    return {"label": renamed if len(renamed) == len(names) else {}}


def is_hub_picture(cell: Any) -> bool:
    """Hugging Face's form, which has the file's bytes or else its path."""
    return isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"}


def as_file(image: Any, index: int) -> bytes:
    """Files are kept as they are, with their depth and their tags."""
    if isinstance(image, bytes):
        return image
    if not is_hub_picture(image):
        return as_png(image, index)
    if image["bytes"] or not image["path"]:
        return image["bytes"] or b""
    try:
        if "://" not in image["path"]:
            return Path(image["path"]).read_bytes()
        import datasets

        return as_png(datasets.Image().decode_example(image), index)  # In an archive, or streamed.
    except OSError as error:
        raise InputError(f"Image {index}, {image['path']}, cannot be read: {error.strerror or error}.") from error


def as_png(image: Any, index: int) -> bytes:
    """From a Pillow image, or an array of shape (H, W), (H, W, C) or (C, H, W)."""
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        if image.is_floating_point():
            image = image.float()
    if not isinstance(image, Image.Image):
        return _array_as_png(np.asarray(image), index)
    image.load()
    turn = upright_turn(image)
    image = image.copy() if turn is None else image.transpose(turn)
    if image.mode in ("F", "I"):
        return _array_as_png(np.asarray(image), index)
    if image.mode in ("CMYK", "YCbCr", "HSV"):
        image = image.convert("RGB")
    return _png(image)


def _png(image: Image.Image) -> bytes:
    data = io.BytesIO()
    image.save(data, "png", compress_level=1)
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
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    return _png(Image.fromarray(pixels))
