"""Chooses the images that `evaluate` scores."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raydebias.config.document import GENERATED
from raydebias.config.sections import DataSpec
from raydebias.data import sources
from raydebias.data.listing import Item, Listing
from raydebias.data.readers.choose import list_data
from raydebias.data.seen import UNSEEN, VALIDATED, Seen, load_seen
from raydebias.errors import InputError
from raydebias.models.saved import SavedModel
from raydebias.serving.overlap import find_overlap
from raydebias.store.folder import Folder

_STATEMENTS = {
    "test": "The test split is scored.",
    "val": "There is no test split to score, so the validation split is scored.",
    None: "All images are scored.",
}


class Scored(NamedTuple):
    listing: Listing
    statement: str
    left_out: int | None = None  # Images that the model saw before. None where that was not checked.


def choose_scored(model: SavedModel, spec: DataSpec) -> Scored:
    if spec.source in GENERATED:
        return Scored(_generated_test(spec), _STATEMENTS["test"])
    listing = list_data(spec, to_train=False)
    if not listing.items:
        raise InputError(f"{spec.source} lists no images.")
    present = {item.split for item in listing.items}
    splits: list[str | None] = [name for name in ("test", "val") if name in present]
    splits.append(None)  # All images.
    if spec.overlap == "keep":
        note = "Under data.overlap=keep, any images that the model trained on are scored too, and flatter it."
    else:
        seen = load_seen(Folder(model.location)) if model.location else None
        if seen:
            return _unseen(model, seen, listing, splits, spec)
        note = (
            "This model has no record of its training images, so any that are among these are scored, and flatter it. "
            "A model that is trained on your images now has one."
        )
    return Scored(_noted(_part(listing, splits[0]), note), _STATEMENTS[splits[0]])


def _unseen(model: SavedModel, seen: Seen, listing: Listing, splits: list[str | None], spec: DataSpec) -> Scored:
    """From the first split that has any. Images that only validated the model are the last resort."""
    # On all splits at once, since it is the training rows that say which ids the model saw.
    uses, notes = find_overlap(model, seen, listing, spec)
    listing = _noted(listing, *notes)
    for split in splits:
        unseen = uses[_in_split(listing, split)] == UNSEEN
        if unseen.any():
            statement = _STATEMENTS[split] if split else "The images that the model has not seen are scored."
            return _keeping(_part(listing, split), unseen, statement)
    if (uses == VALIDATED).any():
        statement = "The model has seen all these images. Those that only validated it are scored, which flatters it."
        return _keeping(listing, uses == VALIDATED, statement)
    raise InputError(
        f"The model trained on all {len(uses):,} images of {spec.source}, on copies of them, or on their ids, "
        "so none is left to score. Give it other images. To score these though it flatters the model: "
        "--set data.overlap=keep"
    )


def _keeping(listing: Listing, kept: np.ndarray, statement: str) -> Scored:
    left_out = np.flatnonzero(~kept)
    if len(left_out):
        statement += (
            f" Left out: {len(left_out):,} of {len(kept):,} images, since they, their copies or their ids "
            "were among the model's training and validation images."
        )
    return Scored(listing.where(kept.tolist()), statement, len(left_out))


def _part(listing: Listing, split: str | None) -> Listing:
    return listing.where(_in_split(listing, split))


def _in_split(listing: Listing, split: str | None) -> list[bool]:
    return [split in (None, item.split) for item in listing.items]


def _noted(listing: Listing, *notes: str) -> Listing:
    return replace(listing, notes=(*listing.notes, *notes))


def _generated_test(spec: DataSpec) -> Listing:
    dataset = sources.prepare(spec)
    test = dataset.unseal_test()
    assert test.bias is not None
    values = dataset.info["bias_values"]
    items = []
    for row, (label, bias) in enumerate(zip(test.labels.tolist(), test.bias.tolist(), strict=True)):
        items.append(Item(f"test image {row}", dataset.classes[label], bias=values[bias]))
    return Listing(items, lambda: iter(test.inputs.permute(0, 2, 3, 1).numpy()), [])
