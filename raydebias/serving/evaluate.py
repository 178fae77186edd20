"""`raydebias evaluate`: a saved model's scores on labelled images."""

from typing import Any

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.data.listing import refuse
from raydebias.data.own import numbered
from raydebias.data.pictures import load_picture
from raydebias.data.readers.labels import distinct_names
from raydebias.errors import InputError
from raydebias.models.saved import SavedModel
from raydebias.report.private_paths import private_folders
from raydebias.report.render import render, thumbnail
from raydebias.report.scorecard import scorecard, worst_mistakes
from raydebias.serving.predict import model_framing, predict
from raydebias.serving.scored import choose_scored
from raydebias.store import layout
from raydebias.store.folder import Folder

MISTAKES = 40
THUMBNAIL_SIDE = 168


def evaluate(model: SavedModel, spec: DataSpec, name: str, out: Folder, device: str) -> dict[str, Any]:
    """Write evaluation.json and its page, and return the first."""
    out.check_writable()
    listing, scored, left_out = choose_scored(model, spec)
    unknown = sorted({item.label for item in listing.items} - set(model.classes))
    if unknown:
        raise InputError(
            f"The model does not know these classes of {spec.source}: {', '.join(unknown[:10])}. "
            f"It has: {', '.join(model.classes)[:300]}"
        )
    values = distinct_names((item.bias for item in listing.items if item.bias), "bias values")
    unreadable: list[str] = []
    found = dict(predict(model, listing, unreadable, device, page=spec.page))
    if not spec.skip_unreadable or not found:
        refuse("These images cannot be read:", unreadable, "Mend them, or add --set data.skip_unreadable=true")
    rows = list(found)
    items = [listing.items[row] for row in found]
    labels = numbered([item.label for item in items], model.classes)
    predictions = numbered([each["prediction"] for each in found.values()], model.classes)
    bias = numbered([item.bias for item in items], values)
    card = scorecard(labels, predictions, bias, model.classes, values)
    card["warnings"] += listing.notes
    if unreadable:
        card["warnings"].append(f"{len(unreadable):,} unreadable images are left out.")
    confidences = np.array([each["confidence"] for each in found.values()])
    mistakes: dict[int, dict[str, Any]] = {}
    for at in worst_mistakes(labels, predictions, confidences, MISTAKES):
        mistakes[rows[at]] = found[rows[at]] | {"label": items[at].label}
    card |= {"model": model.location, "scored": scored, "left_out": left_out, "mistakes": list(mistakes.values())}
    card["page"] = f"{out}/{layout.EVALUATION_PAGE}"
    framing = model_framing(model, spec.page)._replace(size=THUMBNAIL_SIDE)
    thumbnails = {}
    for row, picture in enumerate(listing.pictures()):
        if row in mistakes:
            thumbnails[row] = thumbnail(load_picture(picture, framing))
    shown = []
    for row, mistake in mistakes.items():
        text = caption(mistake["label"], mistake["prediction"], mistake["confidence"])
        shown.append(mistake | {"src": thumbnails[row], "caption": text})
    private = private_folders([spec.model_dump()], [model.location], (item.name for item in listing.items))
    out.write(layout.EVALUATION_PAGE, render("evaluation.html", private, name=name, card=card, mistakes=shown))
    out.write_json(layout.EVALUATION, card)
    return card


def caption(label: str, prediction: str, confidence: float) -> str:
    return f"{label} as {prediction}, {confidence:.0%}"
