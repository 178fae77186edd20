"""The findings, in sentences. The audit and a search's verdict say the same ones."""

from collections.abc import Sequence
from typing import Any

from raydebias.store.findings import CANNOT_TELL, FOUND, NONE, FindingsSummary, Probe, Reason
from raydebias.wording.cues import describe_cue, describe_difference, main_cues, the_cue
from raydebias.wording.reliance import describe_offers, describe_survey, the
from raydebias.wording.statement import Step, capitalised, counted

_ERRORS = "A classifier that takes the easiest cue gets {conflicts:,} of {images:,} images wrong."
REASONS: dict[Reason, str] = {
    "clear gain": (
        f"{_ERRORS} On those, a model that is trained against that cue is {{points:.0f}} points more accurate "
        "than a plain one."
    ),
    "small gain": (
        f"{_ERRORS} On those, a model that is trained against that cue gains too little over a plain one to show a "
        "shortcut. They may be merely difficult."
    ),
    "no gain": f"{_ERRORS} Training against that cue does not help on those, so they look merely difficult.",
    "sure errors": f"{_ERRORS} It is often sure of those errors, which is the sign of a shortcut or of wrong labels.",
    "some sure errors": f"{_ERRORS} It is sure of only some of those errors.",
    "unsure errors": f"{_ERRORS} It is unsure of those errors, as it would be with a weak shortcut or with none.",
    "too few conflicts": "Among {images:,} training and validation images, there are too few conflicts to learn from.",
}
_INSEPARABLE = (
    "Too few images clearly go against it, so a search cannot separate it from the real cue, "
    "and a high score here may not carry over to other images."
)
_NO_GUARANTEE = "That is no guarantee: one that every image follows, and that lies in the subject, can leave no trace."
_UNCLEAR = "Too few images clearly contradict any cue to show one, or to rule one out."
_COLLECT = (
    "Collect a few dozen images of each class from where the other classes came from: "
    "the same place, camera, people and style. Only such images can settle it."
)
_TO_SETTLE = (
    "To settle it, add images in which a class lacks its usual look or setting, "
    "or give the test images a bias column for what you suspect."
)
CHECK_CONFLICTS = "Conflicts may be mislabelled too. Check them: debiasing gives them more weight."


def describe_shortcut(findings: FindingsSummary) -> str:
    """In one sentence."""
    if findings.survey and findings.survey.shortcuts:
        return f"A shortcut was found: {the(findings.survey.shortcuts)} alone give the class away."
    if findings.shortcut == NONE:
        return "No shortcut was found."
    if findings.followed_surroundings:
        sign = f"{findings.followed_surroundings:.0%} of a plain model's answers follow the surroundings"
        if findings.shortcut == FOUND:
            return f"A shortcut was found: {sign}."
        return f"Cannot tell whether there is a shortcut: {sign}, which may be what defines the classes."
    cue = findings.lead_cue
    if cue is None:
        if findings.shortcut == FOUND:
            return "A shortcut was found, though not in a plain cue such as colour or brightness."
        return "Cannot tell whether there is a shortcut."
    difference = describe_difference(cue)
    sign = f"{the_cue(cue.name)} ({difference})" if difference else the_cue(cue.name)
    if findings.shortcut == FOUND:
        return f"A shortcut was found: the class shows in {sign}."
    return f"Cannot tell whether there is a shortcut: the class shows in {sign}, which may be what defines it."


def describe_data(findings: FindingsSummary) -> list[str]:
    """What follows `describe_shortcut`."""
    if findings.survey and findings.survey.shortcuts:
        sentences = []
        for name in findings.survey.shortcuts:
            cost = findings.survey.reliance[name].cost
            assert cost is not None
            sentences.append(
                f"A model that is blind to the {name} still gets {cost.without_it:.0%} right, so it can do without."
            )
        return sentences
    if findings.shortcut == NONE:
        return [_NO_GUARANTEE]
    sentences = []
    if findings.lead_cue:
        sentences.append(str(describe_cue(findings.lead_cue, with_difference=False)))
    elif findings.shallow:
        sentences.append(_describe_shallow(findings))
    if findings.proxy_says == FOUND:
        sentences.append(
            f"About {findings.conflicts:,} of the {findings.images:,} training and validation images clearly "
            "contradict the shortcut, and a model can learn from those to do without it."
        )
    else:
        sentences.append(_INSEPARABLE if sentences or findings.followed_surroundings else _UNCLEAR)
    return sentences


def steps_to_settle(findings: FindingsSummary) -> list[Step]:
    """Where the images leave a doubt that no search can lift."""
    if findings.proxy_says == FOUND or (findings.survey and findings.survey.shortcuts):
        return []
    if findings.lead_cue or findings.shallow:
        return [Step(text=_COLLECT)]
    return [Step(text=_TO_SETTLE)] if findings.shortcut == CANNOT_TELL else []


def steps_to_ignore(findings: FindingsSummary, ignores: Sequence[str], search: str) -> list[Step]:
    """`search` is the command. Learning from conflicts is the surer way, and ignoring may hide them."""
    if findings.survey is None or not _offers_ignoring(findings):
        return []
    offers = describe_offers(findings.survey, ignores)
    return [Step(text=text, command=search and f"{search} {option}") for option, text in offers.items()]


def _offers_ignoring(findings: FindingsSummary) -> bool:
    return findings.proxy_says != FOUND or bool(findings.followed_surroundings)


def step_for_suspects(count: int, findings: FindingsSummary, command: str = "") -> Step:
    text = f"Labels that look wrong: {count:,}."
    if findings.shortcut != NONE:
        text = f"Labels that are wrong, or only contradict the shortcut: {count:,}."
    return Step(text=f"{text} Look at each on the audit's page, and change it only if you are sure.", command=command)


def evidence(findings: FindingsSummary, ignores: Sequence[str]) -> list[str]:
    """The further reasons for `findings.shortcut`. `ignores` is what a search's models ignore."""
    sentences = describe_survey(findings.survey, ignores) if findings.survey else []
    if findings.survey and not _offers_ignoring(findings):
        sentences += describe_offers(findings.survey, ignores).values()
    sentences += [str(describe_cue(cue)) for cue in main_cues(findings)]
    if findings.survey and findings.survey.shortcuts and findings.proxy_says != FOUND:
        return sentences  # The swaps have settled what the proxy could not.
    if findings.shallow_accuracy is not None:
        sentences.append(_describe_shallow(findings))
    figures = {"conflicts": findings.conflicts, "images": findings.images, "points": 100 * (findings.gain or 0)}
    return [*sentences, REASONS[findings.reason].format(**figures)]


def _describe_shallow(findings: FindingsSummary) -> str:
    share = f"{findings.shallow_accuracy:.0%}" if findings.shallow else f"only {findings.shallow_accuracy:.0%}"
    return f"Colour and texture alone tell the class in {share} of images."


def describe_probe(probe: Probe, probes: list[Probe]) -> str:
    text = capitalised(probe.name)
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
        f"The images that score a trial{at_cell(cell)} hold only {counted(count, 'conflict')}, "
        f"so the choice between close trials is noisy. {advice}"
    )


def describe_weak_evidence(cell: str, evidence: float) -> str:
    if not evidence:
        return f"No conflicts show a shortcut{at_cell(cell)}, so the blind objective is accuracy."
    return (
        f"The conflicts show only a weak sign of a shortcut{at_cell(cell)}, "
        f"so {1 - evidence:.0%} of the blind objective is accuracy."
    )


def at_cell(cell: str) -> str:
    return f" at {cell}" if cell else ""
