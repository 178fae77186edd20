"""Whether a method beats tuned ERM, and which model to use."""

import math
from dataclasses import dataclass
from statistics import fmean

from raydebias.report.summary import Entry, Summary

Z_95 = 1.96
FEWEST_IMAGES = 10
# Below this evidence of a shortcut, only a gain that the test set proves is worth leaving ERM for.
CLEAR_EVIDENCE = 0.5


@dataclass(frozen=True)
class Verdict:
    cell: str
    label: str  # The recommended method.
    model: str  # Its final run with the best validation score, relative to the output folder.
    headline: str
    detail: str


def verdicts(summary: Summary) -> list[Verdict]:
    """One for each matrix cell in which erm and another method have final runs."""
    found = []
    for cell in summary.cells:
        done = [entry for entry in summary.entries if entry.cell == cell and _usable(entry)]
        erms, others = (
            [entry for entry in done if (entry.record["method"] == "erm") == side] for side in (True, False)
        )
        if erms and others:
            # Validation alone picks the two that the test set then compares.
            erm, rival = (max(side, key=lambda entry: fmean(entry.values("objective"))) for side in (erms, others))
            found.append(_judge(erm, rival, summary.objective))
    return found


def _usable(entry: Entry) -> bool:
    return bool(entry.values("objective")) and (
        entry.record["method"] == "erm" or 1 not in entry.values("predicted_classes")
    )


def _change(erm: Entry, rival: Entry, subset: str) -> tuple[float, float]:
    """The rival's gain on a subset of the test images, and its variance from those images and the seeds."""
    means, variance = [], 0.0
    for entry in (erm, rival):
        count, scores = entry.values(f"test_{subset}_images")[0], entry.values(f"test_{subset}_accuracy")
        means.append(fmean(scores))
        smoothed = (means[-1] * count + 1) / (count + 2)  # Agresti and Caffo's interval, which suits few images.
        variance += smoothed * (1 - smoothed) / (count + 2)
        variance += (entry.spread(f"test_{subset}_accuracy") or 0) ** 2 / len(scores)
    return means[1] - means[0], variance


def _judge(erm: Entry, rival: Entry, objective: str) -> Verdict:
    labelled = all(erm.values(f"test_{subset}_accuracy") for subset in ("conflicting", "aligned"))
    hard, easy = ("conflicting", "aligned") if labelled else ("hard", "easy")
    evidence = erm.record["proxy_summary"]["evidence"]
    if labelled and objective != "blind":
        evidence = 1.0
    if not all(erm.values(f"test_{subset}_accuracy") for subset in (hard, easy)):
        return _verdict(erm, "No gain: use ERM.", "The test set has no images to compare the methods on.")
    (gain, gain_variance), (change, easy_variance) = (_change(erm, rival, subset) for subset in (hard, easy))
    counts = [erm.values(f"test_{subset}_images")[0] for subset in (hard, easy)]
    margin = Z_95 * math.sqrt(gain_variance)
    low, high = max(gain - margin, -1), min(gain + margin, 1)
    images = "that contradict the shortcut" if labelled else "that the bias proxy gets wrong (an estimate)"
    detail = (
        f"Against {erm.label}, {rival.label} scores {100 * gain:+.1f} points "
        f"(95% interval {100 * low:+.1f} to {100 * high:+.1f}) on the {counts[0]:,} "
        f"test images {images}, and {100 * change:+.1f} on the other {counts[1]:,}."
    )
    if not evidence:
        return _verdict(
            erm, "No gain: use ERM.", f"The proxy's errors look like difficult images, not a shortcut. {detail}"
        )
    # The hard images count as they do in the blind objective.
    weight = evidence * erm.record["proxy_summary"]["balance"] + (1 - evidence) * counts[0] / sum(counts)
    net = weight * gain + (1 - weight) * change
    net_margin = Z_95 * math.sqrt(weight**2 * gain_variance + (1 - weight) ** 2 * easy_variance)
    preferred = fmean(rival.values("objective")) > fmean(erm.values("objective"))
    proven = low > 0 and counts[0] >= FEWEST_IMAGES
    if preferred and net > 0 and proven and (evidence >= CLEAR_EVIDENCE or net > net_margin):
        return _verdict(rival, f"Gain: use {rival.label}.", detail)
    if preferred and net > 0 and gain > 0 and evidence >= CLEAR_EVIDENCE:
        return _verdict(rival, f"Not proven: {rival.label} leads, but the test images are too few to be sure.", detail)
    reason = "That shows no gain worth its cost." if preferred else f"No method beats {erm.label} on validation."
    return _verdict(erm, "No gain: use ERM.", f"{detail} {reason}")


def _verdict(entry: Entry, headline: str, detail: str) -> Verdict:
    best = max((row for row in entry.finals if row["model"]), key=lambda row: row["objective"])
    return Verdict(entry.cell, entry.label, best["model"], headline, detail)
