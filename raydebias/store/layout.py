"""Names inside the output folder, and the format's version."""

import re
from pathlib import Path
from typing import Any

from raydebias.errors import InputError
from raydebias.store.cache import digest

STUDY_FORMAT = 5
MODEL_FORMAT = 5

STUDY = "study.json"
STUDY_BACKUP = "study.backup.json"
TRIALS = "trials.parquet"
RESULTS = "results.csv"
JOURNAL = "optuna.journal"
STATUS = "status.json"
VERDICT = "verdict.json"
REPORT = "report.html"
TABLES = ("table.md", "table.tex", "table.csv")
EFFECTS = "effects.csv"
EFFECTS_FIGURES = ("effects.png", "effects.pdf")
AUDIT = "audit.html"
AUDIT_SUMMARY = "audit.json"
CONFLICTS = "contradicting.csv"
SUSPECTS = "suspect-labels.csv"
TO_MARK = "to-mark.csv"
TO_LABEL = "to-label.csv"
TARGET_LABELS = "target-labels.csv"  # As the audit page saves it.
CORRECTIONS = "corrections.csv"
PATCH_KINDS = "patch-kinds.json"
SPLITS = "splits.csv"
WRITTEN = ".written"  # The digests of files as they were written.
EVALUATION = "evaluation.json"
EVALUATION_PAGE = "evaluation.html"
EXAMPLES = "examples.json"
TENSORBOARD = "tensorboard"
LOCK = ".lock"
LEASE = "lease.json"
ACTIVITY = ".activity.json"
SEARCH_LOG = ".search.log"
STOP = ".stop.json"

CHECKPOINTS = "checkpoints"
KEPT_TRIALS = "best-trials"
MODELS = "models"
PROXIES = "proxies"
LOGS = "logs"
ROWS = "rows"
EXAMINATIONS = "examinations"
BACKBONES = "backbones"

CHECKPOINT = "checkpoint.safetensors"
PROXY = "proxy.safetensors"
WEIGHTS = "model.safetensors"
MODEL_CARD = "model.json"
BACKBONE = "backbone.safetensors"
SIGLIP = "siglip.safetensors"
TRAINED_ON = "trained-on.npz"
RESULT = "result.json"
TESTED = "tested.npz"


def is_own_table(name: str) -> bool:
    """Whether a CSV is one of raydebias's lists, which may lie among the images. Browsers number a second download."""
    stems = "|".join(file.removesuffix(".csv") for file in (CONFLICTS, SUSPECTS, TO_MARK, TO_LABEL, CORRECTIONS))
    return bool(re.fullmatch(rf"({stems})[ (_-]*\d*\)?\.csv", name))


def is_own_file(path: Path) -> bool:
    """Users name tables of their own splits.csv too, so ours is known by the output folder around it."""
    if re.fullmatch(r"splits(-\d+)?\.csv", path.name):
        return any(path.with_name(name).exists() for name in (STUDY, AUDIT, AUDIT_SUMMARY))
    return is_own_table(path.name)


def check_format(record: Any, supported: int, what: str) -> None:
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{what} was not written by raydebias: it has no format version.")
    if version > supported:
        raise InputError(
            f"{what} has format version {version}, and this release reads up to {supported}. "
            "Upgrade raydebias to open it."
        )


def slug(name: str) -> str:
    """A folder name that is safe everywhere and that no other study shares."""
    short = re.sub(r" (data|model|train|proxy|methods)\.", ",", name)
    safe = re.sub(r"[^a-z0-9_.=,-]+", "-", short.lower()).strip(".-")[:80]
    ambiguous = safe != short or "," in name or re.search(r" (?!data\.)", name)
    return f"{safe}-{digest(name)[:6]}" if ambiguous else safe


def trial_run(study: str, number: int) -> str:
    return f"{slug(study)}/trial-{number}"


def trials_run(study: str, numbers: list[int]) -> str:
    """The name of a job of these trials."""
    if len(numbers) == 1:
        return trial_run(study, numbers[0])
    return f"{slug(study)}/trials-{numbers[0]}-to-{numbers[-1]}"


def final_run(study: str, number: int | None, seed: int) -> str:
    """`number` is the winning trial, or None for a run of `raydebias train`."""
    if number is None:
        return f"{slug(study)}/seed-{seed}"
    return f"{slug(study)}/trial-{number}-seed-{seed}"


def examination(key: str) -> str:
    return f"{EXAMINATIONS}/{key}.safetensors"
