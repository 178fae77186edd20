from collections.abc import Hashable, Iterator
from typing import Any, ClassVar

from raydebias.images.batches import Batch
from raydebias.maths.losses import cross_entropies
from raydebias.methods.base import Update
from raydebias.methods.context import Tensors, TrainContext
from raydebias.methods.parts.selective_mixing import BiasLabels, Joint, SelectiveMixer, SelectiveMixingConfig
from raydebias.methods.stackable import Stackable


class SelecMix(Stackable):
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

    @classmethod
    def structure(cls, config: SelectiveMixingConfig) -> Hashable | None:
        return None if isinstance(config.auxiliary, Joint) else ()

    def draw(self) -> Tensors:
        return self.mixer.draw()

    def batches(self) -> Iterator[Batch]:
        return super().batches() if self.trials else self.mixer.batches()

    def updates(self, batch: Batch) -> Iterator[Update]:
        yield from self.mixer.auxiliary_updates(batch)
        inputs, labels = self.mixer.mixed(batch)
        yield Update(cross_entropies(self.model(inputs), labels).mean(dim=-1), self.optimizer)

    def diagnostics(self) -> dict[str, Any]:
        return self.mixer.diagnostics()
