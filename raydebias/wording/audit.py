"""An audit's statement."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raydebias.store.findings import FOUND, NONE, Cue, FindingsSummary
from raydebias.wording.findings import (
    describe_absent,
    describe_data,
    describe_difference,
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

FIRST_TO_LABEL = 36
# For each kind of cue, two words that a user might give as bias values.
WORDS = {
    "brightness": ("dark", "bright"),
    "colour": ("red", "blue"),
    "saturation": ("grey", "vivid"),
    "sharpness": ("blurred", "sharp"),
}
USUAL_WORDS = ("indoors", "outdoors")


class Compared(NamedTuple):
    """Unlabelled images from where the model will be used."""

    folder: str
    images: int
    unfamiliar_share: float
    cues: list[Cue]  # That tell them from the training images, the strongest first.
    list_name: str
    to_label: int
    command: str


@dataclass(frozen=True)
class Audited:
    findings: FindingsSummary
    suspects: int
    asks_for_marks: bool
    spread: dict[str, Any] | None
    compared: Compared | None
    search: str  # The command. Empty for a generated benchmark.


def audit_statement(audited: Audited) -> Statement:
    findings = audited.findings
    data = [*describe_data(findings), *describe_sites(findings)]
    if audited.spread:
        data.append(describe_spread(audited.spread))
    headline = describe_shortcut(findings)
    compared = audited.compared
    if compared:
        differences = [describe_compared_cue(cue) for cue in compared.cues[:1]]
        if compared.unfamiliar_share >= MANY:
            data = [*differences, headline, *data]
            headline = f"{_describe_share(compared)}, so a model may fail on them."
        else:
            data += [f"{_describe_share(compared)}. That is few, but no proof that a model will do well.", *differences]
    return Statement(
        warnings=[],
        headline=headline,
        data=data,
        model=_model(findings),
        next=_steps(audited),
        evidence=further_reasons(findings, findings.survey.shortcuts if findings.survey else []),
    )


def _describe_share(compared: Compared) -> str:
    share = f"{compared.unfamiliar_share:.0%}"
    return f"{share} of the {compared.images:,} images in {compared.folder} are unlike the training images"


def describe_compared_cue(cue: Cue) -> str:
    sentence = (
        f"{capitalised(cue.name)} alone tells the new images from the training images {cue.accuracy:.0%} of the time"
    )
    difference = describe_difference(cue)
    return f"{sentence}: {difference}." if difference else f"{sentence}."


def _model(findings: FindingsSummary) -> list[str]:
    survey = findings.survey
    sentences = [describe_reliance("A plain model", survey.shares), *describe_absent(survey)] if survey else []
    sentences += [describe_names(findings.names)] if findings.names else []
    if survey and survey.shortcuts:
        return [*sentences, f"A search will train models that ignore {the(survey.shortcuts)}."]
    if findings.proxy_says == FOUND:
        return [*sentences, "A search will train against the shortcut, and compare that with plain training."]
    if findings.names and findings.names.used:
        return sentences
    if findings.shortcut == NONE:
        return [*sentences, "With no shortcut to train against, a search will recommend plain training."]
    return [*sentences, "By default a search will recommend plain training, as it has nothing to train against."]


def _steps(audited: Audited) -> list[Step]:
    if not audited.search:
        return [Step(text="Search this benchmark with raydebias tune.")]
    findings = audited.findings
    compared = audited.compared
    steps = steps_to_ignore(findings, findings.survey.shortcuts if findings.survey else [], audited.search)
    if audited.suspects:
        steps.append(step_for_suspects(audited.suspects, findings))
    if audited.asks_for_marks:
        text = "Optional: mark the shortcut in some pictures on the audit's page, to guide the search."
        steps.append(Step(text=text))
    if compared and compared.unfamiliar_share >= MANY:
        count = min(FIRST_TO_LABEL, compared.to_label)
        text = f"Label the first {count} images, on the audit's page or in {compared.list_name}. Then search with them:"
        return [*steps, Step(text=text, command=compared.command)]
    steps += steps_to_describe(findings, audited.search) + steps_to_settle(findings)
    return [*steps, Step(text="Search for a model:", command=audited.search)]


def example_marks(findings: FindingsSummary) -> tuple[str, str]:
    cue = findings.lead_cue
    return WORDS.get(cue.name.split()[0], USUAL_WORDS) if cue else USUAL_WORDS
