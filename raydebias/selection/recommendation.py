"""Which study's model to recommend. Only training and validation decide.

Within a study, selection/effects.py picks the winner.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from raydebias.store.findings import FOUND, FindingsSummary

# It alone gives target images more weight, and chooses its settings without the images that score it.
BANK = "heads"
TARGET_SHARE = 0.9  # Of the `target` objective. The rest is accuracy on all images.


class Contender(NamedTuple):
    score: float  # On validation.
    is_erm: bool
    searched: bool  # Whether its settings are the best of several trials.
    is_bank: bool = False


class Recommendation(NamedTuple):
    chosen: int
    leader: int  # In a tie, the one that it tied with.
    why: Literal["leads", "tie", "no evidence", "close race", "few labels"]


def recommend(
    contenders: Sequence[Contender],
    objective: str,
    findings: FindingsSummary,
    guard: bool = True,
    target_images: int = 0,
) -> Recommendation:
    """ERM is left only on evidence: a shortcut that the proxy shows or a user vouches for, and a lead on validation."""
    ranked = sorted(range(len(contenders)), key=lambda at: (-contenders[at].score, not contenders[at].is_erm))
    leader = ranked[0]
    banks = [at for at in ranked if contenders[at].is_bank]
    if banks and objective == "target":
        return Recommendation(banks[0], leader, "few labels")
    # Under half an image on the target images, only the other images can have decided.
    tolerance = TARGET_SHARE / target_images / 2 if target_images else 1e-9
    leading = Recommendation(leader, leader, "leads")
    if len(ranked) > 1 and contenders[leader].score - contenders[ranked[1]].score < tolerance:
        leading = Recommendation(leader, ranked[1], "tie")
    if contenders[leader].is_erm:
        return leading
    erms = [at for at in ranked if contenders[at].is_erm]
    if erms and lacks_evidence(objective, findings, guard):
        return Recommendation(erms[0], leader, "no evidence")
    # A searched score is the best of many, and partly luck. So a plainer model stands if it is close.
    best = contenders[leader].score
    least = best - standard_error(best, objective, findings, target_images)
    plain = [at for at in ranked if contenders[at].is_erm or not contenders[at].searched]
    if plain and plain[0] != leader and contenders[plain[0]].score >= least:
        ties = contenders[leader].score - contenders[plain[0]].score < tolerance
        return Recommendation(plain[0], leader, "tie" if ties else "close race")
    return leading


def lacks_evidence(objective: str, findings: FindingsSummary, guard: bool) -> bool:
    """Whether the blind score has nothing to go on. A lead in it may then come from more of the shortcut."""
    if objective != "blind":
        return False
    return not findings.evidence or (guard and findings.proxy_says != FOUND)


def standard_error(score: float, objective: str, findings: FindingsSummary, target_images: int = 0) -> float:
    """Of a validation score, from the number of images that decide it."""
    on_all_images = objective == "accuracy" or (objective == "blind" and not findings.evidence)
    images = findings.images if on_all_images else findings.conflicts
    if objective == "target":
        images = target_images
    smoothed = (score * images + 1) / (images + 2)
    return math.sqrt(smoothed * (1 - smoothed) / (images + 2))
