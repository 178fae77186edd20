from collections.abc import Iterator

import torch
from pydantic import Field
from torch import nn
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.maths.dependence import co_occurrence, residual
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext


class Hex(Method):
    """Projects what grey-level texture explains out of the logits (Wang et al., 2019).

    Departures: the grey levels are fixed, and a ridge keeps the projection defined.
    """

    class Config(Settings):
        levels: int = Field(8, ge=2, le=64, description="Grey levels of the co-occurrence matrix")
        ridge: float = Field(100.0, gt=0, description="Of the least-squares fit; larger projects less away")

    needs_pixels = True
    needs_hidden_layer = True

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        # The head's first-layer columns for the texture. The model alone is the head with texture zeroed.
        self.texture = run.place(nn.Linear(config.levels**2, int(run.model.head_width), bias=False))
        self.texture_optimizer = run.optimizer(self.texture)

    def updates(self, batch: Batch) -> Iterator[Update]:
        first = self.model.head[0]
        rest = self.model.head[1:]
        features = self.model.features(batch.inputs)
        grey_pairs = co_occurrence(batch.inputs.to(self.run.dtype), self.config.levels)
        texture = self.texture(grey_pairs.sqrt())
        joint = rest(first(features) + texture)
        alone = rest(first(torch.zeros_like(features[:1])) + texture)
        loss = F.cross_entropy(residual(joint, alone, self.config.ridge), batch.labels)
        yield Update(loss, self.optimizer, self.texture_optimizer)
