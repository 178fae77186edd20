"""The real command, with its private Ray."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from raydebias import Output
from raydebias.launch.local_cluster import free_port
from tests.cli.test_commands import documented_plug_in
from tests.helpers import COMMAND, ROOT, outcomes, run, search, space_file, started, wait_for
from tests.launch.clusters import BIN, Gate, answers, family, kill, marked, titled

pytestmark = pytest.mark.slow
PAIRS = {"choices": [{"kind": "random"}, {"kind": "contradicting", "q": {"low": 0, "high": 1}}]}
SPACE = {"methods": {"erm": {}, "meta_mixup": {"pairs": PAIRS}}, "search": {"trials": 5}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return search(tmp_path_factory.mktemp("unbroken"), **SPACE)


def journal_lines(out):
    return (out / "optuna.journal").read_bytes().count(b"\n") if (out / "optuna.journal").exists() else 0


def ask(port, path, body=None):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode(), {"Content-Type": "text/plain"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def test_a_search_stays_on_loopback_and_leaves_nothing_behind(tmp_path):
    methods = {"erm": {}} | documented_plug_in(tmp_path)
    space = space_file(tmp_path, methods=methods, search={"concurrency": "auto"})
    addresses, seen = set(), set()
    with started([*COMMAND, "tune", "--space", space, "--out", "my runs"], cwd=tmp_path) as process:
        while process.poll() is None:
            seen |= set(family(process.pid))
            for member in [*seen, psutil.Process(process.pid)]:
                with contextlib.suppress(psutil.Error):
                    addresses |= {
                        end.ip for link in member.net_connections() for end in (link.laddr, link.raddr) if end
                    }
            time.sleep(0.3)
        text = process.stdout.read()
    assert process.returncode == 0, text
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not [member for member in seen if member.is_running()]
    assert "tensorboard --logdir" in text and not {"INFO", "WARNING", "Traceback"} & set(text.split())
    assert [row["state"] for row in Output(tmp_path / "my runs").trials] == ["complete"] * 6
    assert (tmp_path / "my runs/report.html").exists()


@pytest.mark.parametrize("seed", range(int(os.environ.get("RAYDEBIAS_FAULTS", 2))))
def test_a_killed_search_loses_nothing(tmp_path, unbroken, seed):
    """Even seeds kill the driver and odd ones a worker. RAYDEBIAS_FAULTS=20 tries more moments."""
    rng, out = random.Random(seed), tmp_path / "out"
    words = ["tune", "--space", space_file(tmp_path, **SPACE), "--out", out]
    moment = rng.uniform(0.05, 0.85) * journal_lines(Path(unbroken.path))
    gate = Gate(tmp_path, "*-seed-*")
    with started([*COMMAND, *words], env=os.environ | gate.variables | {"TEST_MARKER": str(tmp_path)}) as process:
        wait_for(lambda: journal_lines(out) >= moment)
        time.sleep(rng.uniform(0, 0.2))
        victims = wait_for(lambda: titled(process.pid, "ray::ResourceTrainable")) if seed % 2 else [process]
        others = family(process.pid)
        kill(victims)
        gate.open()
        assert process.wait() == (0 if seed % 2 else -signal.SIGKILL), process.stdout.read()
    wait_for(
        lambda: not marked(str(tmp_path)) and not any(p.is_running() and p.status() != "zombie" for p in others), 30
    )
    if not seed % 2:
        finished = [row for row in Output(out).trials if row["state"] != "running"]
        run(*words)
        assert all(row in Output(out).trials for row in finished)
    assert (outcomes(Output(out)), Output(out).results) == (outcomes(unbroken), unbroken.results)


def test_signals_stop_two_searches_that_share_a_cache(tmp_path, unbroken):
    space, signals = space_file(tmp_path, **SPACE), {"a": signal.SIGINT, "b": signal.SIGTERM}
    with contextlib.ExitStack() as stack:
        environment = os.environ | Gate(tmp_path, "*-seed-*").variables | {"RAYDEBIAS_CACHE": str(tmp_path / "cache")}
        running = {
            name: stack.enter_context(
                started([*COMMAND, "tune", "--space", space, "--out", tmp_path / name / "out"], env=environment)
            )
            for name in signals
        }
        while signals:
            name = wait_for(
                lambda: next((name for name in signals if journal_lines(tmp_path / name / "out") > 25), None)
            )
            running[name].send_signal(signals.pop(name))
        for process in running.values():
            assert process.wait() == 130 and "Traceback" not in process.stdout.read()
    for name in running:
        assert outcomes(search(tmp_path / name, **SPACE)) == outcomes(unbroken)


@pytest.mark.parametrize(
    ("setting", "cause"), [("resources.workers=999", "never hold"), ("resources.gpus=1", "no GPU")]
)
def test_what_can_never_fit_is_refused(tmp_path, setting, cause):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = run(
        "tune", "--space", space_file(tmp_path), "--out", tmp_path / "out", "--set", setting, status=2, env=environment
    )
    assert cause in done.stderr and not (tmp_path / "out/study.json").exists()


def test_tensorboard_shows_every_parameter_and_the_objective(unbroken):
    port, hparams = free_port(), "data/plugin/hparams"
    with started(
        [BIN / "tensorboard", "--logdir", f"{unbroken.path}/tensorboard", "--host=127.0.0.1", f"--port={port}"]
    ):
        wait_for(lambda: answers(port))
        query = {"experimentName": "", "startIndex": 0, "sliceSize": 99, "allowedStatuses": [0, 1, 2, 3]}

        def runs():
            found = ask(port, f"{hparams}/session_groups", query).get("sessionGroups", [])
            ended = len(found) == 12 and all(group["sessions"][0].get("endTimeSecs") for group in found)
            return found if ended else None

        shown = [run["hparams"] | {m["name"]["tag"]: m["value"] for m in run["metricValues"]} for run in wait_for(runs)]
        experiment = ask(port, f"{hparams}/experiment", {"experimentName": ""})
        assert any("meta_mixup" in name and tags for name, tags in ask(port, "data/plugin/images/tags").items())
    columns = [info["name"] for info in experiment["hparamInfos"]]
    assert {"label", "train.lr", "gamma", "zeta", "pairs.kind", "pairs.q", "pairs.temperature"} <= set(columns)
    trials = [run for run in shown if not run["run/final"]]
    assert sorted(run["objective"] for run in trials) == pytest.approx(sorted(t["objective"] for t in unbroken.trials))
    assert sum(run["run/pruned"] for run in trials) == sum(row["state"] == "pruned" for row in unbroken.trials)
    tested = sorted(run["test/accuracy"] for run in shown if run["run/final"])
    assert tested == pytest.approx(sorted(row["test_accuracy"] for row in unbroken.results))
    # Parallel coordinates draw a line only for a run that has every default column.
    at_first = {*columns[:5], *(info["name"]["tag"] for info in experiment["metricInfos"][:5])}
    assert any(at_first <= set(run) for run in trials)


def test_optuna_dashboard_shows_each_state(tmp_path):
    output = search(tmp_path, train={"lr": {"choices": [1e30, 3e-3, 1e-3, 1e-4, 1e-5]}}, search={"trials": 14})
    port = free_port()
    with started([BIN / "optuna-dashboard", f"{output.path}/optuna.journal", "--host=127.0.0.1", f"--port={port}"]):
        wait_for(lambda: answers(port))
        shown = [trial["state"] for trial in ask(port, "api/studies/0")["trials"]]
    assert shown == [
        {"complete": "Complete", "pruned": "Pruned", "failed": "Fail"}[row["state"]] for row in output.trials
    ]
    assert len(set(shown)) == 3


def test_the_wheel_holds_the_spaces_and_the_templates(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    wheel = next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"]))
    subprocess.run([sys.executable, "-m", "zipfile", "-e", wheel, tmp_path / "site"], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = run("tune", "--space", "meta_mixup", "--set", "train.lr=x", status=2, cwd=tmp_path, env=environment)
    assert "train.lr" in done.stderr and (tmp_path / "site/raydebias/search_spaces/meta_mixup.yaml").exists()
    assert (tmp_path / "site/raydebias/report/templates/report.html").exists()


def test_a_search_runs_under_uv_and_a_tmpdir_as_long_as_macoss(tmp_path):
    (long := tmp_path / ("x" * 50)).mkdir()
    with (tmp_path / "photos.zip").open("wb") as file:
        file.truncate(600 * 2**20)
    # Ray knows uv by its parent's command line.
    (tmp_path / "run").write_text('"$@"; exit $?')
    (tmp_path / "uv").symlink_to(shutil.which("sh"))
    words = [*COMMAND, "tune", "--space", space_file(tmp_path), "--trials", "1", "--out", tmp_path / "out"]
    environment = os.environ | {"TMPDIR": str(long), "RAY_TMPDIR": str(long)}
    done = subprocess.run(
        [tmp_path / "uv", "run", *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(Output(tmp_path / "out").results) == 1


def test_a_cache_deleted_in_mid_search_is_named_and_the_search_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDEBIAS_CACHE", str(tmp_path / "cache"))
    words = ["tune", "--space", space_file(tmp_path), "--out", tmp_path / "out"]
    gate = Gate(tmp_path, "trial-1")
    with started([*COMMAND, *words], env=os.environ | gate.variables) as process:
        gate.wait_for(1)
        (tmp_path / "cache").rename(tmp_path / "gone")
        gate.open()
        printed = process.communicate()[0]
    assert process.returncode == 1 and f"{tmp_path}/cache" in printed and "Traceback" not in printed
    assert [row["state"] for row in search(tmp_path).trials] == ["complete"] * 3


def test_a_notebooks_cell_keeps_what_it_has_printed(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    code = f"print('before'); import raydebias; _ = raydebias.tune({str(space_file(tmp_path))!r}, out='out', trials=1)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[0].outputs[0].get("text") == "before\n"
