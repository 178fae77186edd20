"""The model and proxy sections once `auto` is resolved. trials/resolve.py makes them."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from raydebias.config.sections import ModelSpec, ProxySpec

# `enough_folds` is the validation split where that has enough conflicts, and else as many folds as hold enough.
# `val_or_fold` is the same with one fold at most.
ScoredOn = Literal["val", "one_fold", "all_folds", "enough_folds", "val_or_fold"]
BY_CONFLICTS = ("enough_folds", "val_or_fold")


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


class ResolvedProxy(ProxySpec):
    kind: Name
    scored_on: ScoredOn  # type: ignore[assignment]
