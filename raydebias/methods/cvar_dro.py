from collections.abc import Iterator

from pydantic import Field
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.maths.losses import mean_of_worst
from raydebias.methods.base import Method, Update


class CvarDro(Method):
    """Minimises the mean loss of each batch's worst images (Levy et al., 2020)."""

    class Config(Settings):
        alpha: float = Field(0.1, gt=0, le=1, description="α, the share of the batch that counts")

    finds_conflicts = True
    row_wise = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        losses = F.cross_entropy(self.model(batch.inputs), batch.labels, reduction="none")
        yield Update(mean_of_worst(losses, self.config.alpha), self.optimizer)
