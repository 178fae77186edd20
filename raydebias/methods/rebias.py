from collections.abc import Iterator

from pydantic import Field
from torch.nn import functional as F

from raydebias.data.batches import Batch
from raydebias.maths.dependence import hsic
from raydebias.methods.base import Method, Update
from raydebias.methods.run import Run
from raydebias.models.backbones import convnet
from raydebias.spec.sections import Settings

TEXTURE_WIDTHS = (8, 16, 32)


class ReBias(Method):
    """Makes the features independent of those of a network that cannot see shape (Bahng et al., 2020).

    Departure: the kernels compare unit vectors, so that one σ suits every backbone.
    """

    class Config(Settings):
        weight: float = Field(100.0, ge=0, description="Weight of HSIC for the main network")
        biased_weight: float = Field(1.0, ge=0, description="Weight of HSIC for the texture network")
        sigma: float = Field(1.0, gt=0, description="σ, the radius of the RBF kernels")

    needs_pixels = True

    def __init__(self, config: Config, run: Run) -> None:
        super().__init__(config, run)
        self.biased_model = run.wrap(convnet(3, TEXTURE_WIDTHS, kernel=1), TEXTURE_WIDTHS[-1])
        self.biased_optimizer = run.optimizer(self.biased_model)

    def updates(self, batch: Batch) -> Iterator[Update]:
        config = self.config
        features, texture = self.model.features(batch.inputs), self.biased_model.features(batch.inputs)
        first, second = F.normalize(features, dim=1), F.normalize(texture, dim=1)
        loss = F.cross_entropy(self.biased_model.head(texture), batch.labels)
        loss = loss - config.biased_weight * hsic(first.detach(), second, config.sigma)
        yield Update(loss, self.biased_optimizer, name="biased_loss")
        loss = F.cross_entropy(self.model.head(features), batch.labels)
        yield Update(loss + config.weight * hsic(first, second.detach(), config.sigma), self.optimizer)
