"""The rows of a CSV, a JSON lines file or a workbook, as text."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from raydebias.data.listing import clean, refuse_many_rows
from raydebias.data.pictures import is_image
from raydebias.errors import InputError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx")
MAX_BYTES = 250 * 10**6
Rows = Iterator[tuple[int, list[str]]]


def read_rows(path: Path, any_length: bool = False) -> Rows:
    """The header, and then the rows that hold anything, each with its line. `any_length` leaves their count free."""
    refuse_large(path, any_length)
    try:
        rows = {".jsonl": _json_rows, ".xlsx": _workbook_rows}.get(path.suffix.lower(), _csv_rows)(path)
        filled = ((line, [cell.strip() for cell in row]) for line, row in rows if "".join(row).strip())
        if (header := next(filled, None)) is None:
            raise InputError(f"{path} is empty. It must start with a header such as path,label.")
        for line, row in itertools.chain([header], filled):
            if has_raw_bytes("".join(row)) and not _are_file_names(row):
                raise not_utf8(path)
            yield line, row
    except UnicodeDecodeError:
        raise not_utf8(path) from None


def refuse_large(path: Path, any_length: bool = False) -> None:
    """Without parsing it, so at once."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_BYTES // 10**6:,} MB, which is the limit for a table. "
            "Delete the columns that are not needed, or keep a sample of its rows."
        )
    if not any_length and path.suffix.lower() != ".xlsx":
        with path.open(encoding="latin-1") as file:
            breaks = sum(text.count("\n") for text in iter(lambda: file.read(2**20), ""))
        refuse_many_rows(breaks - 1, path)


def has_raw_bytes(text: str) -> bool:
    """Whether it was read from bytes that are not UTF-8."""
    return not text.isascii() and bool(re.search("[\udc80-\udcff]", text))


def not_utf8(path: Path) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")


def _are_file_names(row: list[str]) -> bool:
    """A file's name is whatever bytes the disk holds, and so is a class that is named after its folder."""
    paths = [cell for cell in row if is_image(Path(cell))]
    return all(any(cell in path for path in paths) for cell in row if has_raw_bytes(cell))


def _csv_rows(path: Path) -> Rows:
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    if text.startswith(("\udcff\udcfe", "\udcfe\udcff")):  # UTF-16, whose quotes would not match.
        raise not_utf8(path)
    if stated := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text):  # Excel's way to name the separator.
        separator, text = stated[1], text[stated.end() :]
    else:
        first = next((line for line in io.StringIO(text) if line.strip(',;\t| "\n')), "")
        try:
            # The most frequent only, since a column's name may hold another, as in `path;label;weight, kg`.
            separator = csv.Sniffer().sniff(first, max(",;\t|", key=first.count)).delimiter
        except csv.Error:
            separator = ","  # One column, or a title, which the check of the header then names.
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ", strict=True)
    try:
        yield from ((reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: the quotes do not match ({error}).") from None


def _json_rows(path: Path) -> Rows:
    records = {}
    for line, text in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        try:
            records[line] = {**json.loads(text.strip() or "{}")}
        except (ValueError, TypeError, RecursionError):
            raise InputError(f'{path}:{line}: each line must be one JSON object, as {{"file_name": …}}.') from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    yield 1, header
    yield from ((line, [clean(record.get(key)) for key in header]) for line, record in records.items())


def _workbook_rows(path: Path) -> Rows:
    sheets = workbook_sheets(path)
    if len(sheets) > 1:
        raise InputError(f"{path} has several sheets ({', '.join(sheets)}). Save the one with the labels as CSV UTF-8.")
    for rows in sheets.values():
        yield from enumerate(rows, 1)


def workbook_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Those that hold anything."""
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"Reading {path} needs the xlsx extra: pip install 'raydebias[xlsx]'") from None
    data, sheets = path.read_bytes(), {}
    try:
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs record too few rows.
            sheets[sheet.title] = [[*map(clean, row)] for row in sheet.iter_rows(values_only=True)]
    except Exception as error:  # Its zip and XML parsers raise many kinds on a damaged file.
        raise InputError(f"{path} is not a workbook that can be read ({error}). Save it as CSV UTF-8.") from None
    return {title: rows for title, rows in sheets.items() if any(map(any, rows))}
