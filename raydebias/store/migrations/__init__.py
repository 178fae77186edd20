"""Brings what earlier releases stored up to the current format, as it is read. Nothing else knows of an old format.

Each file takes one format to the next, and has a function for each kind of record that changed in that step.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from raydebias.store.folder import Folder
from raydebias.store.migrations import format_1, format_2, format_3, format_3_findings, format_4

Record = dict[str, Any]


def study(record: Record) -> Record:
    """study.json."""
    return _migrated(record, {1: format_1.study, 2: format_2.study, 3: format_3.study, 4: format_4.study})


def model_card(record: Record) -> Record:
    """model.json."""
    return _migrated(record, {1: format_1.model_card, 3: format_3.model_card, 4: format_4.model_card})


def rows(record: Record, data: Record) -> Record:
    """rows/<fingerprint>.npz, given its study's data section. Up to format 3 it had no version."""
    record.setdefault("format", 3)
    return _migrated(record, {3: lambda old: format_3.rows(old, data), 4: format_4.rows})


def seen(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A record of training images. It has no version of its own."""
    if "ids" not in arrays:
        format_4.seen(arrays)
    return arrays


def digests(out: Folder, name: str) -> list[str]:
    """Of a file that has no record under .written/."""
    return format_4.digests(out, name) or format_3.digests(out, name)


def is_fingerprint_of(fingerprint: str, summary: Any, columns: Record, pixels: Record) -> bool:
    """Whether an earlier release gave this fingerprint to a user's data. It reads every picture."""
    return fingerprint == format_1.fingerprint(summary, columns, pixels)


def proxy(record: Record, arrays: dict[str, np.ndarray], folder: Folder) -> Record | None:
    """A proxy's file, whose `arrays` change in place. None where a part of it is missing."""
    if "format" not in record:  # Up to format 3, it had none.
        return format_3_findings.proxy(arrays, folder)
    return record


def _migrated(record: Record, steps: dict[int, Callable[[Record], None]]) -> Record:
    """`steps` holds, for each format, the function that changes a record of it into one of the next."""
    for version, step in steps.items():
        if record["format"] <= version:
            step(record)
            record["format"] = version + 1
    return record
