from pathlib import Path

import pytest

from raydebias import InputError, RunError, tune
from raydebias.launch import jobs

LOG = "Report: /home/ray/runs/a b/report.html\nResults: /home/ray/runs/a b/results.csv\nCompare runs: tensorboard\n"


@pytest.mark.parametrize(
    ("options", "folder"),
    [
        (["--out=s3://bucket/a=b"], "s3://bucket/a=b"),
        (["--data=/photos", "--out=/mounted/study"], "/mounted/study"),
        (["--out=runs/a b"], "/home/ray/runs/a b"),
        ([], "/home/ray/runs/a b"),
    ],
)
def test_a_job_gives_its_output_folder(monkeypatch, options, folder):
    monkeypatch.setattr(jobs, "_run", lambda *arguments: LOG)
    assert jobs.submit("http://127.0.0.1:9", Path("space.yaml"), [], options) == folder


def test_a_log_that_names_no_folder_is_not_taken_for_one(monkeypatch):
    monkeypatch.setattr(jobs, "_run", lambda *arguments: "Report: /runs/report.html\n")
    with pytest.raises(RunError, match="names no output folder"):
        jobs.submit("http://127.0.0.1:9", Path("space.yaml"), [], [])


def test_two_plug_ins_of_one_name_are_not_sent_as_one(tmp_path):
    methods = {}
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "method.py").touch()
        methods[name] = {"method": f"{tmp_path}/{name}/method.py:Mine"}
    with pytest.raises(InputError, match="have one name"):
        tune({"methods": methods}, address="http://127.0.0.1:9")
