"""The pictures in a search's report. They are stored, since a report reads nothing but the output folder."""

from typing import Any

import numpy as np
import torch

from raydebias.images.data import Data
from raydebias.images.decoding.pixels import pixels_of
from raydebias.images.table import Images
from raydebias.maths.linear import in_turn
from raydebias.models.saved import load_model
from raydebias.report.gain import read_tested
from raydebias.report.render import cue_strip, mistake, picture, pictures_of, words_strip
from raydebias.report.scorecard import worst_mistakes
from raydebias.report.summary import Summary
from raydebias.report.verdict import compared
from raydebias.serving.predict import explained
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.wording.findings import main_cues

MISTAKES = 8
CONFLICTS = 4


def write_examples(summary: Summary, data: dict[str, Data]) -> None:
    """`data` is of the studies that ran. A cell whose models are as before keeps its pictures."""
    stored = summary.out.read_json(layout.EXAMPLES) or {}
    for cell, models in compared(summary).items():
        ran = next((entry for entry in summary.entries if entry.cell == cell and entry.name in data), None)
        if ran and ran.study.findings and stored.get(cell, {}).get("models") != models:
            cues = [cue_strip(cue, data[ran.name].pooled) for cue in main_cues(ran.study.findings)]
            words = words_strip(ran.study.findings, data[ran.name].pooled)
            stored[cell] = {"models": models, "cues": cues, "words": words} | _examples(
                summary.out, models, data[ran.name].test
            )
    summary.out.write_json(layout.EXAMPLES, stored)


def _examples(out: Folder, models: dict[str, str], test: Images) -> dict[str, Any]:
    classes = test.classes
    tested = {label: read_tested(out, model) for label, model in models.items()}
    mistakes = {}
    for label, run in tested.items():
        worst = worst_mistakes(run["labels"], run["predictions"], run["confidence"], MISTAKES)
        mistakes[label] = [
            mistake(pixels, test.items[row], classes[run["predictions"][row]], run["confidence"][row])
            for row, pixels in zip(worst, pixels_of(test, worst), strict=True)
        ]
    first, *others = tested.values()
    rows = _conflicts(first, others[0]) if others else []
    if not rows:
        return {"mistakes": mistakes, "conflicts": []}
    columns = [pictures_of(test, rows, [test.items[row].label for row in rows])]
    for label, model in reversed(models.items()):
        with torch.random.fork_rng(devices=[]):
            heated = explained(load_model(str(out / model)), torch.from_numpy(pixels_of(test, rows)) / 255)
        run = tested[label]
        column = []
        for row, heat in zip(rows, heated.numpy(), strict=True):
            text = f"{label}: {classes[run['predictions'][row]]}, {run['confidence'][row]:.0%}"
            column.append(picture(heat, test.items[row].name, text))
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
    return rows[in_turn(labels[rows].tolist())][:CONFLICTS].tolist()
