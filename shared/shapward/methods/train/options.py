"""Options of `train`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from shapward.options.base import Groups, IdColumn, Options, PositiveCategories, Seed, SubjectColumn

RECORD_FORMAT = 1

_COLUMN_SCHEMA: Any = {"format": "column"}
_Depth = Annotated[int, Field(ge=1, le=12)]
_Fraction = Annotated[float, Field(gt=0, le=1)]
_Penalty = Annotated[float, Field(ge=0, le=1e9)]


def _build_hyperparameter_field(description: str) -> Any:
    return Field(
        None, description=f"{description} One value, or several to search. Default: those of `search`."
    )


class TrainOptions(Options):
    outcome: str = Field(description="The column to predict: numeric or binary.")
    positive: PositiveCategories = None
    features: list[str] | None = Field(
        None,
        description="The feature columns. Default: the brain measures if `groups` are brain groups, "
        "otherwise all columns. Ids and duplicates of the outcome are always excluded.",
    )
    exclude: list[str] = Field(
        [], description="Columns that must not be features.", json_schema_extra=_COLUMN_SCHEMA
    )
    confounders: list[str] = Field([], description="Columns to regress out of the features.")
    groups: Groups = None
    id_column: IdColumn = None
    subject_column: SubjectColumn = None

    split: Literal["auto", "holdout", "k-fold"] = Field(
        "auto", description="holdout is 80:10:10. auto selects k-fold for fewer than 2,000 subjects."
    )
    folds: int = Field(5, ge=3, le=20, description="The number of folds of a k-fold split.")
    split_by: str | None = Field(
        None,
        description="A column, such as the site, whose categories are each assigned to a single partition. "
        "Default: the subject, if ids repeat.",
        json_schema_extra=_COLUMN_SCHEMA,
    )
    stratify: str | None = Field(
        None,
        description="A column to stratify the split by. A binary outcome is always stratified.",
        json_schema_extra=_COLUMN_SCHEMA,
    )
    split_column: str | None = Field(
        None,
        description="A column with a predefined partition for each row: training, validation or test.",
        json_schema_extra=_COLUMN_SCHEMA,
    )

    search: Literal["small", "paper"] = Field(
        "small", description="The hyperparameter grid: small (3 candidates) or paper (1,008 candidates)."
    )
    learning_rate: list[_Fraction] | _Fraction | None = _build_hyperparameter_field("The learning rate, η.")
    max_depth: list[_Depth] | _Depth | None = _build_hyperparameter_field("The maximum tree depth.")
    reg_alpha: list[_Penalty] | _Penalty | None = _build_hyperparameter_field("The L1 penalty, α.")
    reg_lambda: list[_Penalty] | _Penalty | None = _build_hyperparameter_field("The L2 penalty, λ.")
    subsample: list[_Fraction] | _Fraction | None = _build_hyperparameter_field(
        "The fraction of rows sampled per tree."
    )
    colsample_bytree: list[_Fraction] | _Fraction | None = _build_hyperparameter_field(
        "The fraction of features sampled per tree."
    )
    colsample_bynode: list[_Fraction] | _Fraction | None = _build_hyperparameter_field(
        "The fraction of a tree's features sampled per split."
    )
    n_estimators: int = Field(3000, ge=1, le=20_000, description="The maximum number of trees in a model.")
    early_stopping_rounds: int = Field(
        50, ge=1, description="Stop after this many trees that do not lower the validation loss."
    )
    seed: Seed = 0
    record: dict[str, Any] | None = Field(
        None,
        description="The record.json of an earlier result to reproduce. Its options apply unless "
        "overridden, and inputs with different hashes are rejected.",
    )

    @model_validator(mode="before")
    @classmethod
    def _merge_recorded_options(cls, raw_options: Any) -> Any:
        if not isinstance(raw_options, dict) or not isinstance(record := raw_options.get("record"), dict):
            return raw_options
        if record.get("format") != RECORD_FORMAT or not all(
            isinstance(record.get(key), dict) for key in ("options", "hashes", "versions")
        ):
            raise ValueError("record must be the record.json of a result, from this release or an older one")
        return {
            name: value for name, value in record["options"].items() if name in cls.model_fields
        } | raw_options

    @model_validator(mode="after")
    def _validate_split_options(self) -> Self:
        if self.split_column and (self.split_by or self.stratify or self.split == "k-fold"):
            raise ValueError("split_column cannot be combined with split_by, stratify or split='k-fold'")
        return self
