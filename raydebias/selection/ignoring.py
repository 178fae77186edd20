"""When `model.ignore: auto` ignores a nuisance: a model leans on it, and the classes do not need it.

docs/ignoring.md says what set the bounds.
"""

from raydebias.store.findings import Reliance

# The share of swaps in which a head that takes the easiest cue must go with the nuisance.
FOLLOWED = 0.85
# The share of a plain head's accuracy above chance that must remain without it: on a small sample, and on a large one.
PROMISING = 0.6
ENOUGH = 0.8


def is_leaned_on(reliance: Reliance) -> bool:
    return reliance.followed is not None and reliance.followed >= FOLLOWED


def keeps(reliance: Reliance, share: float, chance: float) -> bool:
    """Whether this share of the accuracy above chance remains without the nuisance."""
    cost = reliance.cost
    if cost is None or cost.with_it <= chance:
        return False
    return cost.without_it - chance >= share * (cost.with_it - chance)
