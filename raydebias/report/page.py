"""report.html, verdict.json and the table's files."""

import copy
import json
import shlex
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from raydebias.config.plan import data_title
from raydebias.config.sections import BY_CONFLICTS, DataSpec
from raydebias.examine.examination import Examination
from raydebias.examine.folds import scoring_folds
from raydebias.examine.proxies.registry import ignored_settings
from raydebias.report import formats, plots
from raydebias.report.effects import effects_csv, effects_table, find_curves
from raydebias.report.render import Strip, edits_strip, private_folders, render, without_folders
from raydebias.report.summary import Entry, Summary
from raydebias.report.verdict import comparisons, verdicts
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.output import DatasetSummary, Output, StudyEntry
from raydebias.store.tables import in_effect
from raydebias.store.written import Written
from raydebias.wording.evaluation import NO_VALUE


def write_report(output: Output) -> None:
    summary = Summary(output)
    out = summary.out
    found = verdicts(summary)
    written = Written(out)
    written.write_json(layout.VERDICT, [verdict.model_dump() for verdict in found])
    compared = comparisons(summary)
    private = private_folders([entry.study.settings["data"] for entry in summary.entries], _pictured(compared))
    drawn = _for_figures(summary, private)
    curves = find_curves(summary)
    written.write(layout.EFFECTS, effects_csv(summary, curves).encode())
    figures = plots.effects_figure(drawn, curves) or ()
    for name, figure in zip(layout.EFFECTS_FIGURES, figures, strict=False):
        written.write(name, figure)
    studies = {entry.cell: entry.study for entry in summary.entries}
    status = out.read_json(layout.STATUS) or {}
    page = render(
        "report.html",
        private,
        summary=summary,
        finished=status.get("state") == "finished",
        verdicts=found,
        data_name=data_title(entry.study.settings["data"]["source"] for entry in summary.entries),
        edits={cell: _edits(out, study) for cell, study in studies.items()},
        predict=lambda model: shlex.join(["raydebias", "predict", f"{out}/{model}", "FOLDER"]),
        comparisons=compared,
        by_ratio=plots.accuracy_by_ratio(drawn),
        effects=effects_table(summary, curves),
        effects_figure=plots.as_address(figures[0], "png") if figures else None,
        command=lambda entry: retrain_command(entry, summary),
        groups=lambda entry: group_table(entry, summary.dataset(entry)),
    )
    written.write(layout.REPORT, page)
    formats.write_tables(summary, written)


def _edits(out: Folder, study: StudyEntry) -> Strip | None:
    examination = Examination.load(out, study.examination) if study.examination else None
    return edits_strip(examination.shown, examination.ignored.changes_pictures) if examination else None


def _pictured(compared: dict[str, dict[str, Any]]) -> Iterator[str]:
    for examples in filter(None, (cell["examples"] for cell in compared.values())):
        strips = filter(None, [examples.get("words"), *examples.get("cues", [])])
        of_cues = [row["pictures"] for strip in strips for row in strip["rows"]]
        for pictures in (*examples["mistakes"].values(), *examples["conflicts"], *of_cues):
            yield from (picture["path"] for picture in pictures)


def _for_figures(summary: Summary, private: set[str]) -> Summary:
    """Their legends name the matrix cells, which may be paths."""
    drawn = copy.deepcopy(summary)
    for entry in drawn.entries:
        for key, value in entry.study.cell.items():
            if isinstance(value, str):
                entry.study.cell[key] = without_folders(value, private)
    return drawn


def retrain_command(entry: Entry, summary: Summary) -> str:
    """Repeats the winner's first final run. Every value in use is spelled out, so later defaults change nothing."""
    study = entry.study
    space = summary.manifest.space
    assert study.winner is not None
    data = study.settings["data"]
    label = study.method.rpartition(":")[2]
    unset = DataSpec()
    values = {f"data.{key}": value for key, value in data.items() if key != "source" and value != getattr(unset, key)}
    values |= {"model": study.model.model_dump(), "proxy": _proxy_settings(study)}
    for key, value in in_effect(study.method, study.winner.config).items():
        values[key if key == "train" else f"methods.{label}.{key}"] = value
    values |= {"search.objective": summary.objective, "resources.cpus": space["resources"]["cpus"]}
    seed = entry.finals[0].seed if entry.finals else space["search"]["seed"]
    words = ["raydebias", "train", "--method", study.method, "--data", data["source"], "--seed", str(seed)]
    sets = (shlex.quote(f"{key}={json.dumps(value, ensure_ascii=False)}") for key, value in values.items())
    return " \\\n  --set ".join([shlex.join(words), *sets])


def _proxy_settings(study: StudyEntry) -> dict[str, Any]:
    spec = study.proxy_spec
    findings = study.findings
    settings = spec.model_dump(exclude=set(ignored_settings(spec.kind)))
    if spec.scored_on in BY_CONFLICTS and findings:  # However many folds scored it, a final run trains on them all.
        in_folds = scoring_folds(spec, findings.train_conflicts, findings.val_conflicts, findings.evidence)
        settings["scored_on"] = "one_fold" if in_folds else "val"
    return settings


def group_table(entry: Entry, info: DatasetSummary) -> dict[str, Any] | None:
    """Test accuracy over the seeds, with a row for each class and a column for each bias value."""
    scores: dict[tuple[int, int], list[float]] = {}
    for card in entry.scorecards:
        for group in card.groups:
            scores.setdefault((group.label, group.bias), []).append(group.accuracy)
    if not scores:
        return None
    means = {group: fmean(accuracies) for group, accuracies in scores.items()}
    labels = sorted({label for label, _ in means})
    columns = sorted({bias for _, bias in means})
    rest = NO_VALUE if len(columns) > 1 else "all"
    return {
        "columns": [info.bias_values[bias] if bias >= 0 else rest for bias in columns],
        "rows": [(info.classes[label], [means.get((label, bias)) for bias in columns]) for label in labels],
    }
