"""Against a real MLflow server on loopback, and W&B's offline mode."""

import json
import os

import pytest

from raydebias import Output
from raydebias.api import tuning
from raydebias.launch.local_cluster import free_port
from raydebias.search import driver
from raydebias.search.trackers import Mlflow, Tracker, find_trackers
from tests.helpers import class_folders, cli, in_process, space_file, started, wait_for
from tests.launch.clusters import BIN, answers, family, kill

pytestmark = pytest.mark.slow


@pytest.fixture
def mlflow_server(tmp_path, monkeypatch):
    port = free_port()
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    for name, value in (quiet | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}).items():
        monkeypatch.setenv(name, value)
    line = f'exec "$0" server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///m.db >log 2>&1'
    with started(["sh", "-c", line, BIN / "mlflow"], cwd=tmp_path) as server:
        try:
            wait_for(lambda: answers(port) or server.poll())
            yield server
        finally:
            kill(family(server.pid))


def tracked(folder, tracker, reports_of=in_process):
    plan, out = tuning.plan_search(space_file(folder), folder / "study", None, None, None)
    driver.execute(plan, out, "tune", None, trackers=find_trackers(tracker), reports_of=reports_of)
    return Output(str(out))


def interrupted(job):
    for report in in_process(job):
        yield report
        if job.name == "erm/trial-1":
            raise KeyboardInterrupt


def test_mlflow_has_each_run_once_after_a_resume_and_its_loss_ends_no_search(
    mlflow_server, tmp_path, monkeypatch, caplog
):
    with pytest.raises(KeyboardInterrupt):
        tracked(tmp_path, "mlflow", interrupted)
    client = Mlflow._connect()
    experiment = client.get_experiment_by_name("study").experiment_id
    assert sorted(run.info.status for run in client.search_runs([experiment])) == ["FINISHED", "KILLED"]
    output = tracked(tmp_path, "mlflow")
    runs = sorted(client.search_runs([experiment]), key=lambda run: (run.data.params["final"], run.info.run_name))
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
    for run, row in zip(runs, output.trials, strict=False):
        assert float(run.data.params["train.lr"]) == row["train.lr"]
        assert row["state"] == "pruned" or run.data.metrics["objective"] == pytest.approx(row["objective"])
    assert runs[3].data.metrics["test/accuracy"] == pytest.approx(output.results[0]["test_accuracy"])
    assert [point.step for point in client.get_metric_history(runs[3].info.run_id, "objective")] == [1, 2, 3]

    def losing_the_server(job):
        kill(family(mlflow_server.pid))
        return in_process(job)

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    (tmp_path / "second").mkdir()
    assert len(tracked(tmp_path / "second", "mlflow", losing_the_server).results) == 1
    assert caplog.text.count("mlflow gets no more runs") == 1
    refused = cli("tune", "--space", space_file(tmp_path), "--track", "mlflow", "--out", tmp_path / "third")
    assert refused.exit_code == 2 and "no server that answers" in refused.stderr and not (tmp_path / "third").exists()


def records(path):
    """Those of W&B's own log, whose blocks of 32 KB are as LevelDB's."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, part = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 2**15 in range(1, 7):
            at += -at % 2**15
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        part += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield Record.FromString(part)
            part = b""


def test_wandb_gets_each_runs_settings_and_scores_and_no_path(tmp_path, monkeypatch, caplog):
    import wandb

    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in (folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(name, value)
    try:
        output = tracked(tmp_path, "wandb")
    finally:
        wandb.teardown()
    assert "no more runs" not in caplog.text
    runs = {}
    for path in tmp_path.glob("wandb/offline-run-*/*.wandb"):
        found = list(records(path))
        run = next(record.run for record in found if record.HasField("run"))
        scores = [
            item for record in found for item in record.history.item if "objective" in (item.key, *item.nested_key)
        ]
        settings = {item.key: json.loads(item.value_json) for item in run.config.update}
        runs[run.display_name] = settings["train.lr"], float(scores[-1].value_json)
        assert run.run_group == "study" and os.fsencode(os.getcwd()) not in path.read_bytes()  # noqa: PTH109
    assert len(runs) == 4
    assert runs["erm/trial-0"] == (output.trials[0]["train.lr"], output.trials[0]["objective"])


def test_an_unknown_tracker_or_a_missing_address_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for name, message in (("mlfow", "Did you mean 'mlflow'"), ("MLflow", "MLFLOW_TRACKING_URI")):
        refused = cli("tune", "--space", space_file(tmp_path), "--track", name)
        assert refused.exit_code == 2 and message in refused.stderr


def test_no_private_path_reaches_a_tracker_and_no_password_the_log(tmp_path):
    opened = []

    class Lost(Tracker):
        name = "lost"

        @classmethod
        def check(cls): ...

        def add(self, run, scores, epoch): ...

        def open(self, name, key, columns):
            opened.append((name, columns))

        def finish(self, run, state, scores):
            raise OSError("http://ann:hunter2@127.0.0.1:9/api refused")

    class_folders(tmp_path / "secret/photos")
    space = space_file(tmp_path, matrix={"data.source": [str(tmp_path / "secret/photos")]}, search={"trials": 1})
    plan, out = tuning.plan_search(space, tmp_path / "out", None, None, None)
    driver.execute(plan, out, "tune", None, trackers=[Lost], reports_of=in_process)
    assert opened[0][0] == "erm photos trial-0" and "secret" not in str(opened)
    assert "search goes on: http://127.0.0.1:9/api refused" in cli("logs", out).stdout
