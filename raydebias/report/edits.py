"""The pictures that show what was changed to measure reliance, and what a model sees."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from raydebias.models.nuisances.registry import NUISANCES
from raydebias.report.render import thumbnail
from raydebias.selection.examination import ORIGINAL, SEEN, Examination
from raydebias.store.folder import Folder
from raydebias.store.manifest import StudyEntry
from raydebias.wording.reliance import title_of_edit, title_of_subjects

SIDE = 112


def edit_rows(shown: Mapping[str, Tensor], sees_subject: bool) -> list[dict[str, Any]]:
    titles = {ORIGINAL: "Training images"}
    titles |= {name: title_of_edit(name) for name in NUISANCES}
    titles[SEEN] = title_of_subjects(sees_subject)
    return [
        {"title": title, "pictures": [thumbnail(pixels.numpy(), SIDE) for pixels in shown[name]]}
        for name, title in titles.items()
        if name in shown
    ]


def stored_edit_rows(out: Folder, study: StudyEntry) -> list[dict[str, Any]]:
    examination = Examination.load(out, study.examination) if study.examination else None
    if examination is None:
        return []
    return edit_rows(examination.shown, examination.ignored.changes_pictures)
