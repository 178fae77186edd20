"""How a search spends its trials: how many at once, and when a method has had enough."""

import math
from collections.abc import Iterable

from optuna.trial import FrozenTrial

from raydebias.search.sampling import BLIND_SAMPLERS
from raydebias.search.study import Study
from raydebias.selection.recommendation import lacks_evidence, standard_error
from raydebias.store.manifest import Manifest

# A study has at least this many batches, so that the later ones learn from the earlier.
ROUNDS = 3
SMALLEST_BATCH = 3  # A smaller one saves less than it costs.
# A run alone takes at most about this many times as long as its share of a batch.
BATCH_GAIN = 4
# A method is clearly behind after this share of its trials and this many, by this many standard errors and this much.
FAIR_SHARE = 2 / 3
FAIR_TRIALS = 16
CLEAR_ERRORS = 2
CLEAR_GAP = 0.03


def batch_size(study: Study, most: int, slots: int, has_deadline: bool) -> int:
    """`most` is the learner's, and `slots` are the study's share of those that there are."""
    wanted = study.search.batch
    if wanted == "auto":
        learns = study.search.sampler not in BLIND_SAMPLERS or study.search.give_up
        rounds = max(ROUNDS if learns else 1, math.ceil(study.budget / most))
        wanted = math.ceil(study.budget / (slots * math.ceil(rounds / slots)))  # No slot idles in the last round.
        if wanted < SMALLEST_BATCH:
            return 1
    if has_deadline:  # A batch has no model until it ends, so they start small and double.
        wanted = min(wanted, max(study.ended, 1))
    return min(wanted, most)


def seconds_alone(trial: FrozenTrial) -> float:
    """About how long a final run of this trial's settings takes."""
    together = len(trial.user_attrs.get("batch", [trial.number]))
    return float(trial.user_attrs["seconds"]) * min(together, BATCH_GAIN)


def cannot_matter(study: Study, rivals: Iterable[Study], manifest: Manifest) -> bool:
    """Whether ERM will be recommended whatever this study's trials give."""
    entry = manifest.studies[study.spec.name]
    if study.spec.method == "erm" or study.started or entry.findings is None:
        return False
    has_erm = any(rival.spec.method == "erm" for rival in rivals)
    return has_erm and lacks_evidence(manifest.objective, entry.findings, entry.proxy_spec.guard)


def is_clearly_behind(study: Study, rivals: Iterable[Study], manifest: Manifest) -> bool:
    """Never of ERM, since every gain is measured against it."""
    had_its_chance = study.ended >= max(FAIR_TRIALS, FAIR_SHARE * study.budget)
    if study.spec.method == "erm" or not study.waiting or study.interrupted or not had_its_chance or not study.leaders:
        return False
    entry = manifest.studies[study.spec.name]
    assert entry.findings is not None
    best = max(rival.leaders[0].value or 0 for rival in rivals if rival.leaders)
    error = standard_error(best, manifest.objective, entry.findings, manifest.datasets[entry.fingerprint].target_images)
    return best - (study.leaders[0].value or 0) > max(CLEAR_ERRORS * error, CLEAR_GAP)
