"""What a model relies on and what it ignores, in sentences."""

from collections.abc import Mapping, Sequence

from raydebias.store.findings import Cost, Survey

EDITS = {"surroundings": "their surroundings are swapped", "camera": "the camera changes"}
MANY_UNEDITED = 0.2
NOTABLE_COST = 0.05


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
        cost = survey.reliance[name].cost
        assert cost is not None
        sentences.append(
            f"The classes do not need the {name}: a model that sees none is right on {cost.without_it:.0%} of images "
            f"that it did not train on, against {cost.with_it:.0%}. So by default a search ignores the {name}."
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
