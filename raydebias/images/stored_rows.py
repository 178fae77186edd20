"""The data on which a search began, kept in its folder. A resumed search takes its splits from there."""

import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import Tree
from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.data import Data, stated_columns
from raydebias.images.decoding.pictures import Framing
from raydebias.images.decoding.pixels import chunks
from raydebias.images.decoding.store import KEY_TYPE, Chunk
from raydebias.images.splits import with_noise
from raydebias.images.table import LEFT_OUT, SPLITS, Images
from raydebias.store import layout, migrations
from raydebias.store.folder import Folder
from raydebias.store.output import DatasetSummary, Manifest, StudyEntry
from raydebias.wording.statement import counted

# Arrays by name. `keys` has each image's digest, `split` where it went, and `left out` the keys of those in no split.
Table = dict[str, np.ndarray]
# What the user's data says of each image, and what a changed cell is called.
STATED = {"label": "label", "bias value": "bias value", "given": "split", "id": "id", "checked": "confirmed label"}
SHOWN_CLASSES = 5


@dataclass(frozen=True)
class StoredData:
    summary: DatasetSummary
    rows: Table | None  # Without them the splits are cut again, and the fingerprint must show that they are the same.

    @property
    def framing(self) -> Framing:
        return Framing.from_record(self.summary.as_dict())


def _table(images: Images, given: Sequence[str]) -> Table:
    """The labels are those that the search sees, with any noise."""
    return {
        "keys": np.array(images.keys, KEY_TYPE),
        "label": np.array([item.noisy or item.label for item in images.items]),
        "bias value": np.array([item.bias for item in images.items]),
        "given": np.array([split or "train" for split in given]),
        "id": np.array([item.group for item in images.items]),
        "checked": images.checked,
        "split": images.splits,
    }


def _in_split_order(table: Table) -> Table:
    rows = np.concatenate([np.flatnonzero(table["split"] == split) for split in SPLITS])
    return {name: column[rows] for name, column in table.items()} | {"left out": np.delete(table["keys"], rows)}


def keep_rows(out: Folder, data: Data) -> None:
    """Of a user's data, which alone can change under one name."""
    if data.images.generated:
        return
    file = io.BytesIO()
    table: dict[str, Any] = _in_split_order(_table(data.images, data.given))
    np.savez_compressed(file, format=layout.STUDY_FORMAT, **table)
    name = _rows_name(data.summary.fingerprint)
    if out.read(name) != file.getvalue():
        out.write(name, file.getvalue())


def with_stored_splits(images: Images, stored: StoredData, spec: DataSpec) -> Images:
    """Data that has changed is refused, with what changed in it."""
    before = stored.rows
    assert before is not None
    listed = _table(images, images.splits.tolist())
    columns = [name for name in STATED if name in before]
    if spec.label_noise:  # Noise goes by an image's place in its split, so labels are compared once that is known.
        columns.remove("label")
    changes = _count_images(before, listed)
    splits = _find_splits(before, listed, columns)
    if splits is None:
        changes = _count_cells(before, listed, columns) | changes
    else:
        images = images.with_column("split", splits)
        labels = _in_split_order(_table(with_noise(images, spec), splits))["label"]
        changes = {"label": int((labels != before["label"]).sum())} | changes
    found = [counted(count, name) for name, count in changes.items() if count]
    found += describe_classes(images.classes, stored.summary)
    if splits is None or found:
        raise changed_data(spec, found or ["the order of its images"])
    return images


def describe_classes(classes: list[str], before: DatasetSummary) -> list[str]:
    others = sorted(set(classes) ^ set(before.classes))
    if not others:
        return []
    return [f"the classes {', '.join(others[:SHOWN_CLASSES])}"]


def changed_data(spec: DataSpec, changes: list[str]) -> InputError:
    return InputError(
        f"data: {spec.source} differs from what the search began on: {', '.join(changes)}\n"
        "Undo the change to resume, or use another --out to search afresh. Cached images are not read again."
    )


def _count_images(before: Table, listed: Table) -> dict[str, int]:
    had = Counter(before["keys"].tolist())
    has = Counter(listed["keys"].tolist())
    if "left out" not in before:  # An image that is in no split may then be new or not.
        return {"missing image": (had - has).total()}
    had.update(before["left out"].tolist())
    return {"new image": (has - had).total(), "missing image": (had - has).total()}


def _count_cells(before: Table, listed: Table, columns: list[str]) -> dict[str, int]:
    _, was, now = np.intersect1d(before["keys"], listed["keys"], return_indices=True)
    changed = {STATED[name]: before[name][was] != listed[name][now] for name in columns}
    given_as = {split: _given_as(split, listed) for split in SPLITS}
    expected = np.array([given_as[split] for split in before["split"][was].tolist()], str)
    changed["split"] = changed.get("split", False) | (listed["given"][now] != expected)
    return {name: int(cells.sum()) for name, cells in changed.items()}


def _given_as(split: str, listed: Table) -> str:
    """A split that the data lacks was cut from training."""
    return split if split in listed["given"] else "train"


def _find_splits(before: Table, listed: Table, columns: list[str]) -> list[str] | None:
    """None unless each split's images stand in their stored order, by which its proxy and checkpoints know them."""
    listed_cells = _cells(listed, columns)
    stored_cells = _cells(before, columns)
    splits = [LEFT_OUT] * len(listed_cells)
    for split in SPLITS:
        waiting = iter(np.flatnonzero(listed["given"] == _given_as(split, listed)).tolist())
        for stored_row in np.flatnonzero(before["split"] == split).tolist():
            fitting = (row for row in waiting if listed_cells[row] == stored_cells[stored_row])
            found = next((row for row in fitting if splits[row] == LEFT_OUT), None)
            if found is None:
                return None
            splits[found] = split
    return splits


def _cells(table: Table, columns: list[str]) -> list[tuple[object, ...]]:
    return list(zip(*(table[name].tolist() for name in ("keys", *columns)), strict=True))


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


def check_data(manifest: Manifest, study: StudySpec, data: Data) -> None:
    """For data whose rows were not stored: a generated benchmark, or a folder that lacks them."""
    entry = _entry_with_the_data(manifest, study)
    if entry is None:
        _check_source(manifest, study)
    elif entry.fingerprint != data.summary.fingerprint:
        if data.images.generated or not migrations.is_fingerprint_of(entry.fingerprint, data.summary, *_stated(data)):
            raise changed_data(study.data, _describe(data.summary, manifest.datasets[entry.fingerprint]))
        _rename(manifest, entry.fingerprint, data.summary.fingerprint)


def _stated(data: Data) -> tuple[Table, dict[str, Iterator[np.ndarray]]]:
    """Its columns, and each split's pixels."""
    pixels = {split: map(Chunk.pixels, chunks(data.images.of_split(split))) for split in SPLITS}
    return stated_columns(data.images), dict(pixels)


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


def _describe(now: DatasetSummary, before: DatasetSummary) -> list[str]:
    changed = [split for split in SPLITS if now.sizes[split] != before.sizes[split]]
    found = [f"{now.sizes[split]:,} {split} images, not {before.sizes[split]:,}" for split in changed]
    return found + describe_classes(now.classes, before) or ["some of its labels or images"]
