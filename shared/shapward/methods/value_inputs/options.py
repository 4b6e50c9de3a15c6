"""Options of the methods that take Shapley values as input."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from shapward.options.base import IdColumn, Options, OutputIndex, PositiveCategories, SubjectColumn

RowOrigin = Literal["held-out", "out-of-fold", "training"]

ROWS_DESCRIPTION = (
    "The relation of the explained rows to the model's training rows: held-out (not used in training), "
    "out-of-fold (pooled from cross-validation) or training."
)

SignificanceLevel = Annotated[float, Field(gt=0, lt=1)]

FeatureOrder = Annotated[
    list[str] | None,
    Field(
        description="For values without column names: the corresponding columns of `data`, in order. "
        "Default: all columns except the row ids and the outcome."
    ),
]


class ValuesOptions(Options):
    """Options that describe the input values and the outcome test."""

    outcome: str | None = Field(None, description="The name of the observed outcome column in `data`.")
    rows: RowOrigin | None = Field(None, description=f"{ROWS_DESCRIPTION} Required with an outcome.")
    positive: PositiveCategories = None
    fdr: SignificanceLevel = Field(
        0.05, description="The false discovery rate, controlled jointly over all findings above `model`."
    )
    groups: dict[str, list[str]] | Literal["brain-16", "brain-12"] | None = Field(
        None, description="For a table of group values: {name: [columns]}, brain-16 or brain-12."
    )
    conditional: bool = Field(
        False,
        description="Whether a table of values contains conditional Shapley values, which attribute effects "
        "to proxy features. Detected automatically for a result.",
    )
    features: FeatureOrder = None
    output_index: OutputIndex = None
    id_column: IdColumn = None
    subject_column: SubjectColumn = None

    @model_validator(mode="after")
    def _require_rows_with_outcome(self) -> Self:
        if self.outcome is not None and self.rows is None:
            raise ValueError(
                f"`rows` is required when an outcome is set, and has no default. {ROWS_DESCRIPTION}"
            )
        return self
