"""Finds the images that a model saw before, by the rules that keep copies and ids in one split."""

from typing import NamedTuple

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.data.copies import near_sets
from raydebias.data.decoding import inspect_pictures, picture_keys
from raydebias.data.listing import Listing
from raydebias.data.own import numbered
from raydebias.data.picture_store import KEY_TYPE
from raydebias.data.seen import UNSEEN, Seen, id_digest, load_signatures
from raydebias.data.splitting import inseparable
from raydebias.models.saved import SavedModel, output_folder
from raydebias.serving.runnable import model_framing
from raydebias.store.folder import Folder

_AWAY_FROM_HOME = (
    "The model is not in its output folder, so a resized or edited copy of a training image is left out "
    "only where the original is among these images too."
)


class Overlap(NamedTuple):
    uses: np.ndarray  # For each image, the most use that the model made of it, its copies or its id.
    notes: tuple[str, ...]


def find_overlap(model: SavedModel, seen: Seen, listing: Listing, spec: DataSpec) -> Overlap:
    """The record's rows and then the listing's are joined into sets."""
    keys = np.array(picture_keys(listing), KEY_TYPE)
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
        read, digests, signatures = inspect_pictures(listing.where(wanted.tolist()), framing)
        rows = recorded + np.flatnonzero(wanted)[read]
        pixels[rows] = digests
        if spec.copies == "near" and len(rows):
            if stored is not None:
                rows = np.concatenate([np.arange(recorded), rows])
                signatures = np.concatenate([stored, signatures])
            # Plus one, since a class that the model lacks is -1, and a set numbered 0 would join nothing.
            listed_labels = numbered([item.label for item in listing.items], model.classes)
            labels = np.concatenate([seen.labels, listed_labels]) + 1
            sets, notes = near_sets(signatures, labels[rows], asking=rows >= recorded)
            near[rows] = sets + 1
            if stored is None:
                notes += (_AWAY_FROM_HOME,)
    ids = [""] * recorded + [item.group for item in listing.items]
    units = inseparable([*seen.keys.tolist(), *keys.tolist()], pixels.tolist(), near.tolist(), ids)
    uses = np.full(len(units), UNSEEN)
    np.maximum.at(uses, units[:recorded], seen.uses)
    np.maximum.at(uses, units[recorded:], _uses_of_ids(seen, listing))
    return Overlap(np.where(held_out, UNSEEN, uses[units[recorded:]]), notes)


def _uses_of_ids(seen: Seen, listing: Listing) -> list[int]:
    """For each image, the most use that the model made of any of its ids."""
    # Sorted, so that the greater use comes last.
    by_id = dict(sorted(zip(seen.ids.tolist(), seen.uses[seen.id_rows].tolist(), strict=True)))
    salt = str(seen.fingerprint)
    uses = ([by_id.get(id_digest(key, salt), UNSEEN) for key in item.ids if by_id] for item in listing.items)
    return [max(each, default=UNSEEN) for each in uses]
