"""The pictures in a search's report. They are stored, since a report reads nothing but the output folder."""

import itertools
from typing import Any

import numpy as np
import torch

from raydebias.data.dataset import Dataset
from raydebias.models.saved import load_model
from raydebias.report.comparison import compared
from raydebias.report.gain import read_tested
from raydebias.report.render import thumbnail
from raydebias.report.scorecard import worst_mistakes
from raydebias.report.summary import Summary
from raydebias.serving.evaluate import caption
from raydebias.serving.explain import explained
from raydebias.store import layout
from raydebias.store.folder import Folder

MISTAKES = 8
CONFLICTS = 4


def write_examples(summary: Summary, datasets: dict[str, Dataset]) -> None:
    """`datasets` holds the pixels of the studies that ran. A cell whose models are as before keeps its pictures."""
    stored = summary.out.read_json(layout.EXAMPLES) or {}
    for cell, models in compared(summary).items():
        ran = [entry for entry in summary.entries if entry.cell == cell and entry.name in datasets]
        if ran and stored.get(cell, {}).get("models") != models:
            stored[cell] = {"models": models} | _examples(summary.out, models, datasets[ran[0].name])
    summary.out.write_json(layout.EXAMPLES, stored)


def _examples(out: Folder, models: dict[str, str], dataset: Dataset) -> dict[str, Any]:
    classes = dataset.classes
    tested = {label: read_tested(out, model) for label, model in models.items()}
    worst = {
        label: worst_mistakes(run["labels"], run["predictions"], run["confidence"], MISTAKES)
        for label, run in tested.items()
    }
    first, *others = tested.values()
    rows = _conflicts(first, others[0]) if others else []
    images = dataset.pixels("test", list(itertools.chain(rows, *worst.values())))

    def shown(row: int, pixels: np.ndarray, text: str) -> dict[str, str]:
        path = dataset.inventory["names"]["test"][row] if dataset.inventory else f"test image {row}"
        return {"path": path, "src": thumbnail(pixels), "caption": text}

    mistakes: dict[str, list[dict[str, str]]] = {}
    for label, run in tested.items():
        mistakes[label] = []
        for row in worst[label]:
            text = caption(classes[run["labels"][row]], classes[run["predictions"][row]], run["confidence"][row])
            mistakes[label].append(shown(row, images[row], text))
    if not rows:
        return {"mistakes": mistakes, "conflicts": []}
    pixels = torch.from_numpy(np.stack([images[row] for row in rows]))
    originals = [shown(row, images[row], classes[first["labels"][row]]) for row in rows]
    columns = [originals]
    for label, model in reversed(models.items()):
        with torch.random.fork_rng(devices=[]):
            heated = explained(load_model(str(out / model)), pixels / 255)
        run = tested[label]
        column = []
        for row, picture in zip(rows, heated.numpy(), strict=True):
            text = f"{label}: {classes[run['predictions'][row]]}, {run['confidence'][row]:.0%}"
            column.append(shown(row, picture, text))
        columns.append(column)
    return {"mistakes": mistakes, "conflicts": list(zip(*columns, strict=True))}


def _conflicts(chosen: dict[str, np.ndarray], erm: dict[str, np.ndarray]) -> list[int]:
    """Images that the proxy gets wrong, from each class in turn: first those on which ERM is most surely wrong."""
    labels = chosen["labels"]
    rows = np.flatnonzero(chosen["hard"])
    surely_right = np.where(erm["predictions"] == labels, erm["confidence"], -erm["confidence"])
    rows = rows[surely_right[rows].argsort(kind="stable")]
    # Those on which the two models differ come before all others.
    agree = chosen["predictions"] == erm["predictions"]
    rows = rows[agree[rows].argsort(kind="stable")][:100]
    # A row's turn is the number of earlier rows of its class.
    turns = [int((labels[rows[:at]] == labels[row]).sum()) for at, row in enumerate(rows)]
    return rows[np.argsort(turns, kind="stable")][:CONFLICTS].tolist()
