"""The data on which a search began. A resumed search takes its splits from here, and cuts none."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.data.dataset import SPLITS
from raydebias.data.listing import Item
from raydebias.data.pictures import Framing
from raydebias.data.sampling import noisy_labels
from raydebias.errors import InputError
from raydebias.store.manifest import DatasetSummary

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


def listed_table(items: list[Item], keys: np.ndarray) -> Table:
    return {
        "keys": keys,
        "label": np.array([item.label for item in items]),
        "bias value": np.array([item.bias for item in items]),
        "given": np.array([item.split or "train" for item in items]),
        "id": np.array([item.group for item in items]),
        "checked": np.array([item.checked for item in items]),
    }


def table_to_store(listed: Table, chosen: dict[str, np.ndarray], classes: list[str], spec: DataSpec) -> Table:
    """`chosen` has each split's rows of `listed`. The labels are those that the search sees, with any noise."""
    rows = np.concatenate([chosen[split] for split in SPLITS])
    table = {name: column[rows] for name, column in listed.items()}
    table["split"] = np.repeat(SPLITS, [len(chosen[split]) for split in SPLITS])
    unused = Counter(listed["keys"].tolist()) - Counter(table["keys"].tolist())
    table["left out"] = np.array(list(unused.elements()), listed["keys"].dtype)
    number = {name: index for index, name in enumerate(classes)}
    labels = np.array([number[label] for label in table["label"].tolist()])
    noisy = [noisy_labels(spec, split, labels[table["split"] == split], len(classes)) for split in SPLITS]
    table["label"] = np.array(classes)[np.concatenate(noisy)]
    return table


def stored_splits(stored: StoredData, listed: Table, classes: list[str], spec: DataSpec) -> dict[str, np.ndarray]:
    """Each split's rows of `listed`. Data that has changed is refused, with what changed in it."""
    before = stored.rows
    assert before is not None
    columns = [name for name in STATED if name in before]
    if spec.label_noise:  # Noise goes by an image's place in its split, so labels are compared once that is known.
        columns.remove("label")
    changes = _count_images(before, listed)
    chosen = _find_rows(before, listed, columns)
    if chosen is None:
        changes = _count_cells(before, listed, columns) | changes
    else:
        labels = table_to_store(listed, chosen, classes, spec)["label"]
        changes = {"label": int((labels != before["label"]).sum())} | changes
    found = [_counted(count, name) for name, count in changes.items() if count]
    found += describe_classes(classes, stored.summary)
    if chosen is None or found:
        raise changed_data(spec, found or ["the order of its images"])
    return chosen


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


def _counted(count: int, name: str) -> str:
    return f"1 {name}" if count == 1 else f"{count:,} {name}s"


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


def _find_rows(before: Table, listed: Table, columns: list[str]) -> dict[str, np.ndarray] | None:
    """Each split's images in their stored order, by which its proxy and checkpoints know them. Else None."""
    listed_cells = _cells(listed, columns)
    stored_cells = _cells(before, columns)
    chosen = {}
    for split in SPLITS:
        waiting = iter(np.flatnonzero(listed["given"] == _given_as(split, listed)).tolist())
        rows = []
        for stored_row in np.flatnonzero(before["split"] == split).tolist():
            found = next((row for row in waiting if listed_cells[row] == stored_cells[stored_row]), None)
            if found is None:
                return None
            rows.append(found)
        chosen[split] = np.array(rows, np.intp)
    return chosen


def _cells(table: Table, columns: list[str]) -> list[tuple[object, ...]]:
    return list(zip(*(table[name].tolist() for name in ("keys", *columns)), strict=True))
