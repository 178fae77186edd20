"""Checks how someone else's model is fed and read. A wrong feed or order of classes would pass for a bad model."""

import contextlib
import math
import shlex
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from raydebias.errors import InputError
from raydebias.evaluating.probes import FEWEST_IMAGES
from raydebias.examine.examiner import SAMPLE
from raydebias.images.decoding.pixels import pixels_or_black
from raydebias.images.table import Images, numbered
from raydebias.maths.calibration import temperature
from raydebias.maths.linear import in_turn
from raydebias.serving.runnable import RARE_SCALE, SCALES, Runnable
from raydebias.wording.evaluation import Misfit

# Every feed gets the first images, and those that are not surely worse get the rest.
FIRST = 48
MOST = 288
SURE = 2.5  # Standard errors.
LEAST_LEAD = 0.01  # In the probability that the true class gets.
ALIKE = 0.97  # Feeds whose answers agree this often give the same figures.
# Another order must be right on this much more of the images, and on more than under any of so many shuffled labels.
ORDER_LEAD = 0.15
SHUFFLES = 200


class Checked(NamedTuple):
    model: Runnable
    misfits: list[Misfit]


class _Reading(NamedTuple):
    """What one feed gives on the sample, with its classes in the best order."""

    answers: np.ndarray
    labels: np.ndarray
    right: np.ndarray
    credit: np.ndarray  # The calibrated probability of each image's class.
    order: Misfit | None

    def accuracy(self, first: int | None = None) -> float:
        return float(_weights(self.labels[:first]) @ self.right[:first])

    @property
    def is_constant(self) -> bool:
        return len(set(self.answers)) == 1


def _weights(labels: np.ndarray) -> np.ndarray:
    """Every class counts the same, or a feed that always gives the commonest would win."""
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.sum()


def sample_for_checks(images: Images, scored: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rows of known classes, and if possible like the training images: there not even a shortcut makes a model fail."""
    others = (labels >= 0) & ~scored & (images.splits != "test")
    rows = np.flatnonzero(others if others.sum() >= FEWEST_IMAGES else others | scored)
    return rows[sample_of(labels[rows], MOST)]


def sample_of(labels: np.ndarray, count: int = SAMPLE) -> np.ndarray:
    """Rows from each class in turn."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    return shuffled[in_turn(labels[shuffled].tolist())[:count]]


def check_feed(model: Runnable, images: Images, scored: np.ndarray) -> Checked:
    """With the feed that is surely best, unless the model or the user has stated one."""
    labels = numbered([item.label for item in images.items], model.classes)
    readings = _compare(model, images, sample_for_checks(images, scored, labels), labels)
    best = _best(readings)
    own = readings.get(model.scale)
    if model.told_scale or model.knows_scale:
        misfits = [own.order] if own and own.order else []
        if own and _is_worse(own, readings[best]) and readings[best].accuracy(len(own.right)) > own.accuracy():
            misfits = [_other_values(best, readings, own)]
        return Checked(model, misfits)
    chosen = _settle(model, images, np.flatnonzero(scored)[sample_of(labels[scored])], readings)
    order = readings[chosen].order
    misfits = [order] if order else []
    if chosen != model.scale:
        misfits.append(_other_values(chosen, readings, own)._replace(mended=True))
    return Checked(model.scaled(chosen), misfits)


def _other_values(scale: str, readings: dict[str, _Reading], own: _Reading | None) -> Misfit:
    """With both figures from the same images. A feed that broke the model has none right."""
    then = readings[scale].accuracy(len(own.right) if own else None)
    return Misfit("other values", f"--scale {scale}", then, own.accuracy() if own else 0)


def _compare(model: Runnable, images: Images, rows: np.ndarray, labels: np.ndarray) -> dict[str, _Reading]:
    """A feed that is soon surely worse keeps its reading of the first images."""
    names = [model.scale] if model.knows_scale else list(dict.fromkeys([model.scale, *SCALES]))
    logits: dict[str, list[Tensor]] = {name: [] for name in names}
    readings: dict[str, _Reading] = {}
    truth = labels[:0]
    for part in filter(len, (np.sort(rows[:FIRST]), np.sort(rows[FIRST:]))):
        pixels = torch.from_numpy(pixels_or_black(images.of_rows(part), model.framing))
        truth = np.concatenate([truth, labels[part]])
        for name in names:
            with contextlib.suppress(InputError):  # Values that it was never meant for may break it.
                logits[name].append(model.scaled(name)(pixels).logits)
                readings[name] = _read(torch.cat(logits[name]), truth, model.classes)
        if not readings:
            model(pixels)  # It fails on every feed, and this says why.
        names = _contenders(readings)
        if len(names) == 1 and readings[names[0]].accuracy() > 1 - ORDER_LEAD:
            break
    return readings


def _settle(model: Runnable, images: Images, rows: np.ndarray, readings: dict[str, _Reading]) -> str:
    """Among feeds that the labels cannot tell apart, any will do if they give the scored `rows` the same answers."""
    rivals = _contenders(readings)
    best = rivals[0]
    if rivals == [model.scale]:
        return best
    pixels = torch.from_numpy(pixels_or_black(images.of_rows(rows), model.framing))
    answers = {name: model.scaled(name)(pixels).logits.argmax(dim=1) for name in {*rivals, model.scale} & set(readings)}
    alike = [name for name, each in answers.items() if (each == answers[best]).double().mean() >= ALIKE]
    if set(rivals) <= set(alike):
        return model.scale if model.scale in alike else best
    figures = ", ".join(f"{readings[name].accuracy():.0%} with --scale {name}" for name in rivals)
    order = readings[best].order
    raise InputError(
        f"The answers of {model.name} depend on the values that it is fed, and these images do not show which it "
        f"takes. Of {len(readings[best].answers):,}, it gets {figures}. Add the --scale that it was trained with."
        + (f" Its classes seem to be in another order, too: {order.option}" if order else "")
    )


def _best(readings: dict[str, _Reading]) -> str:
    """Of those that were read on the most images. Few models take the rare feed, so a tie goes against it."""

    def rank(name: str) -> tuple[float, ...]:
        reading = readings[name]
        return (
            len(reading.answers),
            not reading.is_constant,
            reading.accuracy(),
            name != RARE_SCALE,
            reading.credit.mean(),
        )

    return max(readings, key=rank)


def _contenders(readings: dict[str, _Reading]) -> list[str]:
    """The best, and the others that tell images apart at all and are not surely worse."""
    best = _best(readings)
    others = [name for name in readings if name not in (best, RARE_SCALE) and not readings[name].is_constant]
    if len(set(readings[best].labels)) == 1:  # The labels then show nothing.
        return [name for name in readings if name != RARE_SCALE] or [best]
    return [best, *(name for name in others if not _is_worse(readings[name], readings[best]))]


def _is_worse(reading: _Reading, best: _Reading) -> bool:
    weights = _weights(reading.labels)
    leads = best.credit[: len(weights)] - reading.credit
    lead = weights @ leads
    error = np.linalg.norm(weights * (leads - lead))
    return len(set(reading.labels)) > 1 and bool(lead > max(LEAST_LEAD, SURE * error))


def _read(logits: Tensor, labels: np.ndarray, classes: list[str]) -> _Reading:
    answers = logits.argmax(dim=1).numpy()
    order, misfit = better_order(classes, answers, labels)
    truth = torch.from_numpy(order.argsort()[labels])
    # A probability of 0 has no finite logit, and feeds give logits of very different sizes.
    logits = logits.clamp(min=float(logits[logits.isfinite()].min()) - 1)
    logits = (logits - logits.mean(dim=1, keepdim=True)) / logits.std(dim=1).mean().clamp(min=1e-9)
    probabilities = (logits / temperature(logits, truth, torch.from_numpy(_weights(labels)))).softmax(dim=1)
    credit = probabilities.gather(1, truth[:, None])[:, 0].numpy()
    return _Reading(answers, labels, order[answers] == labels, credit, misfit)


def better_order(classes: list[str], answers: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, Misfit | None]:
    """The class that each output stands for, and the sign of it where that is clearly not the given order."""
    given = np.arange(len(classes))
    now = np.mean(answers == labels)
    order = _fitted_order(answers, labels, len(classes))
    then = np.mean(order[answers] == labels)
    changed = np.mean((order[answers] == labels) != (answers == labels))
    if then - now <= max(ORDER_LEAD, SURE * math.sqrt(changed / len(labels))):
        return given, None
    # With few images of each class, some order fits by chance.
    rng = np.random.default_rng(0)
    for _ in range(SHUFFLES):
        shuffled = rng.permutation(labels)
        if np.mean(_fitted_order(answers, shuffled, len(classes))[answers] == shuffled) >= then:
            return given, None
    names = shlex.quote(",".join(classes[at] for at in order))
    return order, Misfit("its classes in another order", f"--classes {names}", float(then), float(now))


def _fitted_order(answers: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Only the classes that occur can move, and a tie keeps the given order."""
    present, (rows, columns) = np.unique([answers, labels], return_inverse=True)
    counts = np.eye(len(present)) / 2
    np.add.at(counts, (rows, columns), 1)
    order = np.arange(classes)
    order[present] = present[linear_sum_assignment(counts, maximize=True)[1]]
    return order
