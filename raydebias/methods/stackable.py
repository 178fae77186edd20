"""Methods whose trials can train as one computation, along a leading axis of trials."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from raydebias.images.batches import Batch
from raydebias.methods.base import Method
from raydebias.methods.context import Tensors


class Stackable(Method):
    """It draws a whole pass ahead, and writes its loss so that any tensor may have a leading axis of trials.

    So `updates` reads from the config only what `structure` names. All that may differ between trials is drawn.
    """

    def __init__(self, config: Any, run: Any) -> None:
        super().__init__(config, run)
        self.trials: Sequence[Stackable] = ()  # Those that it trains for, where its model is a stack of theirs.

    @classmethod
    def structure(cls, config: Any) -> Hashable | None:
        """What trials must have in common to share a stack. None for a trial that must train alone."""
        return ()

    def draw(self) -> Tensors:
        """One pass. Each tensor is cut evenly into the steps, and `rows` are the batch's own images.

        All trials of one structure must take as many numbers from `run.rng`, since augmentation goes on from there.
        """
        raise NotImplementedError

    def batches(self) -> Iterator[Batch]:
        if not self.trials:
            return self.run.drawn_batches(self.draw())
        state = self.run.rng.bit_generator.state
        draws = []
        for trial in self.trials:
            self.run.rng.bit_generator.state = state
            trial.run.rng = self.run.rng
            draws.append(trial.draw())
        # What all trials drew alike is loaded once for them all.
        shared = {}
        stacked = {}
        for name, first in draws[0].items():
            if all(torch.equal(first, other[name]) for other in draws[1:]):
                shared[name] = first
            else:
                stacked[name] = torch.stack([each[name] for each in draws])
        return self.run.drawn_batches(shared, stacked)
