"""The manual agrees with the code, and its links lead somewhere."""

import inspect
import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import raydebias
from raydebias.learners.registry import method_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = ROOT / "docs/python.md"
# Users subclass or catch these, and never call them.
NEVER_CALLED = {"Settings", "InputError", "RunError"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def headings(page, marks="#+"):
    return re.findall(rf"^{marks} (.+)$", prose(page), re.MULTILINE)


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def listed_attributes(owner):
    table = prose(REFERENCE).split(f"| {owner}'s attribute |")[1].split("\n\n")[0]
    return re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)


def test_the_reference_has_every_public_name_and_no_other():
    assert sorted(headings(REFERENCE, "###")) == sorted(raydebias.__all__)


@pytest.mark.parametrize("name", sorted(set(raydebias.__all__) - NEVER_CALLED))
def test_the_reference_gives_the_signature_of_the_code(name):
    parameters = inspect.signature(getattr(raydebias, name)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert f"### {name}\n\n`{name}{bare}`\n" in prose(REFERENCE)


def test_the_reference_lists_the_attributes_of_an_output(tmp_path):
    public = [name for name in dir(raydebias.Output(tmp_path)) if not name.startswith("_")]
    assert sorted(listed_attributes("Output")) == public


def test_a_loaded_model_has_the_attributes_in_the_reference():
    model = raydebias.load_model(ROOT / "tests/stored/model-3")
    listed = listed_attributes("The model")
    assert "classes" in listed
    assert [name for name in listed if not hasattr(model, name)] == []


def test_every_method_has_a_section():
    sections = {heading.removesuffix(" †") for heading in headings(ROOT / "docs/methods.md")}
    assert set(method_names()) <= sections


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, fragment = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (fragment and fragment not in map(anchor, headings(target))):
            broken.append(link)
    assert broken == []


def test_the_figures_in_the_readme_are_those_of_the_results():
    def figures(page):
        return set(re.findall(r"(?<![\d.])\d\d\.\d(?![\d.]\d|\d)", prose(page)))

    headlines = figures(ROOT / "README.md")
    assert headlines
    assert headlines <= figures(ROOT / "docs/results.md")


@pytest.mark.slow
def test_the_notebook_finds_and_beats_its_shortcut(tmp_path):
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell('print(json.dumps([audit["shortcut"], accuracy]))'))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shortcut, accuracy = json.loads(notebook.cells[-1].outputs[0].text)
    assert shortcut == "found"
    assert accuracy["Recommended"] > accuracy["Plain training"] + 0.05
