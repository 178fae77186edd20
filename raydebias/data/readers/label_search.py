"""Finds the files in a folder that are meant to label its images, whether or not they can be read."""

import re
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.data.readers.columns import LABEL_NAMES, PATH_NAMES, published_names, squeezed
from raydebias.data.readers.matching import folded
from raydebias.data.readers.tables import SUFFIXES, workbook_sheets
from raydebias.errors import InputError

# Formats that may hold labels, and that no reader takes.
OPAQUE = (".xls", ".ods", ".mat")
USUAL_NAME = re.compile(r"label|metadata|annotation|truth|train", re.IGNORECASE)
_OWN_HEADERS = ("path,prediction,confidence", "label,method,")
_PHRASE = re.compile(r"[^,;\t|\"'{}\[\]:]+")  # What stands between the punctuation of a table or of JSON.
MOST_TABLES = 200


def label_tables(folder: Path, images: list[Path], others: list[Path], spec: DataSpec) -> list[Path]:
    names = {folded(path.name) for path in images} | {folded(path.stem) for path in images}

    def may_be(path: Path) -> bool:
        suffix = path.suffix.lower()
        depth = len(path.relative_to(folder).parts)
        if "submission" in path.name.lower() or path.name.startswith("~$"):
            return False
        usual = depth == 1 and suffix in (".txt", *OPAQUE) and bool(USUAL_NAME.search(path.stem))
        return suffix in SUFFIXES or usual or (suffix == ".json" and depth <= 2)

    nearest = sorted(filter(may_be, others), key=lambda path: len(path.parts))
    found = [path for path in nearest[:MOST_TABLES] if _is_meant(path, names, spec, path.parent == folder)]
    found_names = {table.name for table in found}
    return found + [path for path in nearest[MOST_TABLES:] if path.name in found_names]


def _is_meant(path: Path, names: set[str], spec: DataSpec, at_top: bool) -> bool:
    """By a search of its text, so that a faulty file is not passed over: reading it then names the fault."""
    suffix = path.suffix.lower()
    usual = bool(USUAL_NAME.search(path.stem))
    if suffix in OPAQUE:
        return True
    try:
        lines = _first_lines(path)
    except InputError:
        return usual
    if lines and lines[0].startswith(_OWN_HEADERS):
        return False
    rows = [_phrases(line, suffix) for line in lines]
    possible_headers = rows[:10] if at_top else rows[:1]
    if suffix in SUFFIXES and any(_is_header(row, spec) for row in possible_headers):
        return True
    named = _images_named(rows, names)
    # Small numbers are the ids of many images, and also fill many tables that have nothing to do with them.
    if len({name for name in named if len(name) > 3}) > 1:
        return True
    return usual and len(named) > 1 and len(named) >= min(len(rows) - 1, len(names) / 4)


def _first_lines(path: Path) -> list[str]:
    if path.suffix.lower() == ".xlsx":
        lines = []
        for rows in workbook_sheets(path).values():
            lines += [",".join(row) for row in rows[:200]]
        return lines
    with path.open(encoding="utf-8-sig", errors="ignore") as file:
        return file.read(2**16).replace("\0", "").splitlines()  # Without its zeros, UTF-16 shows its ASCII.


def _phrases(line: str, suffix: str) -> list[str]:
    if suffix == ".txt":
        return folded(line).split()
    return [phrase.strip() for phrase in _PHRASE.findall(folded(line)) if phrase.strip()]


def _images_named(rows: list[list[str]], names: set[str]) -> set[str]:
    """Of those that have something beside them, which may be a label."""
    named = set()
    for row in rows:
        if len(row) < 2:
            continue
        for phrase in row:
            name = phrase.replace("\\", "/").rpartition("/")[2]
            # An export may put its own id before each file's name.
            if name in names or ("." in name and name.partition("-")[2] in names):
                named.add(name)
    return named


def _is_header(row: list[str], spec: DataSpec) -> bool:
    cells = set(map(squeezed, row))
    has_path = not cells.isdisjoint({*PATH_NAMES, squeezed(spec.path_column or "")})
    has_label = not cells.isdisjoint({*LABEL_NAMES, squeezed(spec.label_column or "")})
    return (has_path and has_label) or bool(published_names(row))
