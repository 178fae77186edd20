"""What a reader finds in a user's data, before any image is decoded."""

import contextlib
import itertools
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from raydebias.data.pictures import Picture
from raydebias.errors import InputError
from raydebias.store.cache import cache_root, digest
from raydebias.store.folder import write_whole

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
    split_name: str = ""  # As the data has it, such as id_test.


@dataclass(frozen=True)
class Listing:
    items: list[Item]
    pictures: Callable[[], Iterator[Picture]]  # One for each item, in order.
    files: Sequence[Path]
    metrics: tuple[str, ...] = ("test_accuracy",)  # The columns by which this data's papers compare methods.
    extra_columns: tuple[str, ...] = ()
    tables: tuple[Path, ...] = ()  # The files from which its labels and splits were read.
    id_columns: tuple[str, ...] = ()  # Those that gave the items' groups.
    published: bool = False  # It is laid out as a paper's benchmark, whose folders and names tie no images.
    corrections: dict[str, dict[str, str]] = field(default_factory=dict)  # Those applied, by the image's name.
    uncorrected: dict[str, tuple[str, str]] = field(default_factory=dict)  # Those images' own label and bias value.
    notes: tuple[str, ...] = ()  # What was left out or not read.
    left_out: tuple[Item, ...] = ()  # Images of the data that are not among `items`.

    @classmethod
    def of_files(cls, items: list[Item], files: list[Path], *metrics: str) -> "Listing":
        return cls(items, lambda: iter(files), files, metrics or cls.metrics)

    def picture_files(self) -> list[Path]:
        """Empty unless each picture is a file."""
        pictures = itertools.takewhile(lambda picture: isinstance(picture, Path), self.pictures())
        files = [picture for picture in pictures if isinstance(picture, Path)]
        return files if len(files) == len(self.items) else []

    def of_rows(self, rows: Iterable[int]) -> "Listing":
        """In the listing's own order."""
        wanted = set(rows)
        return self.where([row in wanted for row in range(len(self.items))])

    def where(self, kept: Sequence[bool]) -> "Listing":
        items = list(itertools.compress(self.items, kept))
        dropped = [item for item, stays in zip(self.items, kept, strict=True) if not stays]
        left_out = (*self.left_out, *dropped)
        return replace(self, items=items, pictures=lambda: itertools.compress(self.pictures(), kept), left_out=left_out)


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
