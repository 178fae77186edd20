"""From format 3 to format 4."""

from typing import Any

from raydebias.store.migrations.editing import pin


def study(record: dict[str, Any]) -> None:
    _pin_data(record)
    _pin_proxy(record)


def _pin_data(record: dict[str, Any]) -> None:
    """A study goes on reading its images as it began to."""
    pin(record, "data", "copies", "exact")
    pin(record, "data", "grey_levels", "full")
    pin(record, "data", "page", 1)
    pin(record, "data", "rules", 1)
    pin(record, "data", "overlap", "keep")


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
