"""One Optuna study, which is a method in a matrix cell: how its trials are drawn, and the journal that records them."""

import contextlib
import copy
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial, TrialState

from raydebias.config.plan import StudySpec
from raydebias.config.ranges import Tree, draw, flatten, middle_point, nearest_point
from raydebias.config.sections import SearchSpec
from raydebias.errors import InputError
from raydebias.learners.base import EpochResult
from raydebias.progress import log
from raydebias.selection.pruning import Rungs
from raydebias.store.cache import digest
from raydebias.store.output import StudyEntry
from raydebias.store.tables import TrialRow, in_effect
from raydebias.trials.job import KEPT_MODELS

SAME_CRASHES = 3
STATES = {
    TrialState.RUNNING: "running",
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}
BLIND_SAMPLERS = ("random", "local")  # They read no scores.
# Parameters in each trial. With all at once, poor values meet and their collapses blur every curve.
CHANGED_LOCALLY = 3


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def trial_rows(trial: FrozenTrial, entry: StudyEntry) -> list[TrialRow]:
    """The trial's own row, and one for each model that it compared."""
    config = flatten(in_effect(entry.method, trial.user_attrs.get("config", {})))
    which: Tree = {"label": entry.label, "method": entry.method, **entry.cell, "number": trial.number}
    own = {
        "state": STATES[trial.state],
        "objective": trial.value,
        "seconds": trial.user_attrs.get("seconds"),
        "error": trial.user_attrs.get("error"),
        **{key: config.get(key) for key in entry.searched},
    }
    rows = [TrialRow(**which | own)]
    for candidate in trial.user_attrs.get("candidates", ()):
        settings = {f"candidate.{key}": value for key, value in candidate.items() if key != "objective"}
        rows.append(TrialRow(**which, state="candidate", objective=candidate["objective"], **settings))
    return rows


class Study:
    """Rebuilt from the journal at each start, so a resumed search needs nothing else."""

    def __init__(self, spec: StudySpec, search: SearchSpec, storage: optuna.storages.BaseStorage) -> None:
        self.spec = spec
        self.search = search
        self.storage = storage
        self.optuna = optuna.create_study(
            storage=storage, study_name=spec.name, direction="maximize", load_if_exists=True
        )
        self._id = storage.get_study_id_from_name(spec.name)
        self.rungs = Rungs(search.grace)
        self.running: dict[int, optuna.Trial] = {}
        self.crashes: list[str] = []  # In this command.
        self.leaders: list[FrozenTrial] = []  # The best few complete trials, best first.
        self.defaults: int | None = None  # The number of the trial with the method's defaults, once it is complete.
        trials = self.optuna.get_trials(deepcopy=False, states=tuple(STATES))
        for trial in trials:
            for epoch, score in trial.intermediate_values.items():
                self.rungs.add(epoch, trial.user_attrs["config"]["train"], score)
            self._rank(trial)
        self.interrupted = [trial for trial in trials if trial.state == TrialState.RUNNING]
        self.started = len(trials)
        self.budget = max(spec.budget(search), self.started)
        if search.give_up and self.optuna.user_attrs.get("given_up_at") == self.budget:
            self.budget = self.started

    @property
    def waiting(self) -> int:
        """Trials that have yet to be handed out."""
        return len(self.interrupted) + self.budget - self.started

    @property
    def settled(self) -> bool:
        return not self.waiting and not self.running

    @property
    def ended(self) -> int:
        return self.started - len(self.interrupted) - len(self.running)

    @property
    def kept(self) -> set[int]:
        """The trials that may yet win, whose models stay."""
        numbers = {trial.number for trial in self.leaders}
        return numbers if self.defaults is None else numbers | {self.defaults}

    def note_crash(self, crash: str) -> None:
        """Hand out no more trials once the first few have all crashed in one place."""
        self.crashes.append(crash)
        states = (TrialState.COMPLETE, TrialState.PRUNED)
        alike = len(self.crashes) >= SAME_CRASHES and len(set(self.crashes)) == 1
        if alike and self.budget > self.started and not self.optuna.get_trials(deepcopy=False, states=states):
            self.budget = self.started
            log.warning(
                "%s is stopped: %d trials crashed in the same way. Mend it, and they run again.",
                self.spec.name,
                len(self.crashes),
            )

    def give_up(self) -> None:
        """It stays so when the search resumes, unless it is asked for another number of trials."""
        self.optuna.set_user_attr("given_up_at", self.budget)
        self.budget = self.started

    def suspend(self, number: int) -> None:
        self.interrupted.append(self.frozen(number))
        del self.running[number]

    def frozen(self, number: int) -> FrozenTrial:
        return self.storage.get_trial(self._trial_id(number))

    def _trial_id(self, number: int) -> int:
        return self.storage.get_trial_id_from_study_id_trial_number(self._id, number)

    def ask(self) -> tuple[FrozenTrial, Tree]:
        """An interrupted trial if there is one, or else a new one. The first is the method's defaults."""
        number = self.interrupted[0].number if self.interrupted else self.started
        self.optuna.sampler = sampler_for(self.spec.name, self.search, number, self.budget)
        if self.interrupted:
            trial = optuna.Trial(self.optuna, self._trial_id(self.interrupted.pop(0).number))
        else:
            if number == 0 and not self.optuna.get_trials(deepcopy=False):
                point = middle_point(self.spec.tree) | (nearest_point(self.spec.tree, self.spec.defaults) or {})
                self.optuna.enqueue_trial(point, {"defaults": True})
            elif number and self.search.sampler == "local":
                self.optuna.enqueue_trial(kept_locally(self.frozen(0).params, self.spec.name, self.search, number))
            trial = self.optuna.ask()
            self.started += 1
        if "config" not in trial.user_attrs:
            trial.set_user_attr("config", draw_config(trial, self.spec.tree))
        self.running[number] = trial
        return self.frozen(number), trial.user_attrs["config"]

    def ask_batch(self, most: int) -> dict[int, Tree]:
        """The configs of trials that are to train together, by their numbers.

        An interrupted batch comes back whole, with those of its trials that have ended, so that it computes as it did.
        """
        if self.interrupted:
            numbers = self.interrupted[0].user_attrs.get("batch", [self.interrupted[0].number])
            self.interrupted.sort(key=lambda trial: trial.number not in numbers)
            while self.interrupted and self.interrupted[0].number in numbers:
                self.ask()
        else:
            numbers = [self.ask()[0].number for _ in range(min(most, self.waiting))]
            if len(numbers) > 1:
                for number in numbers:
                    self.running[number].set_user_attr("batch", numbers)
        return {number: self.frozen(number).user_attrs["config"] for number in numbers}

    def rungs_without(self, numbers: Iterable[int]) -> Rungs:
        rungs = copy.deepcopy(self.rungs)
        for trial in map(self.frozen, numbers):
            for epoch, score in trial.intermediate_values.items():
                rungs.remove(epoch, trial.user_attrs["config"]["train"], score)
        return rungs

    def report(self, number: int, epoch: EpochResult) -> bool:
        """Record an epoch. False where the trial had gone past it before it was interrupted."""
        seen = self.frozen(number)
        if epoch.number not in seen.intermediate_values:
            self.running[number].report(epoch.objective, epoch.number)
            self.rungs.add(epoch.number, seen.user_attrs["config"]["train"], epoch.objective)
        return epoch.number >= max(seen.intermediate_values, default=0)

    def tell(self, number: int, state: TrialState, last: EpochResult | None, error: str | None) -> FrozenTrial:
        trial = self.running[number]
        if last:
            trial.set_user_attr("seconds", last.seconds)
        if last and last.candidates:
            trial.set_user_attr("candidates", last.candidates)
        if error:
            trial.set_user_attr("error", error)
        value = last.objective if last and state == TrialState.COMPLETE else None
        self.optuna.tell(trial, value, state)
        frozen = self.frozen(number)
        self._rank(frozen)
        del self.running[number]
        return frozen

    def _rank(self, trial: FrozenTrial) -> None:
        if trial.state == TrialState.COMPLETE:
            ranked = sorted([*self.leaders, trial], key=lambda rival: (-(rival.value or 0), rival.number))
            self.leaders = ranked[:KEPT_MODELS]
            if trial.user_attrs.get("defaults"):
                self.defaults = trial.number


class TrialChooser:
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def number(self, name: str, bounds: Tree) -> float:
        low = bounds["low"]
        high = bounds["high"]
        step = bounds["step"]
        if isinstance(low, int):
            return self.trial.suggest_int(name, low, high, log=bounds["log"], step=step or 1)
        value = self.trial.suggest_float(name, low, high, log=bounds["log"], step=step)
        if step:
            value = float(f"{value:.12g}")  # Steps add up to values such as 0.30000000000000004.
        return float(min(max(value, low), high))

    def option(self, name: str, labels: list[str]) -> str:
        return str(self.trial.suggest_categorical(name, labels))


def sampler_for(study: str, search: SearchSpec, number: int, budget: int) -> optuna.samplers.BaseSampler:
    """A sampler for one trial. Seeding by its number makes a resumed search draw what an unbroken one does."""
    seed = _seed(study, search, number)
    at_random = min(max(budget // 3, 3), 10)
    with warnings.catch_warnings(action="ignore"):
        if search.sampler in BLIND_SAMPLERS:
            return optuna.samplers.RandomSampler(seed)
        if search.sampler == "gp":
            return optuna.samplers.GPSampler(seed=seed, n_startup_trials=at_random)
        return optuna.samplers.TPESampler(n_startup_trials=at_random, multivariate=True, group=True, seed=seed)


def kept_locally(first: Tree, study: str, search: SearchSpec, number: int) -> Tree:
    """The first trial's values that a trial of the `local` sampler keeps. It draws the others at random."""
    names = np.random.default_rng(_seed(study, search, number)).permutation(sorted(first))
    return {name: first[name] for name in names[CHANGED_LOCALLY:].tolist()}


def _seed(study: str, search: SearchSpec, number: int) -> int:
    return int(digest(study, search.seed, number), 16) % 2**32


def draw_config(trial: optuna.Trial, tree: Tree) -> Tree:
    with warnings.catch_warnings(action="ignore"):  # Optuna trims a stepped range's top, and says so.
        return draw(tree, TrialChooser(trial))


def parse_journal(data: bytes, where: object) -> list[dict[str, Any]]:
    """The whole lines. A crash or a full disk can cut the last one short."""
    try:
        return [json.loads(line) for line in data.split(b"\n")[:-1]]
    except ValueError as error:
        raise InputError(f"{where} is damaged: {error}.") from None


class MemoryJournal(BaseJournalBackend):
    def __init__(self, logs: list[dict[str, Any]]) -> None:
        self.logs = logs

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        return self.logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.logs += json.loads(json.dumps(logs))


class FileJournal(MemoryJournal):
    """Optuna's file format without its lock file, which would block the start after a kill -9.

    The output folder's lock already allows one writer. Entries reach the disk together, at `commit`.
    """

    def __init__(self, path: Path) -> None:
        path.touch()
        data = path.read_bytes()
        super().__init__(parse_journal(data, path))
        self.path = path
        self._written = len(self.logs)
        self._size = data.rfind(b"\n") + 1

    def commit(self) -> None:
        if self._written == len(self.logs):
            return
        lines = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in self.logs[self._written :])
        with self.path.open("rb+") as file:
            file.truncate(self._size)
            file.seek(self._size)
            file.write(lines.encode())
            file.flush()
            os.fsync(file.fileno())
        self._written = len(self.logs)
        self._size += len(lines)
