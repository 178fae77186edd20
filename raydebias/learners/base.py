"""The contract between a learner and a job: it yields a report for each epoch, and returns a model."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from raydebias.config.ranges import Tree
from raydebias.config.sections import Objective, ResolvedModel, ResolvedProxy, Settings, TrainSpec
from raydebias.images.dataset import Dataset
from raydebias.models.classifier import Classifier
from raydebias.selection.validation import Validation
from raydebias.store.folder import Folder


@dataclass(frozen=True)
class Task:
    """All that a learner is given. It has no test images."""

    config: Any  # An instance of the learner's Config.
    train: TrainSpec
    seed: int
    objective: Objective
    validation: Validation  # Has the images, the findings and the score.
    checkpoints: Folder


@dataclass(frozen=True)
class EpochResult:
    """The end of an epoch. A resumed job first repeats those that its checkpoint covers."""

    number: int  # From 1 to train.epochs.
    objective: float
    seconds: float  # Since the job began, over all its attempts.
    metrics: dict[str, float]
    stage_curves: list[dict[str, float]] = field(default_factory=list)
    picture: bytes | None = None
    note: str = ""  # For the user.
    candidates: list[dict[str, Any]] = field(default_factory=list)  # Where one run compares many models.


@dataclass(frozen=True)
class Trained:
    model: Classifier
    head_width: int  # 0 for a linear head.
    objective: float
    predict: Callable[[Tensor], Tensor]  # From stored inputs to logits.
    held_out: Callable[[], Tensor]  # The scored images' logits, each from a model that did not train on it.


class Round(NamedTuple):
    """One epoch of a job's trials, by their numbers."""

    results: dict[int, EpochResult]
    pruned: set[int]  # After this epoch.
    errors: dict[int, str]  # Of those that have no result, and end here.


Prune = Callable[[Mapping[int, EpochResult]], set[int]]  # From an epoch's results to the trials that end with it.
Models = dict[int, Callable[[], Trained]]  # How to get that of each trial that ran to its end.


class Obstacle(NamedTuple):
    need: str  # As in "it needs ...".
    setting: str  # A `--set` value that may meet the need.


class Learner(ABC):
    """It keeps no state: one instance serves every run of its method."""

    Config: type[Settings] = Settings
    train_defaults: Tree = {"epochs": 1}  # noqa: RUF012
    train_keys: tuple[str, ...] = ("precision",)  # Those of the `train` section that it obeys.
    needs_pixels = False  # True rules out `model.frozen`.
    needs_hidden_layer = False  # True rules out a linear head.
    seeded = True  # Otherwise every seed gives the same model, and one final run is enough.
    compares_models = False  # By the objective, within one run. It then reads whatever the objective reads.
    quick = False  # Against a time limit, it runs before all others.

    @property
    def about(self) -> str:
        return inspect.cleandoc(self.__doc__ or "").partition("\n")[0]

    def reads_bias(self, config: Any) -> bool:
        return False

    def obstacle(self, model: ResolvedModel, proxy: ResolvedProxy) -> Obstacle | None:
        """What keeps it from running. A search of several methods then leaves it out."""
        return None

    def cost(self, images: int, classes: int) -> float:
        """Of one run: roughly, in ERM steps, for `--dry-run`. A method in the epoch loop is timed instead."""
        return 0

    def stacks(self, tree: Tree, model: ResolvedModel) -> bool:
        """Whether `learn_together` can take several of a study's trials."""
        return False

    def most_together(self, model: ResolvedModel, dataset: Dataset) -> int:
        """How many should be given to it at once."""
        return 1

    def learn_together(self, tasks: Mapping[int, Task], prune: Prune) -> Generator[Round, None, Models]:
        """A resumed job first repeats its rounds. Unless a learner `stacks`, it is given one task."""
        ((number, task),) = tasks.items()
        epochs = self.learn(task)
        while True:
            try:
                yield Round({number: next(epochs)}, set(), {})
            except StopIteration as end:
                trained = end.value
                return {number: lambda: trained}  # noqa: B023

    @abstractmethod
    def learn(self, task: Task) -> Generator[EpochResult, None, Trained]:
        """The last report has the number `task.train.epochs`, and the objective of the model that is returned."""
