"""CI may not pass by skipping the tests that need pretrained weights."""

import os
import shutil
import subprocess

import pytest

from tests.conftest import downloaded
from tests.helpers import ROOT


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_missing_weights_fail_a_test_under_ci_and_skip_it_elsewhere(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="not been downloaded") as caught:
        downloaded("no_such_network")
    assert caught.type is outcome


@pytest.mark.parametrize("download_status", [0, 1])
def test_the_script_stops_where_a_download_fails(tmp_path, download_status):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / ".ci", repository / ".ci")
    programs = repository / ".venv/bin"
    programs.mkdir(parents=True)
    stand_ins = {"python": f"exit {download_status}", "make": 'echo "$1 under CI=$CI"'}
    stand_ins |= dict.fromkeys(("ip", "pdflatex", "chromium"), "")
    for name, text in stand_ins.items():
        (programs / name).write_text(f"#!/bin/sh\n{text}\n")
        (programs / name).chmod(0o755)
    environment = {"PATH": f"{programs}:{os.environ['PATH']}"}
    done = subprocess.run([repository / ".ci/run"], env=environment, capture_output=True, text=True)
    assert done.returncode == download_status
    assert ("test under CI=true" in done.stdout) == (download_status == 0)
