from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.maths.weighting import repair_weights
from raydebias.methods.context import TrainContext
from raydebias.methods.erm import Erm


class Repair(Erm):
    """Resamples the data until the bias value no longer predicts the class (Li and Vasconcelos, 2019).

    Departure: rows are drawn by their weights anew in each epoch, and none is dropped for good.
    """

    class Config(Settings):
        steps: int = Field(80, ge=1, le=100_000, description="Of the weights; more remove more of the bias")
        weight_lr: float = Field(0.1, gt=0, description="Learning rate of the weights and their linear classifier")

    train_defaults: ClassVar = {"epochs": 4, "lr": 1e-3, "weight_decay": 1.0}
    row_wise = True

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        self.weights = repair_weights(run.labels.cpu(), run.bias.cpu(), config.steps, config.weight_lr)

    @classmethod
    def reads_bias(cls, config: Config) -> bool:
        return True

    def batches(self) -> Iterator[Batch]:
        return self.run.batches(self.run.weighted(self.weights))
