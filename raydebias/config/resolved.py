"""The model and proxy sections once `auto` is resolved. trials/resolve.py makes them."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, model_validator

from raydebias.config.sections import ModelSpec, ProxySpec

# `enough_folds` is the validation split where that has enough conflicts, and else as many folds as hold enough.
# `val_or_fold` is the same with one fold at most.
ScoredOn = Literal["val", "one_fold", "all_folds", "enough_folds", "val_or_fold"]
BY_CONFLICTS = ("enough_folds", "val_or_fold")
LONE_FOLD_OF = 3


def _refuse_auto(name: str) -> str:
    if name == "auto":
        raise ValueError("auto has not been resolved")
    return name


Name = Annotated[str, AfterValidator(_refuse_auto)]


class ResolvedModel(ModelSpec):
    backbone: Name
    pretrained: bool = False
    frozen: bool = False
    head_width: int = 100
    ignore: Name = "none"

    def ignoring(self, names: Iterable[str]) -> "ResolvedModel":
        return self.model_copy(update={"ignore": ",".join(sorted(names)) or "none"})


class ResolvedProxy(ProxySpec):
    kind: Name
    scored_on: ScoredOn  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _enlarge_a_lone_fold(cls, values: dict[str, Any]) -> dict[str, Any]:
        """So that it holds enough conflicts. Where all folds score a run, fewer would only weaken the proxy."""
        if values.get("scored_on") != "val_or_fold":
            return values
        return values | {"cv_folds": min(values.get("cv_folds", LONE_FOLD_OF), LONE_FOLD_OF)}
