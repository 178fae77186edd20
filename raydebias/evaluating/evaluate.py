"""`raydebias evaluate`: any model's scores on labelled images."""

import itertools
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydebias.config.document import GENERATED
from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.evaluating.feeds import better_order, check_feed, sample_for_checks
from raydebias.evaluating.page import evaluation_page
from raydebias.evaluating.prediction_file import PredictionFile
from raydebias.evaluating.probes import CueSides, cue_sides, probe_reliance
from raydebias.evaluating.scored import Scored, choose_predicted, choose_scored, list_labelled
from raydebias.images.decoding.framing import describe_levels, grey_levels, natural_size
from raydebias.images.decoding.pictures import Framing
from raydebias.images.decoding.pixels import decoded, keyed
from raydebias.images.readers.columns import with_classes
from raydebias.images.table import Images, numbered, refuse
from raydebias.maths.scorecard import score
from raydebias.models.choice import SMALLEST_INPUT
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.report.scorecard import by_class, counts_of, curves, describe_scores, worst_mistakes
from raydebias.serving.predict import predict_decoded, unfamiliar_share
from raydebias.serving.runnable import Runnable
from raydebias.store import layout
from raydebias.store.tables import Row
from raydebias.store.written import Written
from raydebias.wording.evaluation import Evaluated, Misfit, evaluation_statement
from raydebias.wording.findings import describe_cue

MISTAKES = 40
NOT_RUN = "The model was not run here, so its reliance on the surroundings and the camera is unknown."


@dataclass(frozen=True)
class Answers:
    scored: Scored
    images: Images  # Those that are scored, with the framing by which to read them.
    rows: list[Row]  # As `predict` gives them.
    notes: list[str]
    misfits: list[Misfit]
    logits: Tensor | None  # None where a file of predictions has no scores.
    model: Runnable | None = None  # As it was fed.


def evaluate(model: Runnable | PredictionFile, spec: DataSpec, written: Written, device: str) -> dict[str, Any]:
    """Write evaluation.json and its page, and return the first."""
    out = written.out
    out.check_writable()
    images = list_labelled(spec)
    answers = run_model(model, images, spec) if isinstance(model, Runnable) else _read(model, images, spec)
    card, mistakes = _scorecard(answers)
    sides = cue_sides(images, answers.scored.mask, answers.images.framing)
    right = np.array(
        [row["prediction"] == item.label for row, item in zip(answers.rows, answers.images.items, strict=True)]
    )
    card |= {"model": model.name, "input": None, "cues": _by_cue(sides, right), "reliance": dict.fromkeys(NUISANCES)}
    card["page"] = f"{out}/{layout.EVALUATION_PAGE}"
    probed = None
    unmeasured = [NOT_RUN]
    if answers.model:
        probed, why = probe_reliance(answers.model, answers.images, device)
        card["input"] = answers.model.fed
        card["reliance"] |= probed.shares if probed else {}
        unmeasured = [f"Its reliance on the {name} is unknown: {reason}." for name, reason in why.items()]
    is_own = spec.source not in GENERATED
    statement = evaluation_statement(Evaluated(card, answers.misfits, unmeasured, answers.scored.unanswered, is_own))
    card["statement"] = statement.model_dump()
    page = evaluation_page(
        card,
        spec,
        answers.images,
        mistakes,
        sides,
        probed,
        curves(answers.images.labels, _odds(answers), answers.images.classes),
    )
    written.write(layout.EVALUATION_PAGE, page)
    written.write_json(layout.EVALUATION, card)
    return card


def run_model(model: Runnable, listing: Images, spec: DataSpec) -> Answers:
    scored = choose_scored(model.saved, listing, spec)
    chosen = keyed(listing.where(scored.mask))
    _check_classes(chosen, model.classes, spec)
    misfits: list[Misfit] = []
    notes = list(listing.notes)
    if not model.is_ours:
        model = replace(model, framing=model.framing._replace(levels=grey_levels(listing, spec)))
        model, misfits = check_feed(model, listing, scored.mask)
        notes += describe_levels(model.framing)
    images = decoded(with_classes(chosen, model.classes), model.framing)
    unreadable = images.unreadable
    if not spec.skip_unreadable or not images:
        refuse("These images cannot be read:", unreadable, "Mend them, or add --set data.skip_unreadable=true")
    if unreadable:
        notes.append(f"{len(unreadable):,} unreadable images are left out.")
    mask = scored.mask.copy()
    mask[mask] = np.isin(chosen.keys, images.keys)
    scored = scored._replace(mask=mask, unanswered=len(unreadable))
    rows, logits = predict_decoded(model, images)
    return Answers(scored, images, rows, notes, misfits, logits, model)


def _read(table: PredictionFile, listing: Images, spec: DataSpec) -> Answers:
    classes, predicted, notes, by_position = table.read(listing)
    scored = choose_predicted(listing, predicted)
    _check_classes(listing.where(scored.mask), classes, spec)
    misfit = None
    if by_position:
        labels = numbered([item.label if row in predicted else "" for row, item in enumerate(listing.items)], classes)
        sample = sample_for_checks(listing, scored.mask, labels)
        positions = numbered([predicted[row]["prediction"] for row in sample], classes)
        _, misfit = better_order(classes, positions, labels[sample])
    rows = [predicted[row] for row in np.flatnonzero(scored.mask).tolist()]
    images = replace(with_classes(listing.where(scored.mask), classes), framing=_framing(listing, spec))
    scores = [row["scores"] for row in rows]
    rows = [{key: value for key, value in row.items() if key != "scores"} for row in rows]
    logits = (
        None if None in itertools.chain(*scores) else torch.tensor(scores, dtype=torch.float64).clamp(min=1e-300).log()
    )
    return Answers(scored, images, rows, [*listing.notes, *notes], [misfit] if misfit else [], logits)


def _framing(images: Images, spec: DataSpec) -> Framing:
    """The audit's, whose measures are then found in the cache."""
    side = spec.image_size or min(natural_size(images, spec), SMALLEST_INPUT)
    return Framing(side, None, grey_levels(images, spec), spec.page)


def _check_classes(images: Images, classes: list[str], spec: DataSpec) -> None:
    unknown = sorted({item.label for item in images.items} - set(classes))
    if unknown:
        raise InputError(
            f"The model does not know these classes of {spec.source}: {', '.join(unknown[:10])}. "
            f"It has: {', '.join(classes)[:300]}"
        )


def _scorecard(answers: Answers) -> tuple[dict[str, Any], list[int]]:
    """Also the rows that its mistakes are."""
    images = answers.images
    items = images.items
    labels = images.labels
    rows = answers.rows
    predictions = numbered([row["prediction"] for row in rows], images.classes)
    card = describe_scores(labels, predictions, images.bias, images.classes, images.bias_values)
    card["warnings"] += [*answers.notes, *answers.scored.notes]
    worst = worst_mistakes(labels, predictions, np.array([row["confidence"] or 0 for row in rows]), MISTAKES)
    of_classes = by_class(labels, predictions, _odds(answers), images.classes)
    areas = [each["auc"] for each in of_classes.values() if each["auc"] is not None]
    card |= {
        "by_class": of_classes,
        "sites": _by_site(images, labels == predictions),
        "auc": fmean(areas) if areas else None,
        "scored": answers.scored.statement,
        "left_out": answers.scored.left_out,
        "unfamiliar_share": unfamiliar_share(rows),
        "mistakes": [rows[at] | {"label": items[at].label, "bias": items[at].bias or None} for at in worst],
    }
    return card, worst


def _by_site(images: Images, right: np.ndarray) -> list[dict[str, Any]]:
    names, sites = np.unique([item.site for item in images.items], return_inverse=True)
    found = [{"label": str(names[group.label])} | counts_of(group) for group in score(right, sites).groups]
    return [site for site in found if site["label"]]


def _odds(answers: Answers) -> np.ndarray | None:
    """Each class's log odds. They rank as its probability does, and do not tie where that rounds to 1."""
    if answers.logits is None:
        return None
    logits = answers.logits.double().clamp(min=-1e4)
    padded = torch.nn.functional.pad(logits, (1, 1), value=-torch.inf)
    before = padded.logcumsumexp(dim=1)[:, :-2]
    after = padded.flip(1).logcumsumexp(dim=1).flip(1)[:, 2:]
    return (logits - torch.logaddexp(before, after)).numpy()


def _by_cue(sides: CueSides, right: np.ndarray) -> list[dict[str, Any]]:
    right = right[sides.readable]
    found = []
    for cue, agrees in zip(sides.cues, sides.agrees, strict=True):
        counts = {group.label: counts_of(group) for group in score(right, agrees).groups}
        about = {"name": cue.name, "sentence": describe_cue(cue), "innocent": cue.innocent is not None}
        found.append(about | {"agreeing": counts.get(True), "contradicting": counts.get(False)})
    return found
