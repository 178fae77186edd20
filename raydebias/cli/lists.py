"""What `audit` and `evaluate` print."""

import io
from typing import TYPE_CHECKING, Any

import click
from rich.box import Box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raydebias.store import layout
from raydebias.store.folder import Folder

if TYPE_CHECKING:
    from raydebias.auditing.audit import Audit

SHOWN = 20
# No lines but a rule of hyphens under the header.
_PLAIN = Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)
_UNLIMITED_WIDTH = 10**6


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
    click.echo(
        "\n".join(["", *found.summary["findings"], "", *found.summary["warnings"], f"\nPage: {out}/{layout.AUDIT}"])
    )
    lists = found.summary["lists"]
    click.echo(f"Images to check: {out}/{lists[layout.CONFLICTS]}\nImages to mark: {out}/{lists[layout.TO_MARK]}")
    if found.commands:
        click.echo(f"Once you have saved corrections on the page: {found.commands[-1]}")


def print_evaluation(card: dict[str, Any]) -> None:
    from raydebias.report.scorecard import group_name

    def score(found: dict[str, Any]) -> str:
        low, high = found["interval"]
        return f"{100 * found['accuracy']:.1f} ({100 * low:.1f} to {100 * high:.1f})"

    click.echo(f"{card['scored']}\n")
    worst = card["worst_group"]
    groups = card["groups"]
    if len(groups) > SHOWN:
        groups = sorted(groups, key=lambda group: group["accuracy"])
    rows = [["class", "bias", "images", "accuracy (95% interval)"]]
    for group in groups[:SHOWN]:
        rows.append([group["label"], group["bias"] or "–", str(group["images"]), score(group)])
    print_table(rows)
    _note_the_rest(len(groups))
    click.echo(f"\nAccuracy: {score(card)} on {card['images']:,} images.")
    click.echo(f"Mean over groups: {100 * card['group_mean_accuracy']:.1f}.")
    click.echo(f"Worst group: {group_name(worst, card)}, {score(worst)}.")
    click.echo("\n".join([*card["warnings"], f"\nPage: {card['page']}, beside {layout.EVALUATION}"]))
