"""What a search's commands print. Slow imports stay in the bodies, since `status` is run again and again."""

import shlex
from typing import TYPE_CHECKING

import click

from raydebias.cli.display import describe_progress
from raydebias.cli.lists import print_statement, print_table, print_wrapped
from raydebias.config.plan import Plan
from raydebias.config.ranges import describe, flatten
from raydebias.report.status import read_status, study_table
from raydebias.report.summary import Summary
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.locked_output import appendable_folder
from raydebias.store.output import Output
from raydebias.wording.findings import at_cell

if TYPE_CHECKING:
    from raydebias.report.verdict import Verdict


def print_plan(plan: Plan, out: Folder) -> None:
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
    click.echo("\n".join(["", *preview(plan, out)]))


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
    logs = appendable_folder(Folder.at(output.path)) / layout.TENSORBOARD
    click.echo(f"Results: {output.path}/{layout.RESULTS}")
    click.echo(f"Compare runs: tensorboard --logdir {shlex.quote(str(logs))}")


def print_status(output: Output) -> None:
    summary = Summary(output)
    state, progress = read_status(Folder.at(output.path))
    line = f"{output.path}: {state}"
    if progress:
        line += f". {describe_progress(progress)}"
    click.echo(f"{line}\n")
    print_table(study_table(summary))
    if any(entry.finals for entry in summary.entries):
        from raydebias.report.verdict import verdicts

        _print_tables(summary)
        _print_verdicts(verdicts(summary), summary.out)
