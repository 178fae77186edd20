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
# On large data, a gain of a few points passes any test, and a head can buy it by leaning on the shortcut more.
LEAST_GAIN = 0.1
# The share of a proxy's errors that an earlier, more accurate one may get right. Past it, they are no conflicts.
OUTDONE = 0.6
# A proxy this accurate, and this sure of this many errors, follows a cue that those images contradict.
ACCURATE, SURE, FEWEST_ERRORS = 0.9, 0.6, 10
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
    sureness: float = 0  # Its median margin on its errors, over that on the rest.
    outdone: bool = False  # An earlier layer does better, so this one may hold the true cue.

    @property
    def trusted(self) -> bool:
        learnt = self.learnable > LEARNABLE and (self.learnable - 0.5) * 2 * math.sqrt(self.errors) > CONFIRMING
        return learnt and not self.outdone

    @property
    def contradicted(self) -> bool:
        """Difficult images lie near a proxy's boundary, and conflicts as far from it as any others."""
        return self.trusted and self.accuracy >= ACCURATE and self.errors >= FEWEST_ERRORS and self.sureness >= SURE


@dataclass(frozen=True)
class Guesses:
    """Out of fold, with a row for each proxy."""

    classes: Tensor
    margins: Tensor  # The label's score less the best other class's.
    depths: Tensor  # Each proxy's view, counted from the pixels.


def assess(bank: Bank, proxies: Guesses, labels: Tensor, kept: Tensor, classes: int) -> list[Assessment]:
    guesses = proxies.classes
    errors, weights = (guesses != labels) & kept, judging_weights(labels, kept, classes).double()
    accuracies = 1 - errors.double() @ weights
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
        better = (proxies.depths < proxies.depths[proxy]) & (accuracies > accuracies[proxy])
        found.append(
            Assessment(
                accuracy=float(accuracies[proxy]),
                errors=int(errors[proxy].sum()),
                learnable=learnable,
                gain=float(gains.sum()),
                z=z,
                sureness=sureness(proxies.margins[proxy, kept]),
                outdone=is_outdone(errors[proxy], errors[better]),
            )
        )
    return found


def sureness(margins: Tensor) -> float:
    wrong, right = margins[margins < 0], margins[margins > 0]
    if not len(wrong) or not len(right):
        return 0.0
    return float(-wrong.median() / right.median())


def is_outdone(errors: Tensor, others: Tensor) -> bool:
    """Whether one of `others`, which has a row of errors for each proxy, gets most of these errors right."""
    mended = (errors & ~others).sum(dim=1)
    return bool((mended > OUTDONE * errors.sum()).any())


def best_proxy(found: list[Assessment]) -> int:
    """The trusted one with the clearest gain. Where no head gains, the most accurate one shows users most."""

    def rank(at: int) -> tuple[bool, bool, float, float]:
        each = found[at]
        return not each.outdone, each.trusted, each.z, each.learnable if each.z > 0 else each.accuracy

    return max(range(len(found)), key=rank)


def nearest_to_shortcut(found: list[Assessment], otherwise: int) -> int:
    """The most accurate proxy with a confirmed gain. On large data, z mostly measures how many errors a proxy makes."""
    confirmed = (at for at, each in enumerate(found) if each.trusted and each.z >= CONFIRMING)
    return max(confirmed, key=lambda at: found[at].accuracy, default=otherwise)


def tells_class(accuracy: float, labels: Tensor, classes: int) -> bool:
    """Whether a class-balanced accuracy lies nearer to 1 than to chance."""
    chance = float(torch.bincount(labels, judging_weights(labels, labels >= 0, classes)).max())
    return accuracy > (1 + chance) / 2


def judge(shallow: bool, found: list[Assessment], images: int, large: bool = False) -> Shortcut:
    """`shallow` says that the first layer's colours and textures tell the class."""
    trusted = [each for each in found if each.trusted]
    gaining = [each for each in trusted if each.gain >= LEAST_GAIN or not large]
    if any(each.z >= (CONFIRMING if shallow else DECISIVE) for each in gaining):
        return FOUND
    if shallow and any(each.contradicted for each in found):
        return FOUND
    if shallow or any(each.z >= DOUBTFUL for each in trusted) or images < FEWEST_IMAGES:
        return CANNOT_TELL
    return NONE
