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


def pick(scores: Sequence[float], methods: Sequence[str], objective: str, summary: ProxySummary) -> int:
    """The study to recommend, from each one's validation score and method.

    The best of many trials is partly luck. So out of fold a plainer model stands unless it is beaten by a standard
    error: ERM where there is nothing to debias against, and then the heads, which search nothing and include ERM's.
    """
    ranked = sorted(range(len(scores)), key=lambda at: (-scores[at], methods[at] != "erm"))
    debiasing = objective != "blind" or summary.evidence
    if not summary.proxies:
        return ranked[0] if debiasing else next((at for at in ranked if methods[at] == "erm"), ranked[0])
    images = summary.hard_train + summary.hard_val if debiasing and objective != "accuracy" else summary.images
    smoothed = (scores[ranked[0]] * images + 1) / (images + 2)
    close = [
        at for at in ranked if scores[ranked[0]] - scores[at] <= math.sqrt(smoothed * (1 - smoothed) / (images + 2))
    ]
    plain = ("heads",) if debiasing else ("erm", "heads")
    return next((at for method in plain for at in close if methods[at] == method), ranked[0])
