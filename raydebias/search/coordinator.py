"""Decides which job runs next and records what jobs report. It knows nothing of Ray."""

import contextlib
import dataclasses
import math
import time
from dataclasses import dataclass
from typing import Literal

import optuna
from optuna.trial import TrialState

from raydebias.config.plan import Plan, StudySpec
from raydebias.config.ranges import Tree, corners
from raydebias.errors import RunError
from raydebias.learners.base import EpochResult, Round
from raydebias.learners.registry import find_learner
from raydebias.progress import Progress, log
from raydebias.search.jobs import JobMaker
from raydebias.search.journal import FileJournal
from raydebias.search.results_writer import ResultsWriter
from raydebias.search.spending import (
    Forecast,
    batch_size,
    cannot_matter,
    is_clearly_behind,
    seconds_alone,
    training_progress,
)
from raydebias.search.study import STATES, Study, trial_rows
from raydebias.search.winners import Winners
from raydebias.store import layout
from raydebias.trials.inputs import Examined
from raydebias.trials.job import ALWAYS, KEPT_MODELS, Job, JobResult, Report


@dataclass
class _Running:
    spec: StudySpec
    number: int | None
    last: EpochResult | None = None
    together: int = 1  # The size of its batch.


def _is_quick(study: Study) -> bool:
    return find_learner(study.spec.method).quick


def _stop_if_fatal(result: JobResult) -> None:
    if result.fatal:
        stopped = f"The search stopped: {result.error}\nMend that, and the same command resumes it."
        raise RunError(stopped) from (result.cause.error if result.cause else None)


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
        self.slots = 1  # How many jobs may run at once.
        self.running: dict[str, _Running] = {}
        self.batches: dict[str, Study] = {}  # Those that run, by their jobs' names.
        self.studies: dict[str, Study] = {}
        self._jobs = JobMaker(writer.manifest, inputs, writer.out)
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
    def waiting(self) -> int:
        """Trials and known final runs that have not been handed out."""
        return sum(study.waiting for study in self.studies.values()) + len(self._finals)

    @property
    def finished(self) -> bool:
        if self.batches:
            return False
        if self.out_of_time:
            return not self.running and not (self._finals and time.monotonic() < self.deadline)
        return not self.waiting and not self.running

    def next_job(self) -> Job | None:
        """None means that nothing can start until a running job ends."""
        alone = sum(running.together == 1 for running in self.running.values())
        if alone + len(self.batches) >= self.slots:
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
                return self._start("proxy", name, spec, next(corners(spec.tree)), self.plan.search.seed)
        return None

    def _start_final(self) -> Job | None:
        for index, (spec, seed, run) in enumerate(self._finals):
            if spec not in self._proxies:
                del self._finals[index]
                winner = self.entries[spec.name].winner
                assert winner is not None
                return self._start("final", run, spec, winner.config, seed, winner.number)
        return None

    def report(self, job: Job, report: Report) -> bool:
        """Record a job's report, and say whether the job should go on."""
        if job.kind == "batch":
            return self._report_batch(job, report)
        running = self.running[job.name]
        assert not isinstance(report, Round)
        if isinstance(report, JobResult):
            self.writer.keep_log(job, report)
            _stop_if_fatal(report)
            if report.crash and job.kind == "trial":
                self.studies[running.spec.name].note_crash(report.crash)
            self._end(job, TrialState.FAIL if report.error else TrialState.COMPLETE, report.error)
            return False
        self._note_epoch(job, report)
        if job.kind == "trial":
            assert running.number is not None
            if not self.studies[running.spec.name].report(running.number, report):
                self._end(job, TrialState.PRUNED, None)
                return False
            self.journal.commit()
        self._watch_clock()
        late = self.out_of_time and (job.kind == "trial" or time.monotonic() > self.deadline)
        if late and report.number < job.spec.train.epochs:
            self._suspend(job)
            return False
        self.tick()
        return True

    def _note_epoch(self, job: Job, epoch: EpochResult) -> None:
        running = self.running[job.name]
        running.last = epoch
        self.writer.epoch(job, epoch)
        self._forecast.note_epoch(running.spec.label, epoch, job.spec.train.epochs)

    def _report_batch(self, job: Job, report: Report) -> bool:
        """A batch prunes its own trials. What it says of one that has ended before is passed over."""
        study = self.batches[job.name]
        trials = {number: trial for number, trial in job.trials.items() if number in study.running}
        if isinstance(report, JobResult):
            _stop_if_fatal(report)
            for trial in trials.values():
                self.report(trial, report)
            self._end_batch(job)
            return False
        assert isinstance(report, Round)
        for number, trial in trials.items():
            if number in report.results:
                self._note_epoch(trial, report.results[number])
                study.report(number, report.results[number])
            if number in report.errors:
                self._end(trial, TrialState.FAIL, report.errors[number])
            elif number in report.pruned:
                self._end(trial, TrialState.PRUNED, None)
        self.journal.commit()
        self._watch_clock()
        left = [trial for number, trial in trials.items() if number in study.running]
        epoch = max((result.number for result in report.results.values()), default=0)
        if self.out_of_time and any(epoch < trial.spec.train.epochs for trial in left):
            del self.batches[job.name]
            for trial in left:
                self._suspend(trial)
            return False
        self.tick()
        return True

    def _end_batch(self, job: Job) -> None:
        kept = self.batches.pop(job.name).kept
        self._remove(layout.CHECKPOINTS, job.name)
        for number in job.trials.keys() - kept:  # A batch that ran again has saved its ended trials again.
            self._remove(layout.KEPT_TRIALS, job.trials[number].name)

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
        if all(any(study.spec.cell == spec.cell for study in leading) for spec in self.plan.studies):
            self.out_of_time = True
            for study in leading:
                self._settle(study.spec)

    def _suspend(self, job: Job) -> None:
        """Its checkpoint stays, for the next command."""
        running = self.running.pop(job.name)
        self.writer.suspend(job)
        if job.kind == "trial":
            assert running.number is not None
            self.studies[running.spec.name].suspend(running.number)
            self._settle(running.spec)
        else:
            self._finals.append((running.spec, job.spec.seed, job.name))

    def tick(self) -> None:
        if self.writer.due:
            self.writer.publish(self.progress())

    def progress(self) -> Progress:
        if not self.studies:
            last = next((running.last for running in self.running.values() if running.last), None)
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
        interrupted |= {layout.batch_run(study.spec.name, numbers).rpartition("/")[2] for numbers in batches}
        kept = interrupted | {f"trial-{number}" for number in study.kept}
        for kind, needed in ((layout.CHECKPOINTS, interrupted), (layout.KEPT_TRIALS, kept)):
            slug = layout.slug(study.spec.name)
            names = (self.writer.out / kind / slug).files()
            for run in {name.partition("/")[0] for name in names if "/" in name} - needed:
                if "seed-" not in run or self.writer.result(f"{slug}/{run}"):
                    self._remove(kind, f"{slug}/{run}")

    def _start_trials(self, study: Study) -> Job:
        """One, or a batch of them."""
        spec = study.spec
        configs = study.ask_batch(self._batch_size(study))
        self.journal.commit()
        bar = None
        if len(study.leaders) == KEPT_MODELS:
            # Ties go to the lower number, which a trial that is still running may have.
            bar = (study.leaders[-1].value or 0) - 1e-12
        jobs = {}
        for number, config in configs.items():
            name = layout.trial_run(spec.name, number)
            keep_above = ALWAYS if study.frozen(number).user_attrs.get("defaults") else bar
            jobs[number] = self._jobs.make("trial", name, spec, config, self.plan.search.seed, keep_above)
            if number in study.running:
                self.writer.trial_rows[spec.name, number] = trial_rows(study.frozen(number), self.entries[spec.name])
                self._begin(jobs[number], _Running(spec, number, together=len(configs)))
        first = next(iter(jobs.values()))
        if len(jobs) == 1:
            return first
        name = layout.batch_run(spec.name, list(jobs))
        self.batches[name] = study
        return dataclasses.replace(first, kind="batch", name=name, trials=jobs, rungs=study.rungs_without(jobs))

    def _batch_size(self, study: Study) -> int:
        spec = study.spec
        learner = find_learner(spec.method)
        model = self.entries[spec.name].model
        if self.plan.resources.workers > 1 or not learner.stacks(spec.tree, model):
            return 1
        most = learner.most_together(model, self.inputs[spec.name].dataset)
        return batch_size(study, most, math.ceil(self.slots / len(self.studies)), self.deadline < math.inf)

    def _start(
        self,
        kind: Literal["proxy", "final"],
        name: str,
        spec: StudySpec,
        config: Tree,
        seed: int,
        number: int | None = None,
    ) -> Job:
        job = self._jobs.make(kind, name, spec, config, seed)
        self._begin(job, _Running(spec, number))
        return job

    def _begin(self, job: Job, running: _Running) -> None:
        self.running[job.name] = running
        if job.kind != "proxy":
            self.writer.begin(job, running.spec.name)

    def _end(self, job: Job, state: TrialState, error: str | None) -> None:
        running = self.running.pop(job.name)
        if job.kind == "proxy":
            if error:
                raise RunError(
                    f"The proxy could not be trained: {error.replace('train.lr', 'proxy.lr')}"
                ) from self.writer.cause
            self._proxies = [spec for spec in self._proxies if not self.writer.has_proxy(spec.name)]
            self._spare_studies()
            return
        if error and self.studies:
            log.warning("%s failed: %s%s", job.name, error, self.writer.where_logged(job.name))
        if running.last:
            self._forecast.note_end(running.spec.label, running.last.seconds, job.kind == "final")
        self.writer.end(job, failed=error is not None, pruned=state == TrialState.PRUNED)
        if job.kind == "trial":
            self._end_trial(job, running, state, error)
        else:
            if error:
                job.model_folder.write_json(layout.RESULT, {"error": error})
            self.writer.result(job.name)
        if job.kind == "trial" or not error:
            self._remove(layout.CHECKPOINTS, job.name)
        self.tick()

    def _end_trial(self, job: Job, running: _Running, state: TrialState, error: str | None) -> None:
        assert running.number is not None
        name = running.spec.name
        self._latest = name
        study = self.studies[name]
        before = {running.number, *study.kept}
        trial = study.tell(running.number, state, running.last, error)
        self.journal.commit()
        self.writer.trial_rows[name, trial.number] = trial_rows(trial, self.entries[name])
        for number in before - study.kept:
            self._remove(layout.KEPT_TRIALS, layout.trial_run(name, number))
        if self.plan.search.give_up and not study.running:
            self._give_up_if_behind(study)
        self._settle(running.spec)

    def _rivals(self, study: Study) -> list[Study]:
        return [other for other in self.studies.values() if other.spec.cell == study.spec.cell]

    def _spare_studies(self) -> None:
        """As soon as the findings are known."""
        if not self.plan.search.erm_alone:
            return
        waiting = [study for study in self.studies.values() if study.waiting]
        spared = [study for study in waiting if cannot_matter(study, self._rivals(study), self.writer.manifest)]
        for study in spared:
            study.budget = self.entries[study.spec.name].budget = 0
            self._settle(study.spec)
        if spared:
            self.writer.save_manifest()
            names = ", ".join(study.spec.name for study in spared)
            log.info("No shortcut shows clearly, so only ERM can be recommended. Not searched: %s.", names)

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
