"""Request and response schemas of `POST /v1/explanations`."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, StrictBool, StrictFloat, StrictInt, create_model, model_validator

from shapward.games.options import GameOptions
from shapward.methods.shapley.options import ShapleyOptions
from shapward_gateway.routes.common import format_example_id

MAX_ROWS = 100
MAX_CELLS = 100_000

BoundedString = Annotated[str, Field(strict=True, max_length=1000)]
CellValue = (
    StrictFloat | Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] | StrictBool | BoundedString | None
)
FhirReference = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=1000)]

# Rows are returned in request order and are not ranked, so `id_column` and `by` do not apply.
OPTION_NAMES = tuple(name for name in ShapleyOptions.model_fields if name not in ("id_column", "by"))
_OPTION_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in ShapleyOptions.model_fields.items()
    if name in OPTION_NAMES
}
_Options: Any = create_model("_Options", __base__=GameOptions, **_OPTION_FIELDS)


class ExplanationRequest(_Options):
    """Rows to explain, and the options of a `shapley` job."""

    model: BoundedString = Field(
        description="The id of a model, or of a train or study job.", examples=[format_example_id("model")]
    )
    background: BoundedString | None = Field(
        None,
        description="The id of the background data set. Required unless `method` is tree-path.",
        examples=[format_example_id("dataset")],
    )
    rows: list[dict[BoundedString, CellValue]] = Field(
        min_length=1,
        description=f"At most {MAX_ROWS} rows. Each maps every feature name to a value, or null if missing.",
        examples=[[{"age": 67, "sex": "female", "ldl": None}]],
    )
    missing_codes: list[CellValue] | dict[BoundedString, list[CellValue]] | None = Field(
        None,
        description="Missing-value codes in `rows`, as for an upload. Those of the background and of a "
        "trained model also apply.",
    )
    allow_extrapolation: StrictBool = Field(
        False, description="Accept an unseen category, or a value far outside the background, with a note."
    )
    subjects: list[FhirReference] | None = Field(
        None, description="For FHIR: the reference to each row's patient.", examples=[["Patient/123"]]
    )
    outcome: Annotated[str, Field(pattern=r"\S", max_length=1000)] | None = Field(
        None, description="For FHIR: the name of the predicted outcome.", examples=["Readmission in 30 days"]
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_encoding(cls, body: Any) -> Any:
        try:
            json.dumps(body, ensure_ascii=False, default=repr).encode()
        except (UnicodeEncodeError, RecursionError):
            raise ValueError("the body has an unpaired Unicode surrogate, or is nested too deeply") from None
        return body

    @model_validator(mode="after")
    def _validate_dependent_fields(self) -> Self:
        if self.background is None and (self.method != "tree-path" or isinstance(self.groups, int)):
            raise ValueError("background (a data set id) is required, except for tree-path without clusters")
        if self.subjects is not None and len(self.subjects) != len(self.rows):
            raise ValueError(f"rows has {len(self.rows)} row(s), but subjects has {len(self.subjects)}")
        return self


class Explanation(BaseModel):
    """The prediction and Shapley values of one model output for one row."""

    row: int = Field(description="The zero-based index of the row in the request.")
    label: str | None = Field(description="The class label, or the output index of a multi-output model.")
    margin: float = Field(description="The model's raw prediction.")
    response: float = Field(description="The prediction on the outcome's scale.")
    probability: float | None = Field(description="The response, where it is a probability: from 0 to 1.")
    base_value: float = Field(description="The mean of the explained `output` over the background.")
    values: dict[str, float] = Field(description="Shapley values by player. Sum + `base_value` = `output`.")
    errors: dict[str, float] = Field(description="Standard errors of sampling. Zero where values are exact.")


class ExplanationResponse(BaseModel):
    model: str = Field(examples=[format_example_id("model")])
    background: str | None = Field(examples=[format_example_id("dataset")])
    method: str = Field(examples=["marginal"])
    output: str = Field(description="What the values explain: `margin` or `response`.", examples=["margin"])
    value_units: str | None = Field(description="Null for the outcome's unit.", examples=["log-odds"])
    converged: bool
    notes: list[str]
    explanations: list[Explanation] = Field(
        description="One for each row, in order. With several outputs, one for each row and output."
    )
