"""The Tune actor, which is reused from job to job."""

from collections.abc import Generator
from typing import Any

from ray import tune

from raydebias.launch.request import JobRequest, run_request
from raydebias.parallel import DistContext
from raydebias.trials.job import Report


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
