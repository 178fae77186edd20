"""`raydebias evaluate`: a saved model's scores on labelled images."""

from typing import Any

import numpy as np

from raydebias.config.document import GENERATED
from raydebias.config.sections import DataSpec
from raydebias.data import sources
from raydebias.data.listing import Item, Listing, refuse
from raydebias.data.own import numbered
from raydebias.data.pictures import load_picture
from raydebias.data.readers.choose import list_data
from raydebias.data.readers.labels import distinct_names
from raydebias.errors import InputError
from raydebias.models.saved import SavedModel
from raydebias.report.render import render, thumbnail
from raydebias.report.scorecard import scorecard, worst_mistakes
from raydebias.serving.predict import model_framing, predict
from raydebias.store import layout
from raydebias.store.folder import Folder

MISTAKES = 40


def evaluate(model: SavedModel, spec: DataSpec, name: str, out: Folder, device: str) -> dict[str, Any]:
    """Write evaluation.json and its page, and return the first."""
    out.check_writable()
    listing, scored = _to_score(spec)
    if unknown := sorted({item.label for item in listing.items} - set(model.classes)):
        raise InputError(
            f"The model does not know these classes of {spec.source}: {', '.join(unknown[:10])}. "
            f"It has: {', '.join(model.classes)[:300]}"
        )
    values = distinct_names((item.bias for item in listing.items if item.bias), "bias values")
    unreadable: list[str] = []
    found = dict(predict(model, listing, unreadable, device, page=spec.page))
    if not spec.skip_unreadable or not found:
        refuse("These images cannot be read:", unreadable, "Mend them, or add --set data.skip_unreadable=true")
    rows, items = list(found), [listing.items[row] for row in found]
    labels = numbered([item.label for item in items], model.classes)
    predictions = numbered([each["prediction"] for each in found.values()], model.classes)
    card = scorecard(labels, predictions, numbered([item.bias for item in items], values), model.classes, values)
    card["warnings"] += listing.notes
    card["warnings"] += [f"{len(unreadable):,} unreadable images are left out."] * bool(unreadable)
    worst = worst_mistakes(labels, predictions, np.array([each["confidence"] for each in found.values()]), MISTAKES)
    mistakes: dict[int, dict[str, Any]] = {rows[at]: found[rows[at]] | {"label": items[at].label} for at in worst}
    card |= {"model": model.location, "scored": scored, "mistakes": list(mistakes.values())}
    card["page"] = f"{out}/{layout.EVALUATION_PAGE}"
    framing = model_framing(model, spec.page)._replace(size=168)
    pictures = {
        row: thumbnail(load_picture(each, framing)) for row, each in enumerate(listing.pictures()) if row in mistakes
    }
    shown = [each | {"src": pictures[row], "caption": caption(**each)} for row, each in mistakes.items()]
    out.write(layout.EVALUATION_PAGE, render("evaluation.html", name=name, card=card, mistakes=shown))
    out.write_json(layout.EVALUATION, card)
    return card


def caption(label: str, prediction: str, confidence: float, **_: Any) -> str:
    return f"{label} as {prediction}, {confidence:.0%}"


def _to_score(spec: DataSpec) -> tuple[Listing, str]:
    if spec.source in GENERATED:
        dataset = sources.prepare(spec)
        test, classes, values = dataset.unseal_test(), dataset.classes, dataset.info["bias_values"]
        assert test.bias is not None
        pairs = enumerate(zip(test.labels.tolist(), test.bias.tolist(), strict=True))
        items = [Item(f"test image {row}", classes[label], bias=values[bias]) for row, (label, bias) in pairs]
        return Listing(items, lambda: iter(test.inputs.permute(0, 2, 3, 1).numpy()), []), "The test split is scored."
    listing = list_data(spec)
    splits = {item.split for item in listing.items}
    split = next((name for name in ("test", "val") if name in splits), None)
    chosen = [split in (None, item.split) for item in listing.items]
    if not any(chosen):
        raise InputError(f"{spec.source} lists no images.")
    scored = {
        "test": "The test split is scored.",
        "val": "There is no test split, so the validation split is scored. That flatters a model "
        " that was picked on it, and one on a frozen backbone has trained on it too.",
        None: "There is no test split, so all images are scored: any that the model trained on flatter it.",
    }[split]
    return listing.where(chosen), scored
