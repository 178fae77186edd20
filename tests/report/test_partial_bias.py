"""Where only some test images have a bias value, the rest count too."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from raydebias.report.gain import gain_over_groups, runs_of
from tests.helpers import cli, search, shapes, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """Half of the test images have no bias value, and the rings among those are mislabelled as bars."""
    folder = tmp_path_factory.mktemp("partial")
    rows = shapes(folder, ratio=0.5, each=60, tested=24)
    for row in rows[-24:]:
        row |= {"bias": "", "label": "bar"}
    data = {"source": str(write_rows(folder / "labels.csv", rows)), "copies": "exact"}
    return folder, search(
        folder, data=data, model={"backbone": "mlp"}, search={"trials": 1}, train={"epochs": 30, "lr": 1e-3}
    )


def test_the_results_and_the_report_cover_the_rest(searched):
    folder, output = searched
    (run,) = output.results
    accuracies = {(label, bias): right / size for label, bias, size, right in run["test_groups"]}
    assert sum(size for _, _, size, _ in run["test_groups"]) == 48
    rest = accuracies.pop((0, -1))
    assert run["test_worst_group_accuracy"] == rest < min(accuracies.values())
    assert run["test_group_mean_accuracy"] == pytest.approx(fmean([rest, *accuracies.values()]))
    assert cli("report", output.path).exit_code == 0
    page = (folder / "out/report.html").read_text(encoding="utf-8")
    assert f'bar with no bias value: <span class="figure">{100 * rest:.1f}' in page
    assert "<th>no bias value</th>" in page


def test_evaluate_covers_the_rest(searched, tmp_path):
    folder, output = searched
    (run,) = output.results
    printed = cli("evaluate", Path(output.path, run["model"]), "--data", folder / "labels.csv", "--out", tmp_path)
    card = json.loads((tmp_path / "evaluation.json").read_bytes())
    assert card["worst_group_accuracy"] == run["test_worst_group_accuracy"]
    assert card["group_mean_accuracy"] == pytest.approx(run["test_group_mean_accuracy"])
    assert "Worst group: bar with no bias value" in printed.stdout


@pytest.mark.parametrize(("unknown", "points", "groups"), [(20, -0.2, 3), (5, 0, 2)])
def test_the_gain_covers_the_rest_and_a_few_images_do_not_sway_its_mean(unknown, points, groups):
    bias = np.repeat([0, 1, -1], [20, 20, unknown])
    labels = np.zeros(len(bias), int)
    base = {"labels": labels, "bias": bias, "units": np.arange(len(bias)), "predictions": labels}
    wrong = np.arange(len(bias)) >= 40 + 0.4 * unknown
    gain = gain_over_groups(base, runs_of([base], False), runs_of([base | {"predictions": wrong.astype(int)}], False))
    assert gain.points == pytest.approx(points)
    assert gain.interval
    assert f"{groups} groups" in gain.where
    assert gain.worst == (1, 0.4)
