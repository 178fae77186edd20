"""`raydebias evaluate`: any model's scores on labelled images."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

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
from raydebias.report.scorecard import counts_of, describe_scores, worst_mistakes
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
    model: Runnable | None = None  # As it was fed.


def evaluate(model: Runnable | PredictionFile, spec: DataSpec, written: Written, device: str) -> dict[str, Any]:
    """Write evaluation.json and its page, and return the first."""
    out = written.out
    out.check_writable()
    images = list_labelled(spec)
    answers = _run(model, images, spec) if isinstance(model, Runnable) else _read(model, images, spec)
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
    page = evaluation_page(card, spec, answers.images, mistakes, sides, probed)
    written.write(layout.EVALUATION_PAGE, page)
    written.write_json(layout.EVALUATION, card)
    return card


def _run(model: Runnable, listing: Images, spec: DataSpec) -> Answers:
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
    return Answers(scored, images, predict_decoded(model, images), notes, misfits, model)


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
    return Answers(scored, images, rows, [*listing.notes, *notes], [misfit] if misfit else [])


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
    card |= {
        "scored": answers.scored.statement,
        "left_out": answers.scored.left_out,
        "unfamiliar_share": unfamiliar_share(rows),
        "mistakes": [rows[at] | {"label": items[at].label, "bias": items[at].bias or None} for at in worst],
    }
    return card, worst


def _by_cue(sides: CueSides, right: np.ndarray) -> list[dict[str, Any]]:
    right = right[sides.readable]
    found = []
    for cue, agrees in zip(sides.cues, sides.agrees, strict=True):
        counts = {group.label: counts_of(group) for group in score(right, agrees).groups}
        about = {"name": cue.name, "sentence": describe_cue(cue), "innocent": cue.innocent is not None}
        found.append(about | {"agreeing": counts.get(True), "contradicting": counts.get(False)})
    return found
