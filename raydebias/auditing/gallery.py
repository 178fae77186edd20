"""The pictures on the audit's page, as the data that its script shows."""

from typing import Any

from raydebias.auditing.inspection import Inspection
from raydebias.data.dataset import SPLITS
from raydebias.report.private_paths import short_names
from raydebias.report.render import thumbnail
from raydebias.store.cache import digest
from raydebias.wording.findings import describe_probe

TO_MARK = 96
SUSPECTS = 120  # Of each split.
ON_A_SIDE = 12
# For the best probe's sheets, and again for all the others'. Past it, thumbnails are made smaller.
BUDGET = 800


def gallery(inspection: Inspection, to_mark: list[int], pairs: list[tuple[int, int]]) -> dict[str, Any]:
    """`pairs` are the typical images and conflicts with which the page opens."""
    dataset = inspection.dataset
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
    corrections = dataset.inventory.get("corrections", {})
    uncorrected = dataset.inventory.get("uncorrected", {})
    return {
        "classes": dataset.classes,
        "biasValues": dataset.info["bias_values"],
        "applied": [[short.get(name, name), change] for name, change in corrections.items()],
        "uncorrected": [[short.get(name, name), own] for name, own in uncorrected.items()],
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
    classes = len(inspection.dataset.classes)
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
        split, _ = inspection.places[row]
        by_split.setdefault(split, []).append([row, int(inspection.second_opinions[row])])
    return [{"split": split, "count": len(rows), "shown": rows[:SUSPECTS]} for split, rows in by_split.items()]


def _images(inspection: Inspection, numbers: list[int]) -> dict[int, dict[str, str]]:
    dataset = inspection.dataset
    side = 224 if len(numbers) <= BUDGET else 112
    values = [*dataset.info["bias_values"], ""]
    found = {}
    for split in SPLITS:
        chosen = [number for number in numbers if inspection.places[number][0] == split]
        chunks = dataset.chunks(split, [inspection.places[number][1] for number in chosen])
        images = (image for chunk in chunks for image in chunk.pixels())
        for number, pixels in zip(chosen, images, strict=True):
            shown = {"bias": values[inspection.bias[number]], "src": thumbnail(pixels, side)}
            found[number] = inspection.describe(number) | shown
    return found
