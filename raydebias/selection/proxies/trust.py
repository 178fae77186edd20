"""Which ridge probes to trust, and whether they show a shortcut. docs/selection.md says what set the bounds."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from raydebias.maths.linear import judging_weights
from raydebias.selection.objectives import side_weights
from raydebias.store.findings import CANNOT_TELL, FOUND, NONE, Reason, Shortcut
from raydebias.training.bank import Bank

# The share of a probe's errors on which some head must prefer the label. Difficult images give a half.
LEARNABLE = 0.7
# Gains, in standard errors.
CONFIRMING = 2  # It confirms what the first layer shows.
DOUBTFUL = 3  # It raises a doubt.
DECISIVE = 4  # It stands alone.
# On large data, a gain of a few points passes any test, and a head can buy it by leaning on the shortcut more.
LEAST_GAIN = 0.1
# The share of a probe's errors that an earlier, more accurate one may get right. Past it, they are no conflicts.
OUTDONE = 0.6
# A probe this accurate, and this sure of this many errors, follows a cue that those images contradict.
ACCURATE = 0.9
SURE = 0.6
FEWEST_ERRORS = 10
# With fewer images, a shortcut that 5% contradict would leave too few conflicts to see.
FEWEST_IMAGES = 200


@dataclass(frozen=True)
class Assessment:
    """Of one probe, out of fold. Accuracies are class-balanced."""

    accuracy: float
    errors: int
    learnable: float
    gain: float  # On its errors, of the head that does best on both sides, over the best ERM head.
    z: float  # That gain in standard errors, or 0 where it costs more on the rest.
    sureness: float = 0  # Its median margin on its errors, over that on the rest.
    outdone: bool = False  # An earlier layer does better, so this one may hold the true cue.

    @property
    def trusted(self) -> bool:
        above_chance = (self.learnable - 0.5) * 2 * math.sqrt(self.errors)  # In standard errors.
        return self.learnable > LEARNABLE and above_chance > CONFIRMING and not self.outdone

    @property
    def contradicted(self) -> bool:
        """Difficult images lie near a probe's boundary, and conflicts as far from it as any others."""
        return self.trusted and self.accuracy >= ACCURATE and self.errors >= FEWEST_ERRORS and self.sureness >= SURE


@dataclass(frozen=True)
class Guesses:
    """Out of fold, with a row for each probe."""

    classes: Tensor
    margins: Tensor  # The label's score less the best other class's.
    depths: Tensor  # Each probe's view, counted from the pixels.


def assess(bank: Bank, guesses: Guesses, labels: Tensor, kept: Tensor, classes: int) -> list[Assessment]:
    errors = (guesses.classes != labels) & kept
    weights = judging_weights(labels, kept, classes).double()
    accuracies = 1 - errors.double() @ weights
    correct, preferred = _answers(bank, guesses.classes, labels, errors)
    plain = correct[[head for head, candidate in enumerate(bank.candidates) if candidate.probe is None]]
    erm = plain[(plain @ weights).argmax()]
    error_weights, rest_weights = side_weights(errors, labels, kept, classes)
    assessed = []
    for probe, (on_errors, on_rest) in enumerate(zip(error_weights, rest_weights, strict=True)):
        count = int(errors[probe].sum())
        # A head that merely says the opposite of the probe would be right on all its errors.
        sound = correct @ on_rest >= LEARNABLE * (erm @ on_rest)
        changes = correct[sound] - erm
        net, head = (changes @ (on_errors + on_rest)).max(dim=0)
        gains = changes[head] * on_errors
        z = float(gains.sum() / gains.norm().clamp(min=1e-12)) if net > 0 else 0.0
        better = (guesses.depths < guesses.depths[probe]) & (accuracies > accuracies[probe])
        assessed.append(
            Assessment(
                accuracy=float(accuracies[probe]),
                errors=count,
                learnable=int(preferred[sound, probe].max()) / max(count, 1),
                gain=float(gains.sum()),
                z=z,
                sureness=sureness(guesses.margins[probe, kept]),
                outdone=is_outdone(errors[probe], errors[better]),
            )
        )
    return assessed


def _answers(bank: Bank, guesses: Tensor, labels: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """For each head: which images it gets right, and on how many of each probe's errors it prefers the label."""
    correct = []
    preferred = []
    for logits in bank.each_held_out():
        correct.append(logits.argmax(dim=1) == labels)
        prefers_label = logits.gather(1, labels[:, None]) > logits.gather(1, guesses.T)
        preferred.append((prefers_label.T & errors).sum(dim=1))
    return torch.stack(correct).double(), torch.stack(preferred)


def sureness(margins: Tensor) -> float:
    wrong = margins[margins < 0]
    right = margins[margins > 0]
    if not len(wrong) or not len(right):
        return 0.0
    return float(-wrong.median() / right.median())


def is_outdone(errors: Tensor, others: Tensor) -> bool:
    """Whether one of `others`, which has a row of errors for each probe, gets most of these errors right."""
    mended = (errors & ~others).sum(dim=1)
    return bool((mended > OUTDONE * errors.sum()).any())


def best_probe(assessed: list[Assessment]) -> int:
    """The trusted one with the clearest gain. Where no head gains, the most accurate one shows users most."""

    def rank(probe: int) -> tuple[bool, bool, float, float]:
        each = assessed[probe]
        tie_break = each.learnable if each.z > 0 else each.accuracy
        return not each.outdone, each.trusted, each.z, tie_break

    return max(range(len(assessed)), key=rank)


def nearest_to_shortcut(assessed: list[Assessment], otherwise: int) -> int:
    """The most accurate probe with a confirmed gain. On large data, z mostly measures how many errors a probe makes."""
    confirmed = [probe for probe, each in enumerate(assessed) if each.trusted and each.z >= CONFIRMING]
    return max(confirmed, key=lambda probe: assessed[probe].accuracy, default=otherwise)


def scoring_probes(assessed: list[Assessment], best: int, large: bool) -> list[int]:
    """Weak probes' errors favour ERM. They steady the score of small data, and large data does without them."""
    trusted = [probe for probe, each in enumerate(assessed) if each.trusted]
    if large or not trusted:
        return [best]
    return trusted


def tells_class(accuracy: float, labels: Tensor, classes: int) -> bool:
    """Whether a class-balanced accuracy lies nearer to 1 than to chance."""
    weights = judging_weights(labels, labels >= 0, classes)
    chance = float(torch.bincount(labels, weights).max())
    return accuracy > (1 + chance) / 2


def judge(
    shallow: bool, assessed: list[Assessment], images: int, large: bool = False, subjects: bool = False
) -> Shortcut:
    """`shallow` says that the first layer's colours and textures tell the class.

    Where the pictures are `subjects` alone, those may well be the real cue, and so confirm nothing.
    """
    confirms = shallow and not subjects
    trusted = [each for each in assessed if each.trusted]
    gaining = [each for each in trusted if each.gain >= LEAST_GAIN or not large]
    needed = CONFIRMING if confirms else DECISIVE
    if any(each.z >= needed for each in gaining):
        return FOUND
    if confirms and any(each.contradicted for each in assessed):
        return FOUND
    if shallow or any(each.z >= DOUBTFUL for each in trusted) or images < FEWEST_IMAGES:
        return CANNOT_TELL
    return NONE


def reason_for(shortcut: Shortcut, best: Assessment) -> Reason:
    if shortcut == FOUND:
        return "clear gain" if round(100 * best.gain) > 0 else "sure errors"
    if shortcut == NONE:
        return "no gain"
    return "small gain" if best.trusted else "too few conflicts"
