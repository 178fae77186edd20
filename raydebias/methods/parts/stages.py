"""First stages: a classifier that takes the shortcut, and SelecMix's auxiliary encoder."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.maths.losses import generalized_contrastive, generalized_cross_entropy
from raydebias.methods.base import Stage, Update
from raydebias.methods.context import Tensors
from raydebias.models.classifier import Classifier

EMBEDDING_SIZE = 128


class ShortcutStage(Stage):
    """Trains with GCE, or plain cross-entropy at q = 0, and gives its logits for the training set."""

    class Config(Settings):
        q: float = 0.0
        stop_at: float | None = Field(None, description="Stop at this training accuracy")
        check_every: int | None = Field(None, description="Steps between checks, besides each epoch's end")

    seed_key = "ShortcutLearner"  # Another key would change every run that has this stage.
    row_wise = True

    def batches(self) -> Iterator[Batch]:
        for count, batch in enumerate(super().batches(), 1):
            yield batch
            if self._check_is_due(count) and self._accuracy() >= self.config.stop_at:
                self.finished = True
                return

    def _check_is_due(self, steps_in_pass: int) -> bool:
        if not self.config.stop_at:
            return False
        if steps_in_pass == self.run.steps_per_pass:
            return True
        every = self.config.check_every
        return bool(every) and self.run.step % every == 0

    def _accuracy(self) -> Tensor:
        correct = self.run.predict(self.model).argmax(dim=1) == self.run.labels
        return correct.float().mean()

    def updates(self, batch: Batch) -> Iterator[Update]:
        losses = generalized_cross_entropy(self.model(batch.inputs), batch.labels, self.config.q)
        yield Update(losses.mean(), self.optimizer)

    def outputs(self) -> Tensors:
        return {"logits": self.run.predict(self.model)}


def embed(encoder: Classifier, inputs: Tensor) -> Tensor:
    return F.normalize(encoder(inputs), dim=1)


class ContrastiveEncoder(Stage):
    """Trains with the GSC loss, so that its unit vectors cluster by the shortcut."""

    class Config(Settings):
        temperature: float
        q: float
        backbone: str | None = None

    seed_key = "ContrastiveEncoder"
    row_wise = True

    def make_model(self) -> Classifier:
        return self.run.classifier(EMBEDDING_SIZE, self.config.backbone)

    def updates(self, batch: Batch) -> Iterator[Update]:
        embeddings = embed(self.model, batch.inputs)
        loss = generalized_contrastive(embeddings, batch.labels, self.config.temperature, self.config.q)
        yield Update(loss, self.optimizer)

    def diagnostics(self) -> dict[str, Any]:
        return {"embed": self.model}

    def outputs(self) -> Tensors:
        return {"embeddings": F.normalize(self.run.predict(self.model), dim=1)}
