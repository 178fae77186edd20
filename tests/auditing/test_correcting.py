"""Correcting labels on the audit's page, round after round."""

import contextlib
import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest

import raydebias
from tests.helpers import cli, shapes, write_rows

pytestmark = pytest.mark.slow
QUICK = {"model.backbone": "mlp", "proxy.epochs": 6, "data.copies": "exact"}


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """A working folder after its first audit, and a copy from which each test gets it back."""
    folder = tmp_path_factory.mktemp("working")
    rows = shapes(folder / "images", each=300, tested=10, ratio=0.93)
    for row in rows[:-20]:
        row["bias"] = "sketch" if row["path"] in {f"{number}.png" for number in range(550, 600)} else ""
    write_rows(folder / "images/labels.csv", rows)
    with contextlib.chdir(folder):
        raydebias.audit("images/labels.csv", overrides=QUICK, out="out")
    return folder, shutil.copytree(folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)


@pytest.fixture
def page(browser_page, audited, monkeypatch):
    folder, copy = audited
    shutil.rmtree(folder)
    monkeypatch.chdir(shutil.copytree(copy, folder))
    browser_page.goto((folder / "out/audit.html").as_uri())
    return browser_page


def audit(page, corrections=None):
    overrides = QUICK | ({"data.corrections": corrections} if corrections else {})
    page.goto(Path(raydebias.audit("images/labels.csv", overrides=overrides, out="out")["page"]).as_uri())


def card(page, number):
    return page.locator("#to-mark .card").nth(number)


def path_of(page, number):
    return card(page, number).get_attribute("title")


def save(page):
    """The file's name, and its filled cells by path."""
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections").click()
    name = download.value.suggested_filename
    assert not Path(name).exists()  # A browser would rename it.
    download.value.save_as(name)
    with Path(name).open(newline="") as file:
        return name, {row.pop("path"): {key: cell for key, cell in row.items() if cell} for row in csv.DictReader(file)}


def relabel(page, number):
    card(page, number).click()
    other = {"bar": "ring", "ring": "bar"}[page.input_value("#label")]
    page.select_option("#label", other)
    page.keyboard.press("Escape")
    return other


def press_on(page, target, keys):
    target.focus()
    page.keyboard.type(keys)


def test_undo_takes_back_the_last_action(page):
    label = relabel(page, 1)
    press_on(page, card(page, 0), "1u")
    assert page.evaluate("document.activeElement.title") == path_of(page, 0)
    assert save(page)[1] == {path_of(page, 1): {"label": label}}
    press_on(page, card(page, 5), "u")
    assert save(page)[1] == {}


def test_typing_replaces_a_bias_value_and_is_kept_however_the_viewer_is_left(page):
    has_value = page.locator("#sheets .card", has_text="sketch").first
    path = has_value.get_attribute("title")
    press_on(page, has_value, "bdark\n")
    page.keyboard.press("Escape")
    press_on(page, card(page, 0), "bone")
    page.keyboard.press("Escape")
    press_on(page, card(page, 1), "btwo")
    page.click("#close")
    press_on(page, card(page, 2), "bthree")
    other = {"bar": "ring", "ring": "bar"}[page.input_value("#label")]
    page.select_option("#label", other)
    page.click("#close")
    typed = [{"bias": "one"}, {"bias": "two"}, {"bias": "three", "label": other}]
    assert save(page)[1] == {path: {"bias": "dark"}} | {path_of(page, at): each for at, each in enumerate(typed)}


def test_a_click_on_a_value_wins_over_a_half_typed_word_and_an_undone_word_loses_its_key(page):
    press_on(page, card(page, 0), "bbri")
    page.get_by_role("button", name=": sketch").click()
    page.keyboard.type("btypo\nu")
    page.keyboard.press("Escape")
    assert save(page)[1] == {path_of(page, 0): {"bias": "sketch"}} and "typo" not in page.inner_text("#tally")


def test_an_arrow_after_choosing_a_label_moves_on(page):
    press_on(page, card(page, 0), "l")
    other = {"bar": "ring", "ring": "bar"}[page.input_value("#label")]
    page.keyboard.type(other[0])
    for key, number in (("ArrowRight", 1), ("ArrowLeft", 0)):
        page.keyboard.press(key)
        assert page.inner_text("#about").startswith(path_of(page, number))
    page.keyboard.press("Escape")
    assert save(page)[1] == {path_of(page, 0): {"label": other}}


def test_a_double_click_opens_a_picture_and_marks_nothing(page):
    card(page, 0).click()
    boxes = [
        page.locator(control).bounding_box()
        for control in ("#confirm", "#exclude", "#values button >> nth=0", "#close")
    ]
    page.keyboard.press("Escape")
    for box in boxes:
        # The picture is put just where the control will appear.
        place = f"position: fixed; z-index: 2; left: {box['x'] - 20}px; top: {box['y'] - 20}px"
        card(page, 0).evaluate("(card, place) => card.style = place", place)
        page.mouse.dblclick(box["x"] + 5, box["y"] + 5)
        assert page.is_visible("#viewer") and page.inner_text("#about").startswith(path_of(page, 0))
        page.keyboard.press("Escape")
    assert save(page)[1] == {}


def test_edits_by_hand_outlast_the_browsers_marks(page):
    edited, deleted, kept, unsaved = (path_of(page, number) for number in range(4))
    press_on(page, card(page, 0), "111")
    name, _ = save(page)
    press_on(page, card(page, 3), "x")
    Path(name).write_text(f"path,bias\n{edited},mine\n{kept},sketch\n")
    audit(page, name)
    _, rows = save(page)
    assert rows == {edited: {"bias": "mine"}, kept: {"bias": "sketch"}, unsaved: {"exclude": "yes"}}
    assert deleted not in rows


def test_a_mark_for_a_file_that_has_moved_is_not_saved(page):
    moved, stays = path_of(page, 0), path_of(page, 1)
    press_on(page, card(page, 0), "11")
    Path("images", moved).rename("images/moved.png")
    labels = Path("images/labels.csv")
    labels.write_text(labels.read_text().replace(f"\n{moved},", "\nmoved.png,"))
    audit(page)
    assert "may have moved: 1" in page.inner_text("#tally")
    name, rows = save(page)
    assert list(rows) == [stays]
    audit(page, name)


def commands(page):
    return [*page.inner_text("#commands").splitlines(), *page.locator(".steps pre").all_inner_texts()]


@pytest.mark.parametrize("given", [None, "round1.csv", "corrections.csv"])
def test_the_commands_name_only_a_file_that_exists_and_then_the_saved_one(page, given):
    if given:
        Path(given).write_text("path,exclude\n3.png,yes\n")
        audit(page, given)
    for command in commands(page):
        assert command.endswith(f"data.corrections={Path.cwd() / given}") if given else "corrections" not in command
    for number in range(2):
        press_on(page, card(page, number), "x")
        name, rows = save(page)
        for command in commands(page):
            assert command.endswith(f" --set data.corrections={name}") and command.count("data.corrections") == 1
    assert f"Applied {len(rows)} corrections" in cli(*shlex.split(commands(page)[0])[1:]).output


def test_corrections_are_listed_and_can_be_taken_back(page):
    Path("round1.csv").write_text("path,label,exclude\n0.png,ring,\n3.png,,yes\n")
    audit(page, "round1.csv")
    rows = page.locator("#changes tr")
    assert sorted(" ".join(text.split()) for text in rows.all_inner_texts()) == [
        "0.png label bar → ring Take back",
        "3.png excluded Take back",
    ]
    rows.filter(has_text="3.png").get_by_role("button").click()
    assert save(page)[1] == {"0.png": {"label": "ring"}}


def test_the_first_screen_has_the_shortcut_in_words_and_pictures_and_what_to_do(page):
    assert page.inner_text(".lead").startswith("A shortcut was found: the class shows in the")
    for part in (".strip .card >> nth=15", ".steps pre"):
        box = page.locator(part).bounding_box()
        assert box["y"] + box["height"] < page.viewport_size["height"]
    assert page.is_visible("#to-mark") and "press b, type the word" in page.inner_text("#marking")
    named = page.evaluate("[...document.querySelectorAll('.strip')].map(strip => strip.querySelector('p').textContent)")
    found = json.loads(Path("out/audit.json").read_bytes())
    assert all(any(cue["sentence"] in title for title in named) for cue in found["cues"] if cue["sentence"])


def test_no_marks_are_asked_for_where_no_image_contradicts(browser_page, tmp_path):
    labels = write_rows(tmp_path / "labels.csv", shapes(tmp_path, ratio=1, each=60), "path", "label", "split")
    found = raydebias.audit(labels, overrides=QUICK, out=tmp_path / "out")
    browser_page.goto(Path(found["page"]).as_uri())
    assert not browser_page.locator("#to-mark .card").first.is_visible() and "mark the" not in browser_page.inner_text(
        ".steps"
    )
    assert "Collect a few dozen images" in browser_page.inner_text(".steps")


@pytest.mark.parametrize("closing", ["$('viewer').requestClose()", "$('close').click()"])
def test_a_key_straight_after_closing_marks_the_picture_last_shown(page, closing):
    card(page, 0).click()
    page.keyboard.press("ArrowRight")
    # In one task, so that the key comes before the dialog's `close` event. requestClose() is what Escape does.
    key = "new KeyboardEvent('keydown', {key: 'x', bubbles: true})"
    page.evaluate(f"() => {{ {closing}; document.activeElement.dispatchEvent({key}); }}")
    assert save(page)[1] == {path_of(page, 1): {"exclude": "yes"}}


def test_the_commands_name_the_saved_file_after_a_reload_and_later_marks_are_called_unsaved(page):
    press_on(page, card(page, 0), "x")
    name, _ = save(page)
    page.reload()
    assert all(command.endswith(f"data.corrections={name}") for command in commands(page))
    assert page.inner_text("#saved").startswith(f"Saved as {name}")
    press_on(page, card(page, 1), "x")
    assert "unsaved" in page.inner_text("#saved")
    page.keyboard.type("u")
    assert page.inner_text("#saved").startswith(f"Saved as {name}")


def test_a_double_click_on_a_value_or_on_take_back_is_one_action(page):
    press_on(page, card(page, 2), "x")
    press_on(page, card(page, 3), "x")
    page.get_by_role("button", name="Take back").first.dblclick()
    card(page, 0).click()
    page.get_by_role("button", name=": sketch").dblclick()
    page.keyboard.press("Escape")
    assert save(page)[1] == {path_of(page, 2): {"exclude": "yes"}, path_of(page, 0): {"bias": "sketch"}}
