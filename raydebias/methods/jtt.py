from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.methods.context import TrainContext
from raydebias.methods.erm import Erm
from raydebias.methods.parts.stages import ShortcutStage


class Jtt(Erm):
    """Just Train Twice: retrains with a first network's errors drawn more often (Liu et al., 2021).

    Where the first network makes no errors, this is ERM.
    """

    class Config(Settings):
        first_epochs: int = Field(1, ge=1, le=10_000, description="T, the first network's epochs")
        upweight: float = Field(100.0, ge=1, description="λ, how many times as often an error is drawn")

    train_defaults: ClassVar = {"epochs": 4, "lr": 1e-3, "weight_decay": 1.0}
    finds_conflicts = True
    row_wise = True

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        logits = run.first_stage(ShortcutStage, ShortcutStage.Config(), epochs=config.first_epochs)["logits"]
        self.errors = logits.argmax(dim=1) != run.labels

    def batches(self) -> Iterator[Batch]:
        weights = 1 + (self.config.upweight - 1) * self.errors.float()
        return self.run.batches(self.run.weighted(weights))

    def diagnostics(self) -> dict[str, Any]:
        return {"unbiased": self.errors}
