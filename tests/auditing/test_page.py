"""The audit's page in a real browser, and the loop from it back to the data."""

import csv
import json
import os
import shlex
from pathlib import Path

import pytest

import raydebias
from tests.helpers import cli, read_splits, save_noise, shapes, write_rows

pytestmark = pytest.mark.slow
ODD = '=</script><b>"x", y'


@pytest.fixture(scope="module")
def audited(tmp_path_factory, pretrained):
    folder = tmp_path_factory.mktemp("it's here")
    rows = shapes(folder, wrong=10)
    rows[-1]["label"] = {"bar": "ring", "ring": "bar"}[rows[-1]["label"]]
    rows = [row | {"label": row["label"].replace("ring", ODD)} for row in rows]
    with (folder / "labels.csv").open("w", newline="") as file:
        (writer := csv.DictWriter(file, ["path", "label", "split"], extrasaction="ignore")).writeheader()
        writer.writerows(rows)
    settings = {"model.backbone": pretrained, "model.input_size": 32, "data.copies": "exact"}
    return folder, raydebias.audit(folder / "labels.csv", overrides=settings, out=folder / "out")


def visit(page, path):
    page.goto(Path(path).as_uri())
    page.evaluate("document.querySelectorAll('#marking').forEach(part => part.open = true)")


@pytest.fixture
def page(browser_page, audited):
    visit(browser_page, audited[1]["page"])
    return browser_page


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_lists_keep_wrong_labels_apart_from_conflicts(audited):
    folder, found = audited
    assert found == json.loads((folder / "out/audit.json").read_bytes()) and found["shortcut"] == "found"
    assert any(cue["name"].startswith("colour") and cue["accuracy"] > 0.8 for cue in found["cues"][:4])
    suspects, conflicts, marks = (read(folder / f"out/{n}.csv") for n in ("suspect-labels", "contradicting", "to-mark"))
    assert 8 <= len(suspects) <= 13 and (suspects[-1]["path"], suspects[-1]["split"]) == ("379.png", "test")
    assert not {row["path"] for row in suspects} & {row["path"] for row in conflicts}
    numbers = [int(row["path"].removesuffix(".png")) for row in marks]
    assert list(marks[0]) == ["path", "label", "bias"] and sorted(numbers) == list(range(300))
    assert sum(number >= 270 for number in numbers[:16]) >= 8  # A tenth of all contradict the tint.


def test_marks_by_mouse_and_keyboard_survive_a_reload_and_feed_the_next_command(audited, page, tmp_path, monkeypatch):
    cards = page.locator("#to-mark .card")
    paths = [cards.nth(at).get_attribute("title") for at in range(5)]
    other = "bar" if cards.nth(0).locator("span").first.text_content() == ODD else ODD
    cards.nth(0).click()
    assert page.locator("#large").bounding_box()["width"] > 4 * cards.nth(0).bounding_box()["width"]
    page.select_option("#label", other)
    page.fill("#bias", "=red")
    page.keyboard.press("Enter")
    page.keyboard.type("bblue\n")
    page.get_by_role("button", name="2: blue").click()
    page.keyboard.press("Escape")
    page.keyboard.type("x")
    page.keyboard.press("ArrowRight")
    page.keyboard.type("1u")
    visit(page, audited[1]["page"])
    assert "Marked: 4." in page.inner_text("#tally") and not page.locator("b").count()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    saved = [tuple(row.values()) for row in read(tmp_path / "corrections.csv")]
    label = other if other == "bar" else f"'{ODD}"
    expected = [(label, "'=red", "", ""), ("", "blue", "", ""), ("", "blue", "", ""), ("", "", "yes", "")]
    assert saved == [(path, *cells) for path, cells in zip(paths, expected, strict=False)]
    monkeypatch.chdir(tmp_path)
    again = cli(*shlex.split(page.inner_text("#commands").splitlines()[0])[1:], "--out", "again")
    assert again.exit_code == 0 and "3 bias values were known" in again.stdout
    assert paths[3] not in {row["path"] for row in read(tmp_path / "again/to-mark.csv")}
    page.evaluate("localStorage.clear()")
    page.goto((tmp_path / "again/audit.html").as_uri())
    assert "Marked: 4." in page.inner_text("#tally")  # So that the next file keeps these too.


def test_a_suspect_label_stays_so_until_it_is_confirmed(audited, page, tmp_path, monkeypatch):
    cards = page.locator("#suspects .card")
    paths = [cards.nth(at).get_attribute("title") for at in range(4)]
    cards.nth(0).click()
    page.get_by_role("button", name="Confirm label").click()
    assert page.get_attribute("#confirm", "aria-pressed") == "true"
    page.keyboard.press("ArrowRight")
    page.keyboard.type("c")
    page.keyboard.press("ArrowRight")
    page.keyboard.type("ccbred\nbblue\n")
    page.keyboard.press("Escape")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections").click()
    download.value.save_as(tmp_path / "corrections.csv")
    saved = [(row["path"], row["bias"], row["confirm"]) for row in read(tmp_path / "corrections.csv")]
    assert saved == [(paths[0], "", "yes"), (paths[1], "", "yes"), (paths[2], "red", ""), (paths[3], "blue", "")]
    monkeypatch.chdir(tmp_path)
    again = cli(*shlex.split(page.inner_text("#commands").splitlines()[0])[1:], "--out", "again")
    assert "Applied 4 corrections (labels confirmed: 2, bias values: 2)" in again.output
    suspects = {row["path"] for row in read(tmp_path / "again/suspect-labels.csv")}
    assert [path in suspects for path in paths] == [False, False, True, True]


@pytest.mark.parametrize("absolute", [False, True])
def test_marks_on_names_in_latin_1_and_on_absolute_paths_lead_back_to_their_images(page, tmp_path, absolute):
    paths = [
        tmp_path / label / os.fsdecode(b"fa\xe7ade \xf0\x9f\x92\x80%d.png" % n) for label in "ab" for n in range(20)
    ]
    for seed, path in enumerate(paths):
        save_noise(path, seed)
    data = (paths, [path.parent.name for path in paths]) if absolute else tmp_path
    settings = {"model.backbone": "mlp", "proxy.epochs": 1}
    visit(page, raydebias.audit(data, overrides=settings, out=tmp_path / "out")["page"])
    page.locator("#to-mark .card").first.focus()
    page.keyboard.type("x")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections").click()
    download.value.save_as(saved := tmp_path / "corrections.csv")
    raydebias.audit(data, overrides=settings | {"data.corrections": saved}, out=tmp_path / "again")
    first = (tmp_path / "out/to-mark.csv").read_text(errors="surrogateescape").splitlines()[1].split(",")[0]
    assert [path for path, row in read_splits(tmp_path / "again").items() if row["split"] == "left out"] == [first]


def test_a_suspects_card_shows_the_likely_label_whole_and_takes_either_answer(page, tmp_path):
    suspects = page.locator("#suspects .suspect")
    assert page.evaluate("[...document.querySelectorAll('.suspect *')].every(e => e.scrollWidth <= e.clientWidth + 1)")
    assert "looks like" in suspects.nth(0).inner_text() and " shown" in page.inner_text("#suspects h3")
    suspects.nth(0).get_by_role("button", name="is right").click()
    suspects.nth(1).get_by_role("button", name="Change to").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections").click()
    download.value.save_as(tmp_path / "corrections.csv")
    saved = [(bool(row["label"]), row["confirm"]) for row in read(tmp_path / "corrections.csv")]
    assert saved == [(False, "yes"), (True, "")]


def test_the_opening_conflicts_are_no_wrong_labels_and_can_be_corrected(browser_page, tmp_path, pretrained):
    page, options = browser_page, {"ratio": 0.93, "each": 250, "grain": 170}
    truth = {row["path"]: row for row in shapes(tmp_path, **options)}
    labels = write_rows(tmp_path / "labels.csv", shapes(tmp_path, wrong=15, **options), "path", "label", "split")
    settings = {"model.backbone": pretrained, "model.input_size": 32}
    visit(page, raydebias.audit(labels, overrides=settings, out=tmp_path / "out")["page"])
    shown = page.locator("#few .card")
    paths = [each.get_attribute("title") for each in shown.all()]
    assert len(paths) == 8 and sum((truth[p]["label"] == "bar") != (truth[p]["bias"] == "red") for p in paths) >= 7
    shown.first.click()
    page.check("#exclude")
    assert "Marked: 1." in page.inner_text("#tally")
