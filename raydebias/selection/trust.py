"""Which proxies to trust, and whether they show a shortcut. docs/selection.md says what set the bounds."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from raydebias.maths.linear import judging_weights
from raydebias.selection.objectives import side_weights
from raydebias.selection.pick import CANNOT_TELL, FOUND, NONE
from raydebias.store.manifest import Shortcut
from raydebias.training.heads import Bank

# The share of a proxy's errors on which some head must prefer the label. Difficult images give a half.
LEARNABLE = 0.7
# In standard errors: a gain that confirms what the first layer shows; one that raises a doubt; one that stands alone.
CONFIRMING, DOUBTFUL, DECISIVE = 2, 3, 4
# With fewer images, a shortcut that 5% contradict would leave too few conflicts to see.
FEWEST_IMAGES = 200


@dataclass(frozen=True)
class Assessment:
    """Of one proxy, out of fold. Accuracies are class-balanced."""

    accuracy: float
    errors: int
    learnable: float
    gain: float  # On its errors, of the head that does best on both sides, over the best ERM head.
    z: float  # That gain in standard errors, or 0 where it costs more on the rest.

    @property
    def trusted(self) -> bool:
        return self.learnable > LEARNABLE and (self.learnable - 0.5) * 2 * math.sqrt(self.errors) > CONFIRMING


def assess(bank: Bank, guesses: Tensor, labels: Tensor, kept: Tensor, classes: int) -> list[Assessment]:
    """`guesses` has a row for each proxy."""
    errors, weights = (guesses != labels) & kept, judging_weights(labels, kept, classes).double()
    preferred, right = [], []
    for logits in bank.each_held_out():
        preferred.append(((logits.gather(1, labels[:, None]) > logits.gather(1, guesses.T)).T & errors).sum(dim=1))
        right.append(logits.argmax(dim=1) == labels)
    correct = torch.stack(right).double()
    plain = correct[[head for head, candidate in enumerate(bank.candidates) if candidate.proxy is None]]
    erm = plain[(plain @ weights).argmax()]
    found = []
    for proxy, (on_errors, on_rest) in enumerate(zip(*side_weights(errors, labels, kept, classes), strict=True)):
        # A head that merely says the opposite of the proxy would be right on all its errors.
        sound = correct @ on_rest >= LEARNABLE * (erm @ on_rest)
        learnable = int(torch.stack(preferred)[sound, proxy].max()) / max(int(errors[proxy].sum()), 1)
        changes = correct[sound] - erm
        net, head = (changes @ (on_errors + on_rest)).max(dim=0)
        gains = changes[head] * on_errors
        z = float(gains.sum() / gains.norm().clamp(min=1e-12)) if net > 0 else 0.0
        accuracy = 1 - float(errors[proxy].double() @ weights)
        found.append(Assessment(accuracy, int(errors[proxy].sum()), learnable, float(gains.sum()), z))
    return found


def nearest_to_shortcut(found: list[Assessment], otherwise: int) -> int:
    """The most accurate proxy with a confirmed gain. On large data, z mostly measures how many errors a proxy makes."""
    confirmed = (at for at, each in enumerate(found) if each.trusted and each.z >= CONFIRMING)
    return max(confirmed, key=lambda at: found[at].accuracy, default=otherwise)


def tells_class(accuracy: float, labels: Tensor, classes: int) -> bool:
    """Whether a class-balanced accuracy lies nearer to 1 than to chance."""
    chance = float(torch.bincount(labels, judging_weights(labels, labels >= 0, classes)).max())
    return accuracy > (1 + chance) / 2


def judge(shallow: bool, best: Assessment, images: int) -> tuple[Shortcut, bool]:
    """Whether there is a shortcut, and whether to select against one.

    `shallow` says that the first layer's colours and textures tell the class.
    """
    z = best.z * best.trusted
    if z >= (CONFIRMING if shallow else DECISIVE):
        return FOUND, True
    if shallow or z >= DOUBTFUL:
        return CANNOT_TELL, best.trusted
    return CANNOT_TELL if images < FEWEST_IMAGES else NONE, False
