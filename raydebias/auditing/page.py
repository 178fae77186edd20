"""audit.html."""

import os
import uuid
from pathlib import Path
from typing import Any

import torch

from raydebias.auditing.comparison import Comparison
from raydebias.auditing.inspection import LABEL_COLUMNS, Commands, Inspection
from raydebias.examine.encoders import as_bytes
from raydebias.examine.examiner import Examiner
from raydebias.images.decoding.pixels import chunks
from raydebias.images.table import Images
from raydebias.models.patch_kinds import as_record
from raydebias.report.render import (
    Strip,
    cue_strip,
    edits_strip,
    picture,
    pictures_of,
    private_folders,
    render,
    short_names,
    strip,
    thumbnail,
    words_strip,
)
from raydebias.store import layout
from raydebias.store.cache import digest
from raydebias.store.findings import FOUND
from raydebias.wording.audit import describe_compared_cue, example_marks
from raydebias.wording.findings import describe_probe, the
from raydebias.wording.statement import MANY

IN_A_ROW = 8
CLASS_ROWS = 3
TO_MARK = 96
SHOWN_TO_LABEL = 72
SUSPECTS = 120  # Of each split.
ON_A_SIDE = 12
# For the best probe's sheets, and again for all the others'. Past it, thumbnails are made smaller.
BUDGET = 800
TILES = 6
TILE_SIDE = 64


def audit_page(
    inspection: Inspection,
    to_mark: list[int],
    comparison: Comparison | None,
    commands: Commands,
    **values: Any,
) -> bytes:
    images = inspection.images
    examiner = inspection.examined.examiner
    examination = inspection.examined.examination
    findings = inspection.findings.summary
    data = commands.data
    cues = {cue.name: cue_strip(cue, images) for cue in findings.cues}
    lead = words_strip(findings, images)
    pairs = []
    if lead is None and examiner and (examiner.survey.shortcuts or findings.followed_surroundings):
        lead = _by_class(examiner, images.classes)
    elif lead is None and findings.proxy_says == FOUND:
        pairs = _sides(inspection)
    elif lead is None and findings.lead_cue:
        lead = cues[findings.lead_cue.name]
    compared = _compared(comparison) if comparison else None
    if compared and comparison and comparison.unfamiliar_share >= MANY:
        lead = compared["strips"].pop(0)
        pairs = []
    script = gallery(inspection, to_mark, pairs) | {
        "key": digest(data.source),
        "editable": not images.generated,
        "run": uuid.uuid4().hex,
        "corrected": bool(data.corrections),
        "firstSave": _first_free_number(layout.CORRECTIONS, data.corrections),
        "firstKindsSave": _first_free_number(layout.PATCH_KINDS, data.patch_kinds),
    }
    folder = commands.compared and (commands.compared if commands.compared.is_dir() else commands.compared.parent)
    script["toLabel"] = _to_label(comparison, images, folder) if comparison and folder else None
    script["firstLabelsSave"] = _first_free_number(layout.TARGET_LABELS, data.target_images)
    new_names = comparison.new.names if comparison else []
    private = private_folders([data.model_dump()], inspection.listed_names, new_names)
    kinds = {"data.patch_kinds": layout.PATCH_KINDS}
    return render(
        "audit.html",
        private,
        lead=lead,
        cues=list(cues.values()),
        edits=edits_strip(examination.shown, sees_subject=False) if examination else None,
        compared=compared,
        compared_folder=str(folder),
        labels_command=commands.search({"data.target_images": layout.TARGET_LABELS}),
        gallery=script,
        asks_for_marks=inspection.marks_help,
        listed_to_mark=len(to_mark),
        example_marks=example_marks(findings),
        commands=[commands.again(), commands.search()],
        kinds_commands=[commands.again(kinds), commands.search(kinds, ["--ignore", "surroundings"])],
        **values,
    )


def _first_free_number(name: str, given: str | None) -> int:
    """A browser would rename a download whose name is taken, and the commands would then name the older file."""
    stem, suffix = name.split(".")
    folders = [Path.cwd(), Path(given).parent] if given else [Path.cwd()]
    number = 1
    while any((folder / f"{stem}{f'-{number}' if number > 1 else ''}.{suffix}").exists() for folder in folders):
        number += 1
    return number


def _by_class(examiner: Examiner, classes: list[str]) -> Strip:
    sample = examiner.edits.sample
    rows = {}
    for label in sample.labels.unique().tolist()[:CLASS_ROWS]:
        images = as_bytes(sample.images[sample.labels == label][:IN_A_ROW])
        rows[classes[label]] = [picture(pixels.numpy()) for pixels in images]
    title = f"Training images of {len(rows)} of the {len(classes)} classes."
    return strip(f"{title} Look at {the(examiner.survey.shortcuts or ['surroundings'])} in each row.", rows)


def _sides(inspection: Inspection) -> list[tuple[int, int]]:
    """Pairs of a typical image and a conflict of one class.

    The probe's surest errors are the likeliest to be wrong labels, so these are those that another probe gets right.
    """
    margins = inspection.margins
    labels = inspection.judged_labels
    falling = margins[inspection.findings.summary.best].argsort(descending=True, stable=True)
    conflicts = inspection.conflicts[margins[-1, inspection.conflicts].argsort(descending=True, stable=True)]
    following = falling[~torch.isin(falling, conflicts)]
    classes = [label for label in labels[conflicts].unique() if label in labels[following]][:IN_A_ROW]
    pairs = []
    for label in classes:
        typical = following[labels[following] == label].tolist()
        own = conflicts[labels[conflicts] == label].tolist()
        pairs += list(zip(typical[len(typical) // 4 :], own, strict=False))[: IN_A_ROW // len(classes)]
    return pairs


def _compared(comparison: Comparison) -> dict[str, Any]:
    images = comparison.images
    count = len(comparison.new)
    # Spread over the unfamiliar ones, since the very strangest would overstate the difference.
    strangest = comparison.likeness.argsort(stable=True).tolist()
    flagged = int(comparison.unfamiliar.sum())
    shown = strangest[: max(flagged, IN_A_ROW) : max(flagged // IN_A_ROW, 1)][:IN_A_ROW]
    nearest = [count + int(comparison.nearest[row]) for row in shown]
    rows = {"New images": pictures_of(images, shown), "The training image most like each": pictures_of(images, nearest)}
    title = f"{len(shown)} of the {flagged:,} unfamiliar images."
    if flagged < IN_A_ROW:
        title = f"The {len(shown)} least familiar of {count:,} images. Unfamiliar: {flagged}."
    strips = [strip(title, rows), *(cue_strip(cue, images, describe_compared_cue(cue)) for cue in comparison.cues)]
    return {"strips": strips, "listed": len(comparison.to_label)}


def _to_label(comparison: Comparison, training: Images, folder: Path) -> dict[str, Any]:
    """For the page to fill in. Paths start from the compared folder, which only a command may name."""
    table = [row | {"path": os.path.relpath(row["path"], folder)} for row in comparison.table(training)]
    first = comparison.to_label[:SHOWN_TO_LABEL]
    images = []
    for at, (row, shown) in enumerate(zip(first, pictures_of(comparison.images, first), strict=True)):
        # A mark is kept under this name, and another folder may have another picture at the same path.
        name = f"{table[at]['path']} ({comparison.new.keys[row][:8].decode()})"
        images.append({"path": name, "label": "", "bias": "", "src": shown["src"], "isNew": True})
    return {"columns": [*LABEL_COLUMNS, *training.id_columns], "table": table, "images": images}


def gallery(inspection: Inspection, to_mark: list[int], pairs: list[tuple[int, int]]) -> dict[str, Any]:
    """`pairs` are the typical images and conflicts with which the page opens."""
    table = inspection.images
    probes = [_probe(inspection, number) for number in inspection.shown_probes]
    suspects = _suspects(inspection)
    first_to_mark = to_mark[:TO_MARK]
    shown = set(first_to_mark).union(*pairs)
    for split in suspects:
        shown.update(row for row, _ in split["shown"])
    for probe in probes:
        for sheet in probe["classes"]:
            shown.update(sheet["follow"])
            shown.update(row for row, _ in sheet["conflicts"])
    short = short_names(inspection.listed_names)
    images = _images(inspection, sorted(shown))
    for image in images.values():
        image["path"] = short.get(image["path"], image["path"])
    return {
        "classes": table.classes,
        "biasValues": table.bias_values,
        "applied": [[short.get(name, name), change] for name, change in table.corrections.items()],
        "uncorrected": [[short.get(name, name), own] for name, own in table.uncorrected.items()],
        "listing": digest(sorted(inspection.listed_names)),
        "pairs": pairs,
        "toMark": first_to_mark,
        "suspects": suspects,
        "probes": probes,
        "images": images,
    }


def _probe(inspection: Inspection, number: int) -> dict[str, Any]:
    """For each class, the images that follow the probe most surely, and those that contradict it."""
    findings = inspection.findings
    summary = findings.summary
    classes = len(inspection.images.classes)
    sheets = classes if number == summary.best else classes * (len(inspection.shown_probes) - 1)
    count = min(max(BUDGET // 2 // sheets, 1), ON_A_SIDE)
    predictions = findings.predictions[number]
    rising = inspection.margins[number].argsort(stable=True)
    rising = rising[~findings.suspects[rising]]
    by_class = []
    for label in range(classes):
        members = rising[inspection.labels[rising] == label]
        following = members[predictions[members] == label].flip(0)
        conflicts = members[predictions[members] != label]
        by_class.append(
            {
                "follow": following[:count].tolist(),
                "conflicts": [[row, int(predictions[row])] for row in conflicts[:count].tolist()],
                "followCount": len(following),
                "conflictCount": len(conflicts),
            }
        )
    return {"name": describe_probe(summary.probes[number], summary.probes), "classes": by_class}


def _suspects(inspection: Inspection) -> list[dict[str, Any]]:
    """For each split that has any: their number, and the first rows with the class to consider."""
    by_split: dict[str, list[list[int]]] = {}
    for row in inspection.suspects.nonzero().flatten().tolist():
        split = inspection.images.items[row].split
        by_split.setdefault(split, []).append([row, int(inspection.second_opinions[row])])
    return [{"split": split, "count": len(rows), "shown": rows[:SUSPECTS]} for split, rows in by_split.items()]


def _images(inspection: Inspection, rows: list[int]) -> dict[int, dict[str, str]]:
    side = 224 if len(rows) <= BUDGET else 112
    shown = inspection.images.of_rows(rows)
    pictures = (thumbnail(pixels, side) for chunk in chunks(shown) for pixels in chunk.pixels())
    found = zip(rows, shown.items, pictures, strict=True)
    return {row: inspection.describe(row) | {"bias": item.bias, "src": picture} for row, item, picture in found}


def patch_kinds(examiner: Examiner) -> dict[str, Any] | None:
    """None where the backbone finds no subject."""
    sample = examiner.edits.sample
    if sample.kinds is None or sample.tokens is None:
        return None
    kinds = []
    for tiles, share in zip(sample.kinds.tiles(sample.images, sample.tokens, TILES), sample.kinds.shares, strict=True):
        pictures = [thumbnail(tile.numpy(), TILE_SIDE) for tile in as_bytes(tiles)]
        kinds.append({"tiles": pictures, "share": float(share)})
    file = as_record(sample.kinds, examiner.encoder.backbone)
    return {"kinds": kinds, "file": file, "digest": digest(file)}
