from collections.abc import Iterator

from pydantic import Field
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.maths.dependence import entanglement_terms
from raydebias.methods.base import Method, Update


class EnD(Method):
    """Parts features that share a bias value, and joins a class's across bias values (Tartaglione et al., 2021)."""

    class Config(Settings):
        alpha: float = Field(0.1, ge=0, description="α, the weight of similarity within a bias value")
        beta: float = Field(1.0, ge=0, description="β, the weight of distance within a class, across bias values")

    row_wise = True

    @classmethod
    def reads_bias(cls, config: Config) -> bool:
        return True

    needs_hidden_layer = True

    def updates(self, batch: Batch) -> Iterator[Update]:
        # The head's hidden layer, which is trained under a frozen backbone too.
        features = self.model.features(batch.inputs)
        vectors = F.normalize(self.model.head[:-1](features), dim=1)
        together, apart = entanglement_terms(vectors, batch.labels, self.run.bias[batch.rows])
        loss = F.cross_entropy(self.model.head(features), batch.labels)
        yield Update(loss + self.config.alpha * together + self.config.beta * apart, self.optimizer)
