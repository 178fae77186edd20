"""Edits of study.json that several migrations make."""

from typing import Any


def pin(study: dict[str, Any], section: str, key: str, value: Any) -> None:
    """Record what a release always did, where that is now a setting whose default differs."""
    study["defaults"][f"{section}.{key}"] = value
    for settings in all_settings(study):
        settings[section][key] = value


def all_settings(study: dict[str, Any]) -> list[dict[str, Any]]:
    """The space, and each study's own copy of its sections."""
    return [study["space"], *(entry["settings"] for entry in study["studies"].values())]
