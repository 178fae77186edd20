"""From format 3 to format 4: each kind of proxy had a summary and a file of its own, and now all have findings."""

import math
from typing import Any

import numpy as np

from raydebias.store.folder import Folder

SUMMARY_FILE = "proxy.json"
RIDGE_FINDINGS = ("folds", "suspects", "predictions", "margins", "second_opinions")
# The GCE proxy's verdict was not stored. These are the bounds from which it followed.
DIFFICULT_ODDS = 3.5
CLEAR_ODDS = math.sqrt(3.5 * 8)
FEWEST_CONFLICTS = 20


def study(record: dict[str, Any]) -> None:
    for entry in record["studies"].values():
        old = entry.pop("proxy_summary", None)
        if old:
            sizes = record["datasets"][entry["fingerprint"]]["sizes"]
            entry["findings"] = _summary(old, sizes["train"] + sizes["val"])


def proxy(arrays: dict[str, np.ndarray], folder: Folder) -> dict[str, Any] | None:
    """Renames `arrays` in place, and returns the record. None where the summary's file was never written."""
    old = folder.read_json(SUMMARY_FILE)
    if old is None:
        return None
    findings, weights = _ridge_arrays(arrays) if old.get("proxies") else _gce_arrays(arrays)
    arrays.clear()
    arrays |= {f"findings.{name}": array for name, array in findings.items()}
    arrays |= {f"weights.{name}": array for name, array in weights.items()}
    summary = _summary(old, len(findings["folds"]))
    return {"format": 4, "summary": summary, "device": old["device"], "precision": old["precision"]}


def _ridge_arrays(old: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    findings = {name: old[name] for name in RIDGE_FINDINGS}
    findings["margins"] = np.abs(old["margins"])
    return findings, {"coefficients": old["coefficients"]}


def _gce_arrays(old: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    predictions = np.concatenate([old["train.predictions"], old["val.predictions"]])
    confidence = np.concatenate([old["train.confidence"], old["val.confidence"]])
    findings = {
        "folds": old.get("folds", np.zeros_like(predictions)),  # Stored only where folds scored the runs.
        "suspects": old.get("suspects", np.zeros(len(predictions), bool)),
        "predictions": predictions[None],
        "margins": (2 * confidence - 1).clip(min=0)[None],
        "second_opinions": predictions,
    }
    return findings, {name: array for name, array in old.items() if name.startswith("fold.")}


def _summary(old: dict[str, Any], images: int) -> dict[str, Any]:
    shared = {
        "evidence": old["evidence"],
        "balance": old["balance"],
        "images": images,
        "train_conflicts": old["hard_train"],
        "val_conflicts": old["hard_val"],
        "suspects": old.get("suspects", 0),
    }
    return shared | (_ridge_summary(old) if old.get("proxies") else _gce_summary(old))


def _gce_summary(old: dict[str, Any]) -> dict[str, Any]:
    if old["hard_train"] < FEWEST_CONFLICTS:
        reason = "too few conflicts"
    elif old["odds"] >= CLEAR_ODDS:
        reason = "sure errors"
    elif old["odds"] > DIFFICULT_ODDS:
        reason = "some sure errors"
    else:
        reason = "unsure errors"
    return {
        "proxy_says": "found" if reason == "sure errors" else "cannot tell",
        "reason": reason,
        "probes": [{"name": "a quickly trained network", "trusted": old["hard_train"] > 0}],
        "odds": old["odds"],
    }


def _ridge_summary(old: dict[str, Any]) -> dict[str, Any]:
    probes = [each | {"name": f"{each['view']}, {each['penalty']}", "layer": each["view"]} for each in old["proxies"]]
    best = probes[old["best"]]
    if old["shortcut"] == "found":
        reason = "clear gain"
    elif old["shortcut"] == "none":
        reason = "no gain"
    elif best["trusted"]:
        reason = "small gain"
    else:
        reason = "too few conflicts"
    trusted = [number for number, probe in enumerate(probes) if probe["trusted"]]
    has_early_layers = len({probe["layer"] for probe in probes}) > 1
    return {
        "proxy_says": old["shortcut"],
        "reason": reason,
        "probes": probes,
        "best": old["best"],
        "scoring": trusted if trusted and not old.get("scored_by_best") else [old["best"]],
        "gain": best["gain"],
        "shallow_accuracy": probes[0]["accuracy"] if has_early_layers else None,
        "shallow": old["shallow"],
    }
