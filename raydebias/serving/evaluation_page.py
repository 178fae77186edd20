"""evaluation.html."""

from typing import Any

import numpy as np
import torch

from raydebias.config.plan import data_title
from raydebias.config.sections import DataSpec
from raydebias.data.listing import Listing
from raydebias.data.pictures import Framing, decode_into
from raydebias.report.pictures import Picture, Strip, cue_strip, mistake, picture, strip
from raydebias.report.render import private_folders, render
from raydebias.serving.by_cue import CueSides
from raydebias.serving.reliance import Answered, Probed
from raydebias.wording.evaluation import followed_cue, relied_on
from raydebias.wording.reliance import title_of_edit

MISTAKE_SIDE = 336  # They can be enlarged.
EDITS_SHOWN = 8


def evaluation_page(
    card: dict[str, Any],
    spec: DataSpec,
    scored: Listing,
    mistakes: list[int],
    framing: Framing,
    sides: CueSides,
    probed: Probed | None,
) -> bytes:
    """`mistakes` are the rows of `scored` that the card lists."""
    album = sides.album
    names = [item.name for item in album.listing.items]
    labels = [item.label for item in album.listing.items]
    cues = {}
    for cue, about in zip(sides.cues, card["cues"], strict=True):
        cues[cue.name] = cue_strip(cue, about["sentence"], album.pixels, names, labels)
    edits = {}
    if probed:
        edits = {name: _edited(probed, name, card["confusion"]["classes"]) for name in probed.edited}
    followed = followed_cue(card)
    lead = None
    if relied_on(card):
        lead = edits.pop(max(relied_on(card), key=card["reliance"].get))
    elif followed:
        lead = cues.pop(followed["name"])
    private = private_folders([spec.model_dump()], [card["model"]], names, (item.name for item in scored.items))
    return render(
        "evaluation.html",
        private,
        name=data_title([spec.source]),
        card=card,
        lead=lead,
        edits=list(edits.values()),
        cues=list(cues.values()),
        judged_on=int(sides.teaches.sum()),
        mistakes=_mistakes(card["mistakes"], scored, mistakes, framing),
    )


def _mistakes(about: list[dict[str, Any]], scored: Listing, rows: list[int], framing: Framing) -> list[Picture]:
    """One whose file cannot be read stays black: a file of predictions is scored without its images."""
    pixels = np.zeros((len(rows), 3, MISTAKE_SIDE, MISTAKE_SIDE), np.uint8)
    wanted = scored.of_rows(rows)
    decode_into(pixels, list(wanted.pictures()), framing._replace(size=MISTAKE_SIDE))
    by_row = dict(zip(sorted(rows), pixels, strict=True))
    return [mistake(by_row[row], each, MISTAKE_SIDE) for row, each in zip(rows, about, strict=True)]


def _edited(probed: Probed, name: str, classes: list[str]) -> Strip:
    """As many of those shown have changed as of the whole sample."""
    edited = probed.edited[name]
    changed = edited.predictions != probed.original.predictions
    touched = probed.touched(name)
    count = int(changed.sum())
    total = int(touched.sum())
    of_changed = min(max(round(EDITS_SHOWN * count / total), 1), count)
    rows = torch.cat(
        [changed.nonzero()[:of_changed], (touched & ~changed).nonzero()[: EDITS_SHOWN - of_changed]]
    ).flatten()

    def pictures(answered: Answered) -> list[Picture]:
        shown = []
        for row in rows.tolist():
            answer = f"says {classes[answered.predictions[row]]}"
            shown.append(picture(answered.pixels[row].numpy(), probed.listing.items[row].name, answer))
        return shown

    changes = f"the model's answer changes for {count} of {total} images"
    title = f"With the {name} changed, {changes}. Of the {len(rows)} that are shown, the first {of_changed} changed."
    return strip(title, {"As they are": pictures(probed.original), title_of_edit(name): pictures(edited)})
