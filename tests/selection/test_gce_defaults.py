"""What the GCE proxy's defaults do, and say, on each kind of data."""

import json
from pathlib import Path

from tests.helpers import cli, space_file


def test_a_weak_shortcut_is_never_reported_as_none(tmp_path):
    space = space_file(tmp_path, data={"bias_ratio": 0.5}, search={"trials": 1})
    printed = cli("tune", "--space", space, "--out", tmp_path / "out").output
    proxy = json.loads(Path(tmp_path, "out/study.json").read_bytes())["studies"]["erm"]["proxy_summary"]
    assert proxy["evidence"] == 0 and proxy["hard_train"] > 20
    assert json.loads(Path(tmp_path, "out/verdict.json").read_bytes())[0]["shortcut"] == "cannot tell"
    for text in (" ".join(printed.split()), Path(tmp_path, "out/report.html").read_text(encoding="utf-8")):
        assert "Cannot tell whether there is a shortcut" in text and "No shortcut" not in text
