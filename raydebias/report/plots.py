"""The report's figures. A figure of one method has a colour for each matrix cell."""

import base64
import dataclasses
import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from raydebias.config.plan import RATIOS
from raydebias.report.effects import Curves
from raydebias.report.summary import Entry, Summary
from raydebias.selection.effects import Curve
from raydebias.wording.effects import parameter_name, short_value

MOST_ROWS = 20
FEWEST_COLUMNS = 4  # So that the legend fits.
PANEL = (1.35, 1.95)  # Its width and height with its labels, in inches like the next two.
LEFT = 0.65
TOP = 0.75
BAND_ALPHA = 0.15
CYCLE = 10  # In matplotlib's cycle.
MARKERS = "osD^"  # One for each time round the colours.
# Without parse_math, a dollar sign in a user's label would start a formula.
style = matplotlib.rc_context(
    {
        "text.parse_math": False,
        "font.size": 9,
        "svg.fonttype": "none",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)


def _saved(figure: Figure, kind: str, metadata: dict[str, Any]) -> bytes:
    data = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # About glyphs that the font lacks.
        figure.savefig(data, format=kind, metadata=metadata, dpi=130)
    return data.getvalue()


def as_address(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


@style
def accuracy_by_ratio(summary: Summary) -> str | None:
    lines: dict[str, list[Entry]] = {}
    column = summary.metrics[0]
    ratio = next((key for key in RATIOS if key in summary.manifest.space["matrix"]), "")
    shown = set()
    for entry in summary.entries:
        if entry.study.cell.get(ratio) and entry.values(column):
            rest = (f"{key}={value}" for key, value in entry.study.cell.items() if key != ratio)
            lines.setdefault(" ".join([entry.label, *rest]), []).append(entry)
            shown.add(entry.study.cell[ratio])
    if len(shown) < 2:
        return None
    ratios = sorted(shown)
    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    handles: list[Any] = []
    for index, line in enumerate(lines.values()):
        line.sort(key=lambda entry: entry.study.cell[ratio])
        places = [ratios.index(entry.study.cell[ratio]) for entry in line]
        means = [100 * (entry.mean(column) or 0) for entry in line]
        spreads = [100 * (entry.spread(column) or 0) for entry in line]
        marker = MARKERS[index // CYCLE % len(MARKERS)]
        handles.append(axes.errorbar(places, means, spreads, marker=marker, capsize=3))
    axes.set_xticks(range(len(ratios)), map(str, ratios))
    axes.set(xlabel="share of training images that follow the shortcut", ylabel=f"{column.replace('_', ' ')} (%)")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(handles, list(lines), loc="outside right upper", frameon=False)
    return as_address(_saved(figure, "svg", {"Date": None}), "svg+xml")


@style
def effects_figure(summary: Summary, curves: Curves) -> tuple[bytes, bytes] | None:
    """As PNG and PDF: a row for each method, a panel for each parameter, and a colour for each matrix cell."""
    panels: dict[str, dict[str, list[tuple[int, Curve]]]] = {}
    cells = summary.cells[:CYCLE]
    for entry in summary.entries:
        if entry.cell in cells:
            for curve in curves.get(entry.name, []):
                panel = panels.setdefault(entry.label, {}).setdefault(curve.axis.key, [])
                panel.append((cells.index(entry.cell), curve))
    rows = list(panels.items())[:MOST_ROWS]
    if not rows:
        return None
    columns = max(max(len(row) for _, row in rows), FEWEST_COLUMNS)
    # Laid out by hand, in inches, since matplotlib's own layout takes seconds for so many panels.
    width = PANEL[0] * columns + LEFT
    height = PANEL[1] * len(rows) + TOP
    figure = Figure((width, height))
    margins = {"left": LEFT / width, "right": 1 - 0.15 / width, "top": 1 - TOP / height, "bottom": 0.5 / height}
    grid = figure.add_gridspec(len(rows), columns, wspace=0.14, hspace=0.62, **margins)
    for number, (label, row) in enumerate(rows):
        first = None
        for column, key in enumerate(sorted(row, key=lambda key: key.startswith("train."))):
            axes = figure.add_subplot(grid[number, column], sharey=first)
            axes.tick_params(labelleft=first is None, labelsize=8)
            axes.set_xlabel(parameter_name(key), labelpad=2)
            _draw_curves(axes, row[key])
            first = first or axes
        assert first is not None
        first.set_title(label, loc="left", fontweight="bold", y=1)
        first.set_ylabel("validation score (%)")
    lines = [Line2D([], [], color=f"C{at}", label=cell.removeprefix("data.")) for at, cell in enumerate(cells) if cell]
    dot = Line2D([], [], color="grey", marker="o", linestyle="", markersize=4, label="ties with the best")
    band = Patch(color="grey", alpha=BAND_ALPHA, label="95% interval")
    figure.legend(handles=[*lines, dot, band], loc="upper left", ncols=columns + 1, frameon=False)
    return _saved(figure, "png", {}), _saved(figure, "pdf", {"CreationDate": None})


def _draw_curves(axes: Axes, curves: list[tuple[int, Curve]]) -> None:
    """Values stand evenly, as they do along a range. Those that are plain choices are not joined."""
    drawn = dict.fromkeys(value for _, curve in curves for value in curve.axis.choices)  # Not all cells drew each.
    axis = dataclasses.replace(curves[0][1].axis, choices=list(drawn))
    values = axis.values()
    choices = len(axis.choices)
    where = np.arange(len(values), dtype=float)
    where[choices:] += 1.5 * bool(choices)  # A gap, so that a choice's label clears the range's first.
    for colour, (_, points) in curves:
        places = where[[values.index(point.value) for point in points]]
        score, low, high = 100 * np.array([(point.score, point.low, point.high) for point in points]).T
        ranged = np.array([axis.in_range(point.value) for point in points])
        ties = np.array([point.ties for point in points])
        places[~ranged] += 0.15 * (colour - (len(curves) - 1) / 2)
        axes.plot(places[ranged], score[ranged], color=f"C{colour}")
        axes.fill_between(places[ranged], low[ranged], high[ranged], color=f"C{colour}", alpha=BAND_ALPHA, linewidth=0)
        if not ranged.all():
            axes.vlines(places[~ranged], low[~ranged], high[~ranged], f"C{colour}", alpha=3 * BAND_ALPHA, linewidth=3)
            axes.plot(places[~ranged], score[~ranged], "_", color=f"C{colour}")
        axes.plot(places[ties], score[ties], "o", color=f"C{colour}", markersize=3)
    ticks = sorted({*range(choices), *np.linspace(choices, len(values) - 1, 3 if axis.bounds else 0, dtype=int)})
    axes.set_xticks(where[ticks], [short_value(values[at]) for at in ticks])
    axes.set_xlim(-0.9, where[-1] + 0.9)
