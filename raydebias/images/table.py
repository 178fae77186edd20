"""The table of images. A reader lists them, and each later step returns the table with more filled in."""

import contextlib
import itertools
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raydebias.errors import InputError
from raydebias.images.decoding.pictures import Framing, Picture
from raydebias.store.cache import cache_root, digest
from raydebias.store.folder import write_whole

SPLITS = ("train", "val", "test")
LEFT_OUT = "left out"  # As a split's name: listed, and in no split.
SHOWN_FAULTS = 20
MAX_ROWS = 1_500_000


class Item(NamedTuple):
    name: str  # For messages. It may give the bias away, so it never reaches a method.
    label: str
    split: str = ""
    bias: str = ""
    group: str = ""
    checked: bool = False  # A person corrected or marked it, so its label is never doubted.
    extra: tuple[str, ...] = ()  # Its cells in the label file's other columns.
    line: int = 0  # In the label file.
    target: bool = False  # It is from where the model will be used.
    ids: tuple[str, ...] = ()  # By which other data may know its patient, or whatever gave it its group.
    possible_ids: tuple[str, ...] = ()  # Of scored data: every key that a model's record might know as an id.
    split_name: str = ""  # As the data has it, such as id_test.
    site: str = ""  # Where it came from.
    key: bytes = b""  # A digest of its file, which names its picture in the cache.
    unit: int = -1  # Copies of a picture, and images with one id, share theirs.
    noisy: str = ""  # The label that `data.label_noise` gives it.


@dataclass(frozen=True)
class Images:
    items: list[Item]
    pictures: Callable[[], Iterator[Picture]]  # One for each item, in order.
    files: Sequence[Path] = ()
    metrics: tuple[str, ...] = ("test_accuracy",)  # The columns by which this data's papers compare methods.
    extra_columns: tuple[str, ...] = ()
    tables: tuple[Path, ...] = ()  # The files from which its labels and splits were read.
    id_columns: tuple[str, ...] = ()  # Those that gave the items' groups.
    published: bool = False  # It is laid out as a paper's benchmark, whose folders and names tie no images.
    generated: bool = False  # Its pictures are pixels that need no decoding.
    corrections: dict[str, dict[str, str]] = field(default_factory=dict)  # Those applied, by the image's name.
    uncorrected: dict[str, tuple[str, str]] = field(default_factory=dict)  # Those images' own label and bias value.
    notes: tuple[str, ...] = ()  # What was left out or not read.
    left_out: tuple[Item, ...] = ()  # Images of the data that are not among `items`.
    unreadable: tuple[str, ...] = ()  # Those among them that could not be decoded, with their faults.
    framing: Framing = Framing(0)  # noqa: RUF009
    classes: list[str] = field(default_factory=list)
    bias_values: list[str] = field(default_factory=list)

    @classmethod
    def of_files(cls, items: list[Item], files: list[Path], *metrics: str) -> "Images":
        return cls(items, lambda: iter(files), files, metrics or cls.metrics)

    def __len__(self) -> int:
        return len(self.items)

    def __add__(self, other: "Images") -> "Images":
        items = self.items + other.items
        return replace(self, items=items, pictures=lambda: itertools.chain(self.pictures(), other.pictures()))

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.items]

    @property
    def keys(self) -> list[bytes]:
        return [item.key for item in self.items]

    @cached_property
    def labels(self) -> np.ndarray:
        """Each image's place in `classes`, or -1."""
        return numbered([item.noisy or item.label for item in self.items], self.classes)

    @cached_property
    def bias(self) -> np.ndarray:
        """Each image's place in `bias_values`, or -1 where its value is unknown."""
        return numbered([item.bias for item in self.items], self.bias_values)

    @cached_property
    def splits(self) -> np.ndarray:
        return np.array([item.split for item in self.items], "U8")

    @cached_property
    def units(self) -> np.ndarray:
        return np.array([item.unit for item in self.items], np.int64)

    @property
    def checked(self) -> np.ndarray:
        return np.array([item.checked for item in self.items], bool)

    @property
    def target(self) -> np.ndarray:
        return np.array([item.target for item in self.items], bool)

    def picture_files(self) -> list[Path]:
        """Empty unless each picture is a file."""
        pictures = itertools.takewhile(lambda picture: isinstance(picture, Path), self.pictures())
        files = [picture for picture in pictures if isinstance(picture, Path)]
        return files if len(files) == len(self.items) else []

    def where(self, kept: Sequence[bool] | np.ndarray) -> "Images":
        mask = np.asarray(kept).tolist()
        items = list(itertools.compress(self.items, mask))
        return replace(self, items=items, pictures=lambda: itertools.compress(self.pictures(), mask))

    def of_rows(self, rows: Sequence[int] | np.ndarray) -> "Images":
        """In the table's own order."""
        return self.where(np.isin(np.arange(len(self)), rows))

    def of_split(self, split: str) -> "Images":
        return self.where(self.splits == split)

    def keeping(self, kept: Sequence[bool]) -> "Images":
        """As `where`, and the others are noted as left out."""
        dropped = [item for item, stays in zip(self.items, kept, strict=True) if not stays]
        return replace(self.where(kept), left_out=(*self.left_out, *dropped))

    def with_column(self, name: str, values: Iterable[Any]) -> "Images":
        items = [item._replace(**{name: value}) for item, value in zip(self.items, values, strict=True)]
        return replace(self, items=items)

    def with_notes(self, *notes: str) -> "Images":
        return replace(self, notes=tuple(dict.fromkeys([*self.notes, *notes])))


def numbered(values: Iterable[str], names: Sequence[str]) -> np.ndarray:
    number = {name: index for index, name in enumerate(names)}
    return np.array([number.get(value, -1) for value in values], np.int64)


def clean(value: object) -> str:
    """A cell or a folder's name, spelled one way. macOS stores accents apart from their letters."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value).strip())


def refuse_many_rows(count: int, where: object) -> None:
    if count > MAX_ROWS:
        raise InputError(
            f"{where} has {count:,} rows or images, and the limit is {MAX_ROWS:,}, since the list of images is held in "
            "memory. Give a label file with a sample of them."
        )


def refuse(lead: str, faults: Iterable[str], advice: str = "") -> None:
    """If there are any: the first faults, a file with them all where they are many, and the advice last."""
    faults = list(faults)
    if not faults:
        return
    lines = [lead, *(f"  {fault}" for fault in faults[:SHOWN_FAULTS])]
    if len(faults) > SHOWN_FAULTS:
        lines.append(f"  ... and {len(faults) - SHOWN_FAULTS:,} more.")
        with contextlib.suppress(OSError):
            path = cache_root() / "faults" / f"{digest(lead)}.txt"
            write_whole(path, "\n".join([*faults, ""]).encode(errors="surrogateescape"))
            lines[-1] += f" All are in {path}"
    raise InputError("\n".join(filter(None, [*lines, advice])))
