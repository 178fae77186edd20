"""`raydebias calibrate`: a copy of a model with other class offsets, for the place where it will be used."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError, suggest
from raydebias.evaluating.evaluate import run_model
from raydebias.evaluating.scored import list_labelled
from raydebias.images.decoding.pixels import decoded
from raydebias.images.seen import save_also_seen
from raydebias.images.table import Images, clean, refuse
from raydebias.maths import calibration
from raydebias.maths.linear import class_shares
from raydebias.models.saved import SavedModel, save_copy
from raydebias.report.scorecard import by_class
from raydebias.serving.predict import predict_decoded
from raydebias.serving.runnable import Runnable
from raydebias.store.folder import Folder
from raydebias.wording.statement import Statement, Step

Wanted = str | Mapping[str, float]
IMAGES_FOR_A_CLASS = 10
RARE = 0.5  # Of an even share.
_MISSES = "The new model misses more images of these rare classes: {}. If finding them matters most, use --recall."


def to_shares(model: Runnable, images: Images, wanted: Wanted, spec: DataSpec, out: Folder) -> dict[str, Any]:
    assert model.saved is not None
    shares = _shares(model.saved, wanted)
    images = decoded(images, model.framing)
    if not spec.skip_unreadable:
        refuse("These images cannot be read:", images.unreadable, "Mend them, or add --set data.skip_unreadable=true")
    if len(images) < (fewest := IMAGES_FOR_A_CLASS * len(shares)):
        raise InputError(f"--shares needs at least {fewest:,} images, and there are {len(images):,}.")
    _, logits = predict_decoded(model, images)
    offsets = calibration.offsets_for_shares(logits, torch.tensor(shares))
    before, after = logits.argmax(dim=1), (logits + offsets).argmax(dim=1)
    answered = class_shares(after, len(shares))
    rows = list(zip(model.classes, shares, class_shares(before, len(shares)), answered, strict=True))
    rarer = [name for name, share, old, new in rows if new < old and share < RARE / len(shares)]
    statement = Statement(
        warnings=[_MISSES.format(", ".join(rarer)[:300])] if rarer else [],
        headline=f"The new model gives another class for {int((before != after).sum()):,} of {len(images):,} images.",
        data=[
            "No labels were read, so the gain is unknown. If the true shares are other ones, the new model is worse."
        ],
        model=[
            f"It calls {new:.0%} {name}, and not {old:.0%}, for a share of {share:.0%}."
            for name, share, old, new in rows
        ],
        next=[_check(out)],
        evidence=[],
    )
    return _saved(model.saved, offsets, answered, out) | {"statement": statement.model_dump()}


def to_recall(model: Runnable, wanted: Wanted, spec: DataSpec, out: Folder) -> dict[str, Any]:
    assert model.saved is not None
    name, recall = _recall(model.classes, wanted)
    listed = list_labelled(spec)
    is_test = listed.splits == "test"
    notes = []
    if is_test.all():
        notes.append("All are of a test split, and can no longer test the new model: evaluate leaves them out.")
    elif is_test.any():
        listed = listed.where(~is_test)
        notes.append(f"The {is_test.sum():,} images of the test split are passed over.")
    answers = run_model(model, listed.with_column("split", [""] * len(listed)), spec)
    assert answers.logits is not None
    if answers.scored.left_out or answers.scored.flatters:
        notes.append(answers.scored.statement)
    images = answers.images
    label = model.classes.index(name)
    own = torch.from_numpy(images.labels == label)
    if own.sum() < (fewest := math.ceil(recall / (1 - recall) - 1e-9)):
        raise InputError(
            f"A recall of {recall:g} needs at least {fewest:,} images of {name} that the model did not train on. "
            f"There are {int(own.sum()):,}."
        )
    offsets, interval = calibration.offsets_for_recall(answers.logits[own], label, recall)
    before, after = (_costs(images, logits, name) for logits in (answers.logits, answers.logits + offsets))
    low, high = interval
    changes = [
        f"{title} goes from {before[key]:.0%} to {after[key]:.0%}."
        for key, title in _COSTS.items()
        if before[key] is not None and after[key] is not None
    ]
    statement = Statement(
        warnings=[] if (~own).any() else [f"All these images are of {name}, so the cost in false alarms is unknown."],
        headline=f"The new model is set to find {recall:.0%} of {name} (95% interval {low:.0%} to {high:.0%}).",
        data=[
            f"It was set on {len(images):,} labelled images, {int(own.sum()):,} of them of {name}.",
            *notes,
            *answers.scored.notes,
            *answers.notes,
        ],
        model=[f"On those, for {name}:", *changes],
        next=[_check(out)],
        evidence=[],
    )
    found = {"interval": list(interval), "before": before, "after": after, "statement": statement.model_dump()}
    return _saved(model.saved, offsets, None, out, images) | found


_COSTS = {
    "recall": "The share that it finds (recall)",
    "precision": "The share of its alarms that are right (precision)",
    "false_alarms": "The share of other images that raise a false alarm",
}


def _costs(images: Images, logits: Tensor, name: str) -> dict[str, float | None]:
    predictions = logits.argmax(dim=1).numpy()
    label = images.classes.index(name)
    of_others = predictions[images.labels != label]
    own = by_class(images.labels, predictions, None, images.classes)[name]
    false_alarms = float(np.mean(of_others == label)) if len(of_others) else None
    return {"recall": own["recall"], "precision": own["precision"], "false_alarms": false_alarms}


def _check(out: Folder) -> Step:
    command = shlex.join(["raydebias", "evaluate", str(out), "--data", "FOLDER"])
    return Step(text="Score it on other labelled images from there:", command=command)


def _saved(
    model: SavedModel, offsets: Tensor, shares: list[float] | None, out: Folder, labelled: Images | None = None
) -> dict[str, Any]:
    total = (model.offsets.cpu() + offsets).tolist()
    save_also_seen(Folder(model.location), out, labelled)
    save_copy(model, out, {"offsets": total, "expected_shares": shares})
    return {"model": str(out), "offsets": dict(zip(model.classes, total, strict=True))}


def _shares(model: SavedModel, wanted: Wanted) -> list[float]:
    if wanted == "same":
        if model.training_shares is None:
            raise InputError("This model has no record of its training shares. State them: --shares a=0.7,b=0.3")
        return model.training_shares
    given = _fractions("--shares", wanted, model.classes)
    lacking = [name for name in model.classes if name not in given]
    if lacking:
        raise InputError(f"--shares needs a share for every class, and lacks: {', '.join(lacking)[:300]}")
    total = sum(given.values())
    if abs(total - 1) > 0.02:  # Thirds are typed as 0.33.
        raise InputError(f"--shares must add up to 1, and add up to {total:g}.")
    return [given[name] / total for name in model.classes]


def _recall(classes: list[str], wanted: Wanted) -> tuple[str, float]:
    given = _fractions("--recall", wanted, classes)
    if len(given) != 1:
        raise InputError("--recall takes one class: one's recall is raised at the cost of the others'.")
    return next(iter(given.items()))


def _fractions(option: str, wanted: Wanted, classes: list[str]) -> dict[str, float]:
    pairs = [part.rpartition("=")[::2] for part in wanted.split(",")] if isinstance(wanted, str) else wanted.items()
    found = {}
    for name, text in pairs:
        name = clean(str(name))
        try:
            value = float(text)
        except (TypeError, ValueError):
            value = math.nan
        if not name or not 0 < value < 1:
            raise InputError(f"{option} takes CLASS=NUMBER, with a number between 0 and 1, such as {classes[0]}=0.9.")
        if name not in classes:
            raise InputError(f"{option}: '{name[:100]}' is no class of this model. {suggest(name, classes)[:200]}")
        if name in found:
            raise InputError(f"{option} names '{name}' twice.")
        found[name] = value
    return found
