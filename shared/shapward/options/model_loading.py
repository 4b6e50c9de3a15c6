"""Options that supply metadata absent from a model file, in an upload or on the command line."""

import math
from typing import Any, Literal

from pydantic import Field, field_validator

from shapward.options.base import Options


class ModelOptions(Options):
    missing: float | Literal["none"] | None = Field(
        None,
        description="The missing-value sentinel in training: 0 for a sparse matrix, none if there was none.",
    )
    categories: dict[str, list[bool | int | float | str]] | None = Field(
        None, description="JSON {column: [categories in code order]}, if the file stores no categories."
    )
    features: list[str] | None = Field(None, description="The features in order, if the file has no names.")
    offset_column: str | None = Field(
        None, description="The column that was base_margin or init_score in training, or none."
    )
    prediction_column: str | None = Field(
        None, description="A column of the model's own predictions, to verify the model against."
    )

    @field_validator("missing", mode="before")
    @classmethod
    def _convert_nan_to_none(cls, value: Any) -> Any:
        is_nan = isinstance(value, float | str) and value != "none" and math.isnan(float(value))
        return "none" if is_nan else value
