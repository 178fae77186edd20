"""Finds the files in a folder that are meant to label its images, whether or not they can be read."""

import itertools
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
_OWN_HEADERS = (b"path,prediction,confidence", b"label,method,")
MOST_TABLES = 200


def label_tables(folder: Path, images: list[Path], others: list[Path], spec: DataSpec) -> list[Path]:
    names = {folded(name) for path in images for name in (path.name, path.stem)}

    def may_be(path: Path) -> bool:
        suffix, depth = path.suffix.lower(), len(path.relative_to(folder).parts)
        if "submission" in path.name.lower() or path.name.startswith("~$"):
            return False
        usual = depth == 1 and suffix in (".txt", *OPAQUE) and bool(USUAL_NAME.search(path.stem))
        return suffix in SUFFIXES or usual or (suffix == ".json" and depth <= 2)

    nearest = sorted(filter(may_be, others), key=lambda path: len(path.parts))
    found = [path for path in nearest[:MOST_TABLES] if _is_meant(path, names, spec, path.parent == folder)]
    return found + [path for path in nearest[MOST_TABLES:] if path.name in {table.name for table in found}]


def _is_meant(path: Path, names: set[str], spec: DataSpec, at_top: bool) -> bool:
    """By its bytes, so that a faulty file is not passed over: reading it then names the fault."""
    suffix, usual = path.suffix.lower(), bool(USUAL_NAME.search(path.stem))
    if suffix in OPAQUE:
        return True
    if suffix == ".xlsx":
        try:
            lines = [",".join(row) for rows in workbook_sheets(path).values() for row in itertools.islice(rows, 200)]
        except InputError:
            return usual
    else:
        with path.open("rb") as file:
            start = file.read(2**16).replace(b"\0", b"")
        if start.startswith(_OWN_HEADERS):
            return False
        lines = start.decode("utf-8-sig", errors="ignore").splitlines()
    separators = r"\s+" if suffix == ".txt" else r"[,;\t|\"'{}\[\]:]"
    rows = [[cell.strip() for cell in re.split(separators, folded(line)) if cell.strip()] for line in lines]
    if suffix in SUFFIXES and any(_is_header(row, spec) for row in rows[: 10 if at_top else 1]):
        return True
    # An export may put its own id before each file's name.
    last = (cell.replace("\\", "/").rpartition("/")[2] for row in rows if len(row) > 1 for cell in row)
    named = {cell for cell in last if cell in names or ("." in cell and cell.partition("-")[2] in names)}
    # Small numbers are the ids of many images, and also fill many tables that have nothing to do with them.
    if len({cell for cell in named if len(cell) > 3}) > 1:
        return True
    return usual and len(named) > 1 and len(named) >= min(len(rows) - 1, len(names) / 4)


def _is_header(row: list[str], spec: DataSpec) -> bool:
    cells = {*map(squeezed, row)}
    paths, labels = {*PATH_NAMES, squeezed(spec.path_column or "")}, {*LABEL_NAMES, squeezed(spec.label_column or "")}
    return bool((cells & paths and cells & labels) or published_names(row))
