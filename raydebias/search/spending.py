"""How a search spends its trials and its time: how many at once, when a method has had enough, and how long is left."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean

from optuna.trial import FrozenTrial

from raydebias.learners.base import EpochResult
from raydebias.progress import Progress
from raydebias.search.study import BLIND_SAMPLERS, Study
from raydebias.selection.recommendation import BANK, lacks_evidence, standard_error
from raydebias.store.output import Manifest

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


def needed_trials(study: Study, rivals: Iterable[Study], manifest: Manifest) -> int:
    """Fewer than its budget where ERM or the bank will be recommended whatever they give. ERM keeps its defaults."""
    entry = manifest.studies[study.spec.name]
    least = int(study.spec.method == "erm")
    if study.started > least or entry.findings is None:
        return study.budget
    methods = {rival.spec.method for rival in rivals}
    sure = None
    if manifest.objective == "target":
        sure = BANK
    elif lacks_evidence(manifest.objective, entry.findings, entry.proxy_spec.guard):
        sure = "erm"
    return least if sure in methods - {study.spec.method} else study.budget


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


def training_progress(last: EpochResult | None, epochs: int, finished: bool) -> Progress:
    if last is None:
        return Progress("Training", epochs if finished else 0, epochs)
    left = last.seconds * (epochs / last.number - 1)
    return Progress("Training", last.number, epochs, f"objective {last.objective:.3f}", left)


class Forecast:
    """From how long each method's runs have taken."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._final_seconds: dict[str, float] = {}  # A final run trains alone, and is never pruned.
        self._under_way: dict[str, float] = {}  # Stands in until a method's first run ends.

    def note_epoch(self, label: str, epoch: EpochResult, epochs: int) -> None:
        self._under_way[label] = epoch.seconds * epochs / epoch.number

    def note_end(self, label: str, seconds: float, final: bool) -> None:
        self.seconds[label].append(seconds)
        if final:
            self._final_seconds[label] = seconds

    def progress(self, finals: dict[Study, int], unfinished: Iterable[str], slots: int, latest: Study) -> Progress:
        """`finals` has each study's number of final runs, and `unfinished` the study of each queued or running job."""
        done = 0
        total = 0
        seconds = 0.0
        active = Counter(unfinished)
        typical = self._under_way | {label: fmean(times[-50:]) for label, times in self.seconds.items()}
        for study, count in finals.items():
            trials_left = 0 if study.settled else study.waiting + len(study.running)
            finals_left = active[study.spec.name] if study.settled else count
            total += study.budget + count
            done += study.budget + count - trials_left - finals_left
            each = typical.get(study.spec.label, fmean(typical.values() or [0]))
            alone = seconds_alone(study.leaders[0]) if study.leaders else each
            seconds += trials_left * each + finals_left * self._final_seconds.get(study.spec.label, alone)
        detail = f"best {latest.leaders[0].value:.3f} for {latest.spec.name}" if latest.leaders else ""
        return Progress("Searching", done, total, detail, seconds / slots if typical else None)
