"""study.json: what a folder's studies are, and what they have found so far."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from raydebias.config.ranges import Tree
from raydebias.config.sections import ModelSpec, Objective, ProxySpec
from raydebias.errors import InputError
from raydebias.store import layout, migrations
from raydebias.store.folder import Folder

Command = Literal["tune", "train"]
Shortcut = Literal["found", "none", "cannot tell"]


class Stored(BaseModel):
    """Keys that no field names are kept, and a field that was never set is not written."""

    model_config = ConfigDict(extra="allow")

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class RidgeSummary(Stored):
    view: str
    penalty: str
    trusted: bool
    accuracy: float
    errors: int
    gain: float


class ProxySummary(Stored):
    hard_train: int
    hard_val: int
    evidence: float  # From 0, where `blind` is plain accuracy, to 1.
    balance: float  # The weight of the hard images against the rest.
    odds: float | None  # Of a GCE proxy. The other fields are of ridge proxies.
    proxies: list[RidgeSummary] = []
    best: int = 0
    scored_by_best: bool = False
    shortcut: Shortcut | None = None
    shallow: bool = False
    images: int = 0
    suspects: int = 0


class DatasetSummary(Stored):
    fingerprint: str
    classes: list[str]
    bias_values: list[str]
    usual_bias: list[int]
    sizes: dict[str, int]
    shape: list[int]
    metrics: list[str]
    spread: dict[str, Any] | None = None


class Winner(Stored):
    number: int | None  # None for a run of `train`.
    objective: float | None
    config: Tree


class StudyEntry(Stored):
    label: str
    method: str
    cell: Tree
    settings: Tree  # As the space gave them.
    model: ModelSpec  # With no `auto` left.
    code: str | None  # A plug-in's digest, where it is known.
    reads_bias: bool
    searched: list[str]
    budget: int
    final_seeds: int
    fingerprint: str
    proxy: str
    proxy_kind: Literal["gce", "ridge"]  # What `auto` stood for.
    scored_on: str = "auto"  # The same. It stays `auto` where the number of hard images decides.
    proxy_summary: ProxySummary | None = None
    winner: Winner | None

    @property
    def proxy_spec(self) -> ProxySpec:
        return ProxySpec(**self.settings["proxy"] | {"kind": self.proxy_kind, "scored_on": self.scored_on})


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
    restart: list[str] = []  # Studies that had only failed, under code that has since been edited.


def read_manifest(out: Folder) -> Manifest | None:
    """None where no search has started."""
    if (data := out.read(layout.STUDY)) is None:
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
