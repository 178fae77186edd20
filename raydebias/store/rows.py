"""The rows of trials.parquet and results.csv. Matrix keys and searched parameters are their further columns."""

from typing import Any, Literal

from raydebias.store.records import Stored

RELIANCE = "reliance_on_"  # With a nuisance's name, a further column of a final run whose reliance was measured.
_OF_META_STEP = ("mixing", "pairs", "inner_lr", "mixed_sets", "mixed_loss_reaches")


def in_effect(method: str, values: dict[str, Any]) -> dict[str, Any]:
    """Without the parameters that did nothing: at ζ = 0, meta_mixup mixes no images. Keys are nested or dotted."""
    if method != "meta_mixup" or values.get("zeta") != 0:
        return values
    return {key: value for key, value in values.items() if key.partition(".")[0] not in _OF_META_STEP}


class StudyRow(Stored):
    label: str
    method: str
    objective: float | None = None
    error: str | None = None

    def column(self, name: str) -> Any:
        if name in type(self).model_fields:
            return getattr(self, name)
        return (self.model_extra or {}).get(name)


class TrialRow(StudyRow):
    number: int
    state: Literal["running", "complete", "pruned", "failed", "candidate"]  # The last is one of a trial's many models.
    seconds: float | None = None


class ResultRow(StudyRow):
    """A final run. Accuracies are fractions, and None where they are undefined."""

    seed: int
    trial: int | None = None
    model: str | None  # Its folder, from the output folder.
    predicted_classes: int | None = None
    test_accuracy: float | None = None
    test_worst_group_accuracy: float | None = None
    test_group_mean_accuracy: float | None = None
    test_weighted_accuracy: float | None = None
    test_conflicting_accuracy: float | None = None
    test_aligned_accuracy: float | None = None
    test_hard_accuracy: float | None = None
    test_easy_accuracy: float | None = None
    test_conflicting_images: int | None = None
    test_aligned_images: int | None = None
    test_hard_images: int | None = None
    test_easy_images: int | None = None
    test_unfamiliar_share: float | None = None
    test_groups: list[list[int]] | None = None  # Class, bias value, images, correct.
