"""Says how data differs from that on which a search began."""

import io
from collections import Counter
from typing import Any

import numpy as np

from raydebias.data.dataset import SPLITS, Dataset
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.manifest import DatasetSummary


def _rows(dataset: Dataset) -> dict[str, Any]:
    values = np.array([*dataset.info["bias_values"], ""])
    sizes = [dataset.info["sizes"][split] for split in SPLITS]
    return {
        "keys": np.array([key for split in SPLITS for key in dataset.keys(split)]),
        "label": np.array(dataset.classes)[np.concatenate([*map(dataset.labels, SPLITS)])],
        "bias value": values[np.concatenate([*map(dataset.bias_or_unknown, SPLITS)])],
        "split": np.repeat(SPLITS, sizes),
    }


def keep_rows(out: Folder, dataset: Dataset) -> None:
    """Of a user's data, which alone can change under one name."""
    if dataset.inventory and not out.exists(name := f"{layout.ROWS}/{dataset.fingerprint}.npz"):
        np.savez_compressed(data := io.BytesIO(), **_rows(dataset))
        out.write(name, data.getvalue())


def describe_change(out: Folder, fingerprint: str, before: DatasetSummary, dataset: Dataset) -> str:
    """Of format 1's data, `before` is all that is known."""
    now, found = dataset.info, []
    if stored := dataset.inventory and out.read(f"{layout.ROWS}/{fingerprint}.npz"):
        old, new = dict(np.load(io.BytesIO(stored))), _rows(dataset)
        _, was, kept = np.intersect1d(old["keys"], new["keys"], return_indices=True)
        counts = {name: int((old[name][was] != new[name][kept]).sum()) for name in ("label", "bias value", "split")}
        had, has = (Counter(rows["keys"].tolist()) for rows in (old, new))
        counts |= {"new image": (has - had).total(), "missing image": (had - has).total()}
        found += [f"{count:,} {name}{'s' * (count != 1)}" for name, count in counts.items() if count]
    else:
        found += [
            f"{now['sizes'][s]:,} {s} images, not {before.sizes[s]:,}"
            for s in SPLITS
            if now["sizes"][s] != before.sizes[s]
        ]
    if others := sorted(set(now["classes"]) ^ set(before.classes)):
        found.append(f"the classes {', '.join(others[:5])}")
    if now["shape"][-1] != before.shape[-1]:
        found.append(f"a side of {now['shape'][-1]}, not {before.shape[-1]}")
    return ", ".join(found) or ("the order of its images, or their ids" if stored else "some of its labels or images")
