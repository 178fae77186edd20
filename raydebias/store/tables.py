"""trials.parquet and results.csv. Matrix keys and searched parameters are their further columns."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from raydebias.store.records import Stored

Row = dict[str, Any]

TEST_SCORES = (
    "test_accuracy",
    "test_conflicting_accuracy",
    "test_worst_group_accuracy",
)
MORE_RESULTS = (
    "test_aligned_accuracy",
    "test_weighted_accuracy",
    "test_hard_accuracy",
    "test_easy_accuracy",
    "test_conflicting_images",
    "test_aligned_images",
    "test_hard_images",
    "test_easy_images",
    "predicted_classes",
    "trial",
    "error",
    "test_groups",
    "test_group_mean_accuracy",
    "test_unfamiliar_share",
    "target_groups",
    "target_units",
    "target_before",
)
_TEXT_COLUMNS = ("label", "method", "model", "error")
_TRIAL_TYPES = {
    "number": pa.int64(),
    "objective": pa.float64(),
    "seconds": pa.float64(),
    "error": pa.string(),
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
RELIANCE = "reliance_on_"  # With a nuisance's name, a further column of a final run whose reliance was measured.
_OF_META_STEP = ("mixing", "pairs", "inner_lr", "mixed_sets", "mixed_loss_reaches")


def encode_trials(rows: Sequence[Row], matrix_keys: Sequence[str], searched: Iterable[str]) -> bytes:
    names = ["label", "method", *matrix_keys, "number", "state", "objective", "seconds", *searched, "error"]
    for row in rows:
        names += [name for name in row if name.startswith("candidate.") and name not in names]
    columns = {}
    for name in dict.fromkeys(names):
        values = [row.get(name) for row in rows]
        if _has_mixed_types(values):
            values = [None if value is None else str(value) for value in values]
        columns[name] = pa.array(values, _TRIAL_TYPES.get(name))
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def _has_mixed_types(values: list[Any]) -> bool:
    types = {type(value) for value in values if value is not None}
    return len(types) > 1 and types != {int, float}


def decode_trials(data: bytes) -> list[Row]:
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False).to_pylist()


def encode_csv(rows: Iterable[Row], columns: Sequence[str]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        if isinstance(value, list | bool):
            return json.dumps(value, separators=(",", ":"))
        runs = isinstance(value, str) and value.startswith(_FORMULA_STARTS) and not re.fullmatch(r"[+-][\d.]+", value)
        return f"'{value}" if runs else value

    def line(values: Iterable[Any]) -> str:
        text = io.StringIO()
        csv.writer(text).writerow(map(cell, values))  # It quotes a carriage return only if its lines end in one.
        return text.getvalue().removesuffix("\r\n") + "\n"

    return line(columns) + "".join(line(map(row.get, columns)) for row in rows)


def csv_bytes(rows: Iterable[Row], columns: Sequence[str]) -> bytes:
    """UTF-8, but a file's name that is not keeps its bytes, so that it still leads to the file."""
    return encode_csv(rows, columns).encode(errors="surrogateescape")


def unguarded(cell: str) -> str:
    """Without the apostrophe that `encode_csv` may have put before it."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def encode_results(rows: Iterable[Row], matrix_keys: Sequence[str]) -> bytes:
    rows = list(rows)
    reliances = dict.fromkeys(key for row in rows for key in row if key.startswith(RELIANCE))
    columns = ["label", "method", *matrix_keys, "seed", "objective", *TEST_SCORES, "model", *MORE_RESULTS, *reliances]
    return encode_csv(rows, columns).encode()


def decode_results(data: bytes) -> list[Row]:
    def value(column: str, text: str) -> Any:
        if column not in _TEXT_COLUMNS:
            try:
                return json.loads(text)
            except ValueError:
                pass
        return text.removeprefix("'") if text else None

    csv.field_size_limit(max(csv.field_size_limit(), len(data)))
    rows = []
    for row in csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")):
        rows.append({column: value(column, text) for column, text in row.items()})
    return rows


def in_effect(method: str, values: dict[str, Any]) -> dict[str, Any]:
    """Without the parameters that did nothing: at ζ = 0, meta_mixup mixes no images. Keys are nested or dotted."""
    if method != "meta_mixup" or values.get("zeta") != 0:
        return values
    return {key: value for key, value in values.items() if key.partition(".")[0] not in _OF_META_STEP}


class StudyRow(Stored):
    label: str
    method: str
    objective: float | None = None
    error: str | None = None

    def column(self, name: str) -> Any:
        if name in type(self).model_fields:
            return getattr(self, name)
        return (self.model_extra or {}).get(name)


class TrialRow(StudyRow):
    number: int
    state: Literal["running", "complete", "pruned", "failed", "candidate"]  # The last is one of a trial's many models.
    seconds: float | None = None


class ResultRow(StudyRow):
    """A final run. Accuracies are fractions, and None where they are undefined."""

    seed: int
    trial: int | None = None
    model: str | None  # Its folder, from the output folder.
    predicted_classes: int | None = None
    test_accuracy: float | None = None
    test_worst_group_accuracy: float | None = None
    test_group_mean_accuracy: float | None = None
    test_weighted_accuracy: float | None = None
    test_conflicting_accuracy: float | None = None
    test_aligned_accuracy: float | None = None
    test_hard_accuracy: float | None = None
    test_easy_accuracy: float | None = None
    test_conflicting_images: int | None = None
    test_aligned_images: int | None = None
    test_hard_images: int | None = None
    test_easy_images: int | None = None
    test_unfamiliar_share: float | None = None
    test_groups: list[list[int]] | None = None  # Class, bias value, images, correct.
    target_groups: list[list[int]] | None = None  # The same for the target images, out of fold.
    target_units: int | None = None  # How many of those are no copies and share no id.
    target_before: float | None = None  # On them, of a plain head that trained without them.
