"""Which study's model to recommend. Only training and validation decide.

Within a study, the winner is the trial with the best score: the first of `Study.leaders` in search/study.py.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from raydebias.store.findings import FOUND, FindingsSummary


class Contender(NamedTuple):
    score: float  # On validation.
    is_erm: bool
    searched: bool  # Whether its settings are the best of several trials.


class Recommendation(NamedTuple):
    chosen: int
    leader: int
    why: Literal["leads", "no evidence", "close race"]


def recommend(
    contenders: Sequence[Contender], objective: str, findings: FindingsSummary, guard: bool = True
) -> Recommendation:
    """ERM is left only on evidence: a shortcut that the proxy shows or a user vouches for, and a lead on validation."""
    ranked = sorted(range(len(contenders)), key=lambda at: (-contenders[at].score, not contenders[at].is_erm))
    leader = ranked[0]
    if contenders[leader].is_erm:
        return Recommendation(leader, leader, "leads")
    erms = [at for at in ranked if contenders[at].is_erm]
    if erms and lacks_evidence(objective, findings, guard):
        return Recommendation(erms[0], leader, "no evidence")
    # A searched score is the best of many, and partly luck. So a plainer model stands if it is close.
    least = contenders[leader].score - _standard_error(contenders[leader].score, objective, findings)
    plain = [at for at in ranked if contenders[at].is_erm or not contenders[at].searched]
    if plain and plain[0] != leader and contenders[plain[0]].score >= least:
        return Recommendation(plain[0], leader, "close race")
    return Recommendation(leader, leader, "leads")


def lacks_evidence(objective: str, findings: FindingsSummary, guard: bool) -> bool:
    """Whether the blind score has nothing to go on. A lead in it may then come from more of the shortcut."""
    if objective != "blind":
        return False
    return not findings.evidence or (guard and findings.proxy_says != FOUND)


def _standard_error(score: float, objective: str, findings: FindingsSummary) -> float:
    on_all_images = objective == "accuracy" or (objective == "blind" and not findings.evidence)
    images = findings.images if on_all_images else findings.conflicts
    smoothed = (score * images + 1) / (images + 2)
    return math.sqrt(smoothed * (1 - smoothed) / (images + 2))
