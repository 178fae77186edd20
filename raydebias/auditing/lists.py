"""The audit's CSV files."""

from typing import Any

import torch

from raydebias.auditing.gallery import Rows
from raydebias.auditing.slices import Slices
from raydebias.config.sections import DataSpec
from raydebias.data.split_table import write_splits
from raydebias.store import layout, ownership
from raydebias.store.folder import Folder
from raydebias.store.lists import write_list
from raydebias.store.tables import csv_bytes


def conflicts(rows: Rows, slices: Slices) -> torch.Tensor:
    judged = len(slices.folds)
    return ((slices.predictions[0] != rows.labels[:judged]) & ~slices.suspects[:judged]).nonzero().flatten()


def write_lists(out: Folder, rows: Rows, slices: Slices, to_mark: list[int], spec: DataSpec) -> dict[str, str]:
    """Returns the name that each list got, by its usual name."""
    kept = [path for path in (spec.source, spec.corrections, spec.split_file) if path]
    if ownership.SEARCH.wrote(out):
        kept.append(str(out / layout.SPLITS))  # It says what that search trained on.
    tables = {
        layout.HARD_IMAGES: csv_bytes(_conflicts(rows, slices), ("path", "split", "label", "prediction", "confidence")),
        layout.SUSPECTS: csv_bytes(_suspects(rows, slices), ("path", "split", "label", "prediction", "confirm")),
        layout.TO_MARK: csv_bytes(map(rows.describe, to_mark), ("path", "label", "bias")),
    }
    names = {name: write_list(out, name, data, kept) for name, data in tables.items()}
    if splits := write_splits(out, rows.dataset, kept):
        names[layout.SPLITS] = splits
    return names


def _conflicts(rows: Rows, slices: Slices) -> list[dict[str, Any]]:
    classes = rows.dataset.classes
    sureness = ((1 - slices.margins[0]) / 2).clamp(max=1)
    return [
        rows.describe(row)
        | {"prediction": classes[slices.predictions[0, row]], "confidence": round(float(sureness[row]), 4)}
        for row in sorted(conflicts(rows, slices).tolist(), key=lambda row: -sureness[row])
    ]


def _suspects(rows: Rows, slices: Slices) -> list[dict[str, Any]]:
    doubted = slices.suspects.nonzero().flatten().tolist()
    return [rows.describe(row) | {"prediction": rows.dataset.classes[slices.second_opinions[row]]} for row in doubted]
