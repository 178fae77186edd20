"""What a reader finds in a user's data, before any image is decoded."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from raydebias.data.pictures import Picture
from raydebias.errors import InputError
from raydebias.spec.sections import DataSpec

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# In a column, as Waterbirds and SubpopBench number them.
SPLIT_VALUES = SPLIT_NAMES | {"0": "train", "1": "val", "2": "test"}


class Item(NamedTuple):
    name: str  # For messages. It may give the bias away, so it never reaches a method.
    label: str
    split: str = ""
    bias: str = ""
    group: str = ""
    checked: bool = False  # A person corrected or marked it, so its label is never doubted.
    extra: tuple[str, ...] = ()  # Its cells in the label file's other columns.


@dataclass(frozen=True)
class Listing:
    items: list[Item]
    pictures: Callable[[], Iterator[Picture]]  # One for each item, in order.
    files: Sequence[Path]
    metrics: tuple[str, ...] = ("test_accuracy",)  # The columns by which this data's papers compare methods.
    extra_columns: tuple[str, ...] = ()
    corrections: dict[str, dict[str, str]] = field(default_factory=dict)  # Those applied, by the image's name.

    @classmethod
    def of_files(cls, items: list[Item], files: list[Path], *metrics: str) -> "Listing":
        return cls(items, lambda: iter(files), files, metrics or cls.metrics)


def clean(value: object) -> str:
    """A cell or a folder's name, spelled one way. macOS stores accents apart from their letters."""
    if isinstance(value, float):
        value = None if value != value else int(value) if value.is_integer() else value
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


def find_columns(
    header: Sequence[str], spec: DataSpec, where: object, labelled: bool = True, **usual: str
) -> dict[str, int]:
    """The position of each role's column. `usual` replaces a role's default name."""
    names = [clean(name).casefold() for name in header]
    found, faults = {}, []
    for role in ("path", "label", "split", "bias", "group") if labelled else ("path",):
        given = getattr(spec, f"{role}_column")
        name = clean(given or usual.get(role, role if role != "group" else "")).casefold()
        if name and names.count(name) > 1:
            faults.append(f"two columns are named '{name}'")
        elif name and name in names:
            found[role] = names.index(name)
        elif given or role in ("path", "label"):
            faults.append(f"no column is named '{name}'; name yours with --set data.{role}_column=NAME")
    if faults:
        listed = ", ".join(filter(None, header))[:200]
        raise InputError(f"{where}: {', and '.join(faults)}. The first row must be the header, and it has: {listed}")
    return found


def row_fault(label: str, split: str | None) -> str | None:
    """`split` is None where there is no such column."""
    if not label:
        return "no label"
    if any(unicodedata.category(character) == "Cc" for character in label):
        return f"the label {label!r} holds a control character"
    if split is not None and split.casefold() not in SPLIT_VALUES:
        return f"the split is '{split}', not train, val or test"
    return None


def refuse(lead: str, faults: Iterable[str]) -> None:
    if listed := "".join(f"\n  {fault}" for fault in faults):
        raise InputError(lead + listed)
