"""Says what a prepared dataset holds, and what was left out of it."""

import torch

from raydebias.data.dataset import LEFT_OUT, SPLITS, Dataset

SHOWN_VALUES = 30


def describe_data(dataset: Dataset) -> str:
    sizes = dataset.info["sizes"]
    side = dataset.image_size
    return (
        f"{sizes['train']:,} training, {sizes['val']:,} validation and {sizes['test']:,} test images "
        f"of {len(dataset.classes)} classes, at {side}×{side}."
    )


def describe_values(dataset: Dataset) -> list[str]:
    """A user's classes and bias values with their counts, so that a slip or a misread layout shows."""
    if not dataset.inventory:
        return []
    lines = [_describe_counts("Classes", dataset.classes, [dataset.labels(split) for split in SPLITS])]
    if dataset.info["bias_values"]:
        bias = [dataset.bias_or_unknown(split) for split in SPLITS]
        lines.append(_describe_counts("Bias values", dataset.info["bias_values"], bias))
    return lines


def _describe_counts(title: str, names: list[str], parts: list[torch.Tensor]) -> str:
    values = torch.cat(parts)
    counts = torch.bincount(values[values >= 0], minlength=len(names)).tolist()
    shown = list(zip(names, counts, strict=True))
    if len(names) > SHOWN_VALUES:
        title += f", the rarest of {len(names):,}"
        shown = sorted(shown, key=lambda pair: pair[1])[:SHOWN_VALUES]
    listed = ", ".join(f"{name} ({count:,})" for name, count in shown)
    return f"{title}: {listed}"


def data_warnings(dataset: Dataset) -> list[str]:
    found = dataset.inventory
    sets = found.get("duplicates", [])
    kinds = {
        "Unreadable images are left out": found.get("unreadable"),
        "The same picture stands in two of your splits, which flatters the scores": _differing(sets, "split"),
        "The same picture has two labels": _differing(sets, "label"),
        "An id stands in two of your splits, which flatters the scores": found.get("straddling_ids"),
        "A class has no training images": found.get("untrained_classes"),
    }
    warnings = list(found.get("notes", ()))
    warnings += [f"{text} ({len(cases):,} in all): {cases[0]}" for text, cases in kinds.items() if cases]
    return warnings


def _differing(sets: list[list[dict[str, str]]], key: str) -> list[str]:
    """Names the sets of copies whose images in use differ in `key`."""
    named = []
    for copies in sets:
        used = [copy for copy in copies if copy["split"] != LEFT_OUT]
        if len({copy[key] for copy in used}) > 1:
            named.append(" = ".join(copy["name"] for copy in used[:3]))
    return named
