"""`ray up cluster/machines.yaml`, and all that a user does next. The tests share one cluster, and run in order."""

import json
import time
from collections import Counter

import pytest

from tests.helpers import shapes, wait_for, write_rows
from tests.launch.clusters import titled
from tests.ray_up.site import BUCKET, FILE, machines

pytestmark = pytest.mark.ray_up
SEARCH = "raydebias tune --space search_spaces/meta_mixup.yaml"
SHORT = "--trials 4 --set 'matrix={}' --set search.final_seeds=1"
DASHBOARD = "http://127.0.0.1:8265"


def up(site):
    site.at_laptop(f"ray up -y {FILE}")
    wait_for(lambda: time.sleep(3) or "/3.0 CPU" in site.at_laptop(site.on_head("ray status")), 400)


@pytest.fixture(scope="module")
def site(tmp_path_factory, default_backbone):
    with machines(tmp_path_factory.mktemp("site")) as site:
        for host in (site.laptop, site.head, site.first, site.second):
            assert [route.split()[0] for route in host.run("ip route").splitlines()] == ["192.0.2.0/24"]
        up(site)
        yield site


def stored(site, name):
    trials, results = site.ask(
        f"from raydebias import Output\nout = Output('{BUCKET}/{name}')\nanswer = out.trials, out.results"
    )
    return trials, results


def running(site, line, name):
    return site.laptop.start(site.in_clone(line), site.laptop.disk / f"{name}.log")


def ended_well(site, process, name):
    assert process.wait() == 0, (site.laptop.disk / f"{name}.log").read_text()


def through_tunnel(site, port, path, body=None):
    """The answer, or None while there is none."""
    return site.ask(
        "import urllib.request\n"
        f"request = urllib.request.Request('http://127.0.0.1:{port}/{path}', {body and json.dumps(body).encode()})\n"
        "request.add_header('Content-Type', 'text/plain')\n"
        "try: answer = json.load(urllib.request.urlopen(request))\n"
        "except OSError: answer = None"
    )


def test_the_readmes_search_runs_on_the_head_and_shows_in_tensorboard(site):
    printed = site.at_laptop(site.on_head(SEARCH))
    assert "Running up to 3 at a time" in printed
    trials, results = stored(site, "meta_mixup-colored-digits")
    assert len(trials) == 192 and {row["state"] for row in trials} <= {"complete", "pruned"}
    assert len(results) == 36 and not any(row["error"] for row in results)

    serve = "tensorboard --logdir ~/.cache/raydebias/mirrors --host 127.0.0.1"
    running(site, f"{site.on_head(serve)} --port-forward 6006", "tensorboard")
    query = {"experimentName": "", "startIndex": 0, "sliceSize": 999, "allowedStatuses": [0, 1, 2, 3]}

    def scores():
        time.sleep(2)
        groups = (through_tunnel(site, 6006, "data/plugin/hparams/session_groups", query) or {}).get("sessionGroups")
        sessions = [session for group in groups or [] for session in group["sessions"]]
        found = [m["value"] for each in sessions for m in each["metricValues"] if m["name"]["tag"] == "objective"]
        return found if len(found) >= len(trials + results) else None

    assert sorted(wait_for(scores)) == pytest.approx(sorted(row["objective"] for row in trials + results))
    for server in titled(site.head.init.pid, "python"):
        if any("tensorboard" in word for word in server.cmdline()):
            server.kill()


def test_the_same_search_is_sent_from_outside_through_the_dashboards_tunnel(site):
    running(site, f"ray dashboard {FILE}", "dashboard")
    wait_for(lambda: time.sleep(1) or ":8265" in site.laptop.run("ss -ltn"))
    printed = site.at_laptop(f"{SEARCH} --trials 2 --address {DASHBOARD} --out {BUCKET}/outside")
    assert "Following job" in printed and "Results:" in printed
    assert len(stored(site, "outside")[0]) == 24
    assert "meta_mixup" in site.at_laptop(f"raydebias status {BUCKET}/outside")


def test_one_model_trains_over_both_workers_as_in_one_process(site):
    train = "raydebias train --method meta_mixup --set data.max_images=500 --set train.precision=fp64"
    process = running(site, site.on_head(f"{train} --workers 3 --out {BUCKET}/spread"), "train")
    workers = (site.first, site.second)
    wait_for(lambda: all(titled(host.init.pid, "ray::RayTrainWorker") for host in workers) or process.poll())
    ended_well(site, process, "train")
    site.at_laptop(site.on_head(f"{train} --out {BUCKET}/alone"))
    assert stored(site, "spread")[1] == stored(site, "alone")[1]


def test_photos_go_up_both_workers_encode_them_and_the_model_comes_back(site):
    photos = site.laptop.home / "clone/photos"
    write_rows(photos / "labels.csv", shapes(photos, each=420))
    site.at_laptop(f"ray rsync-up {FILE} photos/ '~/photos/'")
    sizes = "--set data.image_size=168 --set data.copies=exact --set model.names=none --ignore none"
    line = f"raydebias tune --space own_images --data photos --trials 2 {sizes} --set 'methods=[erm, heads]'"
    process = running(site, site.on_head(line), "photos")
    workers = (site.first, site.second)
    wait_for(lambda: all(titled(host.init.pid, "ray::_Worker.run") for host in workers) or process.poll())
    ended_well(site, process, "photos")
    model = stored(site, "own_images-photos-ignore-none")[1][0]["model"]
    assert "bar" in site.at_laptop(f"raydebias predict {BUCKET}/own_images-photos-ignore-none/{model} photos/0.png")


def test_two_users_submit_list_follow_stop_and_resume_searches_of_photos_in_the_bucket(site):
    """Through the tunnel that is open. Both type the same command."""
    photos = site.laptop.home / "clone/team"
    write_rows(photos / "labels.csv", shapes(photos, each=100))
    site.ask("import pyarrow.fs\nanswer = pyarrow.fs.copy_files('team', 's3://results/team')")
    settings = "--set model.names=none --set model.backbone=mlp --set model.frozen=false --set model.pretrained=false"
    settings += " --set 'methods=[erm]' --set train.epochs=5 --set search.batch=1 --set search.grace=1"
    tune = f"raydebias tune --space own_images --data s3://results/team {settings} --address {DASHBOARD} --trials"
    folders = {"ana": f"{BUCKET}/own_images-team", "ben": f"{BUCKET}/own_images-team-ben"}

    def ended(user):
        rows = site.ask(f"from raydebias import Output\nanswer = Output('{folders[user]}').trials")
        return [row for row in rows if row["state"] == "complete"]

    def listed(words):
        rows = [line.split() for line in site.at_laptop(f"raydebias searches {words}").splitlines()]
        return {row[1]: (row[0], row[4]) for row in rows if "-team" in row[0]}

    jobs = {}
    for user in folders:
        jobs[user] = running(site, f"USER={user} {tune} 1000", user)
        wait_for(lambda user=user: ended(user))
    following = running(site, f"raydebias logs {folders['ben']} --address {DASHBOARD}", "logs")
    so_far = {user: len(ended(user)) for user in folders}
    wait_for(lambda: all(len(ended(user)) > so_far[user] for user in folders))
    assert listed(BUCKET) == listed(f"--address {DASHBOARD}") == {user: (folders[user], "running") for user in folders}

    site.at_laptop(f"USER=ana raydebias stop {folders['ana']}")
    site.at_laptop(f"USER=ana raydebias stop own_images-team-ben --address {DASHBOARD}")
    assert [job.wait() for job in jobs.values()] == [1, 1]
    ended_well(site, following, "logs")
    assert "ana stopped the search" in (site.laptop.disk / "logs.log").read_text()
    assert {state for _, state in listed(BUCKET).values()} == {"stopped"}

    before = {user: ended(user) for user in folders}
    for user in folders:
        jobs[user] = running(site, f"USER={user} {tune} {len(before[user]) + 4}", user)
    for user in folders:
        ended_well(site, jobs[user], user)
        assert len(ended(user)) == len(before[user]) + 4 and all(row in ended(user) for row in before[user])
    assert {state for _, state in listed(BUCKET).values()} == {"finished"}
    assert "erm (own_images-team-ben)" in site.at_laptop(f"raydebias report {' '.join(folders.values())}")


def test_a_search_loses_a_worker_and_then_its_head_and_the_same_command_finishes_it(site):
    # The random sampler proposes the same trials in whatever order they end, and none is pruned.
    steady = "--set search.sampler=random --set search.batch=1 --set search.grace=1 --set train.min_steps=60"
    line = f"{SEARCH} {SHORT} {steady} --out {BUCKET}"
    process = running(site, site.on_head(f"{line}/broken"), "broken")

    def ended():
        return sum(row["state"] == "complete" for row in stored(site, "broken")[0])

    def in_mid_trial():
        return titled(site.first.init.pid, "ray::ResourceTrainable.train")

    wait_for(in_mid_trial)
    wait_for(lambda: ended() and in_mid_trial())
    site.first.end()
    then = ended()
    wait_for(lambda: ended() > then)
    assert process.poll() is None
    site.head.end()
    before = [row for row in stored(site, "broken")[0] if row["state"] == "complete"]
    assert 0 < len(before) < 16

    for host in (site.head, site.first):
        host.boot()
    up(site)
    site.at_laptop(site.on_head(f"{line}/broken"))
    site.at_laptop(site.on_head(f"{line}/unbroken"))
    trials, results = stored(site, "broken")
    assert all(row in trials for row in before)
    assert list(Counter(row["label"] for row in trials).values()) == [4, 4, 4, 4]
    unbroken_trials, unbroken_results = stored(site, "unbroken")
    assert [row | {"seconds": 0} for row in trials] == [row | {"seconds": 0} for row in unbroken_trials]
    assert results == unbroken_results
