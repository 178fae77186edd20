"""Reads an output folder, finished or not. Its study.json says what the studies are, and what they have found."""

import json
import os
from typing import Any, Literal

from pydantic import Field, ValidationError

from raydebias.config.ranges import Tree
from raydebias.config.sections import Objective, ResolvedModel, ResolvedProxy, ScoredOn
from raydebias.errors import InputError
from raydebias.store import layout, migrations, tables
from raydebias.store.findings import FindingsSummary
from raydebias.store.folder import Folder
from raydebias.store.records import Stored
from raydebias.store.tables import Row

Command = Literal["tune", "train"]


class DatasetSummary(Stored):
    fingerprint: str
    classes: list[str]
    bias_values: list[str]
    usual_bias: list[int]
    sizes: dict[str, int]
    shape: list[int]
    metrics: list[str]
    spread: dict[str, Any] | None = None
    target_images: int = 0


class Winner(Stored):
    number: int | None  # None for a run of `train`.
    objective: float | None
    config: Tree
    provisional: bool = False  # More trials are to come, and may displace it.


class StudyEntry(Stored):
    label: str
    method: str
    cell: Tree
    settings: Tree  # As the space gave them.
    model: ResolvedModel
    code: str | None  # A plug-in's digest, where it is known.
    reads_bias: bool
    searched: list[str]
    budget: int
    final_seeds: int
    seeded: bool  # Otherwise every seed gives the same model.
    fingerprint: str
    proxy: str
    proxy_kind: str
    scored_on: ScoredOn
    examination: str | None = None  # Its name, where one was made.
    patch_kinds: str | None = None  # A digest of the user's file.
    findings: FindingsSummary | None = None
    winner: Winner | None

    @property
    def proxy_spec(self) -> ResolvedProxy:
        return ResolvedProxy(**self.settings["proxy"] | {"kind": self.proxy_kind, "scored_on": self.scored_on})


class Manifest(Stored):
    format: int
    command: Command
    name: str
    space: Tree
    shipped: Tree | None  # The shipped space with which it began, before any `--set`.
    defaults: Tree
    objective: Objective
    versions: dict[str, str]
    precision: str | None
    hardware: str | None
    studies: dict[str, StudyEntry]
    datasets: dict[str, DatasetSummary]  # By fingerprint.
    spreads_bias: bool  # Whether unknown bias values are filled in, for the studies that read them.
    restart: list[str] = Field([])  # Studies that had only failed, under code that has since been edited.


def read_manifest(out: Folder) -> Manifest | None:
    """None where no search has started."""
    data = out.read(layout.STUDY)
    if data is None:
        return None
    try:
        stored = json.loads(data)
        layout.check_format(stored, layout.STUDY_FORMAT, f"The study in {out}")
        return Manifest(**migrations.study(stored))
    except InputError:
        raise
    except ValidationError as error:
        fault = f"it lacks a valid {'.'.join(map(str, error.errors()[0]['loc']))}"
    except KeyError as error:
        fault = f"it lacks {error.args[0]}"
    except ValueError as error:
        fault = str(error)
    raise InputError(f"{out}/{layout.STUDY} is damaged: {fault}. {remedy(out)}")


def remedy(out: Folder) -> str:
    if out.exists(layout.STUDY_BACKUP):
        return f"Copy {layout.STUDY_BACKUP} to {layout.STUDY}, and the search goes on."
    return f"Restore it from a backup, or use another --out. The models under {layout.MODELS}/ still work."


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
