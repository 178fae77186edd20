from collections.abc import Iterator

from pydantic import Field
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.maths.dependence import hsic
from raydebias.methods.base import Method, Update
from raydebias.methods.context import TrainContext
from raydebias.models.backbones import convnet

TEXTURE_WIDTHS = (8, 16, 32)


class ReBias(Method):
    """Makes the features independent of those of a network that cannot see shape (Bahng et al., 2020).

    Departure: the kernels compare centred unit vectors, so that a network cannot escape them by rescaling.
    """

    class Config(Settings):
        weight: float = Field(3.0, ge=0, description="Weight of HSIC for the main network")
        biased_weight: float = Field(1.0, ge=0, description="Weight of HSIC for the texture network")
        sigma: float = Field(0.3, gt=0, description="σ, the radius of the RBF kernels")

    needs_pixels = True
    row_wise = True
    needs_hidden_layer = True

    def __init__(self, config: Config, run: TrainContext) -> None:
        super().__init__(config, run)
        self.biased_model = run.wrap(convnet(3, TEXTURE_WIDTHS, kernel=1), TEXTURE_WIDTHS[-1])
        self.biased_optimizer = run.optimizer(self.biased_model)

    def updates(self, batch: Batch) -> Iterator[Update]:
        config = self.config
        hidden = self.model.head[:-1](self.model.features(batch.inputs))
        biased_hidden = self.biased_model.head[:-1](self.biased_model.features(batch.inputs))
        loss = F.cross_entropy(self.model.head[-1](hidden), batch.labels)
        biased_loss = F.cross_entropy(self.biased_model.head[-1](biased_hidden), batch.labels)
        main = F.normalize(hidden - hidden.mean(dim=0), dim=1)
        texture = F.normalize(biased_hidden - biased_hidden.mean(dim=0), dim=1)
        biased_loss = biased_loss - config.biased_weight * hsic(main.detach(), texture, config.sigma)
        yield Update(biased_loss, self.biased_optimizer, name="biased_loss")
        yield Update(loss + config.weight * hsic(main, texture.detach(), config.sigma), self.optimizer)
