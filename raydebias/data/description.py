"""Says what a prepared dataset holds, and what was left out of it."""

import torch

from raydebias.data.dataset import LEFT_OUT, SPLITS, Dataset

SHOWN_VALUES = 30


def describe_data(dataset: Dataset) -> str:
    sizes, side = dataset.info["sizes"], dataset.image_size
    return (
        f"{sizes['train']:,} training, {sizes['val']:,} validation and {sizes['test']:,} test images "
        f"of {len(dataset.classes)} classes, at {side}×{side}."
    )


def describe_values(dataset: Dataset) -> list[str]:
    """A user's classes and bias values with their counts, so that a slip or a misread layout shows."""
    lines = []
    columns = {"Classes": (dataset.classes, dataset.labels), "Bias values": (dataset.info["bias_values"], dataset.bias)}
    for title, (names, read) in columns.items():
        if dataset.inventory and names:
            values = torch.cat([part for part in map(read, SPLITS) if part is not None] or [torch.tensor([-1])])
            counts = torch.bincount(values + 1, minlength=len(names) + 1)[1:].tolist()
            shown = range(len(names))
            if many := len(names) > SHOWN_VALUES:
                shown = sorted(shown, key=counts.__getitem__)[:SHOWN_VALUES]  # type: ignore[assignment]
            listed = ", ".join(f"{names[at]} ({counts[at]:,})" for at in shown)
            lines.append(f"{title}{f', the rarest of {len(names):,}' * many}: {listed}")
    return lines


def data_warnings(dataset: Dataset) -> list[str]:
    found = dataset.inventory
    sets = found.get("duplicates", [])

    def differing(key: str) -> list[str]:
        used = ([copy for copy in same if copy["split"] != LEFT_OUT] for same in sets)
        return [" = ".join(copy["name"] for copy in same[:3]) for same in used if len({copy[key] for copy in same}) > 1]

    kinds = {
        "Unreadable images are left out": found.get("unreadable"),
        "The same picture stands in two of your splits, which flatters the scores": differing("split"),
        "The same picture has two labels": differing("label"),
        "An id stands in two of your splits, which flatters the scores": found.get("straddling_ids"),
        "A class has no training images": found.get("untrained_classes"),
    }
    warnings = [*found.get("notes", ())]
    warnings += [f"{text} ({len(cases):,} in all): {cases[0]}" for text, cases in kinds.items() if cases]
    return warnings
