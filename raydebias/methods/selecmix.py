from collections.abc import Iterator
from typing import Any, ClassVar

from torch.nn import functional as F

from raydebias.data.batches import Batch
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext
from raydebias.methods.parts.selective_mixing import BiasLabels, SelectiveMixer, SelectiveMixingConfig


class SelecMix(Method):
    """Trains on mixtures of contradicting pairs (Hwang et al., 2022).

    Departure: by default the auxiliary model has the classifier's backbone and trains first, briefly.
    """

    Config = SelectiveMixingConfig
    train_defaults: ClassVar = {"lr": 1e-3}
    finds_conflicts = True
    row_wise = True

    def __init__(self, config: SelectiveMixingConfig, run: TrainContext) -> None:
        super().__init__(config, run)
        self.mixer = SelectiveMixer(config, run)

    @classmethod
    def reads_bias(cls, config: SelectiveMixingConfig) -> bool:
        return isinstance(config.auxiliary, BiasLabels)

    def batches(self) -> Iterator[Batch]:
        return self.mixer.batches()

    def updates(self, batch: Batch) -> Iterator[Update]:
        yield from self.mixer.auxiliary_updates(batch)
        inputs, labels = self.mixer.mixed(batch)
        yield Update(F.cross_entropy(self.model(inputs), labels), self.optimizer)

    def diagnostics(self) -> dict[str, Any]:
        return self.mixer.diagnostics()
