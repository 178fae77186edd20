"""MLflow and Weights & Biases. Each trial and final run is a run there, with what TensorBoard shows of it."""

import importlib.util
import os
import re
import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raydebias.config.document import PATH_KEYS
from raydebias.config.plan import data_title
from raydebias.config.ranges import Tree
from raydebias.errors import InputError, suggest
from raydebias.learners.base import EpochResult
from raydebias.progress import log
from raydebias.search.listener import Listener, epoch_scores, last_scores, trial_columns
from raydebias.store import cache
from raydebias.store.activity import claim
from raydebias.store.locked_output import LockedOutput
from raydebias.store.output import Manifest, StudyEntry
from raydebias.store.tables import Row
from raydebias.trials.job import Trial

Scores = dict[str, float]


def _without_passwords(error: Exception) -> str:
    """Its text may hold the server's address, and goes into a log that a team shares."""
    return re.sub(r"://[^/\s]*@", "://", str(error))


class Tracker(Listener):
    """Its calls go through a thread. A slow server does not hold the search up, and a lost one does not end it."""

    name: str  # Of the package, and of the extra.

    def __init__(self, locked: LockedOutput, manifest: Manifest) -> None:
        super().__init__(locked, manifest)
        self.activity = claim(locked.out)
        self._runs: dict[str, Any] = {}
        self._thread = ThreadPoolExecutor(1)
        self._failed = False
        self._unsaid: list[str] = []  # Only what the search's own thread says reaches its log.

    @classmethod
    @abstractmethod
    def check(cls) -> None:
        """Raises where nothing could be sent, before the search begins."""

    @abstractmethod
    def open(self, name: str, key: str, columns: Tree) -> Any:
        """The run with this key, which is the same when it resumes."""

    @abstractmethod
    def add(self, run: Any, scores: Scores, epoch: int) -> None: ...

    @abstractmethod
    def finish(self, run: Any, state: str, scores: Scores) -> None: ...

    def begin(self, trial: Trial, entry: StudyEntry) -> None:
        columns = trial_columns(trial, entry) | {"final": trial.is_final}
        key = cache.digest(self.activity.owner, self.activity.started, trial.name, columns)
        name = trial.name
        if paths := {each: str(entry.cell[each]) for each in PATH_KEYS if entry.cell.get(each)}:  # They are private.
            columns |= {each: data_title([path]) for each, path in paths.items()}
            name = " ".join([entry.label, *(str(columns.get(each)) for each in entry.cell), name.rpartition("/")[2]])
        self._send(lambda: self._runs.update({trial.name: self.open(name, key, columns)}))

    def epoch(self, trial: Trial, epoch: EpochResult) -> None:
        self._send(lambda: self.add(self._runs[trial.name], epoch_scores(epoch), epoch.number))

    def end(self, trial: Trial, state: str, result: Row) -> None:
        self._send(lambda: self.finish(self._runs.pop(trial.name), state, last_scores(state, result)))

    def flush(self) -> None:
        if self._unsaid:
            cause = self._unsaid.pop()
            log.warning("%s gets no more runs from this command, and the search goes on: %s", self.name, cause)

    def close(self) -> None:
        self._send(lambda: [self.finish(run, "suspended", {}) for run in self._runs.values()])
        self._thread.shutdown()
        self.flush()

    def _send(self, call: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                if not self._failed:
                    call()
            except Exception as error:
                self._failed = True
                self._unsaid.append(_without_passwords(error))

        self._thread.submit(attempt)


class Mlflow(Tracker):
    """The experiment is named after the search's folder."""

    name = "mlflow"

    @staticmethod
    def _connect() -> Any:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # Its own 7 take four minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")  # A search's end waits for a server that hangs.
        from mlflow import MlflowClient

        return MlflowClient()

    @classmethod
    def check(cls) -> None:
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            raise InputError("--track mlflow needs its server's address in MLFLOW_TRACKING_URI, where the search runs.")
        try:
            cls._connect().search_experiments(max_results=1)
        except Exception as error:
            cause = _without_passwords(error)
            raise InputError(f"--track mlflow: MLFLOW_TRACKING_URI names no server that answers: {cause}") from None

    def open(self, name: str, key: str, columns: Tree) -> str:
        from mlflow.entities import Param

        self.client = client = self._connect()
        known = client.get_experiment_by_name(self.locked.out.name)
        experiment = known.experiment_id if known else client.create_experiment(self.locked.out.name)
        for run in client.search_runs([experiment], f"tags.raydebias = '{key}'"):
            client.delete_run(run.info.run_id)  # Its epochs are about to be repeated.
        tags = {"raydebias": key, "mlflow.user": self.activity.owner}
        run = client.create_run(experiment, tags=tags, run_name=name).info.run_id
        client.log_batch(run, params=[Param(name, str(value)) for name, value in columns.items()])
        return run

    def add(self, run: str, scores: Scores, epoch: int) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self.client.log_batch(run, [Metric(tag, value, now, epoch) for tag, value in scores.items()])

    def finish(self, run: str, state: str, scores: Scores) -> None:
        self.add(run, scores, 0)
        self.client.set_terminated(run, {"failed": "FAILED", "suspended": "KILLED"}.get(state, "FINISHED"))


class Wandb(Tracker):
    """The group is named after the search's folder. The project is WANDB_PROJECT, or raydebias."""

    name = "wandb"

    @classmethod
    def check(cls) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = wandb.setup().settings
        if settings.mode == "online" and not wandb.login(timeout=1):
            raise InputError(
                "--track wandb needs `wandb login`, WANDB_API_KEY or WANDB_MODE=offline where the search runs."
            )

    def open(self, name: str, key: str, columns: Tree) -> Any:
        import wandb

        # Left alone, it would also send the command line, the packages, the git state and all that is printed.
        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", "raydebias"),
            group=self.locked.out.name,
            name=name,
            id=key,
            resume="allow",
            config=columns,
            reinit="create_new",
            settings=settings,
        )

    def add(self, run: Any, scores: Scores, epoch: int) -> None:
        if epoch >= run.step:  # A resumed run has the earlier ones.
            run.log(scores, step=epoch)

    def finish(self, run: Any, state: str, scores: Scores) -> None:
        run.summary.update(scores | {"state": state})
        run.finish(exit_code=int(state == "failed"))


TRACKERS: dict[str, type[Tracker]] = {"mlflow": Mlflow, "wandb": Wandb}


def find_trackers(names: str | None) -> list[type[Tracker]]:
    found = []
    for name in dict.fromkeys((names or "").casefold().replace(",", " ").split()):
        if name not in TRACKERS:
            raise InputError(f"--track: there is no tracker '{name}'. {suggest(name, TRACKERS)}")
        if not importlib.util.find_spec(name):
            raise InputError(f"--track {name} needs its extra: pip install '.[{name}]'")
        TRACKERS[name].check()
        found.append(TRACKERS[name])
    return found
