"""Chooses the reader for what lies at a path."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from raydebias.config.document import BENCHMARKS, GENERATED, is_address, missing_source
from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.decoding.pictures import all_files, image_files, images_among
from raydebias.images.readers import published, tables
from raydebias.images.readers.buckets import on_disk, with_local_paths
from raydebias.images.readers.class_folders import list_class_folders
from raydebias.images.readers.columns import only_labelled, refuse_joined_labels, with_sites
from raydebias.images.readers.corrections import corrected, with_target_images
from raydebias.images.readers.ids import with_ids
from raydebias.images.readers.label_file import has_images, list_label_file, list_parquet
from raydebias.images.readers.label_folder import (
    USUAL_NAME,
    class_column_beside_ids,
    has_label_column,
    label_tables,
    list_label_folder,
    repeats_classes,
)
from raydebias.images.readers.split_files import holds_only_splits
from raydebias.images.readers.split_names import split_in
from raydebias.images.readers.user_splits import (
    named_split_file,
    with_one_kind_held_out,
    with_user_splits,
    without_left_out,
)
from raydebias.images.table import Images, Item, refuse, refuse_many_rows
from raydebias.store.folder import Folder
from raydebias.store.layout import is_own_file

LABEL_FILES = (*tables.SUFFIXES, ".txt")

# For benchmarks that are read as they are: their usual folder names, and what such a folder holds.
ON_DISK = {
    "bar": (("bar", "BAR"), "train"),
    "waterbirds": (("waterbirds", "waterbird_complete95_forest2water2", "waterbirds_v1.0"), "metadata.csv"),
    "bffhq": (("bffhq", "BFFHQ"), "0.5pct"),
}


def locate(spec: DataSpec) -> Path:
    if spec.source not in ON_DISK:
        path = Path(spec.source)
        if not path.exists():
            raise InputError(missing_source(spec.source))
        return path
    names, marker = ON_DISK[spec.source]
    places = [spec.folder / name for name in names]
    places += [spec.folder / names[0] / name for name in names]
    places.append(spec.folder)
    for place in places:
        if (place / marker).exists():
            return place
    raise InputError(
        f"{spec.source} is not downloaded for you. Put its {marker} and the rest in {places[0]}, or set data.root."
    )


def takes_bias_ratio(source: str) -> bool:
    if source in BENCHMARKS:
        return source in GENERATED
    if is_address(source):
        return sum(folder.name.endswith("pct") for folder in Folder.at(source).folders()) > 1
    return len(published.dfa_ratios(Path(source))) > 1


def list_data(spec: DataSpec, to_train: bool = True, resumed: bool = False) -> Images:
    """A `resumed` search checks its labels against those that it stored, so doubts about them do not stop it."""
    spec = with_local_paths(spec)
    images = _list_source(spec, to_train, resumed)
    if spec.source in BENCHMARKS:
        images = replace(images, published=True)
    refuse_many_rows(len(images.items), spec.source)
    if not resumed:
        refuse_joined_labels(images, images.tables[0] if len(images.tables) == 1 else spec.source)
    images = with_sites(images, spec)
    images = with_ids(with_one_kind_held_out(images, spec), spec, to_train, resumed)
    if spec.target_images and to_train:
        images = with_target_images(images, spec, resumed)
    if spec.corrections:
        images = corrected(images, Path(spec.corrections), resumed)
    return only_labelled(without_left_out(images), spec)


def _list_source(spec: DataSpec, to_train: bool, resumed: bool) -> Images:
    if spec.source == "pacs":
        return published.list_pacs(spec.folder)
    path = locate(spec)
    try:
        if path.is_dir():
            return _list_folder(path, spec, to_train, resumed)
        return with_user_splits(_list_file(path, _of_labels(spec)), path, spec, to_train)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None


def _of_labels(spec: DataSpec) -> DataSpec:
    """Where a second file gives the splits, `split_column` is one of its columns."""
    return spec.model_copy(update={"split_column": "none"}) if named_split_file(spec) else spec


def _list_file(path: Path, spec: DataSpec) -> Images:
    if path.suffix.lower() == ".parquet":
        return list_parquet([path], path.parent, spec)
    if path.suffix.lower() not in LABEL_FILES:
        raise InputError(f"{path} is not a folder, a CSV, .jsonl, .xlsx or Parquet file. Unpack an archive first.")
    return list_label_file(path, spec)


def _list_folder(folder: Path, spec: DataSpec, to_train: bool, resumed: bool) -> Images:
    files = all_files(folder)
    images = images_among(files, with_dicom=spec.dicom)
    refuse_many_rows(len(images), folder)
    others = sorted(set(files) - set(images), key=str)
    others = [
        path
        for path in others
        if not is_own_file(path) and str(path) not in (spec.corrections, spec.target_images, spec.descriptions)
    ]
    if spec.layout == "auto":
        listing = _list_other_layout(folder, images, others, _of_labels(spec), resumed)
        if listing is not None:
            return with_user_splits(listing, folder, spec, to_train)
    if spec.column("group") or spec.bias_column or spec.label_column:
        raise InputError(f"A column is named under data, but no label file in {folder} is read.")
    try:
        listing = list_class_folders(folder, images, spec.layout, doubts=not resumed)
    except InputError as error:
        raise InputError(" ".join([str(error), *_ignored(folder, others)])) from None
    listing = with_user_splits(listing, folder, spec, to_train)
    notes = _ignored(folder, [path for path in others if path not in listing.tables])
    return listing.with_notes(*notes)


def _ignored(folder: Path, others: list[Path]) -> list[str]:
    kinds = Counter(path.suffix.lower() or "with no extension" for path in others)
    counts = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds.most_common(12))
    notes = []
    if kinds:
        notes.append(f"These files are not read as images, and are ignored: {counts}.")
    beside = (path for path in sorted(folder.parent.glob("*")) if path.suffix.lower() in tables.SUFFIXES)
    usual = [path.name for path in beside if USUAL_NAME.search(path.stem) and not is_own_file(path)]
    if usual:
        notes.append(f"{usual[0]} beside {folder.name}/ is not read. If it holds the labels, give it as --data.")
    return notes


def _list_by_tables(
    folder: Path, found: list[Path], images: list[Path], spec: DataSpec, resumed: bool
) -> Images | None:
    """None where the tables only repeat what the folders' names say."""
    by_folders: list[Item] = []
    with contextlib.suppress(InputError):
        by_folders = list_class_folders(folder, images, "auto").items
    classes = {item.label for item in by_folders}
    instead = ""
    if len(classes) > 1:
        instead = f"\nIf the classes are the folders {', '.join(sorted(classes)[:5])}, add --set data.layout=folders"
    try:
        if len(classes) > 1 and not spec.label_column and repeats_classes(found, classes, spec):
            column = None if spec.group_column else class_column_beside_ids(found, classes)
            if column is None:
                return None
            spec = spec.model_copy(update={"label_column": column})
        listing = list_label_folder(folder, found, spec)
    except InputError as error:
        raise InputError(f"{error}{instead}") from None
    unlisted = len(set(images) - {Path(os.path.normpath(file)) for file in listing.files})
    partial = len(by_folders) > 2 * len(listing.items) and {item.label for item in listing.items} <= classes
    tests_only = all(split_in(path.relative_to(folder).as_posix()) in ("val", "test") for path in found)
    if unlisted and (partial or tests_only) and not resumed:
        raise InputError(
            f"{found[0]} labels only {len(listing.items):,} of {len(images):,} images. "
            f"To use those alone, give it as --data.{instead}"
        )
    if not unlisted:
        return listing
    note = f"{unlisted:,} images are in no label file, and are left out."
    return listing.with_notes(note)


def _list_other_layout(
    folder: Path, images: list[Path], others: list[Path], spec: DataSpec, resumed: bool
) -> Images | None:
    """Whatever says more than the folders' names do."""
    found = label_tables(folder, images, others, spec)
    found = [path for path in found if not holds_only_splits(path)]
    named_file = named_split_file(spec)
    if named_file in found and (len(found) > 1 or not has_label_column(named_file, spec)):
        found.remove(named_file)
    if found:
        return _list_by_tables(folder, found, images, spec, resumed)
    shallow = (path for path in others if path.suffix == ".parquet" and len(path.relative_to(folder).parts) <= 3)
    parquet = [path for path in sorted(shallow) if has_images(path, spec)]
    if parquet:
        return list_parquet(parquet, folder, spec)
    named = spec.column("group") or spec.bias_column or spec.label_column or spec.path_column or spec.image_folder
    at_top = [path for path in others if path.parent == folder and path.suffix.lower() in tables.SUFFIXES]
    if at_top and (named or not images):
        return _list_by_tables(folder, at_top, images, spec, resumed)
    if spec.column("group") or spec.bias_column or spec.label_column:
        return None
    if published.dfa_ratios(folder):
        return published.list_dfa(folder, spec)
    if published.is_lff(folder):
        return published.list_lff(folder)
    if spec.source == "bar" or published.is_bar(folder):
        return published.list_bar(folder)
    return None


def find_images(places: Sequence[str], spec: DataSpec) -> Images:
    """Each place is an image, a folder, or a label file, which needs no labels."""
    paths = [on_disk(place, with_its_folder=True) for place in places]
    refuse("These do not exist:", (str(path) for path in paths if not path.exists()))
    parts = [_listed(path, with_local_paths(spec), place) for path, place in zip(paths, places, strict=True)]
    items = list(itertools.chain.from_iterable(part.items for part in parts))
    if not items:
        raise InputError(f"There are no images in {', '.join(places)}.")
    columns = parts[0].extra_columns if len(parts) == 1 else ()
    return Images(
        items, lambda: itertools.chain.from_iterable(part.pictures() for part in parts), extra_columns=columns
    )


def _listed(path: Path, spec: DataSpec, place: str) -> Images:
    if path.is_file() and path.suffix.lower() == ".parquet":
        return list_parquet([path], path.parent, spec, labelled=False)
    if path.is_file() and path.suffix.lower() in LABEL_FILES:
        return list_label_file(path, spec, labelled=False)
    files = image_files(path) if path.is_dir() else [path]
    names = list(map(str, files))
    if is_address(place):
        names = [f"{place.rstrip('/')}/{file.relative_to(path).as_posix()}".removesuffix("/.") for file in files]
    return Images.of_files([Item(name, "") for name in names], files)
