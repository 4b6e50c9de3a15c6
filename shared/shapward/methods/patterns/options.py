"""Options of `patterns`. Parameters of the CLE-SH paper have the same names as in the paper."""

from typing import Literal, Self

from pydantic import Field, model_validator

from shapward.methods.value_inputs.options import SignificanceLevel, ValuesOptions


class PatternsOptions(ValuesOptions):
    candidate_num_min: int = Field(10, ge=1, description="The minimum number of features to select.")
    candidate_num_max: int = Field(20, ge=1, description="The maximum number of features to select.")
    p_feature_selection: SignificanceLevel = Field(
        0.05, description="The significance level for adjacent ranks."
    )
    manual_num: int | None = Field(
        None, ge=0, description="The number of features to analyse. Default: selected automatically."
    )
    cont_bound: int = Field(
        10, ge=1, le=100, description="A numeric feature with more distinct values than this is continuous."
    )
    p_univariate: SignificanceLevel = Field(
        0.05, description="The significance level of the univariate tests."
    )
    p_interaction: SignificanceLevel = Field(
        0.05, description="The significance level of the interaction tests."
    )
    selection_test: Literal["auto", "paired-t", "rank-sum"] = Field(
        "auto", description="The test between adjacent ranks. auto: paired-t if both samples are normal."
    )
    label: str | None = Field(None, description="The outcome's label in sentences. Default: its column name.")
    labels: dict[str, str] = Field({}, description="The features' labels in sentences: {column: label}.")
    units: dict[str, str] = Field({}, description="The features' units: {column: unit}.")
    level_labels: dict[str, dict[str, str]] = Field(
        {}, description='Category labels by feature, such as {"sex": {"0": "male", "1": "female"}}.'
    )
    value_units: str | None = Field(None, description="The unit of the values, such as years or log-odds.")

    @model_validator(mode="after")
    def _validate_candidate_range(self) -> Self:
        if self.candidate_num_min > self.candidate_num_max:
            raise ValueError(
                f"candidate_num_min ({self.candidate_num_min}) must not exceed candidate_num_max "
                f"({self.candidate_num_max})"
            )
        return self
