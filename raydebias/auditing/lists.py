"""The audit's CSV files."""

from typing import Any

import numpy as np

from raydebias.auditing.inspection import Inspection
from raydebias.config.sections import DataSpec
from raydebias.store import layout, ownership
from raydebias.store.tables import csv_bytes
from raydebias.store.written import Written

CONFLICT_COLUMNS = ("path", "split", "label", "prediction", "confidence")
SUSPECT_COLUMNS = ("path", "split", "label", "prediction", "confirm")
MARK_COLUMNS = ("path", "label", "bias")
LABEL_COLUMNS = ("path", "label")


def write_lists(
    written: Written, inspection: Inspection, to_mark: list[int], to_label: list[str] | None, spec: DataSpec
) -> dict[str, str]:
    """Returns the name that each list got, by its usual name."""
    kept = spec.files
    if ownership.SEARCH.wrote(written.out):
        kept.append(str(written.out / layout.SPLITS))  # It says what that search trained on.
    tables = {
        layout.CONFLICTS: csv_bytes(_conflicts(inspection), CONFLICT_COLUMNS),
        layout.SUSPECTS: csv_bytes(_suspects(inspection), SUSPECT_COLUMNS),
        layout.TO_MARK: csv_bytes(map(inspection.describe, to_mark), MARK_COLUMNS),
    }
    if to_label is not None:
        tables[layout.TO_LABEL] = csv_bytes(_to_label(inspection, to_label), LABEL_COLUMNS)
    if not inspection.images.generated:
        tables[layout.SPLITS] = inspection.data.splits_csv()
    return {name: written.write_list(name, data, kept) for name, data in tables.items()}


def _to_label(inspection: Inspection, paths: list[str]) -> list[dict[str, str]]:
    """The target images that have a label already come last, so that the new list can replace the old."""
    labelled = [inspection.describe(row) for row in np.flatnonzero(inspection.images.target).tolist()]
    known = {row["path"] for row in labelled}
    return [{"path": path} for path in paths if path not in known] + labelled


def _conflicts(inspection: Inspection) -> list[dict[str, Any]]:
    """The surest first."""
    findings = inspection.findings
    best = findings.summary.best
    confidence = ((1 + findings.margins[best]) / 2).clamp(max=1).tolist()
    listed = []
    for row in sorted(inspection.conflicts.tolist(), key=lambda row: -confidence[row]):
        prediction = inspection.images.classes[findings.predictions[best, row]]
        listed.append(inspection.describe(row) | {"prediction": prediction, "confidence": round(confidence[row], 4)})
    return listed


def _suspects(inspection: Inspection) -> list[dict[str, Any]]:
    classes = inspection.images.classes
    rows = inspection.suspects.nonzero().flatten().tolist()
    return [inspection.describe(row) | {"prediction": classes[inspection.second_opinions[row]]} for row in rows]
