"""A search's statement: which model to use, what the test images say of it, and what to do next."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from raydebias.store.findings import NONE, FindingsSummary
from raydebias.wording.findings import (
    describe_data,
    describe_names,
    describe_reliance,
    describe_shortcut,
    describe_sites,
    describe_spread,
    further_reasons,
    step_for_suspects,
    steps_to_describe,
    steps_to_ignore,
    steps_to_settle,
    the,
)
from raydebias.wording.statement import MANY, Statement, Step, capitalised

# Smaller falls are not worth leading with.
NOTABLE_LOSS = 0.02
NOTABLE_WORST_LOSS = 0.1
HEADLINES = {
    "gain": "Gain: use {chosen}, a training method that beats plain training here.",
    "loss": "Not confirmed: {chosen} is recommended, but loses to ERM on the test images.",
    "unclear": "Not proven: {chosen} is recommended, but the test images show no clear gain over ERM.",
    "untested": "Not proven: {chosen} is recommended, but has not been tested against ERM.",
}
# The share of a model's errors at a new site that twice as many labels from there removed: 7% to 26% on five tasks.
SAVED_BY_DOUBLING = 1 / 6
_TO_VOUCH = "If you know that there is a shortcut, search again with --set proxy.guard=false and another --out."
_NO_EVIDENCE = "no images contradict a shortcut clearly enough to show a safer method"
_SHARED = "Your test images may share the shortcut, and would then favour any model that uses it."


@dataclass(frozen=True)
class Gain:
    """Accuracies are means over each side's final runs."""

    before: float
    after: float
    interval: tuple[float, float] | None  # Of the change, at 95%. None where too few images are behind it.
    where: str  # What was measured, to follow an accuracy.
    seeds: Literal["covered", "one", "none"] = "none"  # Whether the interval covers them. Some learners have none.
    worst: tuple[float, float] | None = None  # The worst group's accuracy, before and after.
    cost: float | None = None  # The change on the other images, where only conflicts were measured.
    outweighed: bool = False  # Whether that cost counts for more.

    @property
    def points(self) -> float:
        return self.after - self.before

    @property
    def outcome(self) -> Literal["gain", "loss", "unclear"]:
        if self.interval and self.interval[0] > 0 and not self.outweighed:
            return "gain"
        if self.interval and self.interval[1] < 0:
            return "loss"
        return "unclear"


def describe_gain(gain: Gain, model: str, base: str) -> list[str]:
    scores = f"gets {gain.after:.1%} right, against {gain.before:.1%} for {base}"
    sentences = [f"{capitalised(model)} {scores}, {gain.where}."]
    change = f"That is {100 * gain.points:+.1f} points"
    if gain.interval is None:
        sentences.append(f"{change}, from too few images to trust.")
    else:
        low, high = gain.interval
        over = {"covered": " over images and seeds", "one": " over images, from one seed", "none": ""}[gain.seeds]
        sentences.append(f"{change} (95% interval{over}: {100 * low:+.1f} to {100 * high:+.1f}).")
    if gain.worst:
        sentences.append(f"The worst group goes from {gain.worst[0]:.1%} to {gain.worst[1]:.1%}.")
    if gain.cost is not None:
        sentences.append(f"On the other images the change is {100 * gain.cost:+.1f} points.")
    return sentences


def describe_harm(gain: Gain, model: str, base: str) -> str | None:
    """None where the test images show none."""
    start = f"On the test images, {model} does worse than {base}"
    if gain.outcome == "loss":
        return f"{start}, by {-100 * gain.points:.1f} points."
    if gain.points <= -NOTABLE_LOSS:
        return f"{start} by {-100 * gain.points:.1f} points, though that may be chance."
    if gain.cost is not None and gain.outweighed and gain.cost <= -NOTABLE_LOSS:
        return f"{start} on those that follow the shortcut, by {-100 * gain.cost:.1f} points. That outweighs its gain."
    if gain.worst and gain.interval and gain.worst[1] <= gain.worst[0] - NOTABLE_WORST_LOSS:
        return f"{start} in its worst group: {gain.worst[1]:.0%} against {gain.worst[0]:.0%}."
    return None


class NextCommands(NamedTuple):
    """As they would be typed. Those that need a folder of the user's end in a word that stands for it."""

    evaluate: str
    evaluate_erm: str
    audit: str  # These two are empty for a generated benchmark.
    search: str = ""


class Tested(NamedTuple):
    validation: float
    accuracy: float  # On the test images, with every class counting the same.
    images: int
    fell_to: float | None  # The test figure that answers to the validation score, where it lies far under that.
    knows_bias: bool
    unfamiliar: float | None  # The share of the test images.


class AtTarget(NamedTuple):
    """Class-balanced accuracy at the place of use."""

    estimate: float
    low: float
    high: float
    before: float | None  # Of a plain head that trained without the target images.
    images: int
    chose: bool  # Whether those also chose the model.
    lacking: list[str]  # The classes that have none.

    @property
    def figures(self) -> dict[str, float | None]:
        return {"estimate": self.estimate, "low": self.low, "high": self.high, "before": self.before}


@dataclass(frozen=True)
class Advice:
    """Methods are named by their labels."""

    chosen: str
    leader: str  # On validation.
    why: Literal["leads", "tie", "no evidence", "close race", "few labels"]
    is_erm: bool
    reads_bias: bool
    commands: NextCommands
    erm: str = ""  # Empty where the search has none.
    rival: str = ""  # The best method but ERM, or the chosen one. Empty where ERM is alone.
    gain: Gain | None = None  # The rival's over ERM.
    spared: bool = False  # Other methods were not searched, since they could not have been recommended.
    can_vouch: bool = False  # The guard kept the search from a proxy that it could have used.
    ignores: tuple[str, ...] = ()
    has_names: bool = False  # It starts from the classes' names.
    over_plain: Gain | None = None  # Where it has any traits: over a plain head on whole pictures.
    tested: Tested | None = None
    reliance: dict[str, float] = field(default_factory=dict)
    target_images: int = 0  # That chose the model.
    at_target: AtTarget | None = None
    spread: dict[str, Any] | None = None
    thin_groups: tuple[str, ...] = ()

    @property
    def traits(self) -> str:
        """What sets all of the search's models apart from a plain one. Empty where nothing does."""
        traits = ["starts from the classes' names"] * self.has_names
        return " and ".join([*traits, f"ignores {the(self.ignores)}"] if self.ignores else traits)

    @property
    def plain(self) -> str:
        lacks = ["knows no names"] * self.has_names + ["ignores nothing"] * bool(self.ignores)
        return f"a plain model that {' and '.join(lacks)}"


def verdict_statement(advice: Advice, findings: FindingsSummary) -> Statement:
    harms = [] if advice.at_target else _harms(advice)  # The test images are of the old site.
    return Statement(
        warnings=[*_collapse(advice), *_unlabelled(advice.at_target), *harms],
        headline=_headline(advice),
        data=[describe_shortcut(findings), *describe_data(findings), *describe_sites(findings)],
        model=_model(advice, findings),
        next=_steps(advice, findings, bool(harms)),
        evidence=_evidence(advice, findings),
    )


def _name(label: str) -> str:
    return "ERM" if label == "erm" else label


def _headline(advice: Advice) -> str:
    chosen = _name(advice.chosen)
    outcome = advice.gain.outcome if advice.gain else "untested"
    if there := advice.at_target:
        before = "" if there.before is None else f", against {there.before:.0%} without your labels"
        interval = f"95% interval {there.low:.0%} to {there.high:.0%}"
        text = f"Use {chosen}. At the new site it gets about {there.estimate:.0%} right ({interval}){before}."
    elif advice.traits and (advice.is_erm or outcome != "loss"):
        text = _headline_by_traits(advice)
    elif not advice.erm or not (advice.rival or advice.spared):
        text = f"Use {advice.chosen}."
    elif advice.is_erm:
        text = "No gain: use ERM, which is plain training."
    else:
        text = HEADLINES[outcome].format(chosen=chosen)
    return f"{text} It read bias labels in training." if advice.reads_bias else text


def _headline_by_traits(advice: Advice) -> str:
    model = f"{_name(advice.chosen)}, which {advice.traits}"
    outcome = advice.over_plain.outcome if advice.over_plain else "unclear"
    if outcome == "loss":
        return f"Not confirmed: the search recommends {model}, but it loses on the test images."
    return f"Gain: use {model}." if outcome == "gain" else f"Use {model}."


def _collapse(advice: Advice) -> list[str]:
    tested = advice.tested
    if not tested or tested.fell_to is None or advice.at_target:
        return []
    text = (
        f"The model scored {tested.validation:.0%} in validation, but only {tested.fell_to:.0%} on the test images. "
        "Expect the lower figure on images like those."
    )
    return [text]


def _unlabelled(there: AtTarget | None) -> list[str]:
    if not there or not there.lacking:
        return []
    text = (
        f"These classes have no target image: {', '.join(there.lacking)[:300]}. The figure for the new site leaves "
        "them out, and the model may seldom find them there. Label some of each."
    )
    return [text]


def _harms(advice: Advice) -> list[str]:
    harms = []
    if advice.over_plain:
        harms.append(describe_harm(advice.over_plain, _name(advice.chosen), advice.plain))
    if advice.gain and not advice.is_erm:
        harms.append(describe_harm(advice.gain, advice.chosen, "ERM"))
    return [harm for harm in harms if harm]


def _model(advice: Advice, findings: FindingsSummary) -> list[str]:
    tested = advice.tested
    sentences = [describe_names(findings.names)] if findings.names else []
    sentences.append(_choice(advice))
    if advice.at_target:
        on_test = [f"On your data's own test images it gets {tested.accuracy:.1%}."] if tested else []
        return [*_describe_at_target(advice.at_target), *on_test, *sentences]
    if advice.over_plain:
        sentences += describe_gain(advice.over_plain, "it", advice.plain)
    elif advice.gain and not advice.is_erm:
        if tested and advice.gain.cost is not None:
            sentences.append(f"It gets {tested.accuracy:.1%} of all {tested.images:,} test images right.")
        sentences += describe_gain(advice.gain, "it", "ERM (plain training)")
    elif tested:
        sentences.append(
            f"It gets {tested.accuracy:.1%} of the {tested.images:,} test images right, "
            "with every class counting the same."
        )
    else:
        sentences.append("It has not been tested.")
    if advice.is_erm and advice.gain and advice.gain.outcome == "gain":
        sentences.append(
            f"The method {advice.rival} does better by {100 * advice.gain.points:.1f} points, {advice.gain.where}. "
            "Test images never choose the model, so compare the two on new images."
        )
    if tested and (tested.unfamiliar or 0) >= MANY:
        sentences.append(f"{tested.unfamiliar:.0%} of the test images are unlike the training images.")
    elif _may_share_shortcut(advice, findings):
        sentences.append(_SHARED)
    return [*sentences, *advice.thin_groups]


def _describe_at_target(there: AtTarget) -> list[str]:
    sentences = [
        f"That figure counts every class the same. It is from your {there.images:,} target images, each classed by a "
        "model that did not train on it, and holds if they were drawn at random."
    ]
    if there.chose:
        sentences.append("They also chose the model, so it errs high. The interval allows for that.")
    return sentences


def _may_share_shortcut(advice: Advice, findings: FindingsSummary) -> bool:
    """Of the test images. A fall on them, or a gain from ignoring something, shows that they do not."""
    tested = advice.tested
    if tested is None or findings.shortcut == NONE or tested.knows_bias or tested.fell_to is not None:
        return False
    if advice.gain and advice.gain.cost is not None and not advice.is_erm:  # The gain is on those that do not.
        return False
    return advice.over_plain is None or advice.over_plain.outcome != "gain"


def _choice(advice: Advice) -> str:
    """Says what decided, and credits validation only where it did."""
    chosen = _name(advice.chosen)
    leader = _name(advice.leader)
    where = f"on your {advice.target_images:,} target images" if advice.target_images else "in validation"
    if advice.why == "few labels":
        return f"The method {chosen} is used, since it gives the target images more weight than the others."
    if not advice.rival and advice.spared:
        return f"Only {chosen} was searched, since {_NO_EVIDENCE}."
    if not advice.rival and advice.erm:
        return "There is no other method to compare it with."
    if advice.why == "no evidence":
        return f"{chosen} is kept, since {_NO_EVIDENCE}."
    if advice.why == "close race":
        return f"The method {leader} scored a little higher {where}, but that may be luck, so {chosen} is kept."
    if advice.why == "tie" and advice.target_images:
        return f"The methods {chosen} and {leader} tied {where}, so the other images or a fixed rule decided."
    if advice.why == "tie":
        return f"The methods {chosen} and {leader} tied {where}, so a fixed rule chose between them."
    if not advice.erm:
        return "There is no ERM (plain training) to compare it with."
    return f"Of the training methods that were tried, {chosen} scored best {where}."


def _steps(advice: Advice, findings: FindingsSummary, harmed: bool) -> list[Step]:
    commands = advice.commands
    tested = advice.tested
    steps = []
    if there := advice.at_target:
        points = 100 * SAVED_BY_DOUBLING * (1 - there.estimate)
        gain = f"gain about {points:.0f} points" if points >= 1.5 else "gain little"
        text = f"Label {there.images:,} more, and search again. That would probably {gain}, and narrow the interval."
        steps.append(Step(text=text))
    elif tested and commands.audit and (tested.unfamiliar or 0) >= MANY:
        text = "Gather images from where the model will be used. This lists which to label, for a new search:"
        steps.append(Step(text=text, command=f"{commands.audit} --compare FOLDER"))
    if advice.over_plain and describe_harm(advice.over_plain, "", ""):
        if advice.ignores:
            text = f"If {the(advice.ignores)} may decide the class after all, run the same search with --ignore none."
            steps.append(Step(text=text))
        if advice.has_names:
            steps.append(Step(text="If the names mislead, search with --set model.names=none and another --out."))
    if not advice.at_target:
        steps += steps_to_describe(findings, commands.search)
    steps += steps_to_ignore(findings, advice.ignores, commands.search)
    if commands.audit and not advice.target_images:
        steps += steps_to_settle(findings)
    if findings.suspects and commands.audit:
        steps.append(step_for_suspects(findings.suspects, findings, commands.audit))
    text = "Before you rely on the model, score it on labelled images from where it will be used:"
    steps.append(Step(text=text, command=commands.evaluate))
    if harmed and not advice.is_erm and commands.evaluate_erm:
        steps.append(Step(text="Score ERM's model on them too, and keep the better:", command=commands.evaluate_erm))
    return steps


def _evidence(advice: Advice, findings: FindingsSummary) -> list[str]:
    sentences = further_reasons(findings, advice.ignores)
    if advice.reliance:
        sentences.append(describe_reliance("The recommended model", advice.reliance))
    if advice.spread:
        sentences.append(describe_spread(advice.spread))
    if advice.traits:
        sentences.append(f"Every method in the table {advice.traits}, and so does ERM's model.")
    if advice.why == "no evidence":
        sentences.append(f"{advice.leader} led in validation, but may have done so by leaning on a shortcut.")
    if advice.gain and (advice.is_erm or advice.over_plain):
        sentences.append(" ".join(describe_gain(advice.gain, f"the method {advice.rival}", "ERM")))
    if advice.spared:
        sentences.append(
            "To search the other methods all the same, repeat the command with --set search.erm_alone=false."
        )
    if advice.can_vouch:
        sentences.append(_TO_VOUCH)
    return sentences
