"""Plain cues, in sentences."""

import re

from raydebias.store.findings import Cue, Difference

MOST_SENTENCES = 4
# A cue with less than this share of the strongest one's accuracy mostly echoes it, as a corner does a picture's colour.
ECHO = 2 / 3
INNOCENT = {
    "another name": "it may be just another name for the class",
    "running number": "it differs for every image, so it may only follow the order of the file",
}


def describe_cue(cue: Cue) -> str | None:
    """None for a cue that tells nothing."""
    if cue.tells == "nothing":
        return None
    claim = f"tells the class in {cue.accuracy:.0%} of images"
    if cue.tells == "one class":
        claim = f"tells {_images_of(cue.label)} from the others {cue.label_accuracy:.0%} of the time"
    sentence = f"{cue.name[0].upper()}{cue.name[1:]} alone {claim}"
    if cue.innocent:
        return f"{sentence}: {INNOCENT[cue.innocent]}."
    if cue.difference:
        return f"{sentence}: {_describe_difference(cue.difference)}."
    return f"{sentence}."


def main_cues(cues: list[Cue]) -> list[Cue]:
    """The few worth a sentence: one of each kind, so that three of brightness do not hide one of the camera."""
    kinds: dict[str, Cue] = {}
    for cue in cues:
        kind = re.split(" (?:in|at|of) the ", cue.name)[0]
        kinds.setdefault(kind, cue)
    ranked = sorted(kinds.values(), key=lambda cue: (cue.innocent is not None, -cue.accuracy))
    strong = [cue for cue in ranked if cue.tells == "one class" or cue.accuracy >= ECHO * ranked[0].accuracy]
    return strong[:MOST_SENTENCES]


def _describe_difference(difference: Difference) -> str:
    images = _images_of(difference.label)
    if difference.kind == "direction":
        return f"{images} are {difference.value}"
    if difference.kind == "place":
        return f"look there in {images}"
    own = f"{difference.share:.0%} of {images} have '{difference.value}'"
    return f"{own}, against {difference.others_share:.0%} of the others"


def _images_of(name: str) -> str:
    return f"{name} images" if name.isalpha() else f"images of '{name}'"
