"""One Ray Tuner for all studies. Its searcher and its scheduler both defer to the coordinator."""

import contextlib
import dataclasses
import functools
import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raydebias.launch.addresses import variables_set
from raydebias.launch.capacity import TrialResources
from raydebias.launch.ray_privates import keep_idle_actor
from raydebias.launch.request import JobRequest, RemoteArrays, run_request
from raydebias.parallel import DistContext
from raydebias.trials.job import Job, JobResult, Report

# How often a job may lose its process or node before it counts as failed.
RESTARTS = 5
_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e12",  # The journal is the record; Tune's snapshots are never read.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e12",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class JobSource(Protocol):
    """What the Tuner asks of search/coordinator.py."""

    @property
    def slots(self) -> int: ...

    @property
    def has_room(self) -> bool: ...

    @property
    def finished(self) -> bool: ...

    def next_job(self) -> Job | None: ...

    def report(self, job: Job, report: Report) -> bool: ...

    def tick(self) -> None: ...


class _Adapter:
    def __init__(self, coordinator: JobSource, lost: list[JobRequest]) -> None:
        super().__init__()
        self.coordinator = coordinator
        self.lost = lost  # Requests whose process died, to be given out again.
        self.deaths: Counter[str] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles these for its own way of resuming, which is not used.


class _Searcher(_Adapter, Searcher):
    def __init__(self, coordinator: JobSource, lost: list[JobRequest], resources: TrialResources) -> None:
        super().__init__(coordinator, lost)
        self.resources = resources
        self.remote = functools.cache(RemoteArrays.of)

    def suggest(self, trial_id: str) -> Any:
        if self.coordinator.finished:
            return Searcher.FINISHED
        self.coordinator.tick()
        if self.lost:
            return {"request": self.lost.pop()}
        job = self.coordinator.next_job()
        if job is None:
            return None
        names = [name for dataset in (job.dataset, job.test) if dataset for name in dataclasses.astuple(dataset)]
        return {"request": JobRequest(job, {name: self.remote(name) for name in names}, self.resources)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has told the coordinator already."""


class _Scheduler(_Adapter, FIFOScheduler):
    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        goes_on = self.coordinator.report(trial.config["request"].job, result["report"])
        keep_idle_actor(tune_controller, self.coordinator.has_room)
        return self.CONTINUE if goes_on else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        # Tune's own retries skip a trial whose actor dies while it starts, so the job gets a new trial.
        request = trial.config["request"]
        self.deaths[request.job.name] += 1
        if self.deaths[request.job.name] <= RESTARTS:
            self.lost.append(request)
            return
        cause = str(trial.get_error() or "").strip().rpartition("\n")[2]
        message = f"Its process died {RESTARTS + 1} times, perhaps for lack of memory. {cause}".strip()
        self.coordinator.report(request.job, JobResult(message))

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        # A free actor goes to the newest trial. Giving it to an older one would cancel the actor that is
        # starting for that one, and with short trials a second actor would never come up.
        recent = tune_controller.get_trials()[-4 * self.coordinator.slots :]
        return next((trial for trial in reversed(recent) if trial.status == Trial.PENDING), None)


class _EachStep(tune.Callback):
    def __init__(self, call: Callable[[], None]) -> None:
        self.call = call

    def on_step_end(self, *arguments: Any, **info: Any) -> None:
        self.call()

    def __getstate__(self) -> dict[str, Any]:
        return {}


@contextlib.contextmanager
def _quietly(slots: int) -> Iterator[None]:
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    # Every free slot is a pending trial, which is the demand that the autoscaler sees.
    environment = _ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(slots)}
    try:
        with variables_set(environment), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def run_jobs(coordinator: JobSource, resources: TrialResources, each_step: Callable[[], None]) -> None:
    group = tune.PlacementGroupFactory([{"CPU": resources.cpus, "GPU": resources.gpus}])
    if resources.workers > 1:
        # The actor only drives Ray Train. Holding CPUs would leave none for its workers, and a spot node may go.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        group = tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[here])
    lost: list[JobRequest] = []
    with tempfile.TemporaryDirectory() as scratch, _quietly(resources.slots):
        tuner = tune.Tuner(
            tune.with_resources(JobRunner, group),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(coordinator, lost, resources),
                scheduler=_Scheduler(coordinator, lost),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="raydebias",
                storage_path=scratch,
                verbose=0,
                progress_reporter=tune.CLIReporter(),  # It stays silent. The one for notebooks would clear the cell.
                callbacks=[_EachStep(each_step)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        try:
            tuner.fit()
        except tune.TuneError as error:
            # Tune wraps what the coordinator raises, such as a full disk, in a traceback's text.
            raise error.__context__ or error from None


class JobRunner(tune.Trainable):
    """Each step is one report. Checkpoints are the job's own, so a restarted actor resumes by itself."""

    worker_group: Any = None
    reports: Generator[Report, None, None] | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.reports = None
        return True

    def step(self) -> dict[str, Any]:
        if self.reports is None:
            self.reports = self._begin(self.config["request"])
        return {"report": next(self.reports)}

    def cleanup(self) -> None:
        self.reports = None  # Ends the last job, which trims this node's cache.
        if self.worker_group:
            self.worker_group.close()

    def _begin(self, request: JobRequest) -> Generator[Report, None, None]:
        if request.resources.workers == 1:
            return run_request(request, DistContext)
        from raydebias.launch.worker_group import WorkerGroup  # Ray Train takes seconds to import.

        if self.worker_group is None:
            self.worker_group = WorkerGroup(request.resources)
        return self.worker_group.run(request)
