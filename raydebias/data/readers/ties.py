"""Whatever may tie images together, as a patient does: columns, DICOM's tags, folders and the starts of names."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from raydebias.data import dicom
from raydebias.data.framing import remembered
from raydebias.data.listing import Images, clean
from raydebias.data.picture_store import PictureStore
from raydebias.data.readers.split_names import split_in, words_in

_ID = "(id|uid|uuid|no|nr|num|number|code|key|idx|index|name)s?"
_PEOPLE = "patient|subject|subj|participant|person|individual|donor|volunteer|writer|signer"
_ALWAYS = f"{_PEOPLE}|lesion|specimen|slide|video"
_WITH_AN_ID = "pat|animal|user|case|study|series|instance|exam|scan|session|sequence|seq|clip|track|burst|wsi"
_ID_NAME = re.compile(f"(.*?(?P<always>{_ALWAYS})s?({_ID})?|.*?(?P<kind>{_WITH_AN_ID})u?id|groups?({_ID})?|pid|mrn)")
_CODE = re.compile(r"[A-Za-z]{1,2}[-_]?\d{1,6}")  # As P012.
_UNKNOWN = {"-", "-1", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "missing"}
_SEPARATOR = re.compile(r"[_\-. (]+")
MOST_LEVELS = 8
SMALL = 0.2  # The share of the images that a small set may hold.
# Starts a value that no output may show.
HIDDEN = "\t"
_DICOM_IDS = np.dtype([(tag, "U20") for tag in dicom.ID_TAGS])


class Tie(NamedTuple):
    name: str  # By which data.group_column chooses it.
    about: str
    cells: list[str]  # For each image. Empty where it has none.
    stated: bool  # Its name, or its values, say that these are ids.
    is_column: bool = False

    @property
    def of_people(self) -> bool:
        return _kind(self.name) in _PEOPLE.split("|")

    def key(self, row: int) -> str:
        return _key(self.name, self.cells[row])


def _key(name: str, cell: str) -> str:
    """By which an id is known in other data. A bare number needs a name that says what it counts."""
    return f"{_kind(name)} {cell}" if cell.isdecimal() else cell


def has_digit(value: str) -> bool:
    return any(map(str.isdigit, value))


def is_code(value: str) -> bool:
    return bool(_CODE.fullmatch(value)) or (is_id_name(value) and has_digit(value))


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch("".join(words_in(name))))


@functools.cache
def _kind(name: str) -> str:
    """The same for patient_id and Patient."""
    joined = "".join(words_in(name))
    match = _ID_NAME.fullmatch(joined)
    return (match and (match["always"] or match["kind"])) or joined


def known_id(cell: str) -> str:
    """Empty for an unknown one. pandas writes 12 as 12.0 in a table that has a gap, and not in the next."""
    if cell.casefold() in _UNKNOWN:
        return ""
    whole = cell.removesuffix(".0")
    return whole if whole.isdecimal() else clean(cell)


def in_tables(listing: Images, named: str = "") -> Iterator[Tie]:
    """The columns, of which the user may have `named` one, and DICOM's tags."""
    for at, name in enumerate(listing.extra_columns):
        cells = [known_id(item.extra[at]) for item in listing.items]
        stated = is_id_name(name) or clean(name).casefold() == named
        yield Tie(name, f"a value of '{name}'", cells, stated, is_column=True)
    files = listing.picture_files()
    rows = [row for row, file in enumerate(files) if dicom.is_dicom_file(file)]
    if not rows:
        return
    found = remembered(PictureStore("dicomids"), _DICOM_IDS, [files[row] for row in rows], dicom.id_digests, map)
    for at, tag in enumerate(dicom.ID_TAGS):
        by_row = {
            row: HIDDEN + digests[at] for row, digests in zip(rows, found, strict=True) if digests and digests[at]
        }
        if len(set(by_row.values())) != 1 or len(rows) == 1:  # An anonymiser may give all files one value.
            yield Tie(tag, f"DICOM's {tag}", [by_row.get(row, "") for row in range(len(files))], stated=True)


def in_folders(listing: Images) -> Iterator[Tie]:
    """For each depth, from the top. A folder that is named for the image's class or split does not count."""
    places = [(file.parent, item.label) for file, item in zip(listing.picture_files(), listing.items, strict=False)]
    folders = {place: Path(os.path.normpath(place[0])).parts for place in set(places)}
    shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071 (of tuples, so whole folders)
    levels = {}
    for (folder, label), parts in folders.items():
        names = map(clean, parts[shared:])
        levels[folder, label] = [name for name in names if name != label and not split_in(name)]
    for level in range(max(map(len, levels.values()), default=0)):
        yield _of_paths("folder", ["".join(levels[place][level : level + 1]) for place in places])


def in_names(listing: Images) -> Iterator[Tie]:
    """From short starts to long ones, as P012 and P012_left are of P012_left_3.png. Last comes a code elsewhere."""
    files = listing.picture_files()
    labels = [item.label for item in listing.items]
    starts = list(map(_starts, files))
    for level in range(min(max(map(len, starts), default=0), MOST_LEVELS)):
        yield _of_paths("prefix", _first_small([own[level:] for own in starts], labels))
    if any(starts):
        yield _of_paths("prefix", [next(filter(is_code, _SEPARATOR.split(file.stem)), "") for file in files])


def _first_small(starts: list[list[str]], labels: list[str]) -> list[str]:
    """Each name's shortest start that is no family of names, as IMG is. One data set may have several families."""
    sizes = Counter(start for own in starts for start in own)
    in_class = Counter(labels)

    def is_small(start: str, label: str) -> bool:
        return is_code(start) or sizes[start] <= min(SMALL * len(labels), in_class[label] / 2)

    small = [[start for start in own if is_small(start, label)] for own, label in zip(starts, labels, strict=True)]
    usual = median([sizes[start] for start in {own[0] for own in small if own}] or [0])
    large = max(10 * usual, SMALL * len(labels) / 4)
    return [next((start for start in own if sizes[start] <= large), own[-1]) if own else "" for own in small]


def _starts(file: Path) -> list[str]:
    stem = clean(file.stem)
    return [stem[: match.start()] for match in _SEPARATOR.finditer(stem) if match.end() < len(stem)]


def _of_paths(name: str, cells: list[str]) -> Tie:
    values = set(cells) - {""}
    about = "a folder's name" if name == "folder" else "a part of their file's name"
    return Tie(name, about, cells, stated=len(values) > 1 and all(map(is_id_name, values)))


def possible_ids(listing: Images, named: str = "") -> list[set[str]]:
    """For each image, every key that could be an id of it. Whether one is, the data that first had it has shown."""
    keys: list[set[str]] = [set() for _ in listing.items]
    for tie in in_tables(listing, clean(named).casefold()):
        for row, own in enumerate(keys):
            own.add(tie.key(row))
    for own, item, file in zip(keys, listing.items, listing.picture_files(), strict=False):
        own.update(_key("folder", part) for part in map(clean, file.parent.parts[-MOST_LEVELS:]) if part != item.label)
        own.update(_key("prefix", part) for part in (*_starts(file), *filter(is_code, _SEPARATOR.split(file.stem))))
    return [own - {""} for own in keys]
