"""From format 2 to format 3."""

from typing import Any

from raydebias.store.migrations.editing import pin

# What training did before these were settings.
_TRAIN = {
    "resized_crop": 1.0,
    "jitter": 0.0,
    "warmup": 0.0,
    "clip": None,
    "accumulate": 1,
    "average": 0.0,
    "decay_norms": True,
    "backbone_lr_scale": 1.0,
    "trained_blocks": None,
    "head_start": "random",
}


def study(record: dict[str, Any]) -> None:
    pin(record, "data", "resize", "squash")
    pin(record, "proxy", "scored_on", "auto")
    pin(record, "proxy", "batch_size", None)
    for entry in record["studies"].values():
        entry["proxy_kind"] = entry["settings"]["proxy"]["kind"]
        if entry["proxy_kind"] == "auto":
            entry["proxy_kind"] = "ridge" if entry["model"]["frozen"] else "gce"
        for method in entry["settings"]["methods"].values():
            method["train"] = _TRAIN | method["train"]
        for key, value in _TRAIN.items():
            record["defaults"][f"{entry['method']}.train.{key}"] = value
