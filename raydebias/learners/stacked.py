"""Trains a batch of one method's trials together, on frozen features or the MLP."""

import dataclasses
import functools
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from raydebias.config.ranges import Tree, corners
from raydebias.config.sections import ResolvedModel, TrainSpec
from raydebias.errors import RunError
from raydebias.images.dataset import Dataset
from raydebias.learners.base import EpochResult, Models, Prune, Round, Task, Trained
from raydebias.learners.epochs import EpochLearner, mixtures_picture, predict_as_saved
from raydebias.methods.context import DrawingContext
from raydebias.methods.stackable import Stackable
from raydebias.models.backbones import MLP_WIDTH
from raydebias.selection.validation import OUTPUTS_DIVERGED, TrainingSet
from raydebias.store.folder import Folder
from raydebias.training import checkpoint
from raydebias.training.factory import diagnose
from raydebias.training.loop import divergence, run_epoch
from raydebias.training.stack import Stack

# A batch gains little past this many trials, or past this many weights in a stack, and holds this many logits at most.
MOST_TRIALS = 32
MOST_WEIGHTS = 2**22 + 2**20
MOST_LOGITS = 2**26
# A checkpoint holds every trial's weights, so one is written only after this much training.
CHECKPOINT_SECONDS = 10
OWN_SETTINGS = {"lr", "weight_decay", "probe"}  # Of the `train` section: those in which a stack's trials may differ.


class StackLearner(EpochLearner):
    """A single trial goes through the epoch loop. In a batch it gets the same score, to rounding."""

    method: type[Stackable]

    def stacks(self, tree: Tree, model: ResolvedModel) -> bool:
        if not model.frozen and model.backbone != "mlp":
            return False
        for corner in corners(tree):
            train = TrainSpec(**corner.pop("train"))
            plain = train.optimizer == "adamw" and train.clip is None and train.decay_norms
            if not plain or self.method.structure(self.Config(**corner)) is None:
                return False
        return True

    def most_together(self, model: ResolvedModel, dataset: Dataset) -> int:
        classes = dataset.classes
        width = MLP_WIDTH if model.backbone == "mlp" else int(model.head_width) or classes
        weights = dataset.inputs[0].numel() * width
        logits = len(dataset) * classes
        return max(min(MOST_TRIALS, MOST_WEIGHTS // weights, MOST_LOGITS // logits), 1)

    def learn_together(self, tasks: Mapping[int, Task], prune: Prune) -> Generator[Round, None, Models]:
        if len(tasks) == 1:
            return (yield from super().learn_together(tasks, prune))
        started = time.perf_counter()
        checkpoints = next(iter(tasks.values())).checkpoints
        tensors, rounds = _stored(checkpoints)
        ended = set()
        for past in rounds:
            prune(past.results)  # So that later rungs know these scores.
            ended |= past.pruned | set(past.errors)
            yield past
        spent = {number: result.seconds for past in rounds for number, result in past.results.items()}
        groups, errors = _grouped(self.method, {number: task for number, task in tasks.items() if number not in ended})
        if rounds:
            checkpoint.fill([method for group in groups for method in group.methods], tensors)
        last = {number: result for past in rounds for number, result in past.results.items()}
        saved = time.monotonic()
        for index in range(len(rounds), max(task.train.epochs for task in tasks.values())):
            results: dict[int, EpochResult] = {}
            for group in groups:
                if index < group.epochs:
                    scored, diverged = group.epoch(index)
                    results |= scored
                    errors |= diverged
            # The trials share the time alike.
            now = time.perf_counter()
            for number, result in results.items():
                spent[number] = spent.get(number, 0) + (now - started) / len(results)
                results[number] = dataclasses.replace(result, seconds=spent[number])
            started = now
            current = Round(results, prune(results), errors)
            errors = {}
            rounds.append(current)
            last |= results
            groups = [group for group in groups if group.drop(current.pruned | set(current.errors))]
            if groups and time.monotonic() > saved + max(CHECKPOINT_SECONDS, checkpoints.write_interval):
                methods = [method for group in groups for method in group.methods]
                checkpoint.save(methods, list(map(_record, rounds)), checkpoints)
                saved = time.monotonic()
            yield current
        return {
            number: functools.partial(group.trained, number, last[number].objective)
            for group in groups
            for number in group.numbers
        }


@dataclass
class _Member:
    task: Task
    methods: list[Stackable]  # One for each training set. They only draw.
    stage_curves: list[dict[str, float]]
    diagnostics: dict[str, float]


class _Group:
    """Trials of one structure, with a stack for each of their training sets. The last is the one that ships."""

    def __init__(self, method: type[Stackable], members: dict[int, _Member], sets: list[TrainingSet]) -> None:
        self.members = members
        task = next(iter(members.values())).task
        self.validation = task.validation
        self.epochs = task.train.epochs
        self.seed = task.seed
        self.stacks = []
        for at, (factory, guesses) in enumerate(sets):
            leader = factory.build(method, task.config, task.train, task.seed, guesses)
            self.stacks.append(Stack(leader, [member.methods[at] for member in members.values()]))

    @property
    def numbers(self) -> list[int]:
        return list(self.members)

    @property
    def methods(self) -> list[Stackable]:
        return [stack.method for stack in self.stacks]

    def epoch(self, index: int) -> tuple[dict[int, EpochResult], dict[int, str]]:
        """The trials' results, and why others have none."""
        count = len(self.members)
        logs = []
        for method in self.methods:
            means = run_epoch(method, index, self.seed)
            logs.append({name: mean.expand(count).tolist() for name, mean in means.items()})
        logits = self._held_out()
        finite = logits.isfinite().flatten(1).all(dim=1).tolist()
        shown = self.methods[-1].run.shown if index == 0 else None
        results = {}
        errors = {}
        for at, (number, member) in enumerate(self.members.items()):
            own = [{name: means[at] for name, means in log.items()} for log in logs]
            faults = [fault for fault in (divergence(means, index) for means in own) if fault]
            if faults or not finite[at]:
                errors[number] = faults[0] if faults else OUTPUTS_DIVERGED
                continue
            objective = self.validation.score(logits[at], member.task.objective)
            metrics = {f"train/{name}": mean for name, mean in own[-1].items()}
            metrics |= self.validation.accuracies(logits[at]) | member.diagnostics
            curves = member.stage_curves if index == 0 else []
            picture = None if shown is None else mixtures_picture(shown[at] if shown.ndim == 6 else shown)
            results[number] = EpochResult(index + 1, objective, 0, metrics, curves, picture)
        return results, errors

    def _held_out(self) -> Tensor:
        return self.validation.out_of_fold([stack.predict for stack in self.stacks])

    def drop(self, numbers: set[int]) -> bool:
        """Returns whether any trial is left."""
        positions = [at for at, number in enumerate(self.members) if number not in numbers]
        if positions and len(positions) < len(self.members):
            for stack in self.stacks:
                stack.keep(positions)
        self.members = {number: member for number, member in self.members.items() if number not in numbers}
        return bool(positions)

    @functools.cached_property
    def _final_logits(self) -> Tensor:
        return self._held_out()

    def trained(self, number: int, objective: float) -> Trained:
        position = self.numbers.index(number)
        shipped = self.stacks[-1]
        model = shipped.model_of(position)
        run = shipped.method.run
        logits = self._final_logits[position]
        predict = functools.partial(predict_as_saved, run, model)
        return Trained(model, int(run.model.head_width), objective, predict, lambda: logits)


def _grouped(method: type[Stackable], tasks: Mapping[int, Task]) -> tuple[list[_Group], dict[int, str]]:
    """Also why some trials cannot start. The groups' order does not depend on which trials are left."""
    by_structure: dict[str, dict[int, _Member]] = {}
    sets: dict[int, list[TrainingSet]] = {}
    errors = {}
    for number, task in tasks.items():
        probe = task.train.probe
        if probe not in sets:
            sets[probe] = task.validation.training_sets(method, probe)
        try:
            member = _member(method, task, sets[probe])
        except RunError as error:
            errors[number] = str(error)
            continue
        structure = repr((task.train.model_dump(exclude=OWN_SETTINGS), method.structure(task.config)))
        by_structure.setdefault(structure, {})[number] = member
    groups = []
    for structure in sorted(by_structure):
        members = by_structure[structure]
        groups.append(_Group(method, members, sets[next(iter(members.values())).task.train.probe]))
    return groups, errors


def _member(method: type[Stackable], task: Task, sets: list[TrainingSet]) -> _Member:
    factory = sets[-1].factory
    factory.stage_curves = []
    methods = [
        each.build(method, task.config, task.train, task.seed, guesses, DrawingContext) for each, guesses in sets
    ]
    return _Member(task, methods, list(factory.stage_curves), diagnose(methods[-1], factory.train, factory.dataset))


def _record(done: Round) -> dict[str, Any]:
    results = {number: dataclasses.asdict(result) | {"picture": None} for number, result in done.results.items()}
    return {"results": results, "pruned": sorted(done.pruned), "errors": done.errors}


def _stored(checkpoints: Folder) -> tuple[dict[str, Tensor], list[Round]]:
    """A damaged checkpoint counts as none, since the batch then trains again to the same end."""
    try:
        tensors, records = checkpoint.read(checkpoints)
    except SafetensorError:
        return {}, []
    rounds = []
    for record in records:
        results = {int(number): EpochResult(**result) for number, result in record["results"].items()}
        errors = {int(number): error for number, error in record["errors"].items()}
        rounds.append(Round(results, set(record["pruned"]), errors))
    return tensors, rounds
