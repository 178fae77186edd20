"""Several people's searches in one place: whose each is, and how they are listed, followed, stopped and compared."""

import csv
import json
import logging
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from raydebias import InputError, Output, RunError
from raydebias.api import tuning
from raydebias.config.sections import Resources
from raydebias.launch.capacity import Capacity, Nodes, worth_asking
from raydebias.launch.cluster import Cluster
from raydebias.launch.sharing import own_part
from raydebias.report import searches
from raydebias.search import driver
from raydebias.store import activity, layout
from raydebias.store.activity import Usage, read_activity
from raydebias.store.folder import Folder
from raydebias.trials.job import JobResult
from tests.helpers import cli, in_process, outcomes, search, space_file, without_ray


@pytest.fixture(autouse=True)
def team(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDEBIAS_OUT", str(tmp_path / "team"))
    monkeypatch.setenv("RAYDEBIAS_USER", "ana")
    monkeypatch.setattr(activity, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(searches, "LOOK_SECONDS", 0.02)


def test_two_people_who_run_one_space_get_a_folder_each_and_keep_it(tmp_path, monkeypatch):
    def tune(name, **options):
        monkeypatch.setenv("RAYDEBIAS_USER", name)
        with without_ray():
            return tuning.tune(space_file(tmp_path), **{"trials": 1} | options).path

    usual = str(tmp_path / "team/space-colored-digits")
    assert [tune(name) for name in ("ana", "ben", "ben", "ana")] == [usual, f"{usual}-ben", f"{usual}-ben", usual]
    with pytest.raises(InputError, match="belongs to ana, and you are ben"):
        tune("ben", out=usual, trials=2)
    assert len(Output(usual).trials) == 1
    _, _, first, second = cli("searches").stdout.splitlines()
    best = f"{Output(usual).trials[0]['objective']:.3f} (erm)"
    assert first.split()[:3] == [
        usual,
        "ana",
        time.strftime("%Y-%m-%d", time.gmtime(read_activity(Folder(usual)).started)),
    ]
    assert all(part in second for part in ("ben", "finished", "Searching: 2/2", best, "node-hours"))


def test_a_folder_that_is_taken_while_a_search_plans_is_passed_over(tmp_path, monkeypatch):
    def claim_after_ben(folder):
        folder.write_json(layout.ACTIVITY, {"owner": "ben", "started": 0})
        return activity.claim(folder)

    monkeypatch.setattr(tuning, "claim", claim_after_ben)
    with without_ray():
        assert tuning.tune(space_file(tmp_path), trials=1).path.endswith("colored-digits-ana")


def test_a_search_is_followed_and_stopped_from_outside_and_resumes(tmp_path, caplog):
    out, begun, asked = tmp_path / "team/one", threading.Event(), tmp_path / "team/one" / layout.STOP

    logging.getLogger("raydebias").setLevel(logging.NOTSET)

    def held(job):
        for report in in_process(job):
            yield report
            if job.name == "erm/trial-1":
                begun.set()
                while not asked.exists():
                    time.sleep(0.01)
                time.sleep(0.2)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(search, tmp_path, held, out)
        assert begun.wait(60)
        following = threads.submit(lambda: "".join(searches.follow(Folder.at(out))))
        assert searches.searches_table(None)[1][3] == "running"
        assert "has stopped" in searches.stop(searches.find_search("one"))
        with pytest.raises(RunError, match="ana stopped the search"):
            running.result()
    assert all(part in following.result() for part in ("Started by ana", "Searching: ", "ana stopped", "one: stopped"))
    assert not [record for record in caplog.records if record.levelno < logging.WARNING]
    assert "not running" in cli("stop", out).stdout and ": stopped" in cli("status", out).stdout
    used = read_activity(Folder.at(out)).node_hours
    assert outcomes(search(tmp_path, out=out)) == outcomes(search(tmp_path / "unbroken"))
    assert cli("logs", "one").stdout.count("Started by") == 2 and read_activity(Folder.at(out)).node_hours > used > 0


def test_killed_failed_damaged_and_old_searches_are_listed_as_such(tmp_path):
    team = Folder.at(tmp_path / "team")
    (team / "killed").write_json(layout.ACTIVITY, {"owner": "[b]ben", "started": 0, "state": "running", "seen": 0})
    (team / "damaged").write(layout.ACTIVITY, b"{")
    (team / "odd").write_json(layout.ACTIVITY, [1])
    (team / "photos").write("0.png", b"")
    search(tmp_path, out=team.location + "/old", search={"trials": 1})
    (team / "old").remove(layout.ACTIVITY)
    (tmp_path / "empty").mkdir()
    assert cli("tune", "--space", space_file(tmp_path), "--data", tmp_path / "empty").exit_code == 2
    states = {Folder(row[0]).name: row[3] for row in searches.searches_table(None)[1:]}
    assert states.pop("odd") == "unreadable"
    assert states == {"killed": "killed", "damaged": "unreadable", "old": "finished", "space-empty": "failed"}
    assert "[b]ben" in cli("searches").stdout and "no trials yet" in cli("status", team / "space-empty").stdout
    # By another machine's clock, a running search may look killed.
    assert "If it still runs" in cli("stop", "killed/").stdout and (team / "killed").exists(layout.STOP)
    for words in (
        ["searches", "s3://bucket//runs"],
        ["stop", "photos"],
        ["logs", "nothing"],
        ["searches", tmp_path / "nowhere"],
        ["searches", "--address=auto"],
    ):
        assert cli(*words).exit_code == 2
    assert "no searches" in cli("searches", tmp_path / "empty").stdout


def test_usage_adds_up_as_nodes_come_and_go(monkeypatch):
    clock = iter([1800, 3600, 7200])
    monkeypatch.setattr(activity.time, "monotonic", lambda: next(clock))
    grown = replace(Usage(nodes=1, price=0.2, since=0).now(), nodes=5, price=3.4)
    assert grown.reaches(1.8) == pytest.approx(3600)
    ended = replace(grown.now(), nodes=1, price=0.2).now()
    monkeypatch.undo()
    assert (ended.node_hours, ended.dollars) == pytest.approx((0.5 + 2.5 + 1, 0.1 + 1.7 + 0.2))


def test_a_budget_ends_a_search_with_a_model_and_needs_prices(tmp_path, monkeypatch):
    words = ["tune", "--space", space_file(tmp_path), "--out", tmp_path / "out"]
    for budget, message in (("5", "state their prices"), ("0", "above 0"), ("nan", "above 0")):
        refused = cli(*words, "--budget", budget)
        assert refused.exit_code == 2 and message in refused.stderr
    monkeypatch.setattr(Cluster, "in_use", lambda self: (3, 3600.0))
    stopped = cli(*words, "--budget", "0.001")
    assert "Stopped at the budget" in stopped.stderr and "Model: " in stopped.stdout and ", $" in stopped.stdout
    assert json.loads((tmp_path / "out/status.json").read_text())["state"] == "stopped at its budget"
    assert len(Output(tmp_path / "out").trials) == 1
    assert cli(*words, "--budget", "1000").exit_code == 0 and len(Output(tmp_path / "out").trials) == 3


@pytest.mark.parametrize(("dollars", "seconds", "slots"), [(math.inf, math.inf, 12), (2, math.inf, 2), (100, 200, 1)])
def test_a_small_budget_or_a_near_deadline_asks_for_few_nodes(dollars, seconds, slots):
    cluster = Cluster("local", Resources())
    cluster.capacity = Capacity([], [Nodes(4, 0, 1, 0.23), Nodes(4, 1, 4, 0.83), Nodes(48, 4, 2, 4.63)])
    cluster.in_use = lambda: (1, 0.23)
    running = SimpleNamespace(check=lambda: None, usage=Usage())
    watch = driver._Watch(running, cluster, driver.Limits(time.monotonic() + seconds, dollars))
    assert cluster.slot_price == 4.63 / 4
    assert worth_asking(watch.affordable(36_000), 0, 12) == slots


def test_nodes_with_gpus_count_for_the_searches_that_take_them():
    head, card = Nodes(4, 0), Nodes(4, 1)
    assert [own_part(nodes, 3, 2, takes) for nodes in (head, card) for takes in (True, False)] == [1 / 3, 1 / 3, 0.5, 0]
    assert own_part(card, 3, 0, False) == 1 / 3


def test_a_worker_with_no_price_ends_a_search_that_has_a_budget(tmp_path, monkeypatch):
    prices = iter([0.23])
    monkeypatch.setattr(driver, "LOOK_SECONDS", 0)
    monkeypatch.setattr(Cluster, "in_use", lambda self: (2, next(prices, None)))
    refused = cli("tune", "--space", space_file(tmp_path), "--out", tmp_path / "out", "--budget", 20)
    assert "all state their prices" in refused.stderr and read_activity(Folder.at(tmp_path / "out")).dollars is None


def test_a_cell_that_only_fails_holds_no_limit_up_and_a_search_that_only_fails_is_listed_so(tmp_path):
    def failing(job):
        return [JobResult("out of memory")] if job.kind == "trial" and "0.8" in job.name else in_process(job)

    space = space_file(tmp_path, matrix={"data.bias_ratio": [0.8, 0.9]}, search={"trials": 6})
    driver.execute(
        *tuning.plan_search(space, tmp_path / "two", None, None, None), "tune", None, driver.Limits(0), (), failing
    )
    assert len(Output(tmp_path / "two").trials) == 2
    with pytest.raises(RunError, match="Every trial failed"):
        search(tmp_path, failing, matrix={"data.bias_ratio": [0.8]})
    assert searches.Standing.of(Folder.at(tmp_path / "out")).state == "failed"


def test_several_searches_give_one_table_with_a_column_for_each_data_set(tmp_path):
    made = {
        "a": {"methods": {"erm": {}, "mixup": {}}},
        "b|b": {"methods": {"erm": {}, "logit_adjust": {}}},
        "c": {"methods": {"mixup": {}}, "data": {"seed": 1}},
    }
    outs = [search(tmp_path, out=tmp_path / name, search={"trials": 1}, **each) for name, each in made.items()]
    printed = cli("report", *(out.path for out in outs), "--out", tmp_path / "all").stdout
    header, _, *rows = (line[2:-2].split(" | ") for line in printed.partition("\n\n")[0].splitlines())
    a, b, c = ({row["label"]: f"{100 * row['test_accuracy']:.1f}" for row in out.results} for out in outs)
    assert header == ["method", "colored-digits", "colored-digits (2)"] and "other images, splits" in printed
    assert [[cell.rstrip("‡") for cell in row] for row in rows] == [
        ["erm (a)", a["erm"], ""],
        ["mixup", a["mixup"], c["mixup"]],
        ["erm (b\\|b)", b["erm"], ""],
        ["logit_adjust", b["logit_adjust"], ""],
    ]
    stored = list(csv.DictReader((tmp_path / "all/table.csv").read_text().splitlines()))
    assert [row["search"] for row in stored] == ["a", "a", "b|b", "b|b", "c"]
    assert not (tmp_path / "a/report.html").exists()
