"""Only the migrations know of old formats, and they leave nothing for other code to fill in."""

import re

import pytest

from raydebias.config.sections import SECTIONS
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.output import read_manifest
from tests.helpers import ROOT

OLD_FORMATS = re.compile(
    r"formats?[ _-]\d|(earlier|older|old|previous|first) (release|format|rules)|\blegacy\b|\bretired\b|to_mark_digest"
    r"""|(\.format|\[["']format["']\]|get\(["']format["']\)) *(==|!=|<=?|>=?|in \() *\d""",
    re.IGNORECASE,
)


def test_no_other_file_knows_of_an_old_format():
    files = [path for path in ROOT.glob("raydebias/**/*") if path.suffix in (".py", ".html", ".js")]
    files += ROOT.glob("search_spaces/**/*.yaml")
    found = {path: OLD_FORMATS.search(path.read_text(encoding="utf-8")) for path in files}
    knowing = {path.relative_to(ROOT).parent.as_posix(): match for path, match in found.items() if match}
    assert list(knowing) == ["raydebias/store/migrations"], knowing


@pytest.mark.parametrize("out", sorted(ROOT.glob("tests/stored/*/out")), ids=lambda path: path.parent.name)
def test_a_migrated_study_has_every_setting(out):
    """A setting that it lacked would count as changed, and the study would not resume."""
    manifest = read_manifest(Folder.at(out))
    assert manifest.format == layout.STUDY_FORMAT
    for entry in manifest.studies.values():
        for section in ("data", "model", "proxy"):
            keys = set(SECTIONS[section].model_fields)
            assert set(entry.settings[section]) == set(manifest.space[section]) == keys
            assert {f"{section}.{key}" for key in keys} <= set(manifest.defaults)
        assert set(entry.settings["methods"][entry.label]["train"]) == set(SECTIONS["train"].model_fields)
