"""The names and meanings of searched parameters, for the table of their effects."""

from typing import NamedTuple

from raydebias.config.ranges import describe

# The papers' names. A nested key, such as pairs.q, goes by its last part.
NAMES = {
    "gamma": "γ",
    "zeta": "ζ",
    "temperature": "τ",
    "q": "q",
    "eta": "η",
    "alpha": "α",
    "beta": "β",
    "lr": "learning rate",
    "weight_decay": "weight decay",
    "probe": "probe",
}
_BETA = "Under Beta(α, β), its mean is α / (α + β)."
_GSC = {
    "temperature": "τ is the temperature of the contrastive loss (GSC) by which partners are found. Lower is sharper.",
    "q": "q is how strongly GSC favours pairs that are already alike. At 0 it treats all pairs equally.",
}
_MEANINGS = {
    "meta_mixup": {
        "gamma": "γ is the weight in the loss of the images that contradict the shortcut. The others get 1 − γ.",
        "zeta": "ζ is the weight of the meta step's loss, which is on mixtures of the two kinds of image.",
        "mixing": f"The mixing distribution gives λ, the share of the image that follows the shortcut. {_BETA}",
        **_GSC,
    },
    "selecmix": {"mixing": f"The mixing distribution gives λ, an image's share against its partner. {_BETA}", **_GSC},
    "logit_adjust": {"eta": "η is how strongly the logits are adjusted for what the shortcut already tells."},
}


class EffectsTable(NamedTuple):
    rows: list[list[str]]  # The first is the header.
    meanings: list[str]
    title: str = "How to set the parameters"
    caption: str = (
        "A cell has the values that cannot be told from the best in validation, with the other parameters as in the "
        "winner. In brackets is the most that one of them may lose, in points (95%). More trials make that smaller."
    )


def parameter_name(key: str) -> str:
    group, _, last = key.rpartition(".")
    if group == "mixing":
        return f"mixing {NAMES.get(last, last)}"
    return NAMES.get(last, key) if group in ("", "pairs", "train") else key


def short_value(value: object, digits: int = 6) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else describe(value)


def explain(method: str, key: str) -> str:
    """In a line. Empty for a parameter that only the docs explain."""
    group, _, last = key.rpartition(".")
    return _MEANINGS.get(method, {}).get("mixing" if group == "mixing" else last, "")
