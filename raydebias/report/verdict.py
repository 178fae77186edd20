"""Which model to use, whether there is a shortcut, and what the test set says of the gain."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from raydebias.models.nuisances.registry import NUISANCES, in_order
from raydebias.report.gain import Gain, gain_over_groups, measure_gain, read_tested
from raydebias.report.summary import Entry, Summary
from raydebias.selection.examination import Examination
from raydebias.selection.recommendation import Contender, Recommendation, recommend
from raydebias.store import layout
from raydebias.store.findings import CANNOT_TELL, FindingsSummary, Shortcut
from raydebias.store.folder import Folder
from raydebias.store.rows import RELIANCE, ResultRow
from raydebias.wording.findings import describe_spread, describe_suspects, explain
from raydebias.wording.reliance import describe_reliance
from raydebias.wording.verdict import Advice, comparison, headline


@dataclass(frozen=True)
class Verdict:
    """Only `headline` and `detail` depend on the test set."""

    cell: str
    label: str  # The recommended method.
    model: str  # Its run with the best validation score, relative to the output folder.
    shortcut: Shortcut
    headline: str
    detail: str
    reads_bias_labels: bool
    erm_model: str | None
    ignores: list[str]
    reliance: dict[str, float]  # Of the model, where it was measured.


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
            contenders = [Contender(_score(e), e.study.method == "erm", bool(e.study.searched)) for e in entries]
            guard = entries[0].study.proxy_spec.guard
            found[cell] = Race(entries, recommend(contenders, summary.objective, _findings(entries[0]), guard))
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
    return max((row for row in entry.finals if row.model), key=lambda row: row.objective or 0, default=None)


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


def _judge(race: Race, summary: Summary) -> Verdict:
    chosen = race.chosen
    findings = _findings(chosen)
    ignores = in_order(chosen.study.model.ignores)
    advice = replace(_advise(race, summary), ignores=tuple(ignores))
    if ignores:
        advice = _beside_plain(advice, chosen, summary.out)
    sentences = explain(findings, ignores)
    reliance = _reliance(chosen)
    if reliance:
        sentences.append(describe_reliance("The recommended model", reliance))
    if findings.suspects:
        sentences.append(describe_suspects(findings.suspects, "`raydebias audit`"))
    spread = summary.dataset(chosen).spread
    if spread:
        sentences.append(describe_spread(spread))
    sentences += comparison(advice)
    sentences += summary.group_warnings(chosen)
    return Verdict(
        cell=chosen.cell,
        label=chosen.label,
        model=best_model(chosen),
        shortcut=findings.shortcut,
        headline=headline(advice, findings),
        detail=" ".join(sentences),
        reads_bias_labels=chosen.study.reads_bias,
        erm_model=best_model(race.erm) if race.erm else None,
        ignores=ignores,
        reliance=reliance,
    )


def _reliance(entry: Entry) -> dict[str, float]:
    final = _best_final(entry)
    shares = {name: final.column(f"{RELIANCE}{name}") for name in NUISANCES} if final else {}
    return {name: share for name, share in shares.items() if share is not None}


def _beside_plain(advice: Advice, chosen: Entry, out: Folder) -> Advice:
    tested = read_tested(out, best_model(chosen))
    examination = Examination.load(out, chosen.study.examination) if chosen.study.examination else None
    if not tested or examination is None:
        return advice
    gain = gain_over_groups(tested | {"predictions": examination.plain_predictions.numpy()}, tested)
    return replace(advice, gain_over_plain=str(gain), against_plain=_outcome(gain))


def _advise(race: Race, summary: Summary) -> Advice:
    chosen = race.chosen
    erm = race.erm
    leader = race.entries[race.recommendation.leader]
    advice = Advice("no erm", chosen.label, leader.label, race.recommendation.why, chosen.study.reads_bias)
    others = [entry for entry in race.entries if entry.study.method != "erm"]
    if erm is None:
        return advice
    if not others:
        return replace(advice, outcome="no rival")
    rival = max(others, key=_score) if chosen is erm else chosen
    base = _best_final(erm)
    other = _best_final(rival)
    gain = measure_gain(summary.out, base, other, _findings(chosen)) if base and other else None
    advice = replace(advice, erm=erm.label, rival=rival.label, gain=str(gain or ""))
    if chosen is erm:
        return replace(advice, outcome="erm stands", can_vouch=_can_vouch(erm, summary.objective))
    return replace(advice, outcome=_outcome(gain) if gain else "untested")


def _outcome(gain: Gain) -> Literal["gain", "loss", "unclear"]:
    if gain.enough and gain.low > 0 and not gain.outweighed:
        return "gain"
    if gain.enough and gain.high < 0:
        return "loss"
    return "unclear"


def _can_vouch(erm: Entry, objective: str) -> bool:
    findings = _findings(erm)
    guarded = erm.study.proxy_spec.guard and objective == "blind" and findings.proxy_says == CANNOT_TELL
    return guarded and not erm.study.model.ignores and any(probe.trusted for probe in findings.probes)
