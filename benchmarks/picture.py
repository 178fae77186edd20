"""Draws the README's picture from colored_mnist.csv: python benchmarks/picture.py DATA_ROOT"""

import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import torch
import usual
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torchvision.utils import make_grid

from raydebias.config.sections import DataSpec
from raydebias.images.dataset import Split

HERE = Path(__file__).parent


def show_digits(axes: Axes, split: Split, title: str) -> None:
    rows = torch.stack([(split.labels == digit).nonzero()[:3, 0] for digit in range(10)], dim=1)
    axes.imshow(make_grid(split.inputs[rows.flatten()], 10, padding=0).permute(1, 2, 0))
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_axis_off()


def show_accuracies(axes: Axes) -> None:
    lines: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader((HERE / "colored_mnist.csv").read_text().splitlines()):
        lines[row["label"]][row["data.bias_ratio"]].append(100 * float(row["test_accuracy"]))
    for label, line in lines.items():
        ratios = sorted(line)
        means = [statistics.mean(line[ratio]) for ratio in ratios]
        axes.plot(ratios, means, "o-", label=label)
    axes.set(xlabel="share of training images in their digit's colour", ylabel="test accuracy (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)


if __name__ == "__main__":
    dataset, test = usual.datasets(DataSpec(source="colored-mnist", root=sys.argv[1]))
    figure = Figure((9, 3), dpi=110, layout="constrained")
    panels = figure.subplot_mosaic([["train", "accuracy"], ["test", "accuracy"]])
    show_digits(panels["train"], dataset.train, "Training: the colour gives the digit away")
    show_digits(panels["test"], test.whole, "Test: it does not")
    show_accuracies(panels["accuracy"])
    figure.savefig(HERE.parent / "docs" / "colored_mnist.png")
