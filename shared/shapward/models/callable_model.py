"""Black-box models: Python functions, and estimators that are neither tree ensembles nor linear."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import ModelError, ShapwardError, TableError, format_names
from shapward.models.base import Model
from shapward.models.schema.column_matching import has_default_columns, locate_features
from shapward.models.schema.encoding import InputSchema, compute_none_mask, encode_table
from shapward.models.schema.inference import find_candidate_features

_SAMPLE_ROW_COUNT = 32
_PROBABILITY_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FunctionModel(Model):
    """A model whose `function` maps a DataFrame with decoded categories to one or more values per row."""

    function: Callable[[Any], Any]
    input_columns: tuple[str, ...] | None
    """The column names that `function` expects, or None if it accepts an array."""
    categorical_dtypes: Mapping[int, pd.CategoricalDtype] = field(default_factory=dict)
    """The pandas categorical dtypes by feature index. They are restored, as `function` may read the codes."""
    integer_features: tuple[int, ...] = ()
    """Indices of integer columns. They are cast back to int64 unless a sampled value is fractional."""
    narrow_dtypes: Mapping[int, np.dtype] = field(default_factory=dict)
    """The numeric dtypes below 64 bits, by feature index. They determine how a pipeline rounds."""
    nullable_boolean_features: tuple[int, ...] = ()
    """Indices of the columns with the dtype "boolean". Without it, a missing value makes them `object`."""
    has_inferred_features: bool = False
    """Whether the features were inferred from a table's columns because no names were provided."""
    category_input_features: tuple[int, ...] = ()
    """Indices of the features that `function` requires as pandas categoricals, whatever the table's dtype."""
    none_fitted_features: tuple[int, ...] = ()
    """Indices of the features whose only missing marker in training was None."""
    none_marker_features: tuple[int, ...] = ()
    """Indices of the features whose missing values are passed as None. Encoders distinguish it from NaN."""
    thread_safe: bool = False

    def bind_tables(self, *tables: pd.DataFrame, ignored_columns: Iterable[object] = ()) -> Model:
        if not tables:
            return self
        if not self.features:
            return self._infer_features(tables, ignored_columns).bind_tables(*tables)
        bound_model = super().bind_tables(*tables, ignored_columns=ignored_columns)
        assert isinstance(bound_model, FunctionModel)
        bound_model = bound_model._bind_missing_markers(tables)
        sample_table = tables[0].iloc[
            :_SAMPLE_ROW_COUNT,
            locate_features(
                bound_model.features, tables[0], has_feature_names=bound_model.input_schema.has_feature_names
            ),
        ]
        categorical_dtypes = {
            j: pd.CategoricalDtype(
                [category for category in bound_model.categories[name] if category is not None]
            )
            for j, name in enumerate(bound_model.features)
            if j in self.category_input_features and name in bound_model.categories
        } | {
            j: dtype
            for j, (name, dtype) in enumerate(zip(bound_model.features, sample_table.dtypes, strict=True))
            if isinstance(dtype, pd.CategoricalDtype)
            and set(dtype.categories) >= set(bound_model.categories.get(name, [None]))
        }
        integer_columns = [j for j, dtype in enumerate(sample_table.dtypes) if dtype.kind in "iu"]
        bound_model = replace(
            bound_model,
            categorical_dtypes=categorical_dtypes,
            narrow_dtypes=bound_model._find_narrow_dtypes(tables),
            nullable_boolean_features=tuple(
                j
                for j, (name, dtype) in enumerate(zip(bound_model.features, sample_table.dtypes, strict=True))
                if isinstance(dtype, pd.BooleanDtype)
                and set(bound_model.categories.get(name, ())) <= {False, True}
            ),
            integer_features=tuple(
                j for j in integer_columns if bound_model.features[j] not in bound_model.categories
            ),
        )
        return (
            bound_model._infer_outputs(
                encode_table(
                    sample_table, bound_model.features, bound_model.categories, bound_model.input_schema
                )
            )
            if len(sample_table)
            else bound_model
        )

    def predict_margin(self, rows: FloatArray) -> FloatArray:
        if not len(rows):
            return np.empty((0, self.n_outputs))
        return validate_output(self._call_function(rows), self)

    def restore_fitted_types(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the feature `table` with the dtypes and None markers of training, which files lose."""
        table = table.copy(deep=False)
        for j in self.category_input_features:
            table.isetitem(j, table.iloc[:, j].astype("category"))
        for j in self.none_fitted_features:
            table.isetitem(j, _replace_missing_with_none(table.iloc[:, j]))
        return table

    def _find_narrow_dtypes(self, tables: tuple[pd.DataFrame, ...]) -> dict[int, np.dtype]:
        """Return the `narrow_dtypes` common to `tables`. A bare function always receives 64-bit dtypes."""
        if self.native_predictor is None:
            return {}
        has_feature_names = self.input_schema.has_feature_names
        dtypes_by_table = [
            table.dtypes.iloc[locate_features(self.features, table, has_feature_names=has_feature_names)]
            for table in tables
        ]
        return {
            j: dtype
            for j, (dtype, *other_dtypes) in enumerate(zip(*dtypes_by_table, strict=True))
            if isinstance(dtype, np.dtype)
            and dtype.kind in "iuf"
            and dtype.itemsize < 8
            and self.features[j] not in self.categories
            and all(dtype == other_dtype for other_dtype in other_dtypes)
        }

    def _bind_missing_markers(self, tables: tuple[pd.DataFrame, ...]) -> "FunctionModel":
        """Return a copy that passes None where `tables` have None.

        In a column that contains both None and NaN, None becomes a category.
        """
        if not self.categories:
            return self
        has_feature_names = self.input_schema.has_feature_names
        column_indices = [
            locate_features(self.features, table, has_feature_names=has_feature_names) for table in tables
        ]
        categories, none_marker_features = dict(self.categories), list(self.none_fitted_features)
        for j, name in enumerate(self.features):
            if name not in categories or j in self.none_fitted_features or None in categories[name]:
                continue
            columns = [
                table.iloc[:, indices[j]] for table, indices in zip(tables, column_indices, strict=True)
            ]
            none_count = sum(compute_none_mask(column).sum() for column in columns)
            if none_count and none_count == sum(column.isna().sum() for column in columns):
                none_marker_features.append(j)
            elif none_count:
                categories[name] = (*categories[name], None)
        return replace(self, categories=categories, none_marker_features=tuple(none_marker_features))

    def _infer_features(
        self, tables: tuple[pd.DataFrame, ...], ignored_columns: Iterable[object]
    ) -> "FunctionModel":
        """Return a copy whose features are the columns common to `tables`, except ids and ignored columns."""
        features = tuple(find_candidate_features(tables, ignored_columns))
        if not features:
            raise TableError(
                "The tables have no common column other than ids and the outcome. Include the feature "
                "columns in every table."
            )
        has_feature_names = not has_default_columns(tables[0])
        accepts_dataframe = has_feature_names and self.input_columns is not None
        input_schema = replace(self.input_schema, has_feature_names=has_feature_names)
        note = (
            f"The function does not name its features, so they are taken to be {format_names(features)}. "
            "Leave out the outcome and other columns that are none, or the conditional method will give them "
            "credit."
        )
        input_columns = features if accepts_dataframe else None
        notes = (*self.notes, note) if has_feature_names else self.notes
        return replace(
            self,
            features=features,
            input_columns=input_columns,
            input_schema=input_schema,
            notes=notes,
            has_inferred_features=accepts_dataframe,
        )

    def _infer_outputs(self, rows: FloatArray) -> "FunctionModel":
        """Infer `task` and `n_outputs` from one call on `rows`. Probability vectors imply a classifier."""
        output = self._call_function(rows)
        n_columns = output.shape[1]
        if self.task == "unknown" and self.classes is None and n_columns > 1:
            if is_probability_matrix(output):
                return (
                    replace(self, task="binary")
                    if n_columns == 2
                    else replace(self, task="multiclass", n_outputs=n_columns)
                )
            return replace(self, n_outputs=n_columns)
        if (
            self.task in ("binary", "multiclass")
            and self.link == "identity"
            and not is_probability_matrix(output)
        ):
            return replace(self, task="unknown")
        return replace(self, n_outputs=n_columns) if self.task == "regression" else self

    def _call_function(self, rows: FloatArray) -> FloatArray:
        function_input = self.decode_rows(rows)
        try:
            output = np.asarray(self.function(function_input), np.float64)
        except (ShapwardError, MemoryError):
            raise
        except Exception as error:
            input_description = (
                "an array"
                if self.input_columns is None
                else f"a DataFrame of {format_names(self.input_columns)}"
            )
            raise ModelError(
                f"The model failed on {input_description} with {type(error).__name__}: {str(error)[:300]}\n"
                "It must accept these columns and return numbers. If a function requires other columns, "
                "specify them: load_model(function, features=[...])."
            ) from error
        output = np.atleast_1d(output)
        if output.ndim > 2 or len(output) != len(rows):
            raise ModelError(
                f"The model returned shape {output.shape} for {len(rows)} rows. It must return one value or "
                "one vector for each row."
            )
        return output.reshape(len(rows), -1)

    def decode_rows(self, rows: FloatArray) -> Any:
        rows = self.restore_sentinels(rows)
        if self.input_columns is None and not self.categories:
            is_float32 = list(self.narrow_dtypes.values()).count(np.dtype(np.float32)) == rows.shape[1]
            return rows.astype(np.float32 if is_float32 else np.float64)  # The function may write to it.
        frame = pd.DataFrame(rows, columns=self.input_columns, copy=True)
        for j, name in enumerate(self.features):
            if name in self.categories:
                category_values = decode_categories(rows[:, j], self.categories[name])
                if j in self.categorical_dtypes:
                    frame.isetitem(j, pd.Categorical(category_values, dtype=self.categorical_dtypes[j]))
                elif j in self.none_marker_features:
                    frame.isetitem(j, _replace_missing_with_none(pd.Series(category_values)))
                elif None in self.categories[name]:
                    # Without the dtype, pandas infers `str` and converts None to NaN.
                    frame.isetitem(j, pd.Series(category_values, dtype=object))
                else:
                    frame.isetitem(j, category_values)
        if self.input_columns is None:
            return frame.to_numpy()
        for j in self.nullable_boolean_features:
            if self.features[j] in self.categories and frame.iloc[:, j].hasnans:
                frame.isetitem(j, frame.iloc[:, j].astype("boolean"))
        for j in self.integer_features:
            if (rows[:, j] == np.rint(rows[:, j])).all():
                frame.isetitem(j, rows[:, j].astype(np.int64))
        for j, dtype in self.narrow_dtypes.items():
            with np.errstate(invalid="ignore"):
                values = rows[:, j].astype(dtype)
            if dtype.kind == "f" or (values == rows[:, j]).all():
                frame.isetitem(j, values)
        return frame


@dataclass(frozen=True)
class ClassIndicators:
    """Converts the labels from `predict` to one 0/1 column per class, because labels have no arithmetic."""

    predict: Callable[[Any], Any]
    classes: tuple[Any, ...]

    def __call__(self, table: Any) -> FloatArray:
        class_indices = pd.Index(self.classes).get_indexer(np.ravel(self.predict(table)))
        if (class_indices < 0).any():
            raise ModelError(
                f"predict returned a value that is not one of classes_ ({format_names(self.classes)}). If it "
                "returns scores, pass a function: lambda table: model.predict(table)."
            )
        return np.eye(len(self.classes))[class_indices]


def convert_labels_to_indicators(model: FunctionModel) -> FunctionModel:
    """Return a model of the class indicators of `model`, whose function returns labels in `model.classes`."""
    assert model.classes is not None
    note = (
        "The classifier returns only labels, so each output is 1 if its class is predicted and 0 otherwise. "
        "The values are not probabilities."
    )
    return replace(
        model,
        function=ClassIndicators(model.function, model.classes),
        task="unknown",
        n_outputs=1 if len(model.classes) == 2 else len(model.classes),
        notes=(*model.notes, note),
    )


def is_probability_matrix(output: FloatArray) -> bool:
    """Return whether `output` (n_rows, n_columns) is in [0, 1] and, if n_columns > 1, sums to 1 by row."""
    is_in_range = ((output >= -_PROBABILITY_TOLERANCE) & (output <= 1 + _PROBABILITY_TOLERANCE)).all()
    return bool(is_in_range) and (
        output.shape[1] == 1 or np.allclose(output.sum(axis=1), 1, atol=_PROBABILITY_TOLERANCE)
    )


def _replace_missing_with_none(column: pd.Series) -> pd.Series:
    return pd.Series(np.where(column.isna(), None, column.to_numpy(object)), column.index, dtype=object)


def read_function(function: Callable[[Any], Any], features: tuple[str, ...] = ()) -> FunctionModel:
    """Wrap `function` in a model. If `features` is empty, the features are inferred from the tables."""
    return FunctionModel(
        function=function,
        input_columns=features,
        features=features,
        objective="function",
        task="unknown",
        input_schema=InputSchema(has_feature_names=bool(features), accepts_text=True),
    )


def decode_categories(codes: FloatArray, categories: tuple[Any, ...]) -> np.ndarray:
    """Map `codes` to their `categories`. NaN codes remain NaN."""
    missing_mask = np.isnan(codes)
    if None in categories:
        return np.array([*categories, np.nan], object)[np.where(missing_mask, -1, codes).astype(np.intp)]
    if not missing_mask.any():
        return pd.Series(categories).to_numpy()[codes.astype(np.intp)]
    return pd.Series([*categories, np.nan]).to_numpy()[np.where(missing_mask, -1, codes).astype(np.intp)]


def validate_output(output: FloatArray, model: Model) -> FloatArray:
    """Validate `output` (n_rows, n_columns) against `model`, and return it as (n_rows, n_outputs) margins."""
    is_binary = model.task == "binary" or len(model.classes or ()) == 2
    if is_binary and model.n_outputs == 1 and output.shape[1] == 2:
        output = output[:, 1:]
    if output.shape[1] != model.n_outputs:
        raise ModelError(
            f"The model returned {output.shape[1]} output(s) for each row, expected {model.n_outputs}."
        )
    if not np.isfinite(output).all():
        raise ModelError(
            "The model returned a missing or infinite prediction. It must return a finite number for any "
            "combination of feature values: impute missing values if it does not support them, and declare "
            "columns of category codes with load_model(..., categories={column: [codes]})."
        )
    return np.ascontiguousarray(output, np.float64)
