"""What the proxy and the plain cues show of a shortcut, as data. wording/ puts it into sentences."""

from typing import Final, Literal

from pydantic import Field

from raydebias.store.records import Stored

Shortcut = Literal["found", "none", "cannot tell"]
FOUND: Final = "found"
NONE: Final = "none"
CANNOT_TELL: Final = "cannot tell"

# Why a proxy says what it says.
Reason = Literal[
    "clear gain",  # A debiased head gets far more of its errors right than a plain one.
    "small gain",
    "no gain",
    "sure errors",  # It is as sure of its errors as of its other answers.
    "some sure errors",
    "unsure errors",
    "too few conflicts",
]


class Probe(Stored):
    """One of a proxy's classifiers. Its figures are out of fold."""

    name: str
    layer: str | None = None  # Of the backbone, where it reads one.
    accuracy: float | None = None
    trusted: bool = True  # Its errors are conflicts, as far as can be told.
    outdone: bool = False  # It may hold the true cue, so no head is trained against it.


class Difference(Stored):
    """What sets one class apart in a cue."""

    kind: Literal["value", "direction"]
    label: str
    value: str = ""  # A value that the class has, or a comparative such as "darker".
    share: float = 0  # Of the class's images that have the value.
    others_share: float = 0


class Cue(Stored):
    """Something plain about an image or its file, and how well it alone tells the class."""

    name: str
    accuracy: float  # Class-balanced, out of fold.
    tells: Literal["nothing", "one class", "all classes"] = "nothing"
    label: str = ""  # The class that it tells best from the rest.
    label_accuracy: float = 0
    difference: Difference | None = None
    innocent: Literal["another name", "running number"] | None = None  # Why it may be no shortcut at all.
    of_subject: bool = False  # It takes in the picture's middle, so it may be what the classes really differ in.
    # Rows of a few images that show it: of the class that it sets apart, and of the others.
    examples: list[int] = Field([])
    contrasts: list[int] = Field([])

    @property
    def sets_apart(self) -> str:
        return self.difference.label if self.difference else self.label

    @property
    def is_suspicious(self) -> bool:
        return self.tells != "nothing" and self.innocent is None


class Cost(Stored):
    """A plain head's class-balanced accuracy, out of fold, with a nuisance and without it."""

    with_it: float
    without_it: float
    images: int


class Reliance(Stored):
    """On one nuisance."""

    changed: float  # The share of a plain head's predictions that change when that alone does.
    unedited: float = 0  # The share of images that its edit leaves as they are, as where no subject is found.
    followed: float | None = None  # Where it is swapped in: how often a head gives the class of the image it came from.
    cost: Cost | None = None  # Measured only where the reliance is notable.
    names: Cost | None = None  # The same for the classes' names alone, where they were asked and know the classes.

    @property
    def is_notable(self) -> bool:
        return max(self.changed, self.followed or 0) >= 0.2


class NamesFit(Stored):
    """What the classes' names know of a sample of the training images, as a model would see those."""

    accuracy: float  # Class-balanced, of the names alone.
    chance: float
    images: int
    used: bool  # Whether they fit well enough for a model to start from them.
    # Of a plain head, where the names do not fit and SigLIP's features are kept all the same.
    features: Cost | None = None

    @property
    def tell_much(self) -> bool:
        """Whether they get at least halfway from guessing to always being right."""
        return self.accuracy >= (1 + self.chance) / 2


class Phrase(Stored):
    """Something that a class's images have, besides its name, and that the others lack."""

    text: str
    examples: list[int]  # Rows of a few images that have it.


class Site(Stored):
    """A plain head's class-balanced accuracy on one site's training and validation images."""

    name: str
    images: int
    seen: float  # Out of fold, with the site's other images in training.
    held_out: float  # With none of them in training.
    only_here: list[str]  # The classes that no other site has.


class Survey(Stored):
    """What a plain head on whole pictures relies on."""

    images: int  # That were edited.
    reliance: dict[str, Reliance]
    no_subject: str | None = None  # Why the backbone cannot find one.
    absent: dict[str, str] = Field({})  # For each nuisance that the images lack, how that shows.
    shortcuts: list[str]  # The nuisances that the head leans on, and that the classes do not need.
    names: NamesFit | None = None  # Where they were asked.
    words: dict[str, list[Phrase]] = Field({})  # For the classes that have any, the strongest first.
    sites: list[Site] = Field([])  # Where the data has several, the largest first.

    @property
    def shares(self) -> dict[str, float]:
        return {name: reliance.changed for name, reliance in self.reliance.items()}


class FindingsSummary(Stored):
    """The findings, less what they hold for each image. Counts are of the training and validation images."""

    proxy_says: Shortcut
    reason: Reason
    evidence: float  # From 0, where `blind` is plain accuracy, to 1.
    balance: float  # The weight of the conflicts against the rest.
    images: int
    train_conflicts: int
    val_conflicts: int
    suspects: int
    probes: list[Probe]
    best: int = 0  # The probe whose errors are the conflicts.
    scoring: list[int] = Field([0])  # The probes whose errors count in the blind score.
    # What a proxy did not measure is None.
    gain: float | None = None  # Of a debiased head over a plain one, on the conflicts.
    odds: float | None = None
    shallow_accuracy: float | None = None  # From colour and texture alone.
    shallow: bool = False  # Whether that is nearer to 1 than to chance.
    cues: list[Cue] = Field([])  # Those that tell something, the strongest first.
    survey: Survey | None = None

    @property
    def conflicts(self) -> int:
        return self.train_conflicts + self.val_conflicts

    @property
    def names(self) -> NamesFit | None:
        return self.survey.names if self.survey else None

    @property
    def sites(self) -> list[Site]:
        return self.survey.sites if self.survey else []

    @property
    def words(self) -> dict[str, list[Phrase]]:
        return self.survey.words if self.survey else {}

    @property
    def guiding(self) -> list[int]:
        """The probes that may guide a method: the best, and then the other trusted ones from the most accurate."""
        others = [number for number, probe in enumerate(self.probes) if probe.trusted and number != self.best]
        return [self.best, *sorted(others, key=lambda number: -(self.probes[number].accuracy or 0))]

    @property
    def lead_cue(self) -> Cue | None:
        """The plain cue that shows the shortcut best. Without conflicts, one outside the subject is the surest sign."""
        suspicious = [cue for cue in self.cues if cue.is_suspicious]
        outside = [cue for cue in suspicious if not cue.of_subject]
        if outside and self.proxy_says != FOUND:
            return outside[0]
        return suspicious[0] if suspicious else None

    @property
    def followed_surroundings(self) -> float | None:
        """The share of a plain model's answers that go with them, where that is the strongest sign that there is."""
        share = self.survey.shares.get("surroundings", 0) if self.survey else 0
        cue = self.lead_cue
        outdone = self.proxy_says == FOUND and cue is not None and cue.accuracy > share
        return share if share >= 0.5 and not outdone else None

    @property
    def shortcut(self) -> Shortcut:
        """What every command reports. A cue outside the subject shows one even where no image contradicts it."""
        if self.survey and self.survey.shortcuts:
            return FOUND
        suspicious = [cue for cue in self.cues if cue.is_suspicious]
        if self.proxy_says == FOUND or any(not cue.of_subject for cue in suspicious):
            return FOUND
        return CANNOT_TELL if suspicious or self.followed_surroundings or self.words else self.proxy_says
