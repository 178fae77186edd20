from typing import Annotated, ClassVar

from pydantic import Field

from raydebias.config.sections import Settings
from raydebias.methods.base import Method


class Heads(Method):
    """Trains a bank of logit-adjusted linear heads on frozen features at once, and averages the best.

    It has no steps for the loop: training/heads.py trains the bank, and trials/heads.py picks from it.
    """

    class Config(Settings):
        etas: list[Annotated[float, Field(gt=0, le=10)]] = Field(
            [1.0, 1.5], min_length=1, max_length=20, description="Weights of log p(class | a proxy's prediction)"
        )
        penalties: list[Annotated[float, Field(ge=1e-8, le=100)]] = Field(
            [1e-5, 1e-4, 1e-3], min_length=1, max_length=20, description="L2, on features of unit mean norm"
        )
        averaged: int = Field(16, ge=1, le=1000, description="How many of the best heads make the model")

    train_defaults: ClassVar = {"epochs": 1}
