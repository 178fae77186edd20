"""From format 2 to format 3."""

from typing import Any

from raydebias.config.sections import TrainSpec


def study(record: dict[str, Any]) -> None:
    for entry in record["studies"].values():
        settings = entry["settings"]
        entry["proxy_kind"] = settings["proxy"]["kind"]
        if entry["proxy_kind"] == "auto":
            entry["proxy_kind"] = "ridge" if entry["model"]["frozen"] else "gce"
        # Without the later keys, a change to one of them would not be seen as a change.
        settings["data"].setdefault("resize", "squash")
        settings["proxy"] |= {"scored_on": "auto", "batch_size": None}
        for method in settings["methods"].values():
            method["train"] = TrainSpec().model_dump() | method["train"]
