"""Decides which job runs next and records what jobs report. It knows nothing of Ray."""

import contextlib
import math
import time
from dataclasses import dataclass, field
from typing import Any, Literal

import optuna
from optuna.trial import TrialState

from raydebias.config.plan import Plan, RunSpec, StudySpec
from raydebias.config.ranges import Tree, corners
from raydebias.config.sections import TrainSpec
from raydebias.errors import RunError
from raydebias.learners.base import EpochResult, Round
from raydebias.learners.registry import find_learner
from raydebias.methods.registry import is_plug_in
from raydebias.progress import Progress, log
from raydebias.search.results_writer import ResultsWriter, Winners
from raydebias.search.spending import (
    Forecast,
    batch_size,
    is_clearly_behind,
    needed_trials,
    seconds_alone,
    training_progress,
)
from raydebias.search.study import STATES, FileJournal, Study, trial_rows
from raydebias.store import layout
from raydebias.trials.inputs import Examined
from raydebias.trials.job import KEPT_MODELS, Job, JobResult, Report, Trial

FEW_HEADS = 2


@dataclass
class _Running:
    spec: StudySpec
    trials: dict[int, Trial]  # Those of its job that have not ended.
    last: dict[int, EpochResult] = field(default_factory=dict)


def _is_quick(study: Study) -> bool:
    return find_learner(study.spec.method).quick


class Coordinator:
    """Hands out proxies first, then trials, then final runs, so that the last fill the search's gaps."""

    def __init__(
        self, plan: Plan, inputs: dict[str, Examined], writer: ResultsWriter, deadline: float = math.inf
    ) -> None:
        self.plan = plan
        self.deadline = deadline  # On the monotonic clock.
        self.out_of_time = False
        self.inputs = inputs
        self.writer = writer
        self.entries = writer.manifest.studies
        self.allowed = 1  # How many jobs may run at once. None may while other searches have their turn.
        self.running: dict[str, _Running] = {}
        self.studies: dict[str, Study] = {}
        self._forecast = Forecast()
        self._latest = plan.studies[0].name
        for spec in plan.studies:
            writer.forget_failures(spec.name)
        if writer.manifest.command == "tune":
            self._open_journal()
        writer.forget_restarted()
        for name in self.entries:
            for run in writer.final_runs(name).values():
                writer.result(run)
        self._proxies = [spec for spec in plan.studies if not writer.has_proxy(spec.name)]
        self._finals: list[tuple[StudySpec, int, str]] = []
        self._winners = Winners(self.studies, writer)
        self._spare_studies()
        for spec in plan.studies:
            self._settle(spec)

    @property
    def slots(self) -> int:
        return max(self.allowed, 1)

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.allowed

    @property
    def waiting(self) -> int:
        """Trials and known final runs that have not been handed out."""
        return sum(study.waiting for study in self.studies.values()) + len(self._finals)

    @property
    def finished(self) -> bool:
        if self.out_of_time:
            return not self.running and not (self._finals and time.monotonic() < self.deadline)
        return not self.waiting and not self.running

    @property
    def is_brief(self) -> bool:
        """Whether only a few heads on frozen features are left. A plug-in may do anything, and gets a process."""
        are_heads = all(entry.model.frozen and not is_plug_in(entry.method) for entry in self.entries.values())
        return are_heads and self.waiting <= FEW_HEADS

    def next_job(self) -> Job | None:
        """None means that nothing can start until a running job ends."""
        if not self.has_room:
            return None
        self._watch_clock()
        if self.out_of_time:
            return self._start_final() if time.monotonic() < self.deadline else None
        return self.next_proxy() or self._next_trial() or self._start_final()

    def _next_trial(self) -> Job | None:
        ready = [study for study in self.studies.values() if study.waiting and study.spec not in self._proxies]
        return self._start_trials(min(ready, key=self._turn)) if ready else None

    def _turn(self, study: Study) -> tuple[int, bool, int, int]:
        """The lowest goes first. Spreading the slots over studies lets each draw see all its study's results."""
        rounds = 0
        if self.deadline < math.inf:  # Each study then has its first trial before any has a second.
            rounds = study.ended - 1 if _is_quick(study) else study.ended
        is_long = study.budget > 1  # A single trial comes early, so that the others can be measured against it.
        return rounds, is_long, len(study.running), -study.waiting

    def next_proxy(self) -> Job | None:
        for spec in self._proxies:
            name = self.entries[spec.name].proxy
            if name not in self.running:
                trial = Trial(name, self._run_spec(spec, next(corners(spec.tree)), self.plan.search.seed))
                return self._start("proxy", name, spec, {0: trial}, cues=tuple(self.inputs[spec.name].cues))
        return None

    def _start_final(self) -> Job | None:
        for index, (spec, seed, run) in enumerate(self._finals):
            if spec not in self._proxies:
                del self._finals[index]
                winner = self.entries[spec.name].winner
                assert winner is not None
                return self._start("final", run, spec, {0: Trial(run, self._run_spec(spec, winner.config, seed), True)})
        return None

    def report(self, job: Job, report: Report) -> bool:
        """Record a job's report, and say whether the job should go on."""
        running = self.running[job.name]
        if isinstance(report, JobResult):
            self._note_result(job, report)
        else:
            self._note_round(job, report)
        if not running.trials:
            self._close(job)
            return False
        self._watch_clock()
        late = self.out_of_time and (job.kind == "trial" or time.monotonic() > self.deadline)
        epoch = max((last.number for last in running.last.values()), default=0)
        crowded = len(self.running) > self.allowed and job.kind != "proxy"
        if (late or crowded) and any(epoch < trial.spec.train.epochs for trial in running.trials.values()):
            self._suspend(job)
            return False
        self.tick()
        return True

    def _note_round(self, job: Job, done: Round) -> None:
        """What a resumed job says of a trial that has ended before is passed over."""
        running = self.running[job.name]
        study = self.studies[running.spec.name] if job.kind == "trial" else None
        pruned = set(done.pruned)
        for number, trial in list(running.trials.items()):
            if number in done.results:
                epoch = running.last[number] = done.results[number]
                self.writer.epoch(trial, epoch)
                self._forecast.note_epoch(running.spec.label, epoch, trial.spec.train.epochs)
                is_latest = study and study.report(number, epoch)
                if study and is_latest and job.rungs is None and trial.is_behind(study.rungs, epoch):
                    pruned.add(number)
            if number in done.errors:
                self._end(job, number, TrialState.FAIL, done.errors[number])
            elif number in pruned:
                self._end(job, number, TrialState.PRUNED)
        if study:
            self.journal.commit()

    def _note_result(self, job: Job, result: JobResult) -> None:
        running = self.running[job.name]
        for trial in running.trials.values():
            self.writer.keep_log(trial.name, result)
        if result.fatal:
            stopped = f"The search stopped: {result.error}\nMend that, and the same command resumes it."
            raise RunError(stopped) from (result.cause.error if result.cause else None)
        if job.kind == "proxy":
            if result.error:
                cause = result.error.replace("train.lr", "proxy.lr")
                raise RunError(f"The proxy could not be trained: {cause}") from self.writer.cause
            running.trials.clear()
            self._proxies = [spec for spec in self._proxies if not self.writer.has_proxy(spec.name)]
            self._spare_studies()
        for number in list(running.trials):
            if result.crash and job.kind == "trial":
                self.studies[running.spec.name].note_crash(result.crash)
            self._end(job, number, TrialState.FAIL if result.error else TrialState.COMPLETE, result.error)

    def _close(self, job: Job) -> None:
        name = self.running.pop(job.name).spec.name
        if job.kind == "trial":
            self._remove(layout.CHECKPOINTS, job.name)
            for number in job.trials.keys() - self.studies[name].kept:
                self._remove(layout.KEPT_TRIALS, job.trials[number].name)
        elif job.kind == "final" and not (self.writer.result(job.name) or {}).get("error"):
            self._remove(layout.CHECKPOINTS, job.name)
        self.tick()

    def _remove(self, kind: str, run: str) -> None:
        self.writer.written.sweep(f"{kind}/{run}")

    def _watch_clock(self) -> None:
        """End the trials in time for one final run of each winner, but never before each cell has a model."""
        if self.out_of_time or self.deadline == math.inf or not self._forecast.seconds:
            return  # Each command gets somewhere.
        if any(_is_quick(study) and study.budget and not study.ended for study in self.studies.values()):
            return
        leading = [study for study in self.studies.values() if study.leaders]
        needed = 0.0
        if self.plan.search.final_seeds:
            needed = sum(seconds_alone(study.leaders[0]) for study in leading) / self.slots
        if time.monotonic() + needed < self.deadline:
            return
        if not any(map(self._lacks_a_model, self.studies.values())):
            self.out_of_time = True
            for study in leading:
                self._settle(study.spec)

    def _lacks_a_model(self, study: Study) -> bool:
        """Whether its cell has none, and may yet get one. A first trial is never pruned, so one that ended failed."""
        rivals = self._rivals(study)
        return not any(rival.leaders for rival in rivals) and any(rival.budget and not rival.ended for rival in rivals)

    def _suspend(self, job: Job) -> None:
        """Its checkpoint stays, for the next turn or the next command."""
        running = self.running.pop(job.name)
        for number, trial in running.trials.items():
            self.writer.end(trial, "suspended")
            if trial.is_final:
                self._finals.append((running.spec, trial.spec.seed, trial.name))
            else:
                self.studies[running.spec.name].suspend(number)
                self._settle(running.spec)

    def tick(self) -> None:
        if self.writer.due:
            self.writer.publish(self.progress())

    def progress(self) -> Progress:
        if not self.studies:
            last = next((running.last[0] for running in self.running.values() if running.last), None)
            return training_progress(last, self.plan.studies[0].tree["train"]["epochs"], self.finished)
        finals = {study: self.entries[name].final_seeds for name, study in self.studies.items() if study.budget}
        unfinished = [*(spec.name for spec, _, _ in self._finals), *(job.spec.name for job in self.running.values())]
        for name, study in self.studies.items():
            if study.settled and study.leaders and not self.entries[name].winner:  # It waits for its other ratios.
                unfinished += [name] * finals[study]
        return self._forecast.progress(finals, unfinished, self.slots, self.studies[self._latest])

    def _open_journal(self) -> None:
        self.journal = FileJournal(self.writer.locked.local / layout.JOURNAL)
        storage = optuna.storages.JournalStorage(self.journal)
        for name in self.writer.manifest.restart:
            with contextlib.suppress(KeyError):
                optuna.delete_study(study_name=name, storage=storage)
        self.studies = {spec.name: Study(spec, self.plan.search, storage) for spec in self.plan.studies}
        self.journal.commit()
        for name in optuna.get_all_study_names(storage):
            trials = storage.get_all_trials(storage.get_study_id_from_name(name), False, tuple(STATES))
            self.writer.trial_rows |= {(name, trial.number): trial_rows(trial, self.entries[name]) for trial in trials}
        for name, study in self.studies.items():
            self.entries[name].budget = study.budget
            self._sweep(study)
        self.writer.save_manifest()

    def _sweep(self, study: Study) -> None:
        """Remove what a crash left behind between recording a trial's end and cleaning up after it."""
        interrupted = {f"trial-{trial.number}" for trial in study.interrupted}
        batches = [trial.user_attrs["batch"] for trial in study.interrupted if "batch" in trial.user_attrs]
        interrupted |= {layout.trials_run(study.spec.name, numbers).rpartition("/")[2] for numbers in batches}
        kept = interrupted | {f"trial-{number}" for number in study.kept}
        for kind, needed in ((layout.CHECKPOINTS, interrupted), (layout.KEPT_TRIALS, kept)):
            slug = layout.slug(study.spec.name)
            names = (self.writer.out / kind / slug).files()
            for run in {name.partition("/")[0] for name in names if "/" in name} - needed:
                if "seed-" not in run or self.writer.result(f"{slug}/{run}"):
                    self._remove(kind, f"{slug}/{run}")

    def _start_trials(self, study: Study) -> Job:
        spec = study.spec
        configs = study.ask_batch(self._batch_size(study))
        self.journal.commit()
        trials = {}
        for number, config in configs.items():
            frozen = study.frozen(number)
            run = self._run_spec(spec, config, self.plan.search.seed)
            trials[number] = Trial(layout.trial_run(spec.name, number), run, False, "defaults" in frozen.user_attrs)
            self.writer.trial_rows[spec.name, number] = trial_rows(frozen, self.entries[spec.name])
        bar = -math.inf
        if len(study.leaders) == KEPT_MODELS:
            # Ties go to the lower number, which a trial that is still running may have.
            bar = (study.leaders[-1].value or 0) - 1e-12
        rungs = study.rungs_without(trials) if len(trials) > 1 else None
        return self._start(
            "trial", layout.trials_run(spec.name, list(trials)), spec, trials, keep_above=bar, rungs=rungs
        )

    def _run_spec(self, spec: StudySpec, config: Tree, seed: int) -> RunSpec:
        entry = self.entries[spec.name]
        params = {key: value for key, value in config.items() if key != "train"}
        train = TrainSpec(**config["train"])
        return RunSpec(entry.model, entry.proxy_spec, train, spec.method, params, self.writer.manifest.objective, seed)

    def _start(
        self,
        kind: Literal["proxy", "trial", "final"],
        name: str,
        spec: StudySpec,
        trials: dict[int, Trial],
        **more: Any,
    ) -> Job:
        entry = self.entries[spec.name]
        inputs = self.inputs[spec.name]
        due = self.studies[spec.name].running if kind == "trial" else trials
        running = self.running[name] = _Running(spec, {number: trials[number] for number in trials if number in due})
        if kind != "proxy":
            for trial in running.trials.values():
                self.writer.begin(trial, entry)
        test = inputs.test if kind == "final" else None
        return Job(kind, name, trials, inputs.dataset, test, entry.proxy, self.writer.out, entry.examination, **more)

    def _batch_size(self, study: Study) -> int:
        spec = study.spec
        learner = find_learner(spec.method)
        model = self.entries[spec.name].model
        if self.plan.resources.workers > 1 or not learner.stacks(spec.tree, model):
            return 1
        most = learner.most_together(model, self.inputs[spec.name].dataset)
        return batch_size(study, most, math.ceil(self.slots / len(self.studies)), self.deadline < math.inf)

    def _end(self, job: Job, number: int, state: TrialState, error: str | None = None) -> None:
        running = self.running[job.name]
        trial = running.trials.pop(number)
        last = running.last.get(number)
        name = running.spec.name
        if error and self.studies:
            log.warning("%s failed: %s%s", trial.name, error, self.writer.where_logged(trial.name))
        if last:
            self._forecast.note_end(running.spec.label, last.seconds, trial.is_final)
        if error and trial.is_final:
            job.model_folder(trial).write_json(layout.RESULT, {"error": error})
        self.writer.end(trial, STATES[state])
        if trial.is_final:
            return
        self._latest = name
        study = self.studies[name]
        kept = study.kept
        frozen = study.tell(number, state, last, error)
        self.journal.commit()
        self.writer.trial_rows[name, number] = trial_rows(frozen, self.entries[name])
        for displaced in kept - study.kept:
            self._remove(layout.KEPT_TRIALS, layout.trial_run(name, displaced))
        if self.plan.search.give_up and not study.running:
            self._give_up_if_behind(study)
        self._settle(running.spec)

    def _rivals(self, study: Study) -> list[Study]:
        return [other for other in self.studies.values() if other.spec.cell == study.spec.cell]

    def _spare_studies(self) -> None:
        """As soon as the findings are known."""
        if not self.plan.search.erm_alone:
            return
        spared = []
        for study in self.studies.values():
            needed = needed_trials(study, self._rivals(study), self.writer.manifest)
            if needed < study.budget:
                study.budget = self.entries[study.spec.name].budget = needed
                self._settle(study.spec)
                spared.append(study)
        if spared:
            self.writer.save_manifest()
            why = "No shortcut shows clearly, so only ERM can be recommended."
            if self.writer.manifest.objective == "target":
                why = "With target images, heads is recommended, and ERM runs only with its defaults."
            names = ", ".join(study.spec.name for study in spared if not study.budget)
            log.info("%s%s", why, names and f" Not searched: {names}.")

    def _give_up_if_behind(self, study: Study) -> None:
        entry = self.entries[study.spec.name]
        if is_clearly_behind(study, self._rivals(study), self.writer.manifest):
            log.info("%s is clearly behind after %d trials, so it gets no more.", study.spec.name, study.started)
            study.give_up()
            entry.budget = study.budget
            self.journal.commit()

    def _settle(self, spec: StudySpec) -> None:
        """Name the winners that are now known, and queue their final runs that are missing."""
        under_way = {*self.running, *(run for _, _, run in self._finals)}
        for named in self._winners.settle(spec, self.out_of_time):
            for seed, run in self.writer.final_runs(named.name).items():
                if run not in under_way and self.writer.result(run) is None:
                    self._finals.append((named, seed, run))
        if self.deadline < math.inf:
            self._finals.sort(key=lambda final: final[1])
        elif self.studies:  # The longest go first, so that the slots end together.
            self._finals.sort(key=lambda final: -seconds_alone(self.studies[final[0].name].leaders[0]))
