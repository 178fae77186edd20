"""Reads an output folder, finished or not."""

import json
import os
from typing import Any

from raydebias.errors import InputError
from raydebias.store import layout, tables
from raydebias.store.folder import Folder
from raydebias.store.tables import Row


def read_record(out: Folder) -> dict[str, Any] | None:
    """study.json, or None where no search has started."""
    if (data := out.read(layout.STUDY)) is None:
        return None
    try:
        record = json.loads(data)
    except ValueError as error:
        raise InputError(f"{out}/{layout.STUDY} is damaged: {error}. {remedy(out)}") from None
    layout.check_format(record, layout.STUDY_FORMAT, f"The study in {out}")
    if missing := {"command", "studies", "datasets", "space", "defaults"} - record.keys():
        raise InputError(f"{out}/{layout.STUDY} is damaged: it lacks {', '.join(sorted(missing))}. {remedy(out)}")
    _migrate(record)
    return record


def remedy(out: Folder) -> str:
    if out.exists(layout.STUDY_BACKUP):
        return f"Copy {layout.STUDY_BACKUP} to {layout.STUDY}, and the search goes on."
    return f"Restore it from a backup, or use another --out. The models under {layout.MODELS}/ still work."


def _migrate(record: dict[str, Any]) -> None:
    if record["format"] == 1:
        # What format 1 always did is now a setting, whose default differs.
        for section, key, value in (("data", "split_rule", "stratified"), ("proxy", "kind", "gce")):
            record["defaults"][f"{section}.{key}"] = value
            for settings in (record["space"], *(entry["settings"] for entry in record["studies"].values())):
                settings[section][key] = value
        record |= {"format": 2, "spreads_bias": False, "objective": record["space"]["search"]["objective"]}


class Output:
    """What `tune` and `train` return. Each property reads the folder anew."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = Folder.at(path)
        self.path = str(self._folder)

    def __repr__(self) -> str:
        return f"Output({self.path!r})"

    @property
    def study(self) -> dict[str, Any]:
        """study.json: the resolved space, the data's fingerprint, versions, and each study's winner."""
        record = read_record(self._folder)
        if record is None:
            raise InputError(f"{self.path} holds no search: it has no {layout.STUDY}.")
        return record

    @property
    def trials(self) -> list[Row]:
        """The rows of trials.parquet."""
        data = self._folder.read(layout.TRIALS)
        return tables.decode_trials(data) if data else []

    @property
    def results(self) -> list[Row]:
        """The rows of results.csv."""
        return tables.decode_results(self._folder.read(layout.RESULTS) or b"")
