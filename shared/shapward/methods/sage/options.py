"""Options of `sage`."""

from typing import Literal

from pydantic import Field

from shapward.games.options import GameOptions
from shapward.options.base import PositiveCategories


class SageOptions(GameOptions):
    outcome: str = Field(description="The column that the model predicts.")
    positive: PositiveCategories = None
    classes: list[bool | int | float | str] | None = Field(
        None,
        description="The outcome's labels in the order of the model's classes, for a model that stores "
        "only class indices.",
    )
    loss: Literal["auto", "squared-error", "cross-entropy", "poisson-deviance"] = Field(
        "auto", description="The loss function. auto selects it from the model's task."
    )
    method: Literal["marginal", "conditional"] = Field(
        "marginal",
        description="marginal: unknown features are sampled from the background. conditional: they are "
        "sampled conditionally on the known features.",
    )
    estimator: Literal["auto", "permutation", "regression"] = Field(
        "auto",
        description="permutation: sample permutations of the players. regression: fit a regression to "
        "sampled coalitions. auto: select by estimated run time.",
    )
    tolerance: float = Field(
        0.025,
        gt=0,
        le=1,
        description="Sampling stops when the largest standard error is this fraction of the values' range.",
    )
