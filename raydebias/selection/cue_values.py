"""What each plain cue reads of each image: its pixels, its file, and the label file's other columns."""

import os
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from raydebias.data.decoding import facts_of
from raydebias.data.listing import Images, clean
from raydebias.data.measures import measures
from raydebias.data.readers.split_names import split_in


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
