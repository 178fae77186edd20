"""What `audit` and `evaluate` print."""

from typing import TYPE_CHECKING, Any

import click

from raydebias.store import layout
from raydebias.store.folder import Folder

if TYPE_CHECKING:
    from raydebias.auditing.audit import Audit

SHOWN = 20


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _note_the_rest(count: int) -> None:
    if count > SHOWN:
        click.echo(f"  (the page has the other {count - SHOWN:,})")


def print_audit(found: "Audit", out: Folder) -> None:
    click.echo(f"{found.about}\n")
    print_table(found.counts[: SHOWN + 1])
    _note_the_rest(len(found.counts) - 1)
    for title, lines in found.faults.items():
        click.echo("\n  ".join([f"\n{title}: {len(lines)}", *lines[:SHOWN]]))
        _note_the_rest(len(lines))
    click.echo("\n".join(["", *found.findings, "", *found.warnings, f"\nPage: {out}/{layout.AUDIT}"]))
    lists = found.summary["lists"]
    click.echo(f"Images to check: {out}/{lists[layout.HARD_IMAGES]}\nImages to mark: {out}/{lists[layout.TO_MARK]}")
    if found.commands:
        click.echo(f"Once you have saved corrections on the page: {found.commands[-1]}")


def print_evaluation(card: dict[str, Any]) -> None:
    from raydebias.report.scorecard import group_name

    def score(found: dict[str, Any]) -> str:
        return "{:.1f} ({:.1f} to {:.1f})".format(*(100 * value for value in (found["accuracy"], *found["interval"])))

    click.echo(f"{card['scored']}\n")
    worst = card["worst_group"]
    groups = card["groups"] if len(card["groups"]) <= SHOWN else sorted(card["groups"], key=lambda g: g["accuracy"])
    rows = [[group["label"], group["bias"] or "–", str(group["images"]), score(group)] for group in groups[:SHOWN]]
    print_table([["class", "bias", "images", "accuracy (95% interval)"], *rows])
    _note_the_rest(len(groups))
    click.echo(f"\nAccuracy: {score(card)} on {card['images']:,} images.")
    click.echo(f"Mean over groups: {100 * card['group_mean_accuracy']:.1f}.")
    click.echo(f"Worst group: {group_name(worst, card)}, {score(worst)}.")
    click.echo("\n".join([*card["warnings"], f"\nPage: {card['page']}, beside {layout.EVALUATION}"]))
