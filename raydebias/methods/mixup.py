from collections.abc import Iterator

from pydantic import Field

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.maths.losses import mixed_cross_entropy
from raydebias.maths.pairing import mix
from raydebias.methods.base import Method, Update


class Mixup(Method):
    """Mixes random pairs of images and their labels (Zhang et al., 2018).

    Departure: each pair draws its own λ.
    """

    class Config(Settings):
        alpha: float = Field(0.4, gt=0, description="λ follows Beta(α, α)")

    def updates(self, batch: Batch) -> Iterator[Update]:
        run = self.run
        count = len(batch.rows)
        order = run.tensor(run.rng.permutation(count))
        mix_weight = run.tensor(run.rng.beta(self.config.alpha, self.config.alpha, count))
        partners = batch.inputs[order]
        mixed = mix(batch.inputs, partners, mix_weight)
        run.show(batch.inputs, partners, mixed)
        loss = mixed_cross_entropy(self.model(mixed), batch.labels, batch.labels[order], mix_weight)
        yield Update(loss, self.optimizer)
