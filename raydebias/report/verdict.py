"""Which model to use, whether there is a shortcut, and what the test set says of the gain."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from raydebias.config.document import GENERATED
from raydebias.config.sections import DataSpec
from raydebias.maths.scorecard import Scorecard
from raydebias.report import gain
from raydebias.report.gain import read_tested
from raydebias.report.scorecard import balanced_interval, describe_scores, wilson_interval
from raydebias.report.summary import Entry, Summary
from raydebias.selection.recommendation import BANK, Contender, Recommendation, recommend
from raydebias.store import layout
from raydebias.store.findings import CANNOT_TELL, FindingsSummary, Shortcut, Site
from raydebias.store.folder import Folder
from raydebias.store.records import unpack_arrays
from raydebias.store.tables import RELIANCE, ResultRow
from raydebias.wording.statement import Statement
from raydebias.wording.verdict import Advice, AtTarget, Gain, NextCommands, Tested, verdict_statement

# A score has not held where the test accuracy lies this far under it, and the whole of its interval half as far.
COLLAPSE = 0.1
# These say how one command reads its images, and a space has its own.
_NOT_CARRIED = ("source", "max_image_size")


class Verdict(BaseModel):
    """Only the sentences depend on the test set."""

    cell: str
    label: str  # The recommended method.
    model: str  # Its run with the best validation score, relative to the output folder.
    shortcut: Shortcut
    headline: str
    reads_bias_labels: bool
    erm_model: str | None
    ignores: list[str]
    starts_from_names: bool = False
    sites: list[Site] = []
    at_target: dict[str, float | None] | None = None
    reliance: dict[str, float]  # Of the model, where it was measured.
    statement: Statement


class Race(NamedTuple):
    """One matrix cell's studies that have a model."""

    entries: list[Entry]
    recommendation: Recommendation

    @property
    def chosen(self) -> Entry:
        return self.entries[self.recommendation.chosen]

    @property
    def erm(self) -> Entry | None:
        return max((entry for entry in self.entries if entry.study.method == "erm"), key=_score, default=None)


def races(summary: Summary) -> dict[str, Race]:
    """For each matrix cell of a search that has a model."""
    if summary.manifest.command != "tune":
        return {}
    found = {}
    for cell in summary.cells:
        entries = [entry for entry in summary.entries if entry.cell == cell and entry.study.winner]
        if entries:
            contenders = [
                Contender(
                    _score(entry), entry.study.method == "erm", bool(entry.study.searched), entry.study.method == BANK
                )
                for entry in entries
            ]
            guard = entries[0].study.proxy_spec.guard
            target_images = _target_images(entries[0], summary)
            chosen = recommend(contenders, summary.objective, _findings(entries[0]), guard, target_images)
            found[cell] = Race(entries, chosen)
    return found


def verdicts(summary: Summary) -> list[Verdict]:
    return [_judge(race, summary) for race in races(summary).values()]


def stored_verdicts(out: Folder) -> list[Verdict]:
    """Those that the report was written with."""
    return [Verdict(**record) for record in out.read_json(layout.VERDICT) or []]


def best_model(entry: Entry) -> str:
    """The folder of the best final run, or else of the winning trial."""
    final = _best_final(entry)
    if final:
        return str(final.model)
    assert entry.study.winner and entry.study.winner.number is not None
    return f"{layout.KEPT_TRIALS}/{layout.trial_run(entry.name, entry.study.winner.number)}"


def _best_final(entry: Entry) -> ResultRow | None:
    """On validation."""
    return max(_finished(entry), key=lambda row: row.objective or 0, default=None)


def _findings(entry: Entry) -> FindingsSummary:
    assert entry.study.findings is not None  # No model trains before them.
    return entry.study.findings


def _score(entry: Entry) -> float:
    """The final runs' mean objective, or else the winning trial's."""
    mean = entry.mean("objective")
    if mean is not None:
        return mean
    assert entry.study.winner
    return entry.study.winner.objective or 0


def _target_images(entry: Entry, summary: Summary) -> int:
    return summary.dataset(entry).target_images if summary.objective == "target" else 0


def _judge(race: Race, summary: Summary) -> Verdict:
    chosen = race.chosen
    findings = _findings(chosen)
    advice = _advise(race, summary)
    statement = verdict_statement(advice, findings)
    return Verdict(
        cell=chosen.cell,
        label=chosen.label,
        model=best_model(chosen),
        shortcut=findings.shortcut,
        headline=statement.headline,
        reads_bias_labels=chosen.study.reads_bias,
        erm_model=best_model(race.erm) if race.erm else None,
        ignores=list(advice.ignores),
        starts_from_names=advice.has_names,
        sites=findings.sites,
        at_target=advice.at_target and advice.at_target.figures,
        reliance=advice.reliance,
        statement=statement,
    )


def _reliance(entry: Entry) -> dict[str, float]:
    final = _best_final(entry)
    columns = final.as_dict() if final else {}
    shares = {key.removeprefix(RELIANCE): share for key, share in columns.items() if key.startswith(RELIANCE)}
    return {name: share for name, share in shares.items() if share is not None}


def _examined(entry: Entry, out: Folder) -> tuple[tuple[str, ...], np.ndarray | None]:
    """What its models ignore, in order, and a plain head's test predictions. `status` reads these without torch."""
    key = entry.study.examination
    unpacked = unpack_arrays(out.read(layout.examination(key))) if key else None
    if unpacked is None:
        return tuple(entry.study.model.ignores), None
    arrays, record = unpacked
    return tuple(record["ignores"]), arrays["plain_predictions"]


def _advise(race: Race, summary: Summary) -> Advice:
    chosen = race.chosen
    erm = race.erm
    ignores, plain = _examined(chosen, summary.out)
    names = _findings(chosen).names
    has_names = names is not None and names.used
    advice = Advice(
        chosen=chosen.label,
        leader=race.entries[race.recommendation.leader].label,
        why=race.recommendation.why,
        is_erm=chosen is erm,
        reads_bias=chosen.study.reads_bias,
        commands=_commands(race, summary.out),
        erm=erm.label if erm else "",
        ignores=ignores,
        over_plain=_over_plain(chosen, plain, summary.out) if ignores or has_names else None,
        has_names=has_names,
        tested=_tested(chosen, summary.objective),
        reliance=_reliance(chosen),
        target_images=_target_images(chosen, summary),
        at_target=_at_target(race, summary),
        spread=summary.dataset(chosen).spread,
        thin_groups=tuple(summary.group_warnings(chosen)),
    )
    if erm and any(entry.is_spared and entry.cell == erm.cell for entry in summary.entries):
        advice = replace(advice, spared=True, can_vouch=_can_vouch(erm, summary.objective))
    others = [entry for entry in race.entries if entry.study.method != "erm"]
    if erm is None or not others:
        return advice
    rival = max(others, key=_score) if chosen is erm else chosen
    can_vouch = chosen is erm and _can_vouch(erm, summary.objective)
    return replace(advice, rival=rival.label, gain=_over_erm(erm, rival, summary.out), can_vouch=can_vouch)


def _at_target(race: Race, summary: Summary) -> AtTarget | None:
    final = _best_final(race.chosen)
    if final is None or not final.target_groups or not final.target_units:
        return None
    card = Scorecard.stored(final.target_groups)
    # Under the `target` objective, these same images chose it from every trial of the search.
    chose = summary.objective == "target" and race.recommendation.why != "few labels"
    choices = sum(entry.study.budget + len(entry.finals) for entry in race.entries) if chose else 1
    low, high = balanced_interval(card, final.target_units, choices)
    scored = {group.label for group in card.groups}
    lacking = [name for label, name in enumerate(summary.dataset(race.chosen).classes) if label not in scored]
    return AtTarget(card.group_mean, low, high, final.target_before, card.images, chose, lacking)


def _commands(race: Race, out: Folder) -> NextCommands:
    def evaluate(entry: Entry) -> str:
        return shlex.join(["raydebias", "evaluate", f"{out}/{best_model(entry)}", "--data", "FOLDER"])

    data = race.chosen.study.settings["data"]
    starts = (["audit"], ["tune", "--space", "own_images"])
    on_data = ["" if data["source"] in GENERATED else with_data(words, data) for words in starts]
    return NextCommands(evaluate(race.chosen), evaluate(race.erm) if race.erm else "", *on_data)


def _finished(entry: Entry) -> list[ResultRow]:
    return [row for row in entry.finals if row.model]


def _predicted(entry: Entry, out: Folder) -> list[gain.Predicted]:
    """Of the final runs whose folders have their test predictions."""
    tested = (gain.read_tested(out, str(row.model)) for row in _finished(entry))
    return [each for each in tested if each]


def _over_erm(erm: Entry, rival: Entry, out: Folder) -> Gain | None:
    if not _finished(erm) or not _finished(rival):
        return None
    base = _predicted(erm, out)
    other = _predicted(rival, out)
    if not base or not other:
        return gain.unpaired_gain(_finished(erm), _finished(rival), _findings(rival))
    runs = gain.runs_of(other, rival.study.seeded)
    return gain.measure_gain(base[0], gain.runs_of(base, erm.study.seeded), runs, _findings(rival))


def _over_plain(chosen: Entry, predictions: np.ndarray | None, out: Folder) -> Gain | None:
    tested = _predicted(chosen, out)
    if not tested or predictions is None:
        return None
    plain = gain.runs_of([tested[0] | {"predictions": predictions}], seeded=False)
    return gain.gain_over_groups(tested[0], plain, gain.runs_of(tested, chosen.study.seeded))


def _tested(entry: Entry, objective: str) -> Tested | None:
    """Of the model that is recommended."""
    final = _best_final(entry)
    if final is None or not final.test_groups or final.objective is None:
        return None
    card = Scorecard.stored(final.test_groups)
    accuracy = card.by_class.group_mean
    # The objective may weigh the classes alike or not, so both kinds of accuracy must fall.
    fell_to = accuracy if _has_fallen(final.objective, max(accuracy, card.accuracy), card.images) else None
    if objective == "worst_group":
        fell_to = card.worst.accuracy if _has_fallen(final.objective, card.worst.accuracy, card.worst.images) else None
    return Tested(final.objective, accuracy, card.images, fell_to, card.knows_bias, final.test_unfamiliar_share)


def _has_fallen(score: float, accuracy: float, images: int) -> bool:
    at_most = wilson_interval(round(accuracy * images), images)[1]
    return bool(accuracy <= score - COLLAPSE and at_most <= score - COLLAPSE / 2)


def _can_vouch(erm: Entry, objective: str) -> bool:
    findings = _findings(erm)
    guarded = erm.study.proxy_spec.guard and objective == "blind" and findings.proxy_says == CANNOT_TELL
    return guarded and not erm.study.model.ignores and any(probe.trusted for probe in findings.probes)


def compared(summary: Summary) -> dict[str, dict[str, str]]:
    """For each cell, the recommended model's folder and then ERM's, by label. Only runs with test predictions count."""
    found = {}
    for cell, race in races(summary).items():
        models = {entry.label: best_model(entry) for entry in (race.chosen, race.erm) if entry}
        tested = {label: model for label, model in models.items() if (summary.out / model).exists(layout.TESTED)}
        if race.chosen.label in tested:
            found[cell] = tested
    return found


def comparisons(summary: Summary) -> dict[str, dict[str, Any]]:
    """For each cell, the models' scorecards, and the pictures that the search stored of them."""
    stored = summary.out.read_json(layout.EXAMPLES) or {}
    found = {}
    for cell, models in compared(summary).items():
        entry = next(entry for entry in summary.entries if entry.cell == cell)
        info = summary.dataset(entry)
        tested = {label: read_tested(summary.out, model) for label, model in models.items()}
        cards = {
            label: describe_scores(run["labels"], run["predictions"], run["bias"], info.classes, info.bias_values)
            for label, run in tested.items()
        }
        found[cell] = {
            "cards": cards,
            "conflicts": int(next(iter(tested.values()))["hard"].sum()),
            "examples": stored[cell] if stored.get(cell, {}).get("models") == models else None,
        }
    return found


def with_data(words: list[str], data: Mapping[str, Any]) -> str:
    """A command on the same images, read in the same way. `data` is a data section."""
    unset = DataSpec()
    unset_root = str(unset.folder)  # As a resumed search has it.
    words = ["raydebias", *words, "--data", data["source"]]
    for key, value in data.items():
        if key not in _NOT_CARRIED and value not in (getattr(unset, key), unset_root):
            text = value if isinstance(value, str) and value.startswith("/") else json.dumps(value, ensure_ascii=False)
            words += ["--set", f"data.{key}={text}"]
    return shlex.join(words)
