"""Data that a Python program holds, written to the cache as a Parquet or label file that the usual readers take."""

import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.decoding.pictures import is_image
from raydebias.images.readers.columns import find_columns, squeezed
from raydebias.images.readers.label_file import list_label_file
from raydebias.images.readers.memory_rows import PICTURE_NAMES, Cells, labelled_rows, unlabelled_rows
from raydebias.images.table import Images, Item
from raydebias.store import cache

WITH_PICTURES = "memory.parquet"
WITH_PATHS = "memory.jsonl"
# A column holds paths if one of this many cells names an image.
PATH_SAMPLE = 200
_CHUNK_ROWS = 256


def stored_source(data: object) -> Path:
    """The same data always gets the same path, so that a search on it resumes."""
    columns, rows = _with_columns(labelled_rows(data))
    root = cache.cache_root() / "memory"
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        if bytes in columns.values():
            path = _write_parquet(Path(scratch), columns, rows)
        else:
            path = _write_label_file(Path(scratch), _with_full_paths(list(rows)))
        with path.open("rb") as file:
            key = hashlib.file_digest(file, "sha256").hexdigest()[:20]
        return cache.entry("memory", key, lambda folder: path.rename(folder / path.name)) / path.name


def list_unlabelled(images: object, spec: DataSpec) -> Images:
    """Images to predict, named by their paths, or else by their positions."""
    columns, rows = _with_columns(unlabelled_rows(images))
    pictures = [name for name, kind in columns.items() if kind is bytes]
    if not pictures:
        here = spec.model_copy(update={"image_folder": spec.image_folder or str(Path.cwd())})
        with tempfile.TemporaryDirectory() as scratch:
            return list_label_file(_write_label_file(Path(scratch), rows), here, labelled=False)
    roles = find_columns(pictures, spec, "The images", labelled=False, path=pictures[0])
    cells = (row[pictures[roles["path"]]] for row in rows)
    files = [cell for cell in cells if isinstance(cell, bytes)]
    return Images([Item(str(index), "") for index in range(len(files))], lambda: iter(files))


def _with_columns(rows: Iterator[Cells]) -> tuple[dict[str, type], Iterator[Cells]]:
    """Each column's type, by the first row, and the rows with just those columns."""
    first = next(rows, None)
    if first is None:
        raise InputError("There are no images.")
    # The reader takes the first column of pictures, which must not be a mask.
    names = sorted(first, key=lambda name: squeezed(name) not in PICTURE_NAMES)
    columns: dict[str, type] = {name: bytes if isinstance(first[name], bytes) else str for name in names}
    all_rows = itertools.chain([first], rows)
    return columns, (_fitted(index, row, columns) for index, row in enumerate(all_rows))


def _fitted(index: int, row: Cells, columns: dict[str, type]) -> Cells:
    cells = {name: row.get(name) or kind() for name, kind in columns.items()}
    for name, kind in columns.items():
        if not isinstance(cells[name], kind):
            raise InputError(
                f"Items 0 and {index} differ in '{name}': only one is a picture. Give all pictures or all paths."
            )
    return cells


def _write_parquet(folder: Path, columns: dict[str, type], rows: Iterator[Cells]) -> Path:
    schema = pa.schema([(name, pa.binary() if kind is bytes else pa.string()) for name, kind in columns.items()])
    with pq.ParquetWriter(folder / WITH_PICTURES, schema) as writer:
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            writer.write_table(pa.Table.from_pylist(chunk, schema))
    return folder / WITH_PICTURES


def _write_label_file(folder: Path, rows: Iterable[Cells]) -> Path:
    with (folder / WITH_PATHS).open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return folder / WITH_PATHS


def _with_full_paths(rows: list[Cells]) -> list[Cells]:
    """Paths that lead nowhere from the current folder, and ids, are left for `data.image_folder`."""
    sample = rows[:: len(rows) // PATH_SAMPLE + 1]
    for name in rows[0]:
        if any(_is_image_file(_full_path(row[name])) for row in sample):
            rows = [row | {name: _full_path(row[name])} if row[name] else row for row in rows]
    return rows


def _full_path(cell: bytes | str) -> str:
    return os.path.abspath(os.path.expanduser(os.fsdecode(cell)))  # noqa: PTH100, PTH111 (these never raise)


def _is_image_file(path: str) -> bool:
    return is_image(Path(path)) and os.path.isfile(path)  # noqa: PTH113 (never raises)
