"""Which study's model to recommend, and what to say of the shortcut. Only training and validation decide.

Within a study, the winner is the trial with the best score: the first of `Study.leaders` in search/study.py.
"""

import math
from collections.abc import Sequence
from typing import Final

from raydebias.maths.shortcut import shortcut_evidence
from raydebias.store.manifest import ProxySummary, Shortcut

FOUND: Final = "found"
NONE: Final = "none"
CANNOT_TELL: Final = "cannot tell"

CLEAR_EVIDENCE = 0.5
FEWEST_HARD_IMAGES = 20


def shortcut_state(summary: ProxySummary) -> Shortcut:
    """From a proxy's summary. A GCE proxy's odds decide, whether or not `proxy.guard` heeded them.

    They never rule a shortcut out, since a weak one gives the same odds as none.
    """
    if summary.shortcut:
        return summary.shortcut
    evidence = shortcut_evidence(summary.odds or 0)
    if summary.hard_train < FEWEST_HARD_IMAGES or evidence < CLEAR_EVIDENCE:
        return CANNOT_TELL
    return FOUND


def pick(
    scores: Sequence[float], methods: Sequence[str], objective: str, summary: ProxySummary, guard: bool = True
) -> int:
    """The study to recommend, from each one's validation score and method.

    ERM is left only on evidence: a shortcut that was found or vouched for, and a method that leads it on validation.
    """
    ranked = sorted(range(len(scores)), key=lambda at: (-scores[at], methods[at] != "erm"))
    leader = ranked[0]
    erm = next((at for at in ranked if methods[at] == "erm"), None)
    if erm is not None and keeps_erm(objective, summary, guard):
        return erm
    if not summary.proxies:
        return leader
    # The leader's score is the best of many trials, and partly luck. So a plainer model stands if it is close.
    least = scores[leader] - _standard_error(scores[leader], objective, summary)
    plain = [at for at in ranked if methods[at] in ("erm", "heads") and scores[at] >= least]
    return plain[0] if plain else leader


def keeps_erm(objective: str, summary: ProxySummary, guard: bool) -> bool:
    """Whether the blind score has nothing to go on. A lead in it may then come from more of the shortcut."""
    if objective != "blind":
        return False
    return not summary.evidence or (guard and shortcut_state(summary) != FOUND)


def _standard_error(score: float, objective: str, summary: ProxySummary) -> float:
    on_all_images = objective == "accuracy" or (objective == "blind" and not summary.evidence)
    images = summary.images if on_all_images else summary.hard_train + summary.hard_val
    smoothed = (score * images + 1) / (images + 2)
    return math.sqrt(smoothed * (1 - smoothed) / (images + 2))
