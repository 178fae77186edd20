"""A table of paths and labels: a user's own, Kaggle's, Hugging Face's, Waterbirds' or SubpopBench's."""

import itertools
from dataclasses import replace
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Images, Item, clean, refuse
from raydebias.data.pictures import is_image
from raydebias.data.readers.columns import find_columns, one_hot_labels, published_names, row_fault
from raydebias.data.readers.labels import refuse_many_classes
from raydebias.data.readers.matching import FileMatcher
from raydebias.data.readers.split_columns import describe_columns, table_splits
from raydebias.data.readers.split_names import split_in, split_value
from raydebias.data.readers.tables import has_raw_bytes, not_utf8, read_rows
from raydebias.errors import InputError

# A larger table is first judged by this many rows, so that a wrong column or folder is refused at once.
FIRST_ROWS = 2000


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
