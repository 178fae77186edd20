"""Edits of study.json that several migrations make."""

from typing import Any


def pin(study: dict[str, Any], section: str, key: str, value: Any) -> None:
    """Record what a release always did, where that is now a setting whose default differs."""
    study["defaults"][f"{section}.{key}"] = value
    study["space"][section][key] = value
    for entry in study["studies"].values():
        entry["settings"][section][key] = value
