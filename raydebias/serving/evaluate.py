"""`raydebias evaluate`: any model's scores on labelled images."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydebias.config.document import GENERATED
from raydebias.config.sections import DataSpec
from raydebias.data.framing import describe_levels, grey_levels
from raydebias.data.listing import Listing, refuse
from raydebias.data.own import numbered
from raydebias.data.pictures import Framing
from raydebias.data.readers.labels import distinct_names
from raydebias.errors import InputError
from raydebias.models.nuisances.registry import NUISANCES
from raydebias.report.scorecard import counts_of, scorecard, worst_mistakes
from raydebias.serving.by_cue import CueSides, cue_sides
from raydebias.serving.evaluation_page import evaluation_page
from raydebias.serving.feeds import better_order, check_feed, sample_for_checks
from raydebias.serving.predict import predict, unfamiliar_share
from raydebias.serving.prediction_file import PredictionFile
from raydebias.serving.reliance import probe_reliance
from raydebias.serving.runnable import Runnable
from raydebias.serving.scored import Scored, choose_predicted, choose_scored, list_labelled
from raydebias.store import layout
from raydebias.store.tables import Row
from raydebias.store.written import Written
from raydebias.wording.cues import describe_cue
from raydebias.wording.evaluation import Evaluated, Misfit, evaluation_statement

MISTAKES = 40
NOT_RUN = "The model was not run here, so its reliance on the surroundings and the camera is unknown."


@dataclass(frozen=True)
class Answers:
    classes: list[str]
    scored: Scored
    rows: dict[int, Row]  # As `predict` gives them, by the listing's rising rows.
    notes: list[str]
    framing: Framing  # By which to read the pictures, at some size.
    misfits: list[Misfit]
    model: Runnable | None = None  # As it was fed.


def evaluate(model: Runnable | PredictionFile, spec: DataSpec, written: Written, device: str) -> dict[str, Any]:
    """Write evaluation.json and its page, and return the first."""
    out = written.out
    out.check_writable()
    listing = list_labelled(spec)
    answers = _run(model, listing, spec) if isinstance(model, Runnable) else _read(model, listing, spec)
    answered = np.isin(np.arange(len(listing.items)), list(answers.rows))
    scored = listing.where(answered.tolist())
    labels = numbered([item.label for item in scored.items], answers.classes)
    card, mistakes = _scorecard(answers, scored, labels)
    sides = cue_sides(listing, answered, spec, answers.framing)
    right = numbered([row["prediction"] for row in answers.rows.values()], answers.classes) == labels
    card |= {"model": model.name, "input": None, "cues": _by_cue(sides, right), "reliance": dict.fromkeys(NUISANCES)}
    card["page"] = f"{out}/{layout.EVALUATION_PAGE}"
    probed = None
    unmeasured = [NOT_RUN]
    if answers.model:
        probed = probe_reliance(answers.model, scored, labels, sides.album.framing.size, device)
        card["input"] = answers.model.fed
        card["reliance"] |= probed.shares
        unmeasured = [f"Its reliance on the {name} is unknown: {why}." for name, why in probed.unmeasured.items()]
    is_own = spec.source not in GENERATED
    statement = evaluation_statement(Evaluated(card, answers.misfits, unmeasured, answers.scored.unanswered, is_own))
    card["statement"] = statement.model_dump()
    page = evaluation_page(card, spec, scored, mistakes, answers.framing, sides, probed)
    written.write(layout.EVALUATION_PAGE, page)
    written.write_json(layout.EVALUATION, card)
    return card


def _run(model: Runnable, listing: Listing, spec: DataSpec) -> Answers:
    scored = choose_scored(model.saved, listing, spec)
    chosen = listing.where(scored.mask.tolist())
    _check_classes(chosen, model.classes, spec)
    misfits: list[Misfit] = []
    notes = list(listing.notes)
    if not model.is_ours:
        model = replace(model, framing=_with_levels(model.framing, listing, spec))
        model, misfits = check_feed(model, listing, scored.mask)
        notes += describe_levels(model.framing)
    unreadable: list[str] = []
    positions = np.flatnonzero(scored.mask).tolist()
    rows = {positions[at]: row for at, row in predict(model, chosen, unreadable)}
    if not spec.skip_unreadable or not rows:
        refuse("These images cannot be read:", unreadable, "Mend them, or add --set data.skip_unreadable=true")
    if unreadable:
        notes.append(f"{len(unreadable):,} unreadable images are left out.")
    scored = scored._replace(unanswered=len(unreadable))
    return Answers(model.classes, scored, rows, notes, model.framing, misfits, model)


def _read(table: PredictionFile, listing: Listing, spec: DataSpec) -> Answers:
    classes, predicted, notes, by_position = table.read(listing)
    scored = choose_predicted(listing, predicted)
    _check_classes(listing.where(scored.mask.tolist()), classes, spec)
    misfit = None
    if by_position:
        labels = numbered([item.label if row in predicted else "" for row, item in enumerate(listing.items)], classes)
        sample = sample_for_checks(listing, scored.mask, labels)
        positions = numbered([predicted[row]["prediction"] for row in sample], classes)
        _, misfit = better_order(classes, positions, labels[sample])
    rows = {row: predicted[row] for row in np.flatnonzero(scored.mask).tolist()}
    framing = _with_levels(Framing(1, page=spec.page), listing, spec)
    return Answers(classes, scored, rows, [*listing.notes, *notes], framing, [misfit] if misfit else [])


def _with_levels(framing: Framing, listing: Listing, spec: DataSpec) -> Framing:
    """As a search on this data would read it."""
    training = [row for row, item in enumerate(listing.items) if item.split in ("", "train")]
    return framing._replace(levels=grey_levels(listing, training or range(len(listing.items)), spec))


def _check_classes(listing: Listing, classes: list[str], spec: DataSpec) -> None:
    unknown = sorted({item.label for item in listing.items} - set(classes))
    if unknown:
        raise InputError(
            f"The model does not know these classes of {spec.source}: {', '.join(unknown[:10])}. "
            f"It has: {', '.join(classes)[:300]}"
        )


def _scorecard(answers: Answers, scored: Listing, labels: np.ndarray) -> tuple[dict[str, Any], list[int]]:
    """Also the rows of `scored` that its mistakes are."""
    items = scored.items
    rows = list(answers.rows.values())
    values = distinct_names((item.bias for item in items if item.bias), "bias values")
    predictions = numbered([row["prediction"] for row in rows], answers.classes)
    card = scorecard(labels, predictions, numbered([item.bias for item in items], values), answers.classes, values)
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
        found.append(
            {
                "name": cue.name,
                "sentence": describe_cue(cue),
                "innocent": cue.innocent is not None,
                "agreeing": counts_of(right[agrees]) if agrees.any() else None,
                "contradicting": None if agrees.all() else counts_of(right[~agrees]),
            }
        )
    return found
