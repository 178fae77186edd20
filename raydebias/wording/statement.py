"""What a command found, in three short parts, and its notes on the way. The terminal and the pages show the same."""

import math
from collections import Counter

from pydantic import BaseModel

TITLES = {"data": "The data", "model": "The model", "next": "What to do next"}
# From this share on, they are worth acting on. About one in a hundred of any images is flagged.
MANY = 0.1
FEWEST_FOR_SHARES = 30
FAR_SHARE = 0.15


class Step(BaseModel):
    text: str
    command: str = ""


class Statement(BaseModel):
    warnings: list[str]  # Harm, or a score that did not hold. They come before all else.
    headline: str
    data: list[str]
    model: list[str]
    next: list[Step]
    evidence: list[str]  # For whoever wants the reasons. The terminal leaves it to the page.


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def describe_left_out(label: str, need: str) -> str:
    return f"{label} is left out: it needs {need}."


def describe_objective(objective: str, has_gaps: bool, fewest_marks: int) -> str:
    """What `auto` made of data with bias values. `has_gaps` says that some images have none."""
    if objective == "target":
        return "The target images steer the search, and your bias values do not."
    if objective != "blind":
        return "Your bias values steer the search. To select without them: --set search.objective=blind"
    if has_gaps:
        return (
            f"Too few bias values are known to be used: mark at least {fewest_marks} images of each of two values, "
            f"and {fewest_marks} that differ in value from the others of their class."
        )
    return "The bias column does not steer the search. To select by it: --set search.objective=group_mean"


def describe_shares(predictions: list[str], classes: list[str], expected: list[float] | None) -> str:
    """Empty unless some class's share of the predictions is far from the expected one, and surely so."""
    if not expected or len(predictions) < FEWEST_FOR_SHARES:
        return ""
    counts = Counter(predictions)
    found = {name: counts[name] / len(predictions) for name in classes}
    name, usual = max(zip(classes, expected, strict=True), key=lambda pair: abs(found[pair[0]] - pair[1]))
    error = math.sqrt(usual * (1 - usual) / len(predictions))
    if abs(found[name] - usual) < max(FAR_SHARE, 3 * error):
        return ""
    return (
        f"The model calls {found[name]:.0%} of these images {name}, against {usual:.0%} where it was set up. Either "
        "the classes' shares are other ones here, or these images mislead it. If you know the true shares: "
        "raydebias calibrate MODEL --data FOLDER --shares same|a=0.7,b=0.3 --out NEW"
    )


def describe_flagged(share: float | None, images: int) -> str:
    """The last line of `predict`."""
    if share is None:
        return (
            "This model cannot tell whether images are unlike its training images. "
            "One that is trained now on a pretrained backbone can."
        )
    text = f"Unfamiliar: {round(share * images):,} of {images:,} images ({share:.0%})."
    if not share:
        return text
    text += " They are unlike the training images, so do not trust their predictions, however confident."
    if share >= MANY:
        return f"{text} To choose some to label and train on: raydebias audit --data DATA --compare FOLDER"
    return f"{text} About 1% of ordinary images are flagged too."
