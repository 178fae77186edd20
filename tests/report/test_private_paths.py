"""A page says where a user's files lie only in its commands."""

import base64
import json
import re
import shutil

import pytest

import raydebias
from raydebias.report.render import private_folders, short_names, without_folders
from tests.helpers import ROOT, class_folders, space_file, without_ray, write_rows

QUICK = {"model.backbone": "mlp", "proxy.epochs": 1, "data.skip_unreadable": True}
SECRET = "Ann's secret"
COMMANDS = re.compile(r"<pre[^>]*>raydebias .*?</pre>", re.DOTALL)


@pytest.fixture(params=["folder", "absolute paths"])
def data(request, tmp_path):
    """With a copy and a damaged file, which the pages name."""
    folder = tmp_path / SECRET / "photos"
    names = [*class_folders(folder, each=20), "dog/copy.png", "dog/damaged.png"]
    shutil.copy(folder / "cat/0.png", folder / "dog/copy.png")
    (folder / "dog/damaged.png").write_text("no picture")
    if request.param == "folder":
        return folder
    (tmp_path / "tables").mkdir()
    return write_rows(tmp_path / "tables/all.csv", [{"path": str(folder / name), "label": name[:3]} for name in names])


def passed_on(page, tmp_path):
    """Its text, and that of its figures."""
    text = COMMANDS.sub("", page.read_text(encoding="utf-8"))
    text += "".join(base64.b64decode(svg).decode() for svg in re.findall(r'svg\+xml;base64,([^"]+)', text))
    assert tmp_path.name not in text and "s secret" not in text
    return text


def test_the_audits_page(data, tmp_path):
    (corrections := tmp_path / "fixes.csv").write_text("path,exclude\ncat/1.png,yes\n")
    raydebias.audit(data, overrides=QUICK | {"data.corrections": corrections}, out=tmp_path / "out")
    text = passed_on(tmp_path / "out/audit.html", tmp_path)
    gallery = json.loads(re.search(r'application/json">(.*?)</script>', text)[1])
    assert gallery["applied"] == [["cat/1.png", {"exclude": "yes"}]] and "dog/damaged.png" in text
    assert str(tmp_path / "out") in "".join(COMMANDS.findall((tmp_path / "out/audit.html").read_text(encoding="utf-8")))


def test_the_evaluations_page(data, tmp_path):
    model = shutil.copytree(ROOT / "tests/stored/model-1", tmp_path / "models/mine")
    raydebias.evaluate(model, data, overrides={"data.skip_unreadable": True}, out=tmp_path / "out")
    assert re.search(r'title="(cat|dog)/\w+\.png"', passed_on(tmp_path / "out/evaluation.html", tmp_path))


@pytest.mark.slow
def test_the_report_of_a_matrix_over_paths(data, tmp_path):
    class_folders(other := tmp_path / "other", each=20)
    space = space_file(tmp_path, search={"trials": 2}, train={"epochs": 1})
    with without_ray():
        raydebias.tune(space, overrides=QUICK | {"matrix": {"data.source": [other]}}, out=tmp_path / "matrix")
        raydebias.tune(space, data=data, overrides=QUICK, out=tmp_path / "out")
    assert "data.source=other" in passed_on(tmp_path / "matrix/report.html", tmp_path)
    assert ".png" in passed_on(tmp_path / "out/report.html", tmp_path)
    assert str(tmp_path) in COMMANDS.search((tmp_path / "out/report.html").read_text(encoding="utf-8"))[0]


def test_what_tells_paths_apart_stays():
    sections = [{"source": "/home/ann/a/train"}, {"source": "/home/ann/b/train"}, {"source": "colored-digits"}]
    folders = private_folders(sections, ["/data/x/cat/1.png", "/data/x/dog/1.png", "/mnt/y/2.png", "/3.png"])
    text = "/home/ann/a/train, '/data/x/cat/1.png' = /mnt/y/2.png, old/data/x/4.png, 1/2"
    assert without_folders(text, folders) == "a/train, 'cat/1.png' = 2.png, old/data/x/4.png, 1/2"
    assert short_names(["/home/ann/1.png", "/mnt/2.png"]) == {"/home/ann/1.png": "1.png", "/mnt/2.png": "2.png"}
    assert short_names(["/a/b/1.png", "1.png"]) == {"/a/b/1.png": "b/1.png"}
    assert short_names(["/b/1.png", "/a/b/1.png"]) == {"/b/1.png": "/b/1.png", "/a/b/1.png": "a/b/1.png"}
