"""The contract between a method and the training loop."""

from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor, nn

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.methods.context import Tensors, TrainContext
from raydebias.methods.optimizer import Optimizer
from raydebias.models.classifier import Classifier


class Update:
    """A loss, and the optimisers that step on its gradient."""

    def __init__(self, loss: Tensor, *optimizers: Optimizer, name: str = "loss") -> None:
        self.loss = loss
        self.optimizers = optimizers
        self.name = name


class Method(nn.Module):
    """A way to train a classifier, written as if for one device.

    The loop alone calls backward and steps. State that outlives an epoch belongs in submodules and
    buffers, which the checkpoint holds.
    """

    Config: ClassVar[type[Settings]] = Settings
    train_defaults: ClassVar[dict[str, Any]] = {}  # Where they differ from the `train` section's own.
    finished = False  # A first stage sets this to end its training after the current pass.
    needs_pixels: ClassVar[bool] = False  # True rules out `model.frozen`.
    needs_hidden_layer: ClassVar[bool] = False  # In its head. True rules out a linear one.
    finds_conflicts: ClassVar[bool] = False  # By itself, so that `proxy.screen_labels` must hide wrong labels from it.
    # No row of inputs meets another before the encoder, so each worker loads only its own. It is not inherited.
    row_wise: ClassVar[bool] = False

    def __init__(self, config: Any, run: TrainContext) -> None:
        super().__init__()
        self.config = config
        self.run = run
        self.model = self.make_model()
        self.optimizer = run.optimizer(self.model)

    @classmethod
    def reads_bias(cls, config: Any) -> bool:
        return False

    def make_model(self) -> Classifier:
        return self.run.classifier()

    def batches(self) -> Iterator[Batch]:
        """One pass of `run.steps_per_pass` batches."""
        return self.run.batches(self.run.shuffled())

    def updates(self, batch: Batch) -> Iterator[Update]:
        """One step. Each update is applied before the next is asked for."""
        raise NotImplementedError

    def diagnostics(self) -> dict[str, Any]:
        """What to compare with true bias labels, outside the method: `unbiased` rows, an `embed` function."""
        return {}


class Stage(Method):
    """A first stage: trained by the same loop, and kept only for its outputs."""

    # With the run's seed, this gives the stage its random numbers. A class that states none has its name for one.
    seed_key: ClassVar[str]

    def outputs(self) -> Tensors:
        raise NotImplementedError
