"""The rows of a CSV, a JSON lines file or a workbook, as text."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from raydebias.errors import InputError
from raydebias.images.decoding.pictures import is_image
from raydebias.images.table import clean, refuse_many_rows

SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx")
MAX_BYTES = 250 * 10**6
SEPARATORS = ",;\t|"
_SNIFFED = 1000  # Characters of the header. The sniffer's time grows faster than its sample.
Rows = Iterator[tuple[int, list[str]]]


def read_rows(path: Path, any_length: bool = False) -> Rows:
    """The header, and then the rows that hold anything, each with its line. `any_length` leaves their count free."""
    refuse_large(path, any_length)
    parse = {".jsonl": _json_rows, ".xlsx": _workbook_rows}.get(path.suffix.lower(), _csv_rows)
    is_empty = True
    for line, cells in parse(path):
        row = [cell.strip() for cell in cells]
        if has_raw_bytes("".join(row)) and not _are_file_names(row):
            raise not_utf8(path)
        if any(row):
            is_empty = False
            yield line, row
    if is_empty:
        raise InputError(f"{path} is empty. It must start with a header such as path,label.")


def open_text(path: Path, newline: str | None = "") -> TextIO:
    """Bytes that are not UTF-8 are kept, since a file's name may hold them."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape", newline=newline)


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


class _HeaderSniffer(csv.Sniffer):
    """Takes the header's commonest separator. A column's name may hold another, as in `path;label;weight, kg`."""

    def __init__(self) -> None:
        self.preferred = []


def _csv_rows(path: Path) -> Rows:
    with open_text(path) as file:
        header = next(filter(str.strip, file), "")[:_SNIFFED].rstrip("\r\n")
        file.seek(0)
        # The added tab is the separator of a table with one column, and loses every tie.
        dialect = _HeaderSniffer().sniff(header + "\t", SEPARATORS)
        reader = csv.reader(file, delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if row[:1] != ["sep="]:  # Excel's way to name the separator.
                    yield reader.line_num, row
        except csv.Error as error:
            raise InputError(f"{path}:{reader.line_num}: the quotes do not match ({error}).") from None


def _json_rows(path: Path) -> Rows:
    records = {}
    with open_text(path) as file:
        for line, text in enumerate(file, 1):
            if has_raw_bytes(text):
                raise not_utf8(path)
            records[line] = _json_object(text.strip() or "{}", f"{path}:{line}")
    header = list(dict.fromkeys(itertools.chain.from_iterable(records.values())))
    yield 1, header
    for line, record in records.items():
        yield line, [clean(record.get(key)) for key in header]


def _json_object(text: str, where: str) -> dict[str, object]:
    fault = f'{where}: each line must be one JSON object, as {{"file_name": …}}.'
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(fault) from error
    if not isinstance(record, dict):
        raise InputError(fault)
    return record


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
    data = path.read_bytes()
    sheets = {}
    try:
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs record too few rows.
            sheets[sheet.title] = [list(map(clean, row)) for row in sheet.iter_rows(values_only=True)]
    except Exception as error:  # Its zip and XML parsers raise many kinds on a damaged file.
        raise InputError(f"{path} is not a workbook that can be read ({error}). Save it as CSV UTF-8.") from None
    return {title: rows for title, rows in sheets.items() if any(map(any, rows))}
