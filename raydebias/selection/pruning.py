"""Asynchronous successive halving (ASHA) for one study.

Rungs are shares of the schedule, not epochs, because trials may differ in length.
"""

import bisect
import math

from raydebias.config.ranges import Tree

# With fewer scores at a rung, its median is mostly luck.
MIN_RIVALS = 3


def can_be_pruned(train: Tree) -> bool:
    """A run that averages its weights has them only at its end. Its earlier scores are another model's."""
    return not train.get("average")


class Rungs:
    def __init__(self, grace: float) -> None:
        shares = (grace * 2**level for level in range(8))
        self.scores: dict[float, list[float]] = {share: [] for share in shares if share < 1}

    def _reached(self, epoch: int, epochs: int) -> list[list[float]]:
        reached = []
        for share, scores in self.scores.items():
            rung_epoch = math.ceil(share * epochs - 1e-9)  # In floats, 0.28 of 25 epochs is just over 7.
            if rung_epoch == epoch:
                reached.append(scores)
        return reached

    def add(self, epoch: int, train: Tree, score: float) -> None:
        for scores in self._reached(epoch, train["epochs"]) if can_be_pruned(train) else ():
            bisect.insort(scores, score)

    def remove(self, epoch: int, train: Tree, score: float) -> None:
        for scores in self._reached(epoch, train["epochs"]) if can_be_pruned(train) else ():
            scores.remove(score)

    def should_stop(self, epoch: int, epochs: int, score: float) -> bool:
        """Whether an added score lies in the worse half of a rung that this epoch reaches."""
        if epoch >= epochs:
            return False
        rungs = [scores for scores in self._reached(epoch, epochs) if len(scores) > MIN_RIVALS]
        return any(score < scores[len(scores) // 2] for scores in rungs)
