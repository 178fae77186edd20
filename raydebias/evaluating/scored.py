"""Chooses the images that `evaluate` scores, and leaves out those that the model saw before."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from raydebias.config.document import GENERATED
from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.copies import near_sets
from raydebias.images.decoding.pixels import decoded, facts_of, keyed, signature_store
from raydebias.images.decoding.store import KEY_TYPE
from raydebias.images.preparing import prepare
from raydebias.images.readers.choose import list_data
from raydebias.images.seen import UNSEEN, VALIDATED, Seen, id_digest, load_seen, load_signatures
from raydebias.images.splits import inseparable
from raydebias.images.table import Images, Item, numbered
from raydebias.models.saved import SavedModel, output_folder
from raydebias.serving.runnable import model_framing
from raydebias.store.folder import Folder

_STATEMENTS = {
    "test": "The test split is scored.",
    "val": "There is no test split to score, so the validation split is scored.",
    None: "All images are scored.",
}
_AWAY_FROM_HOME = (
    "The model is not in its output folder, so a resized or edited copy of a training image is left out "
    "only where the original is among these images too."
)


class Scored(NamedTuple):
    mask: np.ndarray  # Over the data's table.
    statement: str
    notes: tuple[str, ...] = ()
    left_out: int | None = None  # Images that the model saw before. None where that was not checked.
    unanswered: int = 0  # Images of the split that have no prediction.
    flatters: bool = False  # They validated the model.


def list_labelled(spec: DataSpec) -> Images:
    """All the data's images. Those that are not scored still show which cues tell the class."""
    if spec.source in GENERATED:
        data = prepare(spec)
        return data.test + data.images.of_split("train")
    images = list_data(spec, to_train=False)
    if not images.items:
        raise InputError(f"{spec.source} lists no images.")
    return images


def choose_scored(model: SavedModel | None, images: Images, spec: DataSpec) -> Scored:
    """Only a saved model knows which images it has seen."""
    splits = _splits(images.items)
    first = Scored(_in_split(images, splits[0]), _STATEMENTS[splits[0]])
    if spec.source in GENERATED:
        return first
    if spec.overlap == "keep":
        note = "Under data.overlap=keep, any images that the model trained on are scored too, and flatter it."
        return first._replace(notes=(note,))
    seen = load_seen(Folder(model.location)) if model and model.location else None
    if model and seen:
        return _unseen(model, seen, images, splits, spec)
    note = "This model has no record of its training images. If it trained on any of these, the scores are too high."
    return first._replace(notes=(note,))


def choose_predicted(images: Images, predicted: Collection[int]) -> Scored:
    """From the first split that has any predictions."""
    has_one = np.isin(np.arange(len(images.items)), list(predicted))
    split = _splits([images.items[row] for row in predicted])[0]
    in_split = _in_split(images, split)
    statement = _STATEMENTS[split] if split == "test" else "The images that have a prediction are scored."
    if split == "val":
        statement = "No test image has a prediction, so the validation split is scored."
    notes = ["If the model trained on any of these images, the scores are too high."]
    lacking = np.flatnonzero(in_split & ~has_one)
    if len(lacking):
        notes.append(
            f"{len(lacking):,} of {in_split.sum():,} images have no prediction, such as "
            f"{images.items[lacking[0]].name}, and are left out. The figures say nothing of those."
        )
    return Scored(in_split & has_one, statement, tuple(notes), unanswered=len(lacking))


def _splits(items: list[Item]) -> list[str | None]:
    """In the order in which they are tried. None is all images."""
    present = {item.split for item in items}
    return [name for name in ("test", "val", None) if name is None or name in present]


def _unseen(model: SavedModel, seen: Seen, images: Images, splits: list[str | None], spec: DataSpec) -> Scored:
    """From the first split that has any. Images that only validated the model are the last resort."""
    # On all splits at once, since it is the training rows that say which ids the model saw.
    uses, notes = find_overlap(model, seen, images, spec)
    for split in splits:
        in_split = _in_split(images, split)
        if (uses[in_split] == UNSEEN).any():
            statement = _STATEMENTS[split] if split else "The images that the model has not seen are scored."
            return _keeping(in_split, uses == UNSEEN, statement, notes)
    if (uses == VALIDATED).any():
        statement = "The model has seen all these images. Those that only validated it are scored, which flatters it."
        return _keeping(_in_split(images, None), uses == VALIDATED, statement, notes)._replace(flatters=True)
    raise InputError(
        f"The model trained on all {len(uses):,} images of {spec.source}, on copies of them, or on their ids, "
        "so none is left to score. Give it other images. To score these though it flatters the model: "
        "--set data.overlap=keep"
    )


def _keeping(in_split: np.ndarray, kept: np.ndarray, statement: str, notes: tuple[str, ...]) -> Scored:
    left_out = int((in_split & ~kept).sum())
    if left_out:
        statement += (
            f" Left out: {left_out:,} of {in_split.sum():,} images, since they, their copies or their ids "
            "were among the model's training and validation images."
        )
    return Scored(in_split & kept, statement, notes, left_out)


def _in_split(images: Images, split: str | None) -> np.ndarray:
    return images.splits == split if split else np.ones(len(images), bool)


class Overlap(NamedTuple):
    uses: np.ndarray  # For each image, the most use that the model made of it, its copies or its id.
    notes: tuple[str, ...]


def find_overlap(model: SavedModel, seen: Seen, images: Images, spec: DataSpec) -> Overlap:
    """The record's rows and then the table's are joined into sets."""
    images = keyed(images)
    keys = np.array(images.keys, KEY_TYPE)
    held_out = np.isin(keys, seen.held_out)
    new = ~held_out & ~np.isin(keys, seen.keys)
    recorded = len(seen.keys)
    pixels = np.concatenate([seen.pixels, np.zeros_like(keys)])
    near = np.zeros(len(pixels), int)
    notes: tuple[str, ...] = ()
    if new.any():
        stored = load_signatures(output_folder(Folder(model.location)), seen)
        wanted = ~held_out if stored is None else new
        framing = model_framing(model, spec.page)._replace(size=model.side)
        read = decoded(images.where(wanted), framing)
        rows = recorded + np.flatnonzero(wanted & np.isin(keys, read.keys))
        if read:
            pixels[rows] = facts_of(read)["pixels"]
        if read and spec.copies == "near":
            signatures = signature_store(framing).get(read.keys)
            if stored is not None:
                rows = np.concatenate([np.arange(recorded), rows])
                signatures = np.concatenate([stored, signatures])
            # Plus one, since a class that the model lacks is -1, and a set numbered 0 would join nothing.
            listed_labels = numbered([item.label for item in images.items], model.classes)
            labels = np.concatenate([seen.labels, listed_labels]) + 1
            sets, notes = near_sets(signatures, labels[rows], asking=rows >= recorded)
            near[rows] = sets + 1
            if stored is None:
                notes += (_AWAY_FROM_HOME,)
    ids = [""] * recorded + [item.group for item in images.items]
    units = inseparable([*seen.keys.tolist(), *keys.tolist()], pixels.tolist(), near.tolist(), ids)
    uses = np.full(len(units), UNSEEN)
    np.maximum.at(uses, units[:recorded], seen.uses)
    np.maximum.at(uses, units[recorded:], _uses_of_ids(seen, images))
    return Overlap(np.where(held_out, UNSEEN, uses[units[recorded:]]), notes)


def _uses_of_ids(seen: Seen, images: Images) -> list[int]:
    """For each image, the most use that the model made of any of its ids."""
    # Sorted, so that the greater use comes last.
    by_id = dict(sorted(zip(seen.ids.tolist(), seen.uses[seen.id_rows].tolist(), strict=True)))
    salt = str(seen.fingerprint)
    uses = ([by_id.get(id_digest(key, salt), UNSEEN) for key in item.possible_ids if by_id] for item in images.items)
    return [max(each, default=UNSEEN) for each in uses]
