"""What the proxies found, in sentences."""

from typing import Any

from raydebias.maths.shortcut import shortcut_evidence
from raydebias.selection.pick import CANNOT_TELL, FEWEST_HARD_IMAGES, FOUND, NONE, shortcut_state
from raydebias.store.manifest import ProxySummary

STATEMENTS = {
    FOUND: "A shortcut was found.",
    NONE: "No shortcut was found.",
    CANNOT_TELL: "Cannot tell whether there is a shortcut.",
}
_TO_SETTLE = (
    "To settle it, add images in which a class lacks its usual look or setting, "
    "or give the test images a bias column for what you suspect."
)


def explain(summary: ProxySummary) -> str:
    """The reasons for `shortcut_state`."""
    state = shortcut_state(summary)
    sentences = _ridge(summary) if summary.proxies else _gce(summary)
    return " ".join([*sentences, *[_TO_SETTLE] * (state == CANNOT_TELL)])


def describe_spread(about: dict[str, Any]) -> str:
    return (
        f"{about['known']:,} bias values were known, and were spread to {about['spread']:,} more images: "
        f"{about['sure']:.0%} of those are at least 90% sure. Guessed from the others, "
        f"{about['agreement']:.0%} of the known ones come out right."
    )


def _ridge(summary: ProxySummary) -> list[str]:
    state, first, best = summary.shortcut, summary.proxies[0], summary.proxies[summary.best]
    sentences = []
    if len({proxy.view for proxy in summary.proxies}) > 1:
        only = "" if summary.shallow else "only "
        sentences.append(f"Colour and texture alone tell the class in {only}{first.accuracy:.0%} of images.")
    if state == FOUND and round(100 * best.gain) <= 0:
        sentences.append("A proxy is as sure of its errors as of its other answers, which is the sign of a shortcut.")
    elif state == FOUND:
        sentences.append(
            f"{best.errors:,} of {summary.images:,} training and validation images contradict the best proxy, "
            f"and out of fold a debiased head gets {100 * best.gain:.0f} points more of them right than a plain one."
        )
    elif best.trusted and state == CANNOT_TELL:
        sentences.append(
            f"On the {best.errors:,} images that the best proxy gets wrong, a debiased head gains too little over a "
            "plain one to show a shortcut. They may be merely difficult, and a shortcut that no image contradicts "
            "would not show."
        )
    elif state == NONE:
        sentences.append(
            "No debiased head does clearly better on any proxy's errors, which look like difficult images."
        )
    else:
        sentences.append(f"Among {summary.images:,} images, too few contradict a proxy to learn from.")
    return sentences


def _gce(summary: ProxySummary) -> list[str]:
    errors = f"The bias proxy gets {summary.hard_train:,} training and {summary.hard_val:,} validation images wrong."
    if summary.hard_train < FEWEST_HARD_IMAGES:
        return [errors, "Those are too few to judge."]
    if shortcut_state(summary) == FOUND:
        return [errors, "It is often sure of those errors, which is the sign of a shortcut or of wrong labels."]
    if shortcut_evidence(summary.odds or 0):
        return [errors, "It is sure of only some of those errors."]
    return [errors, "It is unsure of those errors, as it would be with a weak shortcut or with none."]
