"""Options of `study`."""

from typing import Literal

from pydantic import Field

from shapward.methods.train.options import TrainOptions
from shapward.methods.value_inputs.options import SignificanceLevel


class StudyOptions(TrainOptions):
    rows: Literal["held-out", "training"] | None = Field(
        None,
        description="With `model`: held-out if the model was not trained on the rows of `data`, otherwise "
        "training. Required unless Shapward trained the model.",
    )
    refits: bool = Field(True, description="Run the eight refits that test robustness and sensitivity.")
    background_rows: int = Field(
        1000, ge=10, description="The maximum number of training rows in the background."
    )
    explained_rows: int = Field(
        2000, ge=20, description="The maximum number of unseen rows to explain and test against the outcome."
    )
    tolerance: float = Field(
        0.05, gt=0, le=1, description="The tolerance of sampled Shapley values. SAGE uses half this value."
    )
    fdr: SignificanceLevel = Field(
        0.05, description="The false discovery rate within each table of findings."
    )
    label: str | None = Field(None, description="The outcome's label in sentences. Default: its column name.")
    labels: dict[str, str] = Field({}, description="The features' labels in sentences: {column: label}.")
    units: dict[str, str] = Field({}, description="The units of features and the outcome: {column: unit}.")
