"""The `Model` interface that the methods use, and its tree and linear implementations."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy.special import softmax

from shapward.array_types import BoolArray, FloatArray
from shapward.models.booster_settings import BoosterSettings
from shapward.models.native import NativePredictor
from shapward.models.schema.column_matching import locate_features
from shapward.models.schema.encoding import InputSchema, encode_table
from shapward.models.schema.inference import ModelSchema, infer_schema, infer_zero_as_missing
from shapward.models.training_metadata import TrainingMetadata
from shapward.tables import read_table, validate_missing_codes
from shapward.tables.in_memory import InMemoryTable, convert_to_dataframe
from shapward.trees.ensemble import Ensemble, require_valid_model

if TYPE_CHECKING:
    from shapward.trees.predict import Predictor

Task = Literal["regression", "binary", "multiclass", "count", "survival", "ranking", "unknown"]
Link = Literal["identity", "logit", "log", "softmax", "sqrt", "softplus", "sort"]


def _compute_logistic(margin: FloatArray) -> FloatArray:
    """Compute the logistic function with `np.exp`, which is vectorised and faster than scipy's `expit`."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-margin))


_INVERSE_LINKS: dict[Link, Callable[[FloatArray], FloatArray]] = {
    "identity": np.asarray,
    "logit": _compute_logistic,
    "log": np.exp,
    "softmax": lambda margin: softmax(margin, axis=-1),
    "sort": np.sort,
    "sqrt": lambda margin: margin * np.abs(margin),
    "softplus": lambda margin: np.logaddexp(0, margin),
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Model(ABC):
    """A fitted model. A binary classifier has one output, for its second class."""

    features: tuple[str, ...]
    objective: str
    task: Task
    link: Link = "identity"
    link_scale: float = 1.0
    """Factor applied to the margin before the inverse link: LightGBM's `sigmoid`, 2 for exponential loss."""
    n_outputs: int = 1
    classes: tuple[Any, ...] | None = None
    categories: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The categories of each categorical feature, in code order."""
    notes: tuple[str, ...] = ()
    thread_safe: bool = True
    input_schema: InputSchema = field(default_factory=InputSchema)
    origin: tuple[Any, dict[str, Any]] | None = field(default=None, repr=False)
    """The file content or in-memory object, and the `load_model` options. Used by `export_model`."""
    training_metadata: TrainingMetadata | None = None
    """The confounder step and the training row digests, or None if Shapward did not train the model."""
    native_predictor: NativePredictor | None = None
    """The model's own library, or None if it cannot be called. A model that wraps another must replace it."""
    coded_features: frozenset[int] = frozenset()
    """Indices of the features that the library takes as codes if the user declares their `categories`."""
    prediction_column: str | None = None
    """A column of the model's own predictions, to verify against."""
    booster_settings: BoosterSettings | None = None
    verifier: Callable[["Model", list[pd.DataFrame], list[FloatArray]], "Model"] | None = None
    """The `verify_model` function that `predict` applies. Set by `load_model`."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} ({self.objective}) of {len(self.features)} features>"

    def normalize_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with the missing codes and units of the training table, if known, applied."""
        return self.training_metadata.normalize_table(table) if self.training_metadata else table

    def bind_tables(self, *tables: pd.DataFrame, ignored_columns: Iterable[object] = ()) -> "Model":
        """Return this model with absent feature names and categories inferred from `tables`.

        Features are renamed to the matching columns of the first table. `ignored_columns`, such as the
        outcome, are excluded from the features of a model that has no feature names.
        """
        schema = ModelSchema(self.features, self.categories, self.input_schema, self.notes)
        inferred_schema = infer_schema(
            schema,
            [self.normalize_table(table) for table in tables],
            [*ignored_columns, self.prediction_column],
        )
        if self.booster_settings and self.booster_settings.sparse_as_missing:
            inferred_schema = infer_zero_as_missing(inferred_schema, self.booster_settings, tables)
        # Returning the same object preserves its cached predictors.
        return self if inferred_schema == schema else replace(self, **inferred_schema._asdict())

    def encode_features(self, table: pd.DataFrame) -> FloatArray:
        """Encode `table` as float64 (n_rows, n_features), with category codes and NaN for missing values."""
        table = self.normalize_table(table)
        rows = encode_table(table, self.features, self.categories, self.input_schema)
        columns = table.columns[
            locate_features(self.features, table, has_feature_names=self.input_schema.has_feature_names)
        ]
        feature_sentinels, columns_by_sentinel = dict(self.input_schema.feature_sentinels), defaultdict(list)
        for j, column in enumerate(columns.tolist()):
            columns_by_sentinel[feature_sentinels.get(j)].append(column)
        for sentinel, sentinel_columns in columns_by_sentinel.items():
            codes = [code for code in (sentinel, self.input_schema.missing_sentinel) if code is not None]
            validate_missing_codes(table, sentinel_columns, declared_codes=codes)
        confounder_step = self.training_metadata and self.training_metadata.confounders
        return confounder_step.adjust_features(rows, table) if confounder_step else rows

    def restore_sentinels(self, rows: FloatArray) -> FloatArray:
        """Return the encoded `rows` with NaN replaced by `input_schema.feature_sentinels`."""
        rows = rows.copy() if self.input_schema.feature_sentinels else rows
        for j, sentinel in self.input_schema.feature_sentinels:
            if self.features[j] not in self.categories:
                rows[np.isnan(rows[:, j]), j] = sentinel
        return rows

    def compute_training_mask(self, table: pd.DataFrame) -> BoolArray | None:
        """Return a mask of the rows of `table` used for training or tuning, or None if that is unknown."""
        if self.training_metadata is None:
            return None
        table = self.normalize_table(table)
        return self.training_metadata.compute_training_mask(
            encode_table(table, self.features, self.categories, self.input_schema), table
        )

    @abstractmethod
    def predict_margin(self, rows: FloatArray) -> FloatArray:
        """Return the margins of the encoded `rows`, with shape (n_rows, n_outputs)."""

    def compute_response(self, margin: FloatArray) -> FloatArray:
        """Apply the inverse link to `margin`, which has shape (..., n_outputs)."""
        return _INVERSE_LINKS[self.link](margin if self.link_scale == 1 else self.link_scale * margin)

    def predict(self, table: InMemoryTable | str | PathLike[str]) -> FloatArray:
        """Return the margins for `table`: shape (n_rows,), or (n_rows, n_outputs) for several outputs."""
        is_column = len(self.features) == 1 and isinstance(table, pd.Series) and table.index.dtype.kind == "i"
        if is_column or isinstance(table, list | tuple | np.ndarray):
            table = pd.DataFrame(table)
        table = (
            read_table(table) if isinstance(table, str | PathLike) else convert_to_dataframe(table, "table")
        )
        model = self.bind_tables(table)
        rows = model.encode_features(table)
        if self.verifier:
            model = self.verifier(model, [table], [rows])
        margin = model.predict_margin(rows)
        return margin[:, 0] if model.n_outputs == 1 else margin


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TreeModel(Model):
    ensembles: tuple[Ensemble, ...]
    """One ensemble per output."""

    def predict_margin(self, rows: FloatArray) -> FloatArray:
        return np.column_stack([predictor(rows) for predictor in self._predictors])

    @cached_property
    def _predictors(self) -> list["Predictor"]:
        from shapward.trees.predict import create_predictors  # Deferred because numba is slow to import.

        return create_predictors(self.ensembles)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LinearModel(Model):
    slopes: FloatArray  # (features, outputs)
    intercepts: FloatArray  # (outputs,)

    def __post_init__(self) -> None:
        require_valid_model(
            self.slopes.shape == (len(self.features), self.n_outputs),
            f"slopes has shape {self.slopes.shape}, expected {(len(self.features), self.n_outputs)}",
        )
        require_valid_model(
            np.isfinite(self.slopes).all() and np.isfinite(self.intercepts).all(),
            "slopes or intercepts contains a non-finite value",
        )

    def predict_margin(self, rows: FloatArray) -> FloatArray:
        return rows @ self.slopes + self.intercepts
