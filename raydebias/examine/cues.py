"""How well plain cues alone tell the class, out of fold."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from scipy.stats import ks_2samp
from sklearn.tree import DecisionTreeClassifier

from raydebias.examine.folds import assign_folds, without_tiny_classes
from raydebias.examine.measures import Column, cue_columns
from raydebias.images.table import Images
from raydebias.maths import linear
from raydebias.store.findings import Cue, Difference

# A cue is named where it goes this far from chance to 1: over all classes, or in telling one class from the rest.
ALL_CLASSES = 1 / 3
ONE_CLASS = 0.6
KOLMOGOROV_AT_1_PERCENT = 1.63
FOLDS = 5
# The cues are judged on a sample. Many classes need a larger one.
USUAL_IMAGES = 4000
IMAGES_FOR_A_CLASS = 50
MOST_IMAGES = 20_000
SHOWN = 8
OF_SUBJECT = ("whole picture", "centre", "sharpness")  # How those measures' names end.
# For each of a cue's dimensions, what less of it and more of it are called.
COMPARATIVES = {
    "brightness": [("darker", "brighter")],
    "colour": [("greener", "redder"), ("bluer", "yellower")],
    "saturation": [("greyer", "more vivid")],
    "sharpness": [("smoother", "sharper")],
    "size": [("smaller", "larger"), ("taller", "wider")],
}


def find_cues(images: Images) -> list[Cue]:
    """The strongest first."""
    rows = sample_for_cues(images.labels, len(images.classes))
    sample = images.of_rows(rows)
    folds = assign_folds(torch.from_numpy(sample.labels), sample.units, FOLDS, seed=0).numpy()
    return judge_cues(cue_columns(sample), sample.labels, folds, images.classes, rows)


def judge_cues(
    columns: list[Column],
    labels: np.ndarray,
    folds: np.ndarray,
    classes: list[str],
    rows: np.ndarray,
    caution: float = 1,
) -> list[Cue]:
    """The strongest first. `rows` numbers the images, and `caution` scales the allowance for sampling error."""
    varying = [column for column in columns if (column.values != column.values[0]).any()]
    cues = [_judge(column, labels, folds, classes, rows, caution) for column in varying]
    return sorted(cues, key=lambda cue: -cue.accuracy)


def sample_for_cues(labels: np.ndarray, classes: int) -> np.ndarray:
    """Rows at random, without those of tiny classes where two others remain."""
    size = min(max(USUAL_IMAGES, IMAGES_FOR_A_CLASS * classes), MOST_IMAGES)
    rows = np.sort(np.random.default_rng(0).permutation(len(labels))[:size])
    return without_tiny_classes(rows, labels)


def cue_scores(values: np.ndarray, labels: np.ndarray, folds: np.ndarray, teaches: np.ndarray) -> np.ndarray:
    """Each image's score for each class, from one cue of the images of other folds that `teaches` marks."""
    count = int(labels.max()) + 1
    scores = np.zeros((len(labels), count))
    for fold in np.unique(folds):
        inside = folds == fold
        others = teaches & ~inside
        scores[inside] = _fit(values[others], labels[others], count)(values[inside])
    return scores


def _judge(
    column: Column, labels: np.ndarray, folds: np.ndarray, classes: list[str], rows: np.ndarray, caution: float
) -> Cue:
    present, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    names = [classes[label] for label in present]
    count = len(present)
    scores = cue_scores(column.values, labels, folds, labels >= 0)
    accuracy = float(np.mean(np.bincount(labels, scores.argmax(axis=1) == labels) / sizes))
    error = caution * math.sqrt((0.25 / sizes).sum()) / count
    apart = np.array([_distance(scores[:, label], labels == label) for label in range(count)])
    surely_apart = apart - caution * KOLMOGOROV_AT_1_PERCENT * np.sqrt(
        1 / sizes + 1 / (len(labels) - sizes).clip(min=1)
    )
    label = int(surely_apart.argmax())

    tells: Literal["one class", "all classes"]
    if accuracy - 2 * error > 1 / count + ALL_CLASSES * (1 - 1 / count):
        tells = "all classes"
    elif surely_apart[label] > ONE_CLASS:
        tells = "one class"
    else:
        return Cue(name=column.name, accuracy=accuracy)
    difference = _difference(column, labels, label, names)
    shown = names.index(difference.label) if difference else label
    return Cue(
        name=column.name,
        accuracy=accuracy,
        tells=tells,
        label=names[label],
        label_accuracy=(1 + apart[label]) / 2,
        difference=difference,
        examples=_typical(rows[labels == shown], scores[labels == shown, shown]),
        contrasts=_typical(rows[labels != shown], -scores[labels != shown, shown]),
        of_subject=column.name.endswith(OF_SUBJECT),
        innocent=_innocent(column, labels, count),
    )


def _typical(rows: np.ndarray, scores: np.ndarray) -> list[int]:
    """Spread over the half with the higher scores, since the highest alone would overstate the cue."""
    upper_half = rows[np.argsort(-scores, kind="stable")][: (len(rows) + 1) // 2]
    return upper_half[:: max(len(upper_half) // SHOWN, 1)][:SHOWN].tolist()


def _fit(values: np.ndarray, labels: np.ndarray, classes: int) -> Callable[[np.ndarray], np.ndarray]:
    """A class-balanced classifier that suits the cue: a table of counts, a small tree, or ridge."""
    weights = 1 / np.bincount(labels)[labels]
    if values.ndim == 1:
        seen, numbers = np.unique(values, return_inverse=True)
        table = np.full((len(seen) + 1, classes), 1e-9)  # The last row is for values that it has not seen.
        np.add.at(table, (numbers, labels), weights)
        shares = table / table.sum(axis=1, keepdims=True)
        return lambda new: shares[np.where(np.isin(new, seen), np.searchsorted(seen, new), -1)]
    if values.shape[1] <= 2:
        tree = DecisionTreeClassifier(max_leaf_nodes=2 * classes + 2, min_samples_leaf=3, random_state=0)
        tree.fit(values, labels, weights)
        return lambda new: tree.predict_proba(new) @ np.eye(classes)[tree.classes_]
    balanced = torch.from_numpy(weights / weights.sum()).float()
    (coefficients,) = linear.ridge(torch.from_numpy(values), torch.from_numpy(labels), balanced, classes, [0.3])
    return lambda new: linear.apply(torch.from_numpy(new), coefficients).numpy()


def _distance(scores: np.ndarray, own: np.ndarray) -> float:
    """How far a class's scores lie above the others': twice the balanced accuracy of the best cut, less 1."""
    if own.all():
        return 0.0
    return float(ks_2samp(scores[own], scores[~own], alternative="less", method="asymp").statistic)


def _innocent(column: Column, labels: np.ndarray, classes: int) -> Literal["another name", "running number"] | None:
    values = column.values
    if not column.given:
        return None
    if values.ndim == 2:
        return "running number" if len(np.unique(values.round())) == len(values) else None
    pairs = set(zip(values, labels, strict=True))
    return "another name" if len(set(values)) == len(pairs) == classes else None


def _difference(column: Column, labels: np.ndarray, label: int, names: list[str]) -> Difference | None:
    """`label` is the class that the cue tells best."""
    values = column.values
    if values.ndim == 1:
        return _telling_value(values, labels, names)
    comparatives = COMPARATIVES.get(column.name.split()[0])
    if comparatives:
        gaps = np.median(values[labels == label], axis=0) - np.median(values[labels != label], axis=0)
        gaps = gaps / values.std(axis=0).clip(min=1e-9)
        dimension = int(np.abs(gaps).argmax())
        less, more = comparatives[dimension]
        return Difference(kind="direction", label=names[label], value=more if gaps[dimension] > 0 else less)
    return None


def _telling_value(values: np.ndarray, labels: np.ndarray, names: list[str]) -> Difference:
    seen, numbers = np.unique(values, return_inverse=True)
    table = np.zeros((len(names), len(seen)))
    np.add.at(table, (labels, numbers), 1)
    shares = table / table.sum(axis=1, keepdims=True)
    others = (shares.sum(axis=0) - shares) / (len(names) - 1)
    leads = shares - others
    leads[:, seen == ""] -= 1  # A value that is there says more than one that is missing.
    label, value = np.unravel_index(leads.argmax(), leads.shape)
    return Difference(
        kind="value",
        label=names[label],
        value=str(seen[value]),
        share=shares[label, value],
        others_share=others[label, value],
    )
