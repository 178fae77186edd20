"""Decides which job runs next and records what jobs report. It knows nothing of Ray."""

import contextlib
import math
import time
from dataclasses import dataclass
from typing import Literal

import optuna
from optuna.trial import TrialState

from raydebias.config.plan import Plan, RunSpec, StudySpec
from raydebias.config.ranges import Tree, corners
from raydebias.config.sections import TrainSpec
from raydebias.errors import RunError
from raydebias.learners.base import EpochResult
from raydebias.learners.registry import find_learner
from raydebias.progress import Progress, log
from raydebias.search.forecast import Forecast, training_progress
from raydebias.search.journal import FileJournal
from raydebias.search.results_writer import ResultsWriter
from raydebias.search.study import KEPT_MODELS, STATES, Study, trial_rows
from raydebias.selection.cues import find_cues
from raydebias.store import layout
from raydebias.store.manifest import Winner
from raydebias.trials.inputs import Inputs
from raydebias.trials.job import Job, JobResult, Report


@dataclass
class _Running:
    spec: StudySpec
    number: int | None
    last: EpochResult | None = None


def _is_quick(study: Study) -> bool:
    return find_learner(study.spec.method).quick


class Coordinator:
    """Hands out proxies first, then trials, then final runs, so that the last fill the search's gaps."""

    def __init__(
        self, plan: Plan, inputs: dict[str, Inputs], writer: ResultsWriter, deadline: float = math.inf
    ) -> None:
        self.plan = plan
        self.deadline = deadline  # On the monotonic clock.
        self.out_of_time = False
        self.inputs = inputs
        self.datasets = {each.trained.folder.name: each.trained for each in inputs.values()}
        self.datasets |= {each.features.folder.name: each.features for each in inputs.values()}
        self.writer = writer
        self.entries = writer.manifest.studies
        self.slots = 1  # How many jobs may run at once.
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
        for spec in plan.studies:
            self._settle(spec)

    @property
    def waiting(self) -> int:
        """Trials and known final runs that have not been handed out."""
        return sum(study.waiting for study in self.studies.values()) + len(self._finals)

    @property
    def finished(self) -> bool:
        if self.out_of_time:
            return not self.running and not (self._finals and time.monotonic() < self.deadline)
        return not self.waiting and not self.running

    def next_job(self) -> Job | None:
        """None means that nothing can start until a running job ends."""
        if len(self.running) >= self.slots:
            return None
        self._watch_clock()
        if self.out_of_time:
            return self._start_final() if time.monotonic() < self.deadline else None
        return self.next_proxy() or self._next_trial() or self._start_final()

    def _next_trial(self) -> Job | None:
        ready = [study for study in self.studies.values() if study.waiting and study.spec not in self._proxies]
        return self._start_trial(min(ready, key=self._turn)) if ready else None

    def _turn(self, study: Study) -> tuple[int, int, int]:
        """The lowest goes first. Spreading the slots over studies lets each draw see all its study's results."""
        rounds = 0
        if self.deadline < math.inf:  # Each study then has its first trial before any has a second.
            rounds = study.ended - 1 if _is_quick(study) else study.ended
        return rounds, len(study.running), -study.waiting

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
        running = self.running[job.name]
        if isinstance(report, JobResult):
            self.writer.keep_log(job, report)
            if report.fatal:
                stopped = f"The search stopped: {report.error}\nMend that, and the same command resumes it."
                raise RunError(stopped) from (report.cause.error if report.cause else None)
            if report.crash and job.kind == "trial":
                self.studies[running.spec.name].note_crash(report.crash)
            self._end(job, TrialState.FAIL if report.error else TrialState.COMPLETE, report.error)
            return False
        running.last = report
        self.writer.epoch(job, report)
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

    def _watch_clock(self) -> None:
        """End the trials in time for one final run of each winner, but never before each cell has a model."""
        if self.out_of_time or self.deadline == math.inf or not self._forecast.seconds:
            return  # Each command gets somewhere.
        if any(_is_quick(study) and not study.ended for study in self.studies.values()):
            return
        leading = [study for study in self.studies.values() if study.leaders]
        needed = 0.0
        if self.plan.search.final_seeds:
            needed = sum(study.leaders[0].user_attrs["seconds"] for study in leading) / self.slots
        if time.monotonic() + needed < self.deadline:
            return
        if all(any(study.spec.cell == spec.cell for study in leading) for spec in self.plan.studies):
            self.out_of_time = True
            for study in leading:
                if not study.settled:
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
        finals = {study: self.entries[name].final_seeds for name, study in self.studies.items()}
        unfinished = [*(spec.name for spec, _, _ in self._finals), *(job.spec.name for job in self.running.values())]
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
        kept = interrupted | {f"trial-{trial.number}" for trial in study.leaders}
        for kind, needed in ((layout.CHECKPOINTS, interrupted), (layout.KEPT_TRIALS, kept)):
            folder = self.writer.out / kind / layout.slug(study.spec.name)
            for run in {name.partition("/")[0] for name in folder.files()} - needed:
                if "seed-" not in run or self.writer.result(f"{layout.slug(study.spec.name)}/{run}"):
                    (folder / run).clear()

    def _start_trial(self, study: Study) -> Job:
        trial, config = study.ask()
        self.journal.commit()
        name = study.spec.name
        self.writer.trial_rows[name, trial.number] = trial_rows(trial, self.entries[name])
        bar = None
        if len(study.leaders) == KEPT_MODELS:
            # Ties go to the lower number, which a trial that is still running may have.
            bar = (study.leaders[-1].value or 0) - 1e-12
        run = layout.trial_run(name, trial.number)
        return self._start("trial", run, study.spec, config, self.plan.search.seed, trial.number, bar)

    def _start(
        self,
        kind: Literal["proxy", "trial", "final"],
        name: str,
        spec: StudySpec,
        config: Tree,
        seed: int,
        number: int | None = None,
        keep_above: float | None = None,
    ) -> Job:
        entry = self.entries[spec.name]
        inputs = self.inputs[spec.name]
        run = RunSpec(
            model=entry.model,
            proxy=entry.proxy_spec,
            train=TrainSpec(**config["train"]),
            method=spec.method,
            params={key: value for key, value in config.items() if key != "train"},
            objective=self.writer.manifest.objective,
            seed=seed,
        )
        job = Job(
            kind=kind,
            name=name,
            spec=run,
            dataset=inputs.trained.folder.name,
            features=inputs.features.folder.name,
            proxy=entry.proxy,
            out=self.writer.out,
            keep_above=keep_above,
            examination=entry.examination,
            cues=tuple(find_cues(inputs.pixels)) if kind == "proxy" else (),
        )
        self.running[name] = _Running(spec, number)
        if kind != "proxy":
            self.writer.begin(job, spec.name, number)
        return job

    def _end(self, job: Job, state: TrialState, error: str | None) -> None:
        running = self.running.pop(job.name)
        if job.kind == "proxy":
            if error:
                raise RunError(
                    f"The proxy could not be trained: {error.replace('train.lr', 'proxy.lr')}"
                ) from self.writer.cause
            self._proxies = [spec for spec in self._proxies if not self.writer.has_proxy(spec.name)]
            return
        if error and self.studies:
            log.warning("%s failed: %s%s", job.name, error, self.writer.where_logged(job.name))
        if running.last:
            self._forecast.seconds[running.spec.label].append(running.last.seconds)
        self.writer.end(job, failed=error is not None)
        if job.kind == "trial":
            self._end_trial(job, running, state, error)
        else:
            if error:
                job.model_folder.write_json(layout.RESULT, {"error": error})
            self.writer.result(job.name)
        if job.kind == "trial" or not error:
            job.checkpoint_folder.clear()
        self.tick()

    def _end_trial(self, job: Job, running: _Running, state: TrialState, error: str | None) -> None:
        assert running.number is not None
        name = running.spec.name
        self._latest = name
        study = self.studies[name]
        before = {running.number, *(trial.number for trial in study.leaders)}
        trial = study.tell(running.number, state, running.last, error)
        self.journal.commit()
        self.writer.trial_rows[name, trial.number] = trial_rows(trial, self.entries[name])
        for number in before - {leader.number for leader in study.leaders}:
            (job.out / layout.KEPT_TRIALS / layout.trial_run(name, number)).clear()
        self._settle(running.spec)

    def _settle(self, spec: StudySpec) -> None:
        """Once a study has no trial left, name its winner and queue the final runs that are missing."""
        entry = self.entries[spec.name]
        study = self.studies.get(spec.name)
        if study is None:
            winner = Winner(number=None, objective=None, config=spec.tree)
        elif study.leaders and (study.settled or (self.out_of_time and not study.running)):
            best = study.leaders[0]
            winner = Winner(number=best.number, objective=best.value, config=best.user_attrs["config"])
        else:
            if entry.winner and not self.writer.has_results(spec.name):
                entry.winner = None  # Named at a time limit, and later trials may displace its model.
                self.writer.save_manifest()
            return
        if entry.winner != winner:
            entry.winner = winner
            self.writer.save_manifest()
        runs = self.writer.final_runs(spec.name)
        self._finals += [(spec, seed, run) for seed, run in runs.items() if self.writer.result(run) is None]
        if self.deadline < math.inf:
            self._finals.sort(key=lambda final: final[1])
