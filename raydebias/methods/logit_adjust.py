from collections.abc import Hashable, Iterator
from typing import ClassVar

import torch
from pydantic import Field

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch, DrawnBatch
from raydebias.maths.losses import cross_entropies
from raydebias.maths.weighting import boost_for, log_class_given
from raydebias.methods.base import Update
from raydebias.methods.context import Tensors, TrainContext
from raydebias.methods.stackable import Stackable


class LogitAdjust(Stackable):
    """Gives the loss what the shortcut already tells, so that the network learns the rest (Tsirigotis et al., 2023).

    Departure: the prior is counted from the proxy's out-of-fold predictions.
    """

    class Config(Settings):
        eta: float = Field(1.3, ge=0, description="η, the weight of log p(class | proxy's prediction)")
        smoothing: float = Field(1.0, gt=0, description="Added to each count of class and prediction")
        hard_share: float = Field(0.0, ge=0, lt=1, description="Least share of a batch that the proxy gets wrong")

    train_defaults: ClassVar = {"epochs": 15, "weight_decay": 0.3}
    row_wise = True

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        self.conflicts = run.proxy_predictions != run.labels
        self.boost = boost_for(self.conflicts, config.hard_share)
        prior = log_class_given(run.proxy_predictions, run.labels, run.classes, config.smoothing, self.boost)
        self.offsets = (config.eta * prior).to(run.dtype)

    @classmethod
    def structure(cls, config: Config) -> Hashable:
        return config.hard_share

    def draw(self) -> Tensors:
        run = self.run
        rng = run.own_rng() if self.config.hard_share else run.rng
        if self.boost == 1:
            rows = run.permutation(rng)
        else:
            rows = run.weighted_rows(torch.where(self.conflicts, self.boost, 1.0), rng)
        return {"rows": rows, "offsets": self.offsets[run.proxy_predictions[rows]]}

    def updates(self, batch: Batch) -> Iterator[Update]:
        assert isinstance(batch, DrawnBatch)
        logits = self.model(batch.inputs) + batch.drawn["offsets"]
        yield Update(cross_entropies(logits, batch.labels).mean(dim=-1), self.optimizer)
