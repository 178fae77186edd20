"""Picks the reader for what lies at a path."""

from pathlib import Path

from raydebias.data import label_file, published
from raydebias.data.corrections import corrected
from raydebias.data.folders import list_class_folders
from raydebias.data.listing import Listing
from raydebias.data.parquet import has_images, list_parquet
from raydebias.data.pictures import is_clutter
from raydebias.errors import InputError
from raydebias.progress import log
from raydebias.spec.document import BENCHMARKS, GENERATED, missing_source
from raydebias.spec.sections import DataSpec
from raydebias.store.layout import is_own_table

# For benchmarks that are read as they are: their usual folder names, and what such a folder holds.
ON_DISK = {
    "bar": (("bar", "BAR"), "train"),
    "waterbirds": (("waterbirds", "waterbird_complete95_forest2water2", "waterbirds_v1.0"), "metadata.csv"),
    "bffhq": (("bffhq", "BFFHQ"), "0.5pct"),
}


def locate(spec: DataSpec) -> Path:
    if spec.source not in ON_DISK:
        if not (path := Path(spec.source)).exists():
            raise InputError(missing_source(spec.source))
        return path
    names, marker = ON_DISK[spec.source]
    places = [*(spec.folder / name for name in names), *(spec.folder / names[0] / name for name in names), spec.folder]
    for place in places:
        if (place / marker).exists():
            return place
    raise InputError(
        f"{spec.source} is not downloaded for you. Put its {marker} and the rest in {places[0]}, or set data.root."
    )


def takes_bias_ratio(spec: DataSpec) -> bool:
    return spec.source in GENERATED or (
        spec.source not in BENCHMARKS and len(published.dfa_ratios(Path(spec.source))) > 1
    )


def list_data(spec: DataSpec) -> Listing:
    listing = _list_source(spec)
    return corrected(listing, Path(spec.corrections)) if spec.corrections else listing


def _list_source(spec: DataSpec) -> Listing:
    if spec.source == "pacs":
        return published.list_pacs(spec.folder)
    path = locate(spec)
    try:
        return _list_folder(path, spec) if path.is_dir() else _list_file(path, spec)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None


def _list_file(path: Path, spec: DataSpec) -> Listing:
    if path.suffix.lower() == ".parquet":
        return list_parquet([path], path.parent, spec)
    if path.suffix.lower() in (*label_file.SUFFIXES, ".txt"):
        return label_file.list_label_file(path, spec)
    raise InputError(f"{path} is not a folder, a CSV or a Parquet file. Unpack an archive; save a workbook as CSV.")


def _list_folder(folder: Path, spec: DataSpec) -> Listing:
    visible = sorted(path for path in folder.iterdir() if not is_clutter(path.name))
    theirs = (path for path in visible if not is_own_table(path.name) and str(path) != spec.corrections)
    tables = [path for path in theirs if path.suffix.lower() in label_file.SUFFIXES]
    labelled = [path for path in tables if label_file.is_label_file(path, spec)]
    if len(labelled) > 1:
        names = ", ".join(path.name for path in labelled)
        raise InputError(
            f"{folder} has several label files ({names}). Give one, with a split column if you have splits."
        )
    if labelled:
        log.info("Reading the labels in %s.", labelled[0])
        return label_file.list_label_file(labelled[0], spec)
    found = (path for depth in range(3) for path in folder.glob("*/" * depth + "*.parquet"))
    shown = (path for path in found if not any(map(is_clutter, path.relative_to(folder).parts)))
    if parquet := sorted(path for path in shown if has_images(path, spec)):
        return list_parquet(parquet, folder, spec)
    if spec.group_column or spec.bias_column or spec.label_column:
        if tables:
            return label_file.list_label_file(tables[0], spec)
        raise InputError(f"A column is named under data, but {folder} has no label file.")
    if published.dfa_ratios(folder):
        return published.list_dfa(folder, spec)
    if published.is_lff(folder):
        return published.list_lff(folder)
    if spec.source == "bar" or published.is_bar(folder):
        return published.list_bar(folder)
    if tables:
        log.warning("Taking the labels from folder names, since %s has no path and label columns.", tables[0].name)
    return list_class_folders(folder)
