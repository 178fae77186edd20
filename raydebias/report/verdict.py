"""Which model to use, whether there is a shortcut, and what the test set says of the gain."""

from dataclasses import dataclass
from statistics import fmean

from raydebias.report.findings import STATEMENTS, describe_spread, explain
from raydebias.report.gain import measure_gain
from raydebias.report.summary import Entry, Summary
from raydebias.selection.pick import Shortcut, pick, shortcut_state
from raydebias.store import layout
from raydebias.store.tables import Row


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


def recommended(summary: Summary) -> dict[str, tuple[Entry, list[Entry]]]:
    """For each matrix cell of a search that has a model: the study to use, and all that have one."""
    found = {}
    for cell in summary.cells if summary.record["command"] == "tune" else ():
        if entries := [entry for entry in summary.entries if entry.cell == cell and runs(entry)]:
            methods, proxy = [entry.record["method"] for entry in entries], entries[0].record["proxy_summary"]
            found[cell] = entries[pick([*map(_score, entries)], methods, summary.objective, proxy)], entries
    return found


def verdicts(summary: Summary) -> list[Verdict]:
    return [_judge(chosen, entries, summary) for chosen, entries in recommended(summary).values()]


def runs(entry: Entry) -> list[Row]:
    """A study's final runs, or else its winning trial. The best on validation is first."""
    if finals := [row for row in entry.finals if row["model"]]:
        return sorted(finals, key=lambda row: -row["objective"])
    if not (winner := entry.record["winner"]):
        return []
    model = f"{layout.KEPT_TRIALS}/{layout.trial_run(entry.name, winner['number'])}"
    return [{"objective": winner["objective"], "model": model}]


def best_erm(entries: list[Entry]) -> Entry | None:
    erms = [entry for entry in entries if entry.record["method"] == "erm" and runs(entry)]
    return max(erms, key=_score, default=None)


def _score(entry: Entry) -> float:
    return fmean(row["objective"] for row in runs(entry))


def _judge(chosen: Entry, entries: list[Entry], summary: Summary) -> Verdict:
    proxy = chosen.record["proxy_summary"]
    advice, measured = _advise(chosen, entries, summary)
    state, reads_bias = shortcut_state(proxy), chosen.record["reads_bias"]
    marks = ["It read bias labels in training."] * reads_bias
    headline = " ".join([advice, *marks, STATEMENTS[state]])
    spread = summary.record["datasets"][chosen.record["fingerprint"]].get("spread")
    doubts = proxy.get("suspects") and f"Labels that look wrong: {proxy['suspects']:,}. `raydebias audit` lists them."
    parts = [explain(proxy), doubts, spread and describe_spread(spread), measured, *summary.group_warnings(chosen)]
    detail = " ".join(filter(None, parts))
    return Verdict(chosen.cell, chosen.label, runs(chosen)[0]["model"], state, headline, detail, reads_bias)


def _advise(chosen: Entry, entries: list[Entry], summary: Summary) -> tuple[str, str]:
    erm, others = best_erm(entries), [entry for entry in entries if entry.record["method"] != "erm"]
    if erm is None or not others:
        return f"Use {chosen.label}.", f"There is no {'other method' if erm else 'ERM'} to compare it with."
    rival, proxy = max(others, key=_score) if chosen is erm else chosen, chosen.record["proxy_summary"]
    tested = erm.values("objective") and rival.values("objective")
    gain = measure_gain(summary.out, runs(erm)[0], runs(rival)[0], proxy) if tested else None
    measured = f"Against {erm.label}, {rival.label} scores {gain}." if gain else "No test images compare the methods."
    if chosen is erm:
        reason = f"No method beats {erm.label} on validation."
        if _score(rival) > _score(erm):
            reason = f"With nothing to debias against, the lead of {rival.label} on validation is taken for chance."
        return "No gain: use ERM.", f"{reason} {measured}"
    if (leader := max(entries, key=_score)) is not chosen:
        measured = f"{leader.label} leads {chosen.label} on validation by less than a standard error. {measured}"
    if gain and gain.enough and gain.low > 0 and not gain.outweighed:
        return f"Gain: use {chosen.label}.", measured
    if gain and gain.enough and gain.high < 0:
        return f"Not confirmed: validation picks {chosen.label}, but it loses to ERM on the test images.", measured
    reason = "the test images show no clear gain" if gain else "it has not been tested against ERM"
    return f"Not proven: validation picks {chosen.label}, but {reason}.", measured
