"""The Tune actor, which is reused from job to job."""

from collections.abc import Generator
from typing import Any

from ray import tune

from raydebias.launch.worker import Order, carry_out
from raydebias.parallel import World
from raydebias.training.hardware import device_for
from raydebias.trials.job import Report


class JobRunner(tune.Trainable):
    """Each step is one report. Checkpoints are the job's own, so a restarted actor resumes by itself."""

    crew: Any = None
    reports: Generator[Report, None, None] | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.reports = None
        return True

    def step(self) -> dict[str, Any]:
        self.reports = self.reports or self._begin(self.config["order"])
        return {"report": next(self.reports)}

    def cleanup(self) -> None:
        if self.crew:
            self.crew.close()

    def _begin(self, order: Order) -> Generator[Report, None, None]:
        if order.allotment.workers == 1:
            return carry_out(order, World(device_for(order.allotment.gpus)))
        from raydebias.launch.crew import Crew  # Ray Train takes seconds to import.

        self.crew = self.crew or Crew(order.allotment)
        return self.crew.run(order)
