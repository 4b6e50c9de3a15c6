"""Options of a prediction game, shared by `shapley` and `sage`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from shapward.games.samplers.registry import APPROACHES
from shapward.options.base import Groups, Options, Seed


class GameOptions(Options):
    """Options that define the players and the sampling of features outside the coalition."""

    method: str
    groups: Groups = None
    approach: Literal[("auto", *APPROACHES)] = Field(  # type: ignore[valid-type]
        "auto",
        description="How the conditional method models the dependence between features. "
        "auto chooses by cross-validation on the background.",
    )
    combined_with: Literal["gaussian", "copula"] = Field(
        "gaussian", description="What the combined approach uses for coalitions of more than three players."
    )
    bandwidth: float = Field(
        0.1, ge=1e-6, le=1e6, description="The empirical approach's bandwidth for one known feature."
    )
    max_rounds: int = Field(
        10_000, ge=4, le=1_000_000, description="Sampling stops after this many rounds, converged or not."
    )
    seed: Seed = 0

    @model_validator(mode="after")
    def _validate_approach(self) -> Self:
        if self.approach != "auto" and self.method != "conditional":
            raise ValueError(f"approach={self.approach!r} requires method='conditional', got {self.method!r}")
        return self
