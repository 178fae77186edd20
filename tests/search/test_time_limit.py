"""On a clock that each epoch moves by one second."""

import dataclasses
import json
from types import SimpleNamespace
from unittest import mock

import pytest

from raydebias import Output
from raydebias.api import tuning
from raydebias.config.sections import DataSpec, ResolvedProxy
from raydebias.images.readers import choose
from raydebias.learners.base import Round
from raydebias.parallel import DistContext
from raydebias.search import coordinator, driver, estimate
from raydebias.trials.run import run_job
from tests.helpers import ROOT, class_folders, cli, outcomes, search, shapes, space_file, write_rows

SECTIONS = {"methods": {"erm": {}, "logit_adjust": {}}, "search": {"trials": 4, "grace": 1}}


def limited(folder, monkeypatch, seconds):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(coordinator, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def ticking(job):
        for report in run_job(job, DistContext()):
            if isinstance(report, Round):
                clock.now += 1
                timed = {key: dataclasses.replace(each, seconds=each.number) for key, each in report.results.items()}
                report = report._replace(results=timed)
            yield report

    plan, out = tuning.plan_search(space_file(folder, **SECTIONS), folder / "out", None, None, None)
    driver.execute(plan, out, "tune", None, driver.Limits(seconds), reports_of=ticking)
    assert cli("report", out).exit_code == 0
    return Output(str(out)), clock.now


@pytest.mark.parametrize(("seconds", "used", "states", "finals"), [(0, 3, "c", 0), (14, 14, "crc", 2)])
@pytest.mark.slow
def test_it_ends_with_a_model_and_goes_on_later(tmp_path, monkeypatch, seconds, used, states, finals):
    output, now = limited(tmp_path, monkeypatch, seconds)
    assert (now, "".join(row["state"][0] for row in output.trials), len(output.results)) == (used, states, finals)
    (verdict,) = json.loads((tmp_path / "out/verdict.json").read_bytes())
    assert (tmp_path / "out" / verdict["model"] / "model.json").exists()
    assert "time limit" in cli("status", output.path).stdout
    extended, unbroken = search(tmp_path, **SECTIONS), search(tmp_path / "unbroken", **SECTIONS)
    assert outcomes(extended) == outcomes(unbroken) and extended.results == unbroken.results


def test_a_dry_run_resolves_auto_and_estimates(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDEBIAS_CACHE", str(tmp_path / "cache"))
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path, each=10))
    printed = cli("tune", "--space", "own_images", "--data", data, "--dry-run").stdout
    assert "frozen and pretrained, resizing images to 168×168; images at 32×32; ridge proxy; blind objective" in printed
    assert "Estimated time" in printed and not (tmp_path / "cache").exists()
    assert "No estimate" in cli("tune", "--space", "waterbirds", "--dry-run", "--set", f"data.root={tmp_path}").stdout


def test_a_dry_run_takes_a_stored_search_as_resuming_would(tmp_path):
    names = class_folders(tmp_path, classes=("a", "b", "a|b"))
    rows = [{"path": name, "label": name.partition("/")[0]} for name in names]
    data = {"source": str(write_rows(tmp_path / "labels.csv", rows, "path", "label"))}
    with mock.patch.object(choose, "refuse_joined_labels"):  # As a release without that check began it.
        output = search(tmp_path, data=data, search={"trials": 1})
    words = ["tune", "--space", tmp_path / "space.yaml", "--dry-run", "--out"]
    assert "Estimated time" in cli(*words, output.path).stdout
    assert "several labels" in cli(*words, tmp_path / "new").stdout


def test_a_dry_run_prices_short_work_on_the_head_and_long_work_on_the_smallest_workers(tmp_path, monkeypatch):
    def priced(runs, *more):
        monkeypatch.setattr(estimate, "_work", lambda *arguments: estimate._Work(0, 15, runs))
        space = space_file(tmp_path, search={"concurrency": "auto"})
        return cli("tune", "--space", space, "--dry-run", "--cluster", ROOT / "cluster/aws.yaml", *more).stdout

    assert "the head does it alone: 0.05 node-hours, or $0.01" in priced([165] * 4)
    # Twelve GPUs for ten hours and their start, and five idle minutes.
    hours = 10 + 315 / 3600
    dollars = hours * 0.23 + (hours + 5 / 60) * (4 * 0.83 + 2 * 4.63)
    assert f"{hours + 6 * (hours + 5 / 60):.1f} node-hours and ${dollars:.2f}." in priced([3600] * 120)
    dollars = hours * 0.23 + (hours + 5 / 60) * 2 * 0.83
    assert f"${dollars:.2f}." in priced([3600] * 20, "--set", "search.concurrency=2")
    assert cli("tune", "--space", "meta_mixup", "--cluster", ROOT / "cluster/aws.yaml").exit_code == 2


@pytest.mark.parametrize(
    ("source", "ratio", "networks"),
    [("colored-mnist", 0.95, 1), ("colored-mnist", 0.995, 2), ("corrupted-cifar10", 0.995, 1)],
)
def test_the_forecast_counts_the_networks_that_few_conflicts_take(source, ratio, networks):
    """On the digits, 0.5% leave 25 conflicts in validation and 60 in a fold. On photos, ordinary errors add to them."""
    spec = DataSpec(source=source, bias_ratio=ratio)
    proxy = ResolvedProxy(kind="gce", scored_on="enough_folds")
    _, in_trial, _ = estimate._networks(SimpleNamespace(data=spec), estimate._look_at(spec, None), proxy)
    assert len(in_trial) == networks


@pytest.mark.slow
def test_every_method_can_be_timed_on_noise():
    printed = cli("tune", "--space", "all_methods", "--data", "colored-digits", "--trials", 1, "--dry-run").stdout
    assert "Estimated time" in printed
