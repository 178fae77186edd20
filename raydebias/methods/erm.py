from collections.abc import Iterator

from torch.nn import functional as F

from raydebias.data.batches import Batch
from raydebias.methods.base import Method, Update


class Erm(Method):
    """Plain cross-entropy: the baseline."""

    row_wise = True
    step_cost = 1

    def updates(self, batch: Batch) -> Iterator[Update]:
        yield Update(F.cross_entropy(self.model(batch.inputs), batch.labels), self.optimizer)
