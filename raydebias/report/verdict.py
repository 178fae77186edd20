"""Which model to use, whether there is a shortcut, and what the test set says of the gain."""

from dataclasses import dataclass

from raydebias.report.findings import STATEMENTS, describe_spread, explain
from raydebias.report.gain import measure_gain
from raydebias.report.summary import Entry, Summary
from raydebias.selection.pick import CANNOT_TELL, keeps_erm, pick, shortcut_state
from raydebias.store import layout
from raydebias.store.manifest import ProxySummary, Shortcut
from raydebias.store.rows import ResultRow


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
    for cell in summary.cells if summary.manifest.command == "tune" else ():
        if entries := [entry for entry in summary.entries if entry.cell == cell and _has_model(entry)]:
            methods, proxy = [entry.study.method for entry in entries], _proxy(entries[0])
            scores = [_score(entry) for entry in entries]
            found[cell] = entries[pick(scores, methods, summary.objective, proxy, _guard(entries[0]))], entries
    return found


def verdicts(summary: Summary) -> list[Verdict]:
    return [_judge(chosen, entries, summary) for chosen, entries in recommended(summary).values()]


def _ranked(entry: Entry) -> list[ResultRow]:
    """The final runs that have a model, the best on validation first."""
    return sorted((row for row in entry.finals if row.model), key=lambda row: -(row.objective or 0))


def _has_model(entry: Entry) -> bool:
    return bool(_ranked(entry) or entry.study.winner)


def best_model(entry: Entry) -> str:
    """The folder of the best final run, or else of the winning trial."""
    if finals := _ranked(entry):
        return str(finals[0].model)
    assert entry.study.winner and entry.study.winner.number is not None
    return f"{layout.KEPT_TRIALS}/{layout.trial_run(entry.name, entry.study.winner.number)}"


def _proxy(entry: Entry) -> ProxySummary:
    assert entry.study.proxy_summary is not None  # No model trains before it.
    return entry.study.proxy_summary


def _guard(entry: Entry) -> bool:
    return entry.study.settings["proxy"]["guard"]


def best_erm(entries: list[Entry]) -> Entry | None:
    erms = [entry for entry in entries if entry.study.method == "erm" and _has_model(entry)]
    return max(erms, key=_score, default=None)


def _score(entry: Entry) -> float:
    return entry.mean("objective") or (entry.study.winner and entry.study.winner.objective) or 0


def _judge(chosen: Entry, entries: list[Entry], summary: Summary) -> Verdict:
    proxy = _proxy(chosen)
    advice, measured = _advise(chosen, entries, summary)
    state, reads_bias = shortcut_state(proxy), chosen.study.reads_bias
    marks = ["It read bias labels in training."] * reads_bias
    headline = " ".join([advice, *marks, STATEMENTS[state]])
    spread = summary.dataset(chosen).spread
    doubts = f"Labels that look wrong: {proxy.suspects:,}. `raydebias audit` lists them." * bool(proxy.suspects)
    parts = [
        explain(proxy),
        doubts,
        describe_spread(spread) if spread else "",
        measured,
        *summary.group_warnings(chosen),
    ]
    detail = " ".join(filter(None, parts))
    return Verdict(chosen.cell, chosen.label, best_model(chosen), state, headline, detail, reads_bias)


def _way_to_vouch(proxy: ProxySummary, erm: Entry, summary: Summary) -> list[str]:
    """Only where the guard kept a search from a proxy that it could have used."""
    usable = any(each.trusted for each in proxy.proxies) if proxy.proxies else proxy.hard_train > 0
    if usable and _guard(erm) and summary.objective == "blind" and shortcut_state(proxy) == CANNOT_TELL:
        return ["If you know that there is a shortcut, search again with --set proxy.guard=false and another --out."]
    return []


def _advise(chosen: Entry, entries: list[Entry], summary: Summary) -> tuple[str, str]:
    erm, others = best_erm(entries), [entry for entry in entries if entry.study.method != "erm"]
    if erm is None or not others:
        return f"Use {chosen.label}.", f"There is no {'other method' if erm else 'ERM'} to compare it with."
    rival, proxy = max(others, key=_score) if chosen is erm else chosen, _proxy(chosen)
    tested = erm.values("objective") and rival.values("objective")
    gain = measure_gain(summary.out, _ranked(erm)[0], _ranked(rival)[0], proxy) if tested else None
    measured = f"Against {erm.label}, {rival.label} scores {gain}." if gain else "No test images compare the methods."
    if chosen is erm:
        reason = f"No method beats {erm.label} on validation."
        if _score(rival) > _score(erm) and keeps_erm(summary.objective, proxy, _guard(erm)):
            reason = f"{rival.label} leads on validation, but that counts only where a shortcut was found."
        elif _score(rival) > _score(erm):
            reason = f"{rival.label} leads {erm.label} on validation by less than a standard error."
        return "No gain: use ERM.", " ".join([reason, measured, *_way_to_vouch(proxy, erm, summary)])
    if (leader := max(entries, key=_score)) is not chosen:
        measured = f"{leader.label} leads {chosen.label} on validation by less than a standard error. {measured}"
    if gain and gain.enough and gain.low > 0 and not gain.outweighed:
        return f"Gain: use {chosen.label}.", measured
    if gain and gain.enough and gain.high < 0:
        return f"Not confirmed: validation picks {chosen.label}, but it loses to ERM on the test images.", measured
    reason = "the test images show no clear gain" if gain else "it has not been tested against ERM"
    return f"Not proven: validation picks {chosen.label}, but {reason}.", measured
