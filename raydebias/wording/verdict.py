"""Which model to use and what the test images say of it, in sentences."""

from dataclasses import dataclass
from typing import Literal

from raydebias.store.findings import FindingsSummary
from raydebias.wording.findings import STATEMENTS
from raydebias.wording.reliance import the

Outcome = Literal["no erm", "no rival", "erm stands", "gain", "loss", "unclear", "untested"]
HEADLINES: dict[Outcome, str] = {
    "no erm": "Use {chosen}.",
    "no rival": "Use {chosen}.",
    "erm stands": "No gain: use ERM.",
    "gain": "Gain: use {chosen}.",
    "loss": "Not confirmed: validation favours {chosen}, but it loses to ERM on the test images.",
    "unclear": "Not proven: validation favours {chosen}, but the test images show no clear gain.",
    "untested": "Not proven: validation favours {chosen}, but it has not been tested against ERM.",
}
_TO_VOUCH = "If you know that there is a shortcut, search again with --set proxy.guard=false and another --out."


@dataclass(frozen=True)
class Advice:
    """Methods are named by their labels."""

    outcome: Outcome
    chosen: str
    leader: str  # On validation.
    why: Literal["leads", "no evidence", "close race"]
    reads_bias: bool
    erm: str = ""
    rival: str = ""  # The best method but ERM, or the chosen one.
    gain: str = ""  # The rival's over ERM, on the test images.
    can_vouch: bool = False  # The guard kept the search from a proxy that it could have used.
    ignores: tuple[str, ...] = ()
    gain_over_plain: str = ""  # Of a model that ignores something, over a plain head on whole pictures.
    against_plain: Literal["gain", "loss", "unclear"] = "unclear"


def headline(advice: Advice, findings: FindingsSummary) -> str:
    sentences = [HEADLINES[advice.outcome].format(chosen=advice.chosen)]
    if advice.ignores and advice.outcome != "loss":
        lead = "Gain: use" if advice.against_plain == "gain" else "Use"
        sentences = [f"{lead} {advice.chosen}, which ignores {the(advice.ignores)}."]
    if advice.reads_bias:
        sentences.append("It read bias labels in training.")
    sentences.append(STATEMENTS[findings.shortcut])
    return " ".join(sentences)


def comparison(advice: Advice) -> list[str]:
    if not advice.ignores:
        return _among_methods(advice)
    sentences = []
    if advice.gain_over_plain:
        sentences.append(f"Against a plain model that ignores nothing, it scores {advice.gain_over_plain}.")
    if advice.against_plain == "loss":
        sentences.append("That is a loss on new images only if your test images are free of the shortcut.")
    return [*sentences, f"Every method in the table ignores {the(advice.ignores)}.", *_among_methods(advice)]


def _among_methods(advice: Advice) -> list[str]:
    if advice.outcome == "no erm":
        return ["There is no ERM to compare it with."]
    if advice.outcome == "no rival":
        return ["There is no other method to compare it with."]
    sentences = []
    if advice.why == "no evidence":
        sentences.append(f"{advice.leader} leads on validation, but that counts only where conflicts show a shortcut.")
    elif advice.why == "close race":
        sentences.append(f"{advice.leader} leads {advice.chosen} on validation by less than a standard error.")
    elif advice.outcome == "erm stands":
        sentences.append(f"No method beats {advice.erm} on validation.")
    if advice.gain:
        sentences.append(f"Against {advice.erm}, {advice.rival} scores {advice.gain}.")
    else:
        sentences.append("No test images compare the methods.")
    if advice.can_vouch:
        sentences.append(_TO_VOUCH)
    return sentences
