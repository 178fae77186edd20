"""Hugging Face-style Parquet: a column of `{bytes, path}` images, and class names in the metadata."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Images, Item, clean, refuse, refuse_many_rows
from raydebias.data.pictures import Picture
from raydebias.data.readers.columns import PATH_NAMES, find_columns, header_fault, missing_column, row_fault, squeezed
from raydebias.data.readers.split_columns import describe_columns, table_splits
from raydebias.data.readers.split_names import UNLABELLED, split_in, split_value
from raydebias.errors import InputError

BATCH_ROWS = 64


def _open(path: Path) -> pq.ParquetFile:
    return pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)  # Or a whole row group is read at once.


def _holds_images(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary()) or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _is_plain(kind: pa.DataType) -> bool:
    return not _holds_images(kind) and not pa.types.is_nested(kind)


def has_images(path: Path, spec: DataSpec) -> bool:
    """False for other tables that lie beside the data, such as a search's own."""
    try:
        schema = pq.read_schema(path)
    except pa.ArrowException:
        return True  # Reading it names the fault.
    wanted = (spec.path_column or "path").casefold()
    names = set(map(squeezed, schema.names))
    listing = "label" in names and not names.isdisjoint(PATH_NAMES[:-1])
    return listing or any(_holds_images(field.type) or field.name.casefold() == wanted for field in schema)


def _texts(file: pq.ParquetFile, column: str) -> list[str]:
    """A column's values, with class numbers replaced by their names. Hugging Face marks no label with -1."""
    about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    names = about.get("info", {}).get("features", {}).get(column, {}).get("names")
    values = file.read([column])[0].to_pylist()
    if names:
        by_number = dict(enumerate(names))
        values = [by_number.get(value) for value in values]
    return [clean(value) for value in values]


def _split_in_name(path: Path, folder: Path) -> str:
    split = split_in(path.relative_to(folder).as_posix())
    return "" if split == UNLABELLED else split


def _picture(cell: Any, folder: Path) -> Picture:
    if isinstance(cell, dict):
        cell = cell["bytes"] or cell.get("path")
    if isinstance(cell, str):
        return folder / cell.replace("\\", "/")
    return cell or b""


def _column_names(schema: pa.Schema, spec: DataSpec, path: Path, labelled: bool) -> dict[str, str]:
    """By role. The first column of images stands for the path."""
    of_images = [field.name for field in schema if _holds_images(field.type)]
    usual = {"path": of_images[0]} if of_images else {}
    positions = find_columns(schema.names, spec, path, labelled, **usual)
    if labelled and "label" not in positions:
        raise header_fault(path, missing_column("label", "label"), schema.names)
    return {role: schema.names[at] for role, at in positions.items()}


def list_parquet(files: list[Path], folder: Path, spec: DataSpec, labelled: bool = True) -> Images:
    items: list[Item] = []
    faults = []
    image_columns = []
    others: list[str] | None = None
    notes: tuple[str, ...] = ()
    for path in files:
        try:
            file = _open(path)
            refuse_many_rows(len(items) + file.metadata.num_rows, path)
            schema = file.schema_arrow
            columns = _column_names(schema, spec, path, labelled)
            blank = [""] * file.metadata.num_rows
            image_columns.append(columns.pop("path"))
            cells = {role: _texts(file, column) for role, column in columns.items()}
            cells.setdefault("label", blank)
            if others is None:
                roles = {column for role, column in columns.items() if role != "group"}
                roles.add(image_columns[0])
                others = [field.name for field in schema if field.name not in roles and _is_plain(field.type)]
            extras = [_texts(file, name) if name in schema.names else blank for name in others]
        except pa.ArrowException as error:
            raise InputError(f"{path} is not a readable Parquet file: {error}") from None
        stated = {columns["split"]: cells["split"]} if "split" in cells else {}
        by_name = dict(zip(others, extras, strict=True))
        found = table_splits(stated, by_name, cells["label"], spec, path) if labelled else None
        if found:
            cells.pop("split", None)
            notes = describe_columns(found, spec)
        named_split = _split_in_name(path, folder)
        start = path.stem.partition("-")[0]
        of_file = [start if split_in(start) else ""] * len(blank)
        split_names = (stated | by_name)[found.columns[0]] if found else cells.get("split", of_file)
        shown = path.relative_to(folder)
        for at, values in enumerate(zip(*cells.values(), strict=True)):
            row = dict(zip(cells, values, strict=True))
            name = f"{shown}, row {at + 1}"
            fault = row_fault(row["label"], row.get("split"))
            if fault:
                faults.append(f"{name}: {fault}")
            own_split = found.splits[at] if found else split_value(row.get("split", ""))
            split = own_split or named_split
            extra = tuple(column[at] for column in extras)
            items.append(Item(name, row["label"], split, row.get("bias", ""), extra=extra, split_name=split_names[at]))
    refuse("These rows cannot be used:", faults)

    def pictures() -> Iterator[Picture]:
        for path, column in zip(files, image_columns, strict=True):
            base = Path(spec.image_folder) if spec.image_folder else path.parent
            for batch in _open(path).iter_batches(BATCH_ROWS, columns=[column], use_threads=False):
                yield from (_picture(cell, base) for cell in batch[0].to_pylist())

    return Images(items, pictures, files, extra_columns=tuple(others or ()), tables=tuple(files), notes=notes)
