"""An evaluation's statement."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raydebias.wording.findings import describe_reliance, the, the_cue
from raydebias.wording.statement import MANY, Statement, Step, counted

# Of reliance: from here a model relies on a nuisance, and from here it does so in part.
RELIES = 0.5
RELIES_IN_PART = 0.25
# An accuracy is worth a sentence where its whole interval lies this far under another.
CLEAR_GAP = 0.1
FEWEST_IMAGES = 10
FEWEST_FOR_AN_INTERVAL = 5
NO_VALUE = "no bias value"

Card = dict[str, Any]  # What evaluation.json holds.


class Misfit(NamedTuple):
    """A sign that a model is fed or read wrongly."""

    expects: str
    option: str  # That would mend it.
    then: float  # The accuracy on a sample of the data, with the option and without.
    now: float
    mended: bool = False  # The figures are with the option.


@dataclass(frozen=True)
class Evaluated:
    card: Card
    misfits: list[Misfit]
    unmeasured: list[str]  # Sentences on what could not be checked.
    unanswered: int  # Images that have no prediction.
    is_own: bool  # The data is a user's, and no generated benchmark.


def group_name(group: dict[str, Any], card: Card) -> str:
    """Where no bias value is known, a group is a whole class."""
    if not any(each["bias"] for each in card["groups"]):
        return group["label"]
    return f"{group['label']} with {group['bias'] or NO_VALUE}"


def describe_interval(counts: dict[str, Any]) -> str:
    """Empty for a few images, of which an interval says nothing."""
    if counts["images"] < FEWEST_FOR_AN_INTERVAL:
        return ""
    low, high = counts["interval"]
    return f"{100 * low:.0f} to {100 * high:.0f}"


def evaluation_statement(evaluated: Evaluated) -> Statement:
    card = evaluated.card
    warnings = list(map(_describe_misfit, evaluated.misfits))
    if (card["unfamiliar_share"] or 0) >= MANY:
        warnings.append(f"{card['unfamiliar_share']:.0%} of these images are unlike the model's training images.")
    return Statement(
        warnings=warnings,
        headline=_headline(card, evaluated.unanswered),
        data=_data(card),
        model=[*_model(card), *evaluated.unmeasured],
        next=_steps(evaluated),
        evidence=[],
    )


def relied_on(card: Card, least: float = RELIES_IN_PART) -> list[str]:
    return [name for name, share in card["reliance"].items() if share is not None and share >= least]


def followed_cue(card: Card) -> dict[str, Any] | None:
    """The cue whose contradiction costs the model most, if any clearly does."""
    followed = []
    for cue in card["cues"]:
        if not cue["innocent"] and cue["agreeing"] and _is_clearly_under(cue["contradicting"], cue["agreeing"]):
            followed.append(cue)
    return min(followed, key=lambda cue: cue["contradicting"]["interval"][1], default=None)


def _is_clearly_under(counts: dict[str, Any] | None, others: dict[str, Any]) -> bool:
    if counts is None or counts["images"] < FEWEST_IMAGES:
        return False
    return bool(counts["interval"][1] < others["accuracy"] - CLEAR_GAP)


def _describe_misfit(misfit: Misfit) -> str:
    if not misfit.mended:
        return f"The model seems to expect {misfit.expects}, so these figures are unfair to it."
    return (
        f"The model seems to expect {misfit.expects} than 0 to 1, so it was fed as with {misfit.option}. "
        f"On a sample of the data it then gets {misfit.then:.0%} right, against {misfit.now:.0%}."
    )


def _headline(card: Card, unanswered: int) -> str:
    start = f"The model gets {card['accuracy']:.0%} right"
    if unanswered:
        start += f" on the {card['images']:,} of {card['images'] + unanswered:,} images that have a prediction"
    classes = len(card["classes"])
    if classes > 1 and card["images"] >= FEWEST_IMAGES * classes and card["interval"][0] <= 1 / classes:
        start += ", no better than guessing"
    if relied_on(card, RELIES):
        return f"{start}, and relies on {the(relied_on(card, RELIES))}."
    if _is_clearly_under(card["worst_group"], card):
        worst = card["worst_group"]
        return f"{start}, but only {worst['accuracy']:.0%} of {group_name(worst, card)}."
    cue = followed_cue(card)
    if cue:
        accuracy = cue["contradicting"]["accuracy"]
        return f"{start}, but only {accuracy:.0%} where {the_cue(cue['name'])} contradicts the label."
    if relied_on(card):
        return f"{start}, and relies in part on {the(relied_on(card))}."
    if card["input"] and None not in card["reliance"].values():
        return f"{start}, and does not appear to rely on {' or '.join(the([name]) for name in card['reliance'])}."
    return f"{start}."


def _data(card: Card) -> list[str]:
    classes = len(card["classes"])
    sentences = [
        card["scored"],
        f"That is {counted(card['images'], 'image')} of {classes} {'class' if classes == 1 else 'classes'}.",
    ]
    named = [cue for cue in card["cues"] if not cue["innocent"]]
    if named:
        sentences.append((followed_cue(card) or named[0])["sentence"])
    if not any(group["bias"] for group in card["groups"]):
        sentences.append("No bias values are known, so a shortcut that these images share would flatter the model.")
    return sentences


def _model(card: Card) -> list[str]:
    interval = describe_interval(card)
    sentence = f"It gets {card['accuracy']:.1%} right"
    if interval:
        sentence += f" (95% interval {interval})"
    worst = card["worst_group"]
    sentences = [
        f"{sentence}. Its worst group is {group_name(worst, card)}: {worst['correct']:,} of {worst['images']:,} right."
    ]
    if len(card["sites"]) > 1:
        site = min(card["sites"], key=lambda site: site["accuracy"])
        sentences.append(f"Its worst site is {site['label']}: {site['correct']:,} of {site['images']:,} right.")
    cue = followed_cue(card)
    if cue:
        against = cue["contradicting"]
        sentences.append(
            f"It gets {cue['agreeing']['accuracy']:.0%} right where {the_cue(cue['name'])} agrees with the label, and "
            f"{against['accuracy']:.0%} of the {against['images']:,} images where it does not."
        )
    shares = {name: share for name, share in card["reliance"].items() if share is not None}
    if shares:
        sentences.append(describe_reliance("It", shares))
    if relied_on(card):
        sentences.append("An edit can also spoil the subject, so check the edited pictures on the page.")
    return sentences


def _steps(evaluated: Evaluated) -> list[Step]:
    card = evaluated.card
    steps = [_step_for(misfit) for misfit in evaluated.misfits if not misfit.mended]
    if steps:
        return steps
    relied = relied_on(card)
    cue = followed_cue(card)
    if evaluated.is_own and (card["unfamiliar_share"] or 0) >= MANY:
        text = "Train on images like these. With your training data as DATA, this lists which of a folder to label:"
        steps.append(Step(text=text, command="raydebias audit --data DATA --compare FOLDER"))
    # No command names this data: images that were given for scoring must not train.
    if evaluated.is_own and relied:
        text = (
            f"If {the(relied)} should not decide the class, train a model that is blind to that, and compare the two. "
            "DATA stands for your training images:"
        )
        command = f"raydebias tune --space own_images --data DATA --ignore {','.join(relied)}"
        steps.append(Step(text=text, command=command))
    elif evaluated.is_own and (cue or _is_clearly_under(card["worst_group"], card)):
        text = "Look for the cause in your training images, with those as DATA:"
        if cue:
            text = f"Unless {the_cue(cue['name'])} is what defines your classes, it is a shortcut. {text}"
        steps.append(Step(text=text, command="raydebias audit --data DATA"))
    if card["mistakes"]:
        steps.append(Step(text="Look at the worst mistakes on the page, for what they share and for wrong labels."))
    if not relied and not cue:
        text = "These checks cannot find every shortcut. Evaluate on images from where the model will be used, too."
        steps.append(Step(text=text))
    return steps


def _step_for(misfit: Misfit) -> Step:
    change = f"that lifts it from {misfit.now:.0%} to {misfit.then:.0%}"
    sample = "a sample of the data, which may hold its training images"
    return Step(text=f"Evaluate again with {misfit.option}. On {sample}, {change}.")
