"""The findings, in sentences. The audit and a search's verdict say the same ones."""

from collections.abc import Sequence
from typing import Any

from raydebias.store.findings import CANNOT_TELL, FOUND, NONE, FindingsSummary, Probe, Reason
from raydebias.wording.cues import describe_cue, main_cues
from raydebias.wording.reliance import describe_survey

STATEMENTS = {
    FOUND: "A shortcut was found.",
    NONE: "No shortcut was found.",
    CANNOT_TELL: "Cannot tell whether there is a shortcut.",
}
_ERRORS = "The proxy gets {conflicts:,} of {images:,} training and validation images wrong."
REASONS: dict[Reason, str] = {
    "clear gain": (
        "{conflicts:,} of {images:,} training and validation images contradict the shortcut. On those, a debiased "
        "head is {points:.0f} points more accurate than a plain one."
    ),
    "small gain": (
        f"{_ERRORS} On those, a debiased head gains too little over a plain one to show a shortcut. "
        "They may be merely difficult."
    ),
    "no gain": "No debiased head does clearly better on the proxy's errors, which look like difficult images.",
    "sure errors": f"{_ERRORS} It is often sure of those errors, which is the sign of a shortcut or of wrong labels.",
    "some sure errors": f"{_ERRORS} It is sure of only some of those errors.",
    "unsure errors": f"{_ERRORS} It is unsure of those errors, as it would be with a weak shortcut or with none.",
    "too few conflicts": "Among {images:,} training and validation images, there are too few conflicts to learn from.",
}
_TO_SETTLE = (
    "To settle it, add images in which a class lacks its usual look or setting, "
    "or give the test images a bias column for what you suspect."
)
_INSEPARABLE = (
    "So the classes differ in ways that these images cannot separate from the real cue, and a high score on them may "
    "not carry over to other images. To settle it, collect a few dozen images of each class from where the other "
    "classes came from: the same place, camera, people and style."
)
CHECK_CONFLICTS = "Conflicts may be mislabelled too. Check them: debiasing gives them more weight."


def explain(findings: FindingsSummary, ignores: Sequence[str]) -> list[str]:
    """The reasons for `findings.shortcut`, as short paragraphs. `ignores` is what a search's models ignore."""
    paragraphs = []
    if findings.survey:
        paragraphs.append(" ".join(describe_survey(findings.survey, ignores)))
    paragraphs += [str(describe_cue(cue)) for cue in main_cues(findings.cues)]
    if findings.survey and findings.survey.shortcuts and findings.proxy_says != FOUND:
        return paragraphs  # The swaps have settled what the proxy could not.
    by_cue = any(cue.is_suspicious for cue in findings.cues)
    if by_cue:
        paragraphs.append("Unless such a cue is what defines your classes, a model may lean on it.")
    sentences = []
    if findings.shallow_accuracy is not None:
        share = f"{findings.shallow_accuracy:.0%}" if findings.shallow else f"only {findings.shallow_accuracy:.0%}"
        sentences.append(f"Colour and texture alone tell the class in {share} of images.")
    figures = {"conflicts": findings.conflicts, "images": findings.images, "points": 100 * (findings.gain or 0)}
    sentences.append(REASONS[findings.reason].format(**figures))
    if findings.proxy_says != FOUND and (by_cue or findings.shallow):
        sentences.append(_INSEPARABLE)
    elif findings.shortcut == CANNOT_TELL:
        sentences.append(_TO_SETTLE)
    paragraphs.append(" ".join(sentences))
    return paragraphs


def describe_probe(probe: Probe, probes: list[Probe]) -> str:
    text = f"{probe.name[0].upper()}{probe.name[1:]}"
    if probe.layer == probes[-1].layer and probe.layer:
        text = f"Last layer ({probe.name} penalty)"
    elif probe.layer == probes[0].layer and probe.layer:
        text = f"First layer ({probe.name} penalty)"
    elif probe.layer:
        text = f"Middle layer ({probe.name} penalty)"
    if probe.accuracy is not None:
        text += f": right on {probe.accuracy:.0%}"
    if not probe.trusted:
        text += ", not trusted"
    return text


def describe_suspects(count: int, lister: str) -> str:
    return f"Labels that look wrong: {count:,}. {lister} lists them: change or confirm each."


def describe_spread(about: dict[str, Any]) -> str:
    return (
        f"{about['known']:,} bias values were known, and were spread to {about['spread']:,} more images: "
        f"{about['sure']:.0%} of those are at least 90% sure. Guessed from the others, "
        f"{about['agreement']:.0%} of the known ones come out right."
    )


def describe_few_conflicts(cell: str, count: int, more_folds: bool) -> str:
    advice = "Score on more with --set proxy.scored_on=all_folds" if more_folds else "Collect more like them."
    return (
        f"The images that score a trial{at_cell(cell)} hold only {count} conflicts, "
        f"so the choice between close trials is noisy. {advice}"
    )


def describe_weak_evidence(cell: str, evidence: float) -> str:
    if not evidence:
        return f"The proxy's errors do not show a shortcut{at_cell(cell)}, so the blind objective is accuracy."
    return (
        f"The proxy shows only a weak sign of a shortcut{at_cell(cell)}, "
        f"so {1 - evidence:.0%} of the blind objective is accuracy."
    )


def at_cell(cell: str) -> str:
    return f" at {cell}" if cell else ""
