"""What the commands print. Slow imports stay in the bodies, since `status` is run again and again."""

import io
import shlex
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING, Any

import click
from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raydebias.config.plan import Plan
from raydebias.config.ranges import describe, flatten
from raydebias.report.searches import Standing, describe_usage, study_table
from raydebias.report.summary import Summary
from raydebias.store import layout
from raydebias.store.activity import read_activity
from raydebias.store.folder import Folder
from raydebias.store.locked_output import appendable_folder
from raydebias.store.output import Output
from raydebias.wording.evaluation import describe_interval, group_name
from raydebias.wording.findings import at_cell
from raydebias.wording.statement import TITLES, Statement, counted

if TYPE_CHECKING:
    from raydebias.auditing.audit import Audit

SHOWN = 20
CUES_SHOWN = 5
WIDEST = 118
LISTS = {
    layout.SUSPECTS: "Labels that look wrong",
    layout.CONFLICTS: "Conflicts, which may be mislabelled too",
    layout.TO_MARK: "Images to mark",
    layout.TO_LABEL: "Images to label",
}
# No lines but a rule of hyphens under the header.
_PLAIN = Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)
_UNLIMITED_WIDTH = 10**6
if TYPE_CHECKING:
    from raydebias.report.verdict import Verdict


def print_table(rows: list[list[str]]) -> None:
    """The first row is the header. No cell is wrapped, cut, or read as markup."""
    header, *body = rows
    table = Table(box=_PLAIN, show_edge=False, padding=(0, 1, 0, 0))
    for title in header:
        table.add_column(Text(title))
    for row in body:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=_UNLIMITED_WIDTH, force_terminal=False, force_jupyter=False).print(table)
    for line in text.getvalue().removesuffix("\n").split("\n"):
        click.echo(line.rstrip())


def _note_the_rest(count: int, shown: int = SHOWN) -> None:
    if count > shown:
        click.echo(f"  ({shown} of {count:,}; the page has them all)")


def print_statement(statement: Statement, lead: str = "") -> None:
    """`lead` stands before the headline."""
    click.echo()
    for warning in statement.warnings:
        print_wrapped(f"Warning: {warning}")
    print_wrapped(f"{lead}{statement.headline}")
    for part, sentences in (("data", statement.data), ("model", statement.model)):
        click.echo(f"\n{TITLES[part]}:")
        print_wrapped(" ".join(sentences), "  ")
    click.echo(f"\n{TITLES['next']}:")
    for step in statement.next:
        print_wrapped(step.text, "  - ")
        if step.command:
            click.echo(f"      {step.command}")
    click.echo()


def print_wrapped(text: str, start: str = "") -> None:
    """In a file a paragraph stays one line, so that it can be searched."""
    if not sys.stdout.isatty():
        click.echo(start + text)
        return
    width = min(shutil.get_terminal_size().columns, WIDEST)
    wrapper = textwrap.TextWrapper(width, start, " " * len(start), break_long_words=False, break_on_hyphens=False)
    click.echo(wrapper.fill(text))


def print_audit(found: "Audit", out: Folder) -> None:
    click.echo(f"{found.about}\n")
    print_table(found.counts[: SHOWN + 1])
    _note_the_rest(len(found.counts) - 1)
    for title, lines in found.faults.items():
        click.echo("\n  ".join([f"\n{title}: {len(lines)}", *lines[:SHOWN]]))
        _note_the_rest(len(lines))
    for warning in found.notes:
        click.echo(warning)
    print_statement(found.statement)
    click.echo(f"Page, with pictures: {out}/{layout.AUDIT}")
    for name, title in LISTS.items():
        if name in found.useful_lists:
            click.echo(f"{title}: {out}/{found.summary['lists'][name]}")


def print_evaluation(card: dict[str, Any]) -> None:
    def score(found: dict[str, Any] | None) -> str:
        if found is None:
            return "–"
        interval = describe_interval(found)
        return f"{100 * found['accuracy']:.1f} ({interval})" if interval else f"{100 * found['accuracy']:.1f}"

    if card["input"]:
        click.echo(f"{card['input']}\n")
    groups = card["groups"]
    if len(groups) > SHOWN:
        groups = sorted(groups, key=lambda group: group["accuracy"])
    rows = [["class", "bias", "images", "accuracy (95% interval)"]]
    for group in groups[:SHOWN]:
        rows.append([group["label"], group["bias"] or "–", str(group["images"]), score(group)])
    print_table(rows)
    _note_the_rest(len(groups))
    click.echo(f"\nAccuracy: {score(card)} on {counted(card['images'], 'image')}.")
    click.echo(f"Mean over groups: {100 * card['group_mean_accuracy']:.1f}.")
    click.echo(f"Worst group: {group_name(card['worst_group'], card)}, {score(card['worst_group'])}.")
    if card["auc"] is not None:
        click.echo(f"AUC: {100 * card['auc']:.1f}, as the mean over classes.")
    if len(card["by_class"]) <= SHOWN:
        rows = [["class", "recall", "precision", "AUC"]]
        for name, own in card["by_class"].items():
            rows.append([name, *("–" if each is None else f"{100 * each:.1f}" for each in own.values())])
        click.echo()
        print_table(rows)
    if card["cues"]:
        rows = [["accuracy where this cue", "agrees with the label", "contradicts it"]]
        rows += [
            [cue["name"], score(cue["agreeing"]), score(cue["contradicting"])] for cue in card["cues"][:CUES_SHOWN]
        ]
        click.echo()
        print_table(rows)
        _note_the_rest(len(card["cues"]), CUES_SHOWN)
    for warning in card["warnings"]:
        click.echo(warning)
    print_statement(Statement(**card["statement"]))
    click.echo(f"Page, with pictures: {card['page']}, beside {layout.EVALUATION}")


def print_plan(plan: Plan, out: Folder, cluster: str | None) -> None:
    from raydebias.learners.registry import final_runs
    from raydebias.search.estimate import preview

    search = plan.search
    trials = sum(study.budget(search) for study in plan.studies)
    finals = sum(final_runs(study.method, search.final_seeds) for study in plan.studies)
    click.echo(f"{len(plan.studies)} studies, {trials} trials and {finals} final runs, into {out}")
    for name in ("data", "model", "proxy", "matrix", "search", "resources"):
        shown = {key: value for key, value in plan.space[name].items() if f"{name}.{key}" not in plan.space["matrix"]}
        click.echo(f"{name}: {describe(shown)}")
    for study in {study.label: study for study in plan.studies}.values():
        notes = f"{study.method}, {study.budget(search)} trials in each cell"
        if study.reads_bias:
            notes += ", reads bias labels"
        click.echo(f"\n{study.label} ({notes})")
        for key, node in flatten(study.tree).items():
            varied = key in study.cell or f"methods.{study.label}.{key}" in study.cell
            value = "from the matrix" if varied else describe(node)
            click.echo(f"  {key}: {value}")
    click.echo("\n".join(["", *preview(plan, out, cluster)]))


def _print_tables(summary: Summary) -> None:
    for column in summary.metrics:
        click.echo()
        print_table(summary.table(column))
        click.echo(summary.caption(column))
    click.echo("\n".join([*summary.legend(), *summary.warnings()]))


def print_effects(summary: Summary) -> None:
    from raydebias.report.effects import effects_table, find_curves

    table = effects_table(summary, find_curves(summary))
    if table:
        click.echo(f"\n{table.title}:")
        print_table(table.rows)
        print_wrapped(table.caption)
        for meaning in table.meanings:
            print_wrapped(meaning, "  ")
        click.echo(f"Curves: {summary.out}/{layout.EFFECTS_FIGURES[0]}, and {layout.EFFECTS} beside it")


def _print_verdicts(found: list["Verdict"], out: Folder) -> None:
    for verdict in found:
        print_statement(verdict.statement, f"Verdict{at_cell(verdict.cell)}. ")
        click.echo(f"  Model: {out}/{verdict.model}")
        if verdict.erm_model not in (None, verdict.model):
            click.echo(f"  ERM's model: {out}/{verdict.erm_model}")


def print_outcome(output: Output) -> None:
    from raydebias.report.verdict import stored_verdicts

    summary = Summary(output)
    _print_tables(summary)
    if summary.manifest.command == "train":
        for row in output.results:
            click.echo(f"\nModel: {output.path}/{row['model']}")
    else:
        click.echo("\nWinning parameters:")
        for entry in summary.entries:
            if entry.study.winner:
                click.echo(f"  {entry.name} ({entry.winner_text}): {entry.winning_text}")
        # As on the page, what the search was for stands where it is seen first. Here that is at the end.
        if len(summary.cells) == 1:
            print_effects(summary)
        _print_verdicts(stored_verdicts(summary.out), summary.out)
        if len(summary.cells) > 1:
            print_effects(summary)
        click.echo(f"\nReport: {output.path}/{layout.REPORT}")
    if activity := read_activity(summary.out):
        click.echo(f"Used: {describe_usage(activity)}")
    logs = appendable_folder(Folder.at(output.path)) / layout.TENSORBOARD
    click.echo(f"Results: {output.path}/{layout.RESULTS}")
    click.echo(f"Compare runs: tensorboard --logdir {shlex.quote(str(logs))}")


def print_status(output: Output) -> None:
    out = Folder.at(output.path)
    standing = Standing.of(out)
    line = ". ".join(filter(None, [f"{out}: {standing.state}", standing.progress]))
    if standing.activity and not out.exists(layout.STUDY):
        click.echo(f"{line}\nIt has no trials yet. `raydebias logs` shows what it has said.")
        return
    summary = Summary(output)
    click.echo(f"{line}\n")
    print_table(study_table(summary))
    if any(entry.finals for entry in summary.entries):
        from raydebias.report.verdict import verdicts

        _print_tables(summary)
        _print_verdicts(verdicts(summary), summary.out)
