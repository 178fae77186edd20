from collections.abc import Iterator

from raydebias.images.batches import Batch
from raydebias.maths.losses import cross_entropies
from raydebias.methods.base import Update
from raydebias.methods.context import Tensors
from raydebias.methods.stackable import Stackable


class Erm(Stackable):
    """Plain cross-entropy: the baseline."""

    row_wise = True

    def draw(self) -> Tensors:
        return {"rows": self.run.permutation(self.run.rng)}

    def updates(self, batch: Batch) -> Iterator[Update]:
        yield Update(cross_entropies(self.model(batch.inputs), batch.labels).mean(dim=-1), self.optimizer)
