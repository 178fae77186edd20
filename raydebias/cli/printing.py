"""What the commands print on standard output."""

import shlex
from typing import Any

import click

from raydebias.report.summary import Summary
from raydebias.spec.plan import Plan
from raydebias.spec.ranges import describe, flatten
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.output import Output
from raydebias.store.workspace import appendable_folder


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else describe(value)


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_plan(plan: Plan, out: Folder) -> None:
    search = plan.search
    trials, finals = (
        sum(study.budget(search) for study in plan.studies),
        len(plan.studies) * search.final_seeds,
    )
    click.echo(f"{len(plan.studies)} studies, {trials} trials and {finals} final runs, into {out}")
    for name in ("data", "model", "proxy", "matrix", "search", "resources"):
        shown = {key: value for key, value in plan.space[name].items() if f"{name}.{key}" not in plan.space["matrix"]}
        click.echo(f"{name}: {describe(shown)}")
    for study in {study.label: study for study in plan.studies}.values():
        notes = f"{study.method}, {study.budget(search)} trials in each cell" + ", reads bias labels" * study.reads_bias
        click.echo(f"\n{study.label} ({notes})")
        for key, node in flatten(study.tree).items():
            varied = key in study.cell or f"methods.{study.label}.{key}" in study.cell
            click.echo(f"  {key}: {'from the matrix' if varied else describe(node)}")


def print_outcome(output: Output) -> None:
    summary = Summary(output)
    click.echo()
    print_table(summary.table())
    click.echo("\n".join([summary.caption(), *summary.legend(), *summary.warnings()]))
    if summary.record["command"] == "train":
        for row in output.results:
            click.echo(f"\nModel: {output.path}/{row['model']}")
    elif winners := [entry for entry in summary.entries if entry.record["winner"]]:
        click.echo("\nWinning parameters:")
        for entry in winners:
            winner = entry.record["winner"]
            values = " ".join(f"{key}={_short(value)}" for key, value in entry.winning_parameters.items())
            click.echo(
                f"  {entry.name} (trial {winner['number']}, objective {winner['objective']:.3f}): {values or 'fixed'}"
            )
    logs = appendable_folder(Folder.at(output.path)) / layout.TENSORBOARD
    click.echo(f"\nResults: {output.path}/{layout.RESULTS}")
    click.echo(f"Compare runs: tensorboard --logdir {shlex.quote(str(logs))}")
