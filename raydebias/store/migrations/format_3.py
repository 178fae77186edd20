"""From format 3 to format 4."""

import copy
import hashlib
from typing import Any

import numpy as np

from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.migrations import format_3_findings
from raydebias.store.migrations.editing import all_settings, pin


def study(record: dict[str, Any]) -> None:
    _pin_data(record)
    _pin_proxy(record)
    _unset_model_flags(record)
    pin(record, "model", "ignore", "none")
    pin(record, "data", "patch_kinds", None)
    pin(record, "data", "target_images", None)
    _pin_search(record)
    record.setdefault("spreads_bias", True)
    # A shipped space was not stored apart from the `--set` flags.
    record["shipped"] = copy.deepcopy(record["space"])
    for entry in record["studies"].values():
        entry["seeded"] = True  # `heads` too had a final run for each seed.
    format_3_findings.study(record)


def model_card(record: dict[str, Any]) -> None:
    _add_framing(record["preprocessing"])
    record |= {"ignores": [], "zoom": 1, "first_look": None}


def rows(record: dict[str, Any], data: dict[str, Any]) -> None:
    """Images in no split were not listed. There were none, unless `data` thinned the splits."""
    _, sizes = np.unique(record["split"], return_counts=True)
    if data["planted_ratio"] is None and data["max_images"] not in sizes.tolist():
        record["left out"] = record["keys"][:0]


def digests(out: Folder, name: str) -> list[str]:
    """audit.json had a digest of one list."""
    written = out.read(name) if name == layout.TO_MARK else None
    if not written:
        return []
    digest = (out.read_json(layout.AUDIT_SUMMARY) or {}).get("to_mark_digest")
    is_unedited = hashlib.blake2b(written, digest_size=12).hexdigest() == digest
    return [hashlib.sha256(written).hexdigest()] if is_unedited else []


def _unset_model_flags(record: dict[str, Any]) -> None:
    """These were false by default, so a false one was not asked for."""
    for key in ("pretrained", "frozen"):
        record["defaults"][f"model.{key}"] = None
        for settings in all_settings(record):
            if settings["model"][key] is False:
                settings["model"][key] = None


def _pin_data(record: dict[str, Any]) -> None:
    """A study goes on reading its images as it began to."""
    pin(record, "data", "copies", "exact")
    pin(record, "data", "grey_levels", "full")
    pin(record, "data", "page", 1)
    pin(record, "data", "dicom", False)  # DICOM files were no images.
    # Splits came only from a `split` column, and from split folders above the class folders.
    pin(record, "data", "find_splits", False)
    pin(record, "data", "split_file", None)
    pin(record, "data", "overlap", "keep")
    # Ids were never sought.
    record["defaults"]["data.group_column"] = "none"
    for settings in all_settings(record):
        settings["data"]["group_column"] = settings["data"]["group_column"] or "none"
    for summary in record["datasets"].values():
        _add_framing(summary)


def _add_framing(record: dict[str, Any]) -> None:
    record.setdefault("crop", None)
    record["grey_levels"] = None
    record["page"] = 1


def _pin_search(record: dict[str, Any]) -> None:
    """Trials ran one at a time, and each took the best probe's errors for the conflicts."""
    record["defaults"]["search.batch"] = 1
    record["space"]["search"]["batch"] = 1
    for entry in record["studies"].values():
        record["defaults"][f"{entry['method']}.train.probe"] = 1
        for method in entry["settings"]["methods"].values():
            method["train"]["probe"] = 1


def _pin_proxy(record: dict[str, Any]) -> None:
    """Labels were screened only on request, and the number of conflicts chose no folds."""
    record["defaults"].setdefault("proxy.screen_labels", False)
    record["space"]["proxy"].setdefault("screen_labels", False)
    for entry in record["studies"].values():
        settings = entry["settings"]["proxy"]
        settings.setdefault("screen_labels", False)
        if settings["scored_on"] != "auto":
            entry["scored_on"] = settings["scored_on"]
        elif entry["proxy_kind"] == "ridge" and entry["model"]["frozen"]:
            entry["scored_on"] = "all_folds"
        else:
            entry["scored_on"] = "val"
