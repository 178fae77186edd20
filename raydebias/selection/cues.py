"""How well plain cues alone predict the class, out of fold, and a sentence for each that does."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import torch
from sklearn.tree import DecisionTreeClassifier

from raydebias.data.dataset import POOLED, POOLED_SPLITS, Dataset
from raydebias.data.decoding import fact_store
from raydebias.data.listing import clean
from raydebias.data.measures import measures
from raydebias.data.readers.split_names import split_in
from raydebias.maths import linear

# A cue is named where it goes this far from chance to 1: over all classes, or in telling one class from the rest.
ALL_CLASSES, ONE_CLASS = 1 / 3, 0.6
MOST_IMAGES, FEWEST_IN_CLASS = 20_000, 5
WORDS = {
    "brightness": [("darker", "brighter")],
    "colour": [("greener", "redder"), ("bluer", "yellower")],
    "saturation": [("greyer", "more vivid")],
    "sharpness": [("smoother", "sharper")],
    "size": [("smaller", "larger"), ("taller", "wider")],
}


@dataclass(frozen=True)
class Cue:
    name: str
    accuracy: float  # Class-balanced.
    sentence: str | None  # Only for a cue that tells enough to be a shortcut.
    renames_class: bool = False  # It may be the label under another name, or a running number.
    one_class: bool = False  # It is named for telling one class from the rest.


def find_cues(dataset: Dataset, folds: np.ndarray) -> list[Cue]:
    """On the training and validation images, the strongest first."""
    labels = dataset.labels(POOLED).numpy()
    rows = np.sort(np.random.default_rng(0).permutation(len(labels))[:MOST_IMAGES])
    if len(common := rows[np.bincount(labels)[labels[rows]] >= FEWEST_IN_CLASS]) and len(set(labels[common])) > 1:
        rows = common
    columns = ((name, values[rows]) for name, values in _columns(dataset))
    varying = ((name, values) for name, values in columns if (values != values[0]).any())
    cues = [_judge(name, values, labels[rows], folds[rows], dataset.classes) for name, values in varying]
    return sorted(cues, key=lambda cue: -cue.accuracy)


def _columns(dataset: Dataset) -> Iterator[tuple[str, np.ndarray]]:
    """Each cue's values: numbers as (image, dimension), or one text for each image."""
    yield from measures(dataset, POOLED_SPLITS).items()
    if not (found := dataset.inventory):
        return
    facts = fact_store(dataset.framing).get(dataset.keys(POOLED))
    width, height = (np.log(facts[side].astype(float)) for side in ("width", "height"))
    yield "size and shape", np.stack([width + height, width - height], axis=1)
    yield "file format", facts["format"]
    yield "camera tag", facts["camera"]
    # A folder that is named after a class or a split is how the labels were given.
    layout = {name.casefold() for name in (*dataset.classes, "..")}
    paths = [PurePosixPath(name).parts[:-1] for split in POOLED_SPLITS for name in found["names"][split]]
    shared = sum(1 for _ in itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False)))
    folders = (
        [part for part in parts[shared:] if clean(part).casefold() not in layout and not split_in(part)]
        for parts in paths
    )
    yield "sub-folder", np.array(["/".join(parts) for parts in folders])
    for column, name in enumerate(found["extra_columns"]):
        texts = np.array([cells[column][:200] for split in POOLED_SPLITS for cells in found["extra"][split]])
        yield f"the column '{name}'", _ranked(texts)


def _ranked(texts: np.ndarray) -> np.ndarray:
    """Where most values are rare, as measurements, dates and ids are, their order is all that can tell."""
    values, numbers, counts = np.unique(texts, return_inverse=True, return_counts=True)
    if np.median(counts[numbers]) >= 5:
        return texts
    try:
        return np.nan_to_num(np.array([float(text or 0) for text in values], np.float32))[numbers, None]
    except ValueError:
        return numbers[:, None].astype(float)


def _judge(name: str, values: np.ndarray, labels: np.ndarray, folds: np.ndarray, classes: list[str]) -> Cue:
    present, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    count, scores = len(present), np.zeros((len(labels), len(present)))
    for fold in np.unique(folds):
        if (inside := folds == fold).all():
            break
        scores[inside] = _fit(values[~inside], labels[~inside], count)(values[inside])
    accuracy = float(np.mean(np.bincount(labels, scores.argmax(axis=1) == labels) / sizes))
    # The Kolmogorov-Smirnov distance between a class's scores and the others'. Twice a balanced accuracy, less 1.
    apart = np.array(
        [_distance(scores[labels == label, label], scores[labels != label, label]) for label in range(count)]
    )
    surely = apart - 1.63 * np.sqrt(1 / sizes + 1 / (len(labels) - sizes).clip(min=1))
    error = math.sqrt((0.25 / sizes).sum()) / count
    name_of, label = [classes[label] for label in present], int(surely.argmax())
    if overall := accuracy - 2 * error > 1 / count + ALL_CLASSES * (1 - 1 / count):
        claim = f"tells the class in {accuracy:.0%} of images"
    elif surely[label] > ONE_CLASS:
        claim = f"tells {_images_of(name_of[label])} from the others {(1 + apart[label]) / 2:.0%} of the time"
    else:
        return Cue(name, accuracy, None)
    one_each = values.ndim == 1 and len(set(values)) == len(set(zip(values, labels, strict=True))) == count
    renames = one_each and name.startswith(("the column", "sub-folder"))
    how = "it may be just another name for the class" if renames else _how(name, values, labels, label, name_of)
    if name.startswith("the column") and values.ndim == 2 and len(np.unique(values.round())) == len(values):
        renames, how = True, "it differs for every image, so it may only follow the order of the file"
    return Cue(
        name, accuracy, f"{name[0].upper()}{name[1:]} alone {claim}{': ' * bool(how)}{how}.", renames, not overall
    )


def _fit(values: np.ndarray, labels: np.ndarray, classes: int) -> Callable[[np.ndarray], np.ndarray]:
    """A class-balanced classifier that suits the cue: a table of counts, a small tree, or ridge."""
    weights = 1 / np.bincount(labels)[labels]
    if values.ndim == 1:
        seen, numbers = np.unique(values, return_inverse=True)
        table = np.bincount(numbers * classes + labels, weights, (len(seen) + 1) * classes).reshape(-1, classes) + 1e-9
        shares = table / table.sum(axis=1, keepdims=True)
        return lambda new: shares[np.where(np.isin(new, seen), np.searchsorted(seen, new), -1)]
    if values.shape[1] <= 2:
        tree = DecisionTreeClassifier(max_leaf_nodes=2 * classes + 2, min_samples_leaf=3, random_state=0)
        tree.fit(values, labels, weights)
        return lambda new: tree.predict_proba(new) @ np.eye(classes)[tree.classes_]
    balanced = torch.from_numpy(weights / weights.sum()).float()
    (coefficients,) = linear.ridge(torch.from_numpy(values), torch.from_numpy(labels), balanced, classes, [0.3])
    return lambda new: linear.apply(torch.from_numpy(new), coefficients).numpy()


def _distance(own: np.ndarray, others: np.ndarray) -> float:
    own, others = np.sort(own), np.sort(others)
    return float((np.searchsorted(others, own) / max(len(others), 1) - np.searchsorted(own, own) / len(own)).max())


def _how(name: str, values: np.ndarray, labels: np.ndarray, label: int, classes: list[str]) -> str:
    """What sets apart the class that the cue tells best."""
    if values.ndim == 1:
        seen, numbers = np.unique(values, return_inverse=True)
        shares = np.stack(
            [
                np.bincount(numbers[labels == each], minlength=len(seen)) / (labels == each).sum()
                for each in range(len(classes))
            ]
        )
        others = (shares.sum(axis=0) - shares) / (len(classes) - 1)
        # A value that is there says more than one that is missing.
        label, value = divmod(int((shares - others - (seen == "")).argmax()), len(seen))
        among = f"{shares[label, value]:.0%} of {_images_of(classes[label])}"
        return f"{among} have '{seen[value]}', against {others[label, value]:.0%} of the others"
    own, rest = (np.median(values[side], axis=0) for side in (labels == label, labels != label))
    if words := WORDS.get(name.split()[0]):
        gaps = (own - rest) / values.std(axis=0).clip(min=1e-9)
        axis = int(np.abs(gaps).argmax())
        return f"{_images_of(classes[label])} are {words[axis][int(gaps[axis] > 0)]}"
    if values.shape[1] > 2:
        strongest = max(range(len(classes)), key=lambda each: np.linalg.norm(np.median(values[labels == each], axis=0)))
        return f"look there in {_images_of(classes[strongest])}"
    return ""


def _images_of(name: str) -> str:
    return f"{name} images" if name.isalpha() else f"images of '{name}'"
