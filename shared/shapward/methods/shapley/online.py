"""Shapley values for a few rows at a time, with the preparation of model and background cached."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapward.array_types import FloatArray
from shapward.errors import TableError, format_names
from shapward.estimators.estimate import ShapleyEstimate
from shapward.execution.computation import Computation
from shapward.execution.runner import run_computation
from shapward.groups.players import resolve_players
from shapward.methods.model_inputs import ModelInputs
from shapward.methods.shapley.api import create_estimator_factory
from shapward.methods.shapley.extrapolation import FeatureSupport, estimate_support
from shapward.methods.shapley.options import ShapleyOptions
from shapward.models.base import Model
from shapward.models.callable_model import is_probability_matrix
from shapward.models.schema.column_matching import find_matching_columns, locate_features
from shapward.models.schema.conventions import mask_declared_codes
from shapward.models.schema.encoding import UNKNOWN_CODE, compute_category_codes, encode_table
from shapward.models.split_tree_model import describe_method
from shapward.models.value_units import get_value_units
from shapward.models.verification import NativeModel, verify_model
from shapward.tables import read_table
from shapward.tables.missing_codes import get_declared_codes

Record = dict[str, Any]
_MAX_REPORTED_COLUMNS = 8


class _PreparedState(NamedTuple):
    model_inputs: ModelInputs
    create_computation: Callable[[FloatArray], Computation[ShapleyEstimate]]
    support: FeatureSupport
    """The accepted values of the columns of `_get_required_columns`."""
    known_categories: Mapping[str, Sequence[Any]]
    """The categories that the model or the background has, without those that a request adds."""
    is_complete: NDArray[np.bool_]
    """Mask of the features that have no missing value in the background."""


class OnlineExplainer:
    """Explains any rows for one model, background and set of options. It retains no explained row."""

    def __init__(self, model: Model, background: pd.DataFrame | None, options: ShapleyOptions) -> None:
        self._model, self._options, self._normalize_table = model, options, model.normalize_table
        if metadata := model.training_metadata:
            # Each table is normalized once here, so `bind_tables` need not scan the background per request.
            metadata = metadata.model_copy(update={"missing_codes": {}, "quantities": {}, "spellings": {}})
            self._model = replace(model, training_metadata=metadata)
        self._background = None if background is None else model.normalize_table(background)
        self._background_codes = {} if background is None else get_declared_codes(background)
        self._prepared_state: _PreparedState | None = None
        self._is_background_verified = False

    def explain_records(
        self, records: list[Record], missing_codes: Any = None, allow_extrapolation: bool = False
    ) -> dict[str, Any]:
        """Explain `records`, each a mapping from column name to value. `missing_codes` is as in `read_table`.

        An unseen category or a value far outside the background raises `TableError`, or adds a note if
        `allow_extrapolation` is set.

        Returns `value_units`, `converged`, `notes`, and `explanations` with one item per record and output.
        """
        table = _build_table(records)
        absent_columns = set(table.columns) - set(records[0]).intersection(*records)
        if missing_codes is not None:
            table = read_table(table, missing_codes=missing_codes)
        table = self._normalize_table(mask_declared_codes(table, self._background_codes))
        if self._background is None:
            table = _order_unnamed_features(self._model, table)
        elif value_labels := self._background.attrs.get("value_labels"):
            table.attrs["value_labels"] = value_labels
        # The first table determines the feature names, and their order for a model without names.
        bound_model = self._model.bind_tables(
            *(array for array in (self._background, table) if array is not None)
        )
        _check_absent_columns(bound_model, absent_columns)
        rows = _encode_table(bound_model, table, "rows")
        bound_model = self._verify_model(bound_model, table, rows)
        model_inputs, create_computation, support, known_categories, is_complete = self._get_prepared_state(
            bound_model
        )
        input_values, column_names = (
            _get_input_values(bound_model, table, rows),
            _get_required_columns(bound_model),
        )
        extrapolations = [
            *_describe_unseen_categories(table, known_categories, bound_model.input_schema.missing_sentinel),
            *_describe_rejected_values(input_values, column_names, support),
        ]
        if extrapolations and not allow_extrapolation:
            raise TableError(
                f"{' '.join(extrapolations[:_MAX_REPORTED_COLUMNS])} Check the units, spelling and "
                "missing_codes, or set allow_extrapolation to accept these values."
            )
        model, options = model_inputs.model, self._options
        output_indices = model_inputs.select_outputs(options.output_index)
        estimate = run_computation(create_computation(rows), 1, None)
        margin = model.predict_margin(rows)
        response = model.compute_response(margin)
        if not all(
            np.isfinite(array).all() for array in (response, margin, estimate.values, estimate.errors)
        ):
            raise TableError("The model's prediction for `rows` is not finite. Check the input units.")

        notes = [
            *bound_model.notes,
            *describe_method(model, options.method, options.output),
            *estimate.notes,
            *extrapolations,
        ]
        outlier_mask = support.find_outliers(input_values) & ~support.find_rejected_values(input_values)
        if outlier_features := [column_names[j] for j in np.flatnonzero(outlier_mask.any(axis=0))]:
            notes.append(
                f"Far outside the background's range: {format_names(outlier_features)}. Check the units and "
                "codes."
            )
        if missing_features := [
            model.features[j] for j in np.flatnonzero(np.isnan(rows).any(axis=0) & is_complete)
        ]:
            notes.append(
                f"Missing here, but never in the background: {format_names(missing_features)}. The model may "
                "err."
            )
        # The clip below only removes rounding error. A response further outside [0, 1] is a score.
        is_probability = get_value_units(model, "response") == "probability" and is_probability_matrix(
            response.reshape(-1, 1)
        )
        return {
            "value_units": get_value_units(model, options.output),
            "converged": estimate.converged,
            "notes": notes,
            "explanations": [
                {
                    "row": i,
                    "label": _get_label(model, output_index),
                    "margin": margin[i, output_index],
                    "response": response[i, output_index],
                    "probability": np.clip(response[i, output_index], 0, 1) if is_probability else None,
                    "base_value": estimate.base_values[k],
                    "values": dict(
                        zip(model_inputs.players.names, estimate.values[i, :, k].tolist(), strict=True)
                    ),
                    "errors": dict(
                        zip(model_inputs.players.names, estimate.errors[i, :, k].tolist(), strict=True)
                    ),
                }
                for i in range(len(rows))
                for k, output_index in enumerate(output_indices)
            ],
        }

    def _verify_model(self, model: Model, table: pd.DataFrame, rows: FloatArray) -> Model:
        """Verify `model` on each request's rows, and on the background until it has passed once."""
        tables, encoded_tables = [table], [rows]
        if self._background is not None and not self._is_background_verified:
            tables.append(self._background)
            encoded_tables.append(_encode_table(model, self._background, "background"))
        model = verify_model(model, tables, encoded_tables)
        self._is_background_verified = not isinstance(model, NativeModel)
        return model

    def _get_prepared_state(self, model: Model) -> _PreparedState:
        """Return the cached state, rebuilt if the schema of `model` changed (a pipeline's new category)."""
        if self._prepared_state and _get_schema(self._prepared_state.model_inputs.model) == _get_schema(
            model
        ):
            return self._prepared_state
        background = np.full((1, len(model.features)), np.nan)
        if self._background is not None:
            background = _encode_table(model, self._background, "background")
        model_inputs = ModelInputs(
            model=model,
            data=pd.DataFrame(),
            rows=background[:0],
            background=background,
            row_ids=pd.Index([]),
            players=resolve_players(self._options.groups, model.features, background, model.categories),
            notes=(),
        )
        if self._background is None:
            input_values = np.full((1, len(_get_required_columns(model))), np.nan)
            reference_model = self._model
        else:
            input_values = _get_input_values(model, self._background, background)
            reference_model = self._model.bind_tables(
                self._background,
                ignored_columns=[name for name in self._background if str(name) not in model.features],
            )
        confounder_step = model.training_metadata and model.training_metadata.confounders
        self._prepared_state = _PreparedState(
            model_inputs,
            create_estimator_factory(self._options, model_inputs),
            estimate_support(input_values),
            {**reference_model.categories, **(confounder_step.levels if confounder_step else {})},
            ~np.isnan(background).any(axis=0),
        )
        return self._prepared_state


def _build_table(records: list[Record]) -> pd.DataFrame:
    """Build the numeric columns as one array: per-column type inference in pandas takes milliseconds."""
    column_names = list(dict.fromkeys(chain.from_iterable(records)))
    non_numeric_columns = {
        column_name
        for record in records
        for column_name, value in record.items()
        if isinstance(value, str | bool)
    }
    numeric_columns = [column_name for column_name in column_names if column_name not in non_numeric_columns]
    table = pd.DataFrame(
        np.array([[record.get(column_name) for column_name in numeric_columns] for record in records], float),
        columns=numeric_columns,
    )
    for column_index, column_name in enumerate(column_names):
        if column_name in non_numeric_columns:
            table.insert(column_index, column_name, [record.get(column_name) for record in records])
    return table


def _get_schema(model: Model) -> tuple[Any, ...]:
    return model.features, model.categories, model.n_outputs, model.task, model.link, type(model)


def _encode_table(model: Model, table: pd.DataFrame, table_name: str) -> FloatArray:
    try:
        return model.encode_features(table)
    except TableError as error:
        raise TableError(f"In the {table_name}: {error}") from None


def _order_unnamed_features(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` in the feature order of `model`. The order of JSON keys is never used."""
    if model.input_schema.has_feature_names:
        return table
    for keys in (list(model.features), [str(j) for j in range(len(model.features))]):
        if set(keys) <= set(table.columns):
            return table[keys]
    raise TableError(
        "The model has no feature names, and the keys of `rows` have no order. Upload the model with "
        "features=[...], pass a `background` whose columns are in training order, or use the keys "
        f"{format_names(model.features)}."
    )


def _get_required_columns(model: Model) -> list[str]:
    confounder_step = model.training_metadata and model.training_metadata.confounders
    return [*model.features, *(confounder_step.columns if confounder_step else ())]


def _get_input_values(model: Model, table: pd.DataFrame, rows: FloatArray) -> FloatArray:
    """Return the required columns of `table` before any adjustment, with NaN in the categorical ones.

    `rows` is `table` encoded by `model`.
    """
    column_names = _get_required_columns(model)
    categories: Mapping[str, Sequence[Any]] = model.categories
    confounder_step = model.training_metadata and model.training_metadata.confounders
    if confounder_step or model.input_schema.missing_as_zero:
        categories = {**categories, **(confounder_step.levels if confounder_step else {})}
        input_schema = replace(model.input_schema, missing_as_zero=False, allows_missing=True)
        rows = encode_table(table, column_names, categories, input_schema)
    return np.where([name in categories for name in column_names], np.nan, rows)


def _describe_unseen_categories(
    table: pd.DataFrame, known_categories: Mapping[str, Sequence[Any]], missing_sentinel: float | None
) -> list[str]:
    descriptions = []
    column_indices = locate_features(list(known_categories), table) if known_categories else []
    for (name, categories), column_index in zip(known_categories.items(), column_indices, strict=True):
        column = table.iloc[:, column_index]
        unseen_mask = compute_category_codes(column, categories, missing_sentinel) == UNKNOWN_CODE
        if unseen_mask.any():
            row_index = int(unseen_mask.argmax())
            descriptions.append(
                f"{name!r} is {str(column.iloc[row_index])[:80]!r} in rows[{row_index}], which is not one "
                f"of its categories ({format_names(categories)})."
            )
    return descriptions


def _describe_rejected_values(
    values: FloatArray, column_names: list[str], support: FeatureSupport
) -> list[str]:
    rejected_mask = support.find_rejected_values(values)
    first_rows = rejected_mask.argmax(axis=0)
    return [
        f"{column_names[j]!r} is {values[first_rows[j], j]:g} in rows[{first_rows[j]}], far outside the "
        f"background's values ({support.minimum[j]:g} to {support.maximum[j]:g})."
        for j in np.flatnonzero(rejected_mask.any(axis=0))
    ]


def _check_absent_columns(model: Model, absent_columns: set[str]) -> None:
    """Reject records that omit a required column, so that a misspelt name is not read as a missing value."""
    required_columns = _get_required_columns(model)
    if not absent_columns:
        return
    matches = find_matching_columns(required_columns, absent_columns)
    if omitted_columns := [
        column_name for column_name, indices in zip(required_columns, matches, strict=True) if indices
    ]:
        raise TableError(
            f"Each of `rows` must contain {format_names(omitted_columns)}. Use null for a missing value."
        )


def _get_label(model: Model, output_index: int) -> str | None:
    if model.n_outputs > 1:
        return str(model.classes[output_index] if model.classes else output_index)
    return str(model.classes[1]) if model.classes else "1" if model.task == "binary" else None
