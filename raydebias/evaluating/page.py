"""evaluation.html."""

from typing import Any

import torch
from torch import Tensor

from raydebias.config.plan import data_title
from raydebias.config.sections import DataSpec
from raydebias.evaluating.probes import CueSides, Probed
from raydebias.images.decoding.pixels import pixels_or_black
from raydebias.images.table import Images
from raydebias.report.render import Picture, Strip, cue_strip, mistake, picture, private_folders, render, strip
from raydebias.wording.evaluation import followed_cue, relied_on
from raydebias.wording.findings import title_of_edit

EDITS_SHOWN = 8


def evaluation_page(
    card: dict[str, Any],
    spec: DataSpec,
    scored: Images,
    mistakes: list[int],
    sides: CueSides,
    probed: Probed | None,
    curves: dict[str, list[float]],
) -> bytes:
    """`mistakes` are the rows of `scored` that the card lists."""
    cues = {cue.name: cue_strip(cue, sides.images) for cue in sides.cues}
    edits = {}
    if probed:
        edits = {name: _edited(probed, name, card["confusion"]["classes"]) for name in probed.answers}
    followed = followed_cue(card)
    lead = None
    if relied_on(card):
        lead = edits.pop(max(relied_on(card), key=card["reliance"].get))
    elif followed:
        lead = cues.pop(followed["name"])
    private = private_folders([spec.model_dump()], [card["model"]], sides.images.names, scored.names)
    return render(
        "evaluation.html",
        private,
        name=data_title([spec.source]),
        card=card,
        lead=lead,
        curves=curves,
        edits=list(edits.values()),
        cues=list(cues.values()),
        judged_on=sides.judged_on,
        mistakes=_mistakes(card["mistakes"], scored, mistakes),
    )


def _mistakes(about: list[dict[str, Any]], scored: Images, rows: list[int]) -> list[Picture]:
    """One whose file cannot be read stays black: a file of predictions is scored without its images."""
    pixels = dict(zip(sorted(rows), pixels_or_black(scored.of_rows(rows), scored.framing), strict=True))
    pairs = zip(rows, about, strict=True)
    return [mistake(pixels[row], scored.items[row], each["prediction"], each["confidence"]) for row, each in pairs]


def _edited(probed: Probed, name: str, classes: list[str]) -> Strip:
    """As many of those shown have changed as of the whole sample."""
    edits = probed.edits
    changed = probed.answers[name] != edits.sample.labels
    touched = edits.touched(name)
    count = int(changed.sum())
    total = int(touched.sum())
    of_changed = min(max(round(EDITS_SHOWN * count / total), 1), count)
    rows = torch.cat(
        [changed.nonzero()[:of_changed], (touched & ~changed).nonzero()[: EDITS_SHOWN - of_changed]]
    ).flatten()

    def pictures(pixels: Tensor, answers: Tensor) -> list[Picture]:
        return [picture(pixels[row].numpy(), probed.names[row], f"says {classes[answers[row]]}") for row in rows]

    changes = f"the model's answer changes for {count} of {total} images"
    title = f"With the {name} changed, {changes}. Of the {len(rows)} that are shown, the first {of_changed} changed."
    before = pictures(edits.originals, edits.sample.labels)
    return strip(
        title, {"As they are": before, title_of_edit(name): pictures(edits.copies[name], probed.answers[name])}
    )
