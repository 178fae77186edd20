from collections.abc import Iterator
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.maths.losses import group_robust
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext


class GroupDro(Method):
    """Weights up the groups of class and bias value whose loss is highest (Sagawa et al., 2020)."""

    class Config(Settings):
        step_size: float = Field(0.01, ge=0, description="How fast the group weights follow the losses")

    train_defaults: ClassVar = {"epochs": 2, "lr": 1e-3, "weight_decay": 1.0}
    log_weights: Tensor
    row_wise = True

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        pairs = torch.stack([run.labels, run.bias], dim=1)
        _, self.groups, self.sizes = pairs.unique(dim=0, return_inverse=True, return_counts=True)
        self.register_buffer("log_weights", run.place(torch.zeros(len(self.sizes))))

    @classmethod
    def reads_bias(cls, config: Config) -> bool:
        return True

    def batches(self) -> Iterator[Batch]:
        return self.run.batches(self.run.weighted(1 / self.sizes[self.groups]))

    def updates(self, batch: Batch) -> Iterator[Update]:
        losses = F.cross_entropy(self.model(batch.inputs), batch.labels, reduction="none")
        loss, self.log_weights = group_robust(losses, self.groups[batch.rows], self.log_weights, self.config.step_size)
        yield Update(loss, self.optimizer)
