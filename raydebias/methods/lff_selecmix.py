from collections.abc import Iterator
from typing import Any

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from raydebias.images.batches import Batch
from raydebias.methods.base import Update
from raydebias.methods.context import TrainContext
from raydebias.methods.lff import Lff
from raydebias.methods.parts.difficulty import DifficultyConfig
from raydebias.methods.parts.selective_mixing import BiasLabels, SelectiveMixer, SelectiveMixingConfig


class LffSelecMix(Lff):
    """LfF's loss plus SelecMix's loss on mixtures (Hwang et al., 2022)."""

    class Config(SelectiveMixingConfig, DifficultyConfig):
        mixed_weight: float = Field(0.1, ge=0, description="Weight of the mixed loss")

    row_wise = True

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        self.mixer = SelectiveMixer(config, run)

    @classmethod
    def reads_bias(cls, config: Config) -> bool:
        return isinstance(config.auxiliary, BiasLabels)

    def batches(self) -> Iterator[Batch]:
        return self.mixer.batches()

    def updates(self, batch: Batch) -> Iterator[Update]:
        yield from self.mixer.auxiliary_updates(batch)
        yield from super().updates(batch)

    def added_loss(self, batch: Batch) -> Tensor:
        inputs, labels = self.mixer.mixed(batch)
        return self.config.mixed_weight * F.cross_entropy(self.model(inputs), labels)

    def diagnostics(self) -> dict[str, Any]:
        return self.mixer.diagnostics()
