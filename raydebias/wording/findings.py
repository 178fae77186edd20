"""The findings, the cues and the reliance, in sentences. The audit and a search's verdict say the same ones."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from raydebias.store.findings import (
    CANNOT_TELL,
    FOUND,
    NONE,
    Cost,
    Cue,
    FindingsSummary,
    NamesFit,
    Probe,
    Reason,
    Reliance,
    Survey,
)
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
_ONLY_NAMES = (
    "Too few images clearly go against any shortcut, so only the classes' names tell a model which cue is meant, "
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
MOST_SENTENCES = 4
MOST_WORDS = 8
# A cue with less than this share of the strongest one's accuracy mostly echoes it, as a corner does a picture's colour.
ECHO = 2 / 3
INNOCENT = {
    "another name": "it may be just another name for the class",
    "running number": "it differs for every image, so it may only follow the order of the file",
}
EDITS = {"surroundings": "their surroundings are swapped", "camera": "the camera changes"}
MANY_UNEDITED = 0.2
NOTABLE_COST = 0.05


def describe_shortcut(findings: FindingsSummary) -> str:
    """In one sentence."""
    if findings.words and not (findings.survey and findings.survey.shortcuts):
        lead = "A shortcut was found" if findings.shortcut == FOUND else "There may be a shortcut"
        return f"{lead}. Besides their names, the classes differ in this: {list_words(findings)}."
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


def list_words(findings: FindingsSummary) -> str:
    listed = [f"{name}: {phrases[0].text}" for name, phrases in findings.words.items()]
    rest = f"; and {len(listed) - MOST_WORDS} more classes" if len(listed) > MOST_WORDS else ""
    return "; ".join(listed[:MOST_WORDS]) + rest


def describe_names(fit: NamesFit) -> str:
    alone = f"they tell {fit.accuracy:.0%} of {fit.images:,} training images, where guessing tells {fit.chance:.0%}"
    if not fit.used:
        if fit.tell_much:
            unused = f"The classes' names are not used, since they do not surely fit these images: {alone}."
        else:
            unused = f"The classes' names say too little of these images to be used: {alone}."
        if not fit.features:
            return unused
        gain = f"from {fit.features.without_it:.0%} to {fit.features.with_it:.0%}"
        return f"{unused} The models keep the features of SigLIP, which read the names: they take a plain head {gain}."
    if not fit.tell_much:
        return f"The models start from the classes' names, but those know little of these classes: {alone}."
    return f"The models start from the classes' names. By themselves, {alone}."


def describe_sites(findings: FindingsSummary) -> list[str]:
    sites = findings.sites
    if not sites:
        return []
    worst_first = sorted(sites, key=lambda site: site.held_out)[:MOST_WORDS]
    each = "; ".join(f"{site.name}: {site.held_out:.0%} against {site.seen:.0%}" for site in worst_first)
    sentences = [
        f"At a site that it never saw, a plain head gets {fmean(site.held_out for site in sites):.0%} right, as the "
        f"mean of {len(sites)} sites that were held out in turn. Expect that at the next site, and not the "
        f"{fmean(site.seen for site in sites):.0%} that it gets at sites that it trained on. From the worst: {each}."
    ]
    alone = [f"{label} ({site.name})" for site in sites for label in site.only_here]
    if alone:
        sentences.append(
            f"These classes come from one site alone, so a model can tell them by the site: {', '.join(alone)[:300]}."
        )
    return sentences


def steps_to_describe(findings: FindingsSummary, search: str) -> list[Step]:
    fit = findings.names
    if not search or fit is None or fit.tell_much or "descriptions" in search:
        return []
    text = "If everyday words can tell your classes apart, write them in a table of label,description:"
    return [Step(text=text, command=f"{search} --describe FILE")]


def describe_data(findings: FindingsSummary) -> list[str]:
    """What follows `describe_shortcut`."""
    if findings.survey and findings.survey.shortcuts:
        sentences = []
        for name in findings.survey.shortcuts:
            sentences.append(_not_needed(name, findings.survey.reliance[name]))
        return sentences + [f"Besides their names, the classes differ in this: {list_words(findings)}."] * bool(
            findings.words
        )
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
    elif findings.names and findings.names.used:
        sentences.append(_ONLY_NAMES)
    else:
        sentences.append(_INSEPARABLE if sentences or findings.followed_surroundings or findings.words else _UNCLEAR)
    return sentences


def _not_needed(name: str, reliance: Reliance) -> str:
    if reliance.names:
        figures = f"{reliance.names.without_it:.0%} of images without the {name}, and {reliance.names.with_it:.0%} with"
        return f"The classes' names tell {figures}, so a model can do without."
    assert reliance.cost is not None
    return f"A model that is blind to the {name} still gets {reliance.cost.without_it:.0%} right, so it can do without."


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


def further_reasons(findings: FindingsSummary, ignores: Sequence[str]) -> list[str]:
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


def describe_cue(cue: Cue, with_difference: bool = True) -> str | None:
    """None for a cue that tells nothing."""
    if cue.tells == "nothing":
        return None
    claim = f"tells the class in {cue.accuracy:.0%} of images"
    if cue.tells == "one class":
        claim = f"tells {images_of(cue.label)} from the others {cue.label_accuracy:.0%} of the time"
    sentence = f"{capitalised(cue.name)} alone {claim}"
    if cue.innocent:
        return f"{sentence}: {INNOCENT[cue.innocent]}."
    difference = describe_difference(cue) if with_difference else None
    return f"{sentence}: {difference}." if difference else f"{sentence}."


def describe_difference(cue: Cue) -> str | None:
    difference = cue.difference
    if difference is None:
        return None
    images = images_of(difference.label)
    if difference.kind == "direction":
        return f"{images} are {difference.value}"
    own = f"{difference.share:.0%} of {images} have '{difference.value}'"
    return f"{own}, against {difference.others_share:.0%} of the others"


def main_cues(findings: FindingsSummary) -> list[Cue]:
    """The few worth a sentence."""
    leading = [findings.lead_cue] if findings.lead_cue else []
    ranked = sorted(findings.cues, key=lambda cue: (cue.innocent is not None, -cue.accuracy))
    strong = [cue for cue in ranked if cue.tells == "one class" or cue.accuracy >= ECHO * ranked[0].accuracy]
    return one_of_each_kind(leading + strong)


def one_of_each_kind(cues: list[Cue]) -> list[Cue]:
    """The first few, so that three of brightness do not hide one of the camera."""
    kinds: dict[str, Cue] = {}
    for cue in cues:
        kinds.setdefault(_kind(cue), cue)
    return list(kinds.values())[:MOST_SENTENCES]


def _kind(cue: Cue) -> str:
    return "corner" if cue.name.endswith(" corner") else re.split(" (?:in|at|of) the ", cue.name)[0]


def the_cue(name: str) -> str:
    return name if name.startswith("the ") else f"the {name}"


def images_of(name: str) -> str:
    return f"{name} images" if name.isalpha() else f"images of '{name}'"


def the(names: Sequence[str]) -> str:
    return " and ".join(f"the {name}" for name in names)


def describe_reliance(who: str, shares: Mapping[str, float]) -> str:
    parts = []
    for name, share in shares.items():
        edit = EDITS.get(name, f"the {name} changes")
        parts.append(f"for {share:.0%} of images when {edit}")
    return f"{who} changes its answer {', and '.join(parts)}."


def describe_decision(survey: Survey, ignores: Sequence[str], by_request: bool) -> str:
    """What a search says before its trials."""
    measured = describe_reliance("A plain model", survey.shares)
    if survey.names:
        measured = f"{describe_names(survey.names)} {measured}"
    if not ignores:
        return f"{measured} The models see whole pictures."
    if by_request:
        return f"{measured} The models ignore {the(ignores)}, as you asked."
    return f"{measured} The classes do not need {the(ignores)}, so the models ignore them."


def describe_survey(survey: Survey, ignores: Sequence[str]) -> list[str]:
    """`ignores` is what the model ignores. An audit has no model, and gives what a search would."""
    sentences = [describe_reliance("A plain model", survey.shares), *describe_absent(survey)]
    if survey.no_subject:
        sentences.append(
            f"The surroundings were not swapped, since this backbone finds no subject: {survey.no_subject}"
        )
    for name, reliance in survey.reliance.items():
        if reliance.unedited >= MANY_UNEDITED:
            sentences.append(
                f"In {reliance.unedited:.0%} of images the {name} could not be told from the rest, "
                "so those were not changed, and a model would see them whole."
            )
    for name in survey.shortcuts:
        if cost := survey.reliance[name].cost:
            sentences.append(
                f"A model that sees no {name} is right on {cost.without_it:.0%} of images that it did not train on, "
                f"against {cost.with_it:.0%}. The classes do not need the {name}, so by default a search ignores them."
            )
    return sentences


def describe_absent(survey: Survey) -> list[str]:
    return [f"Reliance on the {name} is not measured: {why}." for name, why in survey.absent.items()]


def describe_offers(survey: Survey, ignores: Sequence[str]) -> dict[str, str]:
    """By its option: a sentence for each nuisance that a plain model leans on, and that is kept."""
    offers = {}
    for name, reliance in survey.reliance.items():
        if reliance.cost and name not in ignores:
            option = f"--ignore {','.join([*ignores, name])}"
            offers[option] = _offer(name, reliance.cost, option)
    return offers


def _offer(name: str, cost: Cost, option: str) -> str:
    """The cost is known only on images like the training images, so a small one is no promise."""
    offer = f"If the {name} should not decide the class, try a second search with {option}."
    if cost.without_it < cost.with_it - NOTABLE_COST:
        offer += f" On your training images that takes accuracy from about {cost.with_it:.0%} to {cost.without_it:.0%}."
    return f"{offer} On other images it may help or harm, so compare the two models there."


def title_of_edit(name: str) -> str:
    return {"surroundings": "Surroundings swapped", "camera": "Another camera"}.get(name, f"The {name} changed")


def title_of_subjects(seen_by_model: bool) -> str:
    return "What the model sees" if seen_by_model else "The subject alone"
