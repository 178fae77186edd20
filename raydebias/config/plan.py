"""What a space asks for, fully resolved: studies, and the runs drawn from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raydebias.config.ranges import Tree, describe, searched_keys
from raydebias.config.sections import (
    DataSpec,
    ModelSpec,
    Objective,
    ProxySpec,
    ResolvedModel,
    ResolvedProxy,
    Resources,
    SearchSpec,
    TrainSpec,
)

RATIOS = ("data.bias_ratio", "data.planted_ratio")  # The matrix keys that vary a shortcut's strength.


def portable_name(method: str) -> str:
    """A method's name without its file's folder, which may differ when a study is resumed elsewhere."""
    return Path(method).name


def data_title(sources: Iterable[str]) -> str:
    """For a page. A label file is named with its folder, since most are called labels.csv or the like."""
    paths = [Path(source) for source in dict.fromkeys(sources)]
    return ", ".join(f"{path.parent.name}/{path.name}".lstrip("/") if path.suffix else path.name for path in paths)


@dataclass(frozen=True)
class RunSpec:
    """Everything but the data that decides one training run's result."""

    model: ResolvedModel
    proxy: ResolvedProxy
    train: TrainSpec
    method: str
    params: Tree
    objective: Objective
    seed: int


@dataclass(frozen=True)
class StudySpec:
    """One method in one matrix cell. `tree` holds the method's fields, and `train` as one of them."""

    label: str
    method: str
    cell: Tree
    data: DataSpec
    model: ModelSpec
    proxy: ProxySpec
    tree: Tree
    defaults: Tree
    reads_bias: bool

    @property
    def name(self) -> str:
        return " ".join([self.label, *(f"{key}={describe(value)}" for key, value in self.cell.items())])

    def budget(self, search: SearchSpec) -> int:
        return search.trials if searched_keys(self.tree) else 1


@dataclass(frozen=True)
class Plan:
    name: str
    studies: list[StudySpec]
    search: SearchSpec
    resources: Resources
    space: Tree  # The resolved space, in the space file's own shape.
    defaults: dict[str, Any]  # Every default that was used, for resuming under a later release.
    shipped: Tree | None  # The shipped space from which it was made, before any `--set`.
