"""Reads an output folder, finished or not."""

import os
from typing import Any

from raydebias.errors import InputError
from raydebias.store import layout, tables
from raydebias.store.folder import Folder
from raydebias.store.manifest import Manifest, read_manifest
from raydebias.store.tables import Row


def existing_manifest(out: Folder) -> Manifest:
    manifest = read_manifest(out)
    if manifest is None:
        raise InputError(f"{out} holds no search: it has no {layout.STUDY}.")
    return manifest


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
        return existing_manifest(self._folder).as_dict()

    @property
    def trials(self) -> list[Row]:
        """The rows of trials.parquet."""
        data = self._folder.read(layout.TRIALS)
        return tables.decode_trials(data) if data else []

    @property
    def results(self) -> list[Row]:
        """The rows of results.csv."""
        return tables.decode_results(self._folder.read(layout.RESULTS) or b"")
