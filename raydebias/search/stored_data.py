"""Keeps the rows of a search's data in its folder, and brings them back when it resumes."""

import io
import zipfile
import zlib

import numpy as np

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import Tree
from raydebias.data.dataset import ROW_TABLE, SPLITS, Dataset
from raydebias.data.stored_data import StoredData, Table, changed_data, describe_classes
from raydebias.errors import InputError
from raydebias.store import layout, migrations
from raydebias.store.folder import Folder
from raydebias.store.manifest import DatasetSummary, Manifest, StudyEntry


def keep_rows(out: Folder, dataset: Dataset) -> None:
    """Of a user's data, which alone can change under one name."""
    if not dataset.inventory:
        return
    name = _rows_name(dataset.fingerprint)
    rows = (dataset.folder / ROW_TABLE).read_bytes()
    if out.read(name) != rows:
        out.write(name, rows)


def stored_data(manifest: Manifest | None, plan: Plan, out: Folder) -> dict[str, StoredData]:
    """By the name of each study whose data the folder knows."""
    if manifest is None:
        return {}
    by_fingerprint: dict[str, StoredData] = {}
    found = {}
    for study in plan.studies:
        entry = _entry_with_the_data(manifest, study)
        if entry is None:
            continue
        if entry.fingerprint not in by_fingerprint:
            by_fingerprint[entry.fingerprint] = StoredData(manifest.datasets[entry.fingerprint], _read_rows(out, entry))
        found[study.name] = by_fingerprint[entry.fingerprint]
    return found


def check_data(manifest: Manifest | None, plan: Plan, datasets: dict[str, Dataset]) -> None:
    """For data whose rows were not stored: a generated benchmark, or a folder that lacks them."""
    if manifest is None:
        return
    for study in plan.studies:
        entry = _entry_with_the_data(manifest, study)
        dataset = datasets[study.name]
        if entry is None:
            _check_source(manifest, study)
            continue
        if entry.fingerprint == dataset.fingerprint:
            continue
        if dataset.inventory and migrations.is_fingerprint_of(entry.fingerprint, dataset):
            _rename(manifest, entry.fingerprint, dataset.fingerprint)
        else:
            raise changed_data(study.data, _describe(dataset, manifest.datasets[entry.fingerprint]))


def _check_source(manifest: Manifest, study: StudySpec) -> None:
    """A new cell has no fingerprint to go by."""
    sources = {entry.settings["data"]["source"] for entry in manifest.studies.values()}
    if sources and study.data.source not in sources and "data.source" not in study.cell:
        raise changed_data(study.data, [f"data.source was {min(sources)}"])


def _entry_with_the_data(manifest: Manifest, study: StudySpec) -> StudyEntry | None:
    """A new cell that varies only the model or the training has the data of an old one."""

    def deciding(cell: Tree) -> Tree:
        keys = [key for key in cell if key.startswith("data.")]
        if study.data.resize == "crop" and "model.backbone" in cell:  # The crop is the backbone's.
            keys.append("model.backbone")
        return {key: cell[key] for key in keys}

    return next((entry for entry in manifest.studies.values() if deciding(entry.cell) == deciding(study.cell)), None)


def _rows_name(fingerprint: str) -> str:
    return f"{layout.ROWS}/{fingerprint}.npz"


def _read_rows(out: Folder, entry: StudyEntry) -> Table | None:
    name = _rows_name(entry.fingerprint)
    data = out.read(name)
    if data is None:
        return None
    try:
        return migrations.rows(dict(np.load(io.BytesIO(data))), entry.settings["data"])
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{out}/{name}, the record of the splits, is damaged. Restore it, or delete it.") from error


def _rename(manifest: Manifest, old: str, new: str) -> None:
    summary = manifest.datasets.pop(old)
    summary.fingerprint = new
    manifest.datasets[new] = summary
    for entry in manifest.studies.values():
        if entry.fingerprint == old:
            entry.fingerprint = new


def _describe(dataset: Dataset, before: DatasetSummary) -> list[str]:
    found = []
    for split in SPLITS:
        size = dataset.info["sizes"][split]
        if size != before.sizes[split]:
            found.append(f"{size:,} {split} images, not {before.sizes[split]:,}")
    found += describe_classes(dataset.classes, before)
    return found or ["some of its labels or images"]
