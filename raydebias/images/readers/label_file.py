"""A table of images and labels, as text or as Parquet, and the files that its paths mean."""

import itertools
import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.decoding.pictures import Picture, image_files, images_among, is_image
from raydebias.images.readers.columns import (
    PATH_NAMES,
    find_columns,
    header_fault,
    missing_column,
    one_hot_labels,
    published_names,
    refuse_many_classes,
    row_fault,
    squeezed,
)
from raydebias.images.readers.split_names import UNLABELLED, describe_columns, split_in, split_value, table_splits
from raydebias.images.readers.tables import has_raw_bytes, not_utf8, read_rows
from raydebias.images.table import Images, Item, clean, refuse, refuse_many_rows
from raydebias.progress import Meter

# A larger table is first judged by this many rows, so that a wrong column or folder is refused at once.
FIRST_ROWS = 2000
BATCH_ROWS = 64
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")  # Label Studio puts one before the name of each file that it is given.


class FileMatcher:
    """Paths start from `base`. Failing that, a file of that name or id is sought below `root`."""

    def __init__(self, base: Path, root: Path, with_dicom: bool) -> None:
        self.base = base
        self.root = root
        self.with_dicom = with_dicom
        self.notes: tuple[str, ...] = ()

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        files = image_files(self.root, tolerant=True)
        for path in files:
            index[folded(path.name)].append(path)
        for path in images_among(files, self.with_dicom):
            if path.suffix:
                index[folded(path.stem)].append(path)
        return index

    @cached_property
    def _folders(self) -> list[Path]:
        return [path for path in self.root.iterdir() if path.is_dir()]

    def direct(self, name: str) -> Path:
        return self.base / (Path(name).expanduser() if name.startswith("~/") else name)

    def knows(self, name: str) -> bool:
        return os.path.isfile(self.direct(name)) or self._file_name(name) in self._index  # noqa: PTH113

    def _file_name(self, name: str) -> str:
        last = folded(name.rpartition("/")[2])
        if last in self._index or not _UPLOAD_PREFIX.match(last) or last.partition("-")[2] not in self._index:
            return last
        self.notes = ("The prefix of eight digits that an upload put before each file's name is passed over.",)
        return last.partition("-")[2]

    def match(self, names: Sequence[str], splits: Sequence[str], named: str) -> list[Path]:
        """`named` is the split in the table's name. A file not found keeps its direct path, for decoding to report."""
        files = []
        missing = []
        meter = Meter("Finding images", len(names), quiet_seconds=2)
        for row, name in enumerate(names):
            files.append(self.direct(name))
            if not os.path.isfile(files[row]):  # noqa: PTH113 (never raises)
                missing.append(row)
            meter.add(1)
        if not missing:
            return files
        ambiguous = []
        uses = Counter(map(self._file_name, set(names)))
        # Where most paths are right, a missing cat/1.jpg must not become dog/1.jpg.
        elsewhere = 2 * len(missing) > len(files)
        for row in missing:
            found = self._candidates(names[row], splits[row], named, elsewhere, uses)
            if len(found) == 1:
                files[row] = found[0]
            elif found:
                choices = " or ".join(str(path.relative_to(self.root)) for path in found[:3])
                ambiguous.append(f"{names[row]}: {choices}")
        advice = "Say where the paths start with --set data.image_folder=FOLDER, or write them in full."
        refuse(f"These names fit several files in {self.root}:", ambiguous, advice)
        return files

    def _candidates(self, name: str, stated: str, named: str, elsewhere: bool, uses: Counter[str]) -> list[Path]:
        *folders, last = [part for part in folded(name).split("/") if part != "."] or [""]
        last = self._file_name(last)
        found = self._index.get(last, [])
        intended = folded(os.path.normpath(self.direct(name).parent))
        in_place = [path for path in found if folded(str(path.parent)) == intended]
        if in_place or not elsewhere:
            return in_place
        own = {path: list(map(folded, path.relative_to(self.root).parts[:-1])) for path in found}
        if uses[last] > 1:  # Several rows have this name, so its folder must agree too.
            fitting = [path for path in found if folders[-1:] == own[path][-1:]]
        else:
            fitting = [path for path in found if _end_alike(folders, own[path])]
        if fitting or uses[last] != 1:
            found = fitting
        places = {path: split_in("/".join(own[path])) for path in found}
        # Where the test images have a folder, a test id is never a training image's.
        if not stated and named == "test" and any(split_in(path.name) == "test" for path in self._folders):
            found = [path for path in found if places[path] != "train"]
        split = stated or named
        in_split = [path for path in found if split and places[path] == split]
        return in_split or found


def list_label_file(path: Path, spec: DataSpec, labelled: bool = True, root: Path | None = None) -> Images:
    """Images are sought below `root`, by default the file's own folder, where its paths do not lead to them."""
    table = read_rows(path)
    _, header = next(table)
    published = published_names(header)
    columns = find_columns(header, spec, path, labelled, **published)
    base = Path(spec.image_folder) if spec.image_folder else path.parent.absolute()
    if spec.image_folder or root is None:
        root = base
    matcher = FileMatcher(base, root, with_dicom=spec.dicom)
    rows = list(itertools.islice(table, FIRST_ROWS))
    if not spec.path_column and rows and header[columns["path"]].casefold().endswith("id"):
        _, first_row = rows[0]
        columns["path"] = _surest_column(first_row[: len(header)], columns["path"], matcher)
    if len(rows) == FIRST_ROWS and not spec.skip_unreadable:
        _check_some_exist(rows, columns["path"], header, matcher, path, share=0.5)
    elif len(rows) < FIRST_ROWS:
        _check_some_exist(rows, columns["path"], header, matcher, path)
    rows += table

    def column(at: int) -> list[str]:
        return [row[at] if at < len(row) else "" for _, row in rows]

    if labelled and "label" in columns and len(rows) > FIRST_ROWS:
        refuse_many_classes(column(columns["label"]), f"The column '{header[columns['label']]}' of {path}")
    _check_some_exist(rows[:: len(rows) // FIRST_ROWS + 1], columns["path"], header, matcher, path)
    cells = {role: column(at) for role, at in columns.items()}
    roles = {at for role, at in columns.items() if role != "group"}
    others = {at: column(at) for at, name in enumerate(header) if name and at not in roles}
    if labelled and "label" not in cells:
        cells["label"], flags = one_hot_labels(header, others, [line for line, _ in rows], path)
        others = {at: values for at, values in others.items() if at not in flags}
    stated = {header[columns["split"]]: cells["split"]} if "split" in cells else {}
    by_name = {header[at]: values for at, values in others.items()}
    found = table_splits(stated, by_name, cells["label"], spec, path) if labelled else None
    if found:
        cells.pop("split", None)
    split_names = (stated | by_name)[found.columns[0]] if found else cells.get("split", [""] * len(rows))
    items = []
    faults = []
    for at, (line, row) in enumerate(rows):
        own = {role: values[at] for role, values in cells.items()}
        name = own["path"].replace("\\", "/")
        label = clean(own.get("label"))
        fault = row_fault(label, own.get("split"))
        if any(row[len(header) :]):
            fault = "more cells than the header has; put quotes around a cell with a separator"
        elif not fault and not name:
            fault = "no path"
        if fault:
            faults.append(f"line {line}: {fault}")
            continue
        split = found.splits[at] if found else split_value(own.get("split", ""))
        bias = clean(own.get("bias"))
        extra = tuple(each[at] for each in others.values())
        items.append(Item(name, label, split, bias, extra=extra, line=line, split_name=split_names[at]))
    refuse(f"{path} has rows that cannot be used:", faults)
    files = matcher.match([item.name for item in items], [item.split for item in items], split_in(path.stem))
    if any(has_raw_bytes(item.name) and not file.is_file() for item, file in zip(items, files, strict=True)):
        raise not_utf8(path)
    metrics = ("test_weighted_accuracy", "test_worst_group_accuracy") if published else ()
    return replace(
        Images.of_files(items, files, *metrics),
        extra_columns=tuple(header[at] for at in others),
        tables=(path,),
        notes=describe_columns(found, spec) + matcher.notes,
        published=bool(published),
    )


def _surest_column(row: list[str], of_ids: int, matcher: FileMatcher) -> int:
    """A column of whole file names is surer than one of ids."""
    if of_ids < len(row) and is_image(Path(row[of_ids])):
        return of_ids
    for at, cell in enumerate(row):
        if is_image(Path(cell)) and matcher.knows(cell):
            return at
    return of_ids


def _check_some_exist(
    rows: list[tuple[int, list[str]]], at: int, header: list[str], matcher: FileMatcher, path: Path, share: float = 0
) -> None:
    names = [row[at].replace("\\", "/") for _, row in rows if at < len(row) and row[at]]
    missing = [name for name in names if not matcher.knows(name)]
    if names and len(missing) >= (1 - share) * len(names):
        if any(map(has_raw_bytes, missing)):
            raise not_utf8(path)
        message = (
            f"{path}: the column '{header[at]}' has names such as '{missing[0][:100]}', and {matcher.root} holds no "
            "such images. Name the right column with --set data.path_column=NAME, or the images' folder with "
            "--set data.image_folder=FOLDER"
        )
        if len(missing) < len(names):
            message += ", or add --set data.skip_unreadable=true"
        raise InputError(message)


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
    images = "label" in names and not names.isdisjoint(PATH_NAMES[:-1])
    return images or any(_holds_images(field.type) or field.name.casefold() == wanted for field in schema)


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


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _end_alike(folders: list[str], others: list[str]) -> bool:
    """One path ends with the other, as with another machine's prefix, or a folder more or less."""
    return all(one == other for one, other in zip(reversed(folders), reversed(others), strict=False))
