"""Load the input of the statistical methods: rows and their Shapley values, from a result or a table."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import OptionError, TableError, format_names
from shapward.groups.brain_regions import brain_groups
from shapward.groups.players import build_players
from shapward.methods.interactions.result import InteractionsResult
from shapward.methods.model_inputs import TableLike, to_dataframe
from shapward.methods.shapley.result import ShapleyResult
from shapward.methods.value_inputs import alignment
from shapward.methods.value_inputs.options import ValuesOptions
from shapward.models.schema.column_matching import find_matching_columns, has_default_columns
from shapward.outcomes.parsing import get_outcome_column
from shapward.results.base import Result, read_summary
from shapward.tables import validate_missing_codes
from shapward.tables.subject_ids import identify_subjects


class InteractionValues(NamedTuple):
    compute_strengths: Callable[[], FloatArray]  # (players, players): mean |I|
    get_pair_values: Callable[[int, int], FloatArray]  # (rows,): I[:, j, k]


@dataclass(frozen=True, eq=False)
class ExplainedValues:
    values: pd.DataFrame  # (rows, players), indexed by row id
    features: pd.DataFrame  # (rows, features), with the same index
    groups: dict[str, list[str]]  # feature names by player
    outcome: pd.Series | None = None
    is_conditional: bool = False
    interactions: InteractionValues | None = None
    notes: tuple[str, ...] = ()
    training_mask: BoolArray | None = None  # (rows,): True for training rows of the model; None if unknown
    is_pooled: bool = False  # True if the values are known to be pooled from several fold models
    subject_codes: IntArray | None = None  # (rows,): integer code of the subject; None without an outcome


def load_explained_values(
    options: ValuesOptions, data: TableLike | None, values: Any, outcome: Any = None
) -> ExplainedValues:
    """Load `values` and align them with `data`. A per-row `outcome` overrides `options.outcome`."""
    if isinstance(values, str | PathLike):
        values = _read_result(Path(values)) if Path(values).is_dir() else to_dataframe(values, "values")
    if isinstance(values, Result):
        return _load_from_result(options, data, values, outcome)
    if hasattr(values, "base_values"):  # a shap.Explanation, whose package is slow to import
        if data is None and isinstance(outcome, pd.Series) and not isinstance(values.data, pd.DataFrame):
            outcome = outcome.reset_index(drop=True)  # The Explanation has no row index to align with.
        data, values, options = _unpack_explanation(options, data, values)
    if data is None:
        raise OptionError("`data` (the explained rows) is required unless the values are a result.")
    table = to_dataframe(data, "data")
    data_with_ids = alignment.detect_row_ids(table, options.id_column)
    observed_outcome = _get_observed_outcome(options, data_with_ids, outcome)
    excluded_columns = (
        []
        if observed_outcome is None or not observed_outcome.equals(table.get(observed_outcome.name))
        else [observed_outcome.name]
    )
    if options.subject_column in table:
        excluded_columns.append(options.subject_column)
    value_table, tensor = _to_value_table(values, options.output_index)
    values_with_ids = alignment.detect_value_ids(value_table, data_with_ids)
    value_table = value_table.drop(columns=values_with_ids.id_column or [])
    if tensor is None and (parsed_tensor := _parse_interaction_tensor(value_table)):
        tensor, feature_names = parsed_tensor
        value_table = pd.DataFrame(tensor.sum(axis=2, dtype=np.float64), columns=feature_names)
    if len(value_table) != len(table):
        raise alignment.create_row_count_error(len(table), len(value_table))

    groups = _resolve_groups(options, data_with_ids, excluded_columns)
    if [str(column_name) for column_name in value_table] == [str(i) for i in range(value_table.shape[1])]:
        value_table = value_table.set_axis(
            _infer_player_names(options, data_with_ids, groups, value_table.shape[1], excluded_columns),
            axis=1,
        )
    elif has_default_columns(table) and table.shape[1] == value_table.shape[1]:
        table = table.set_axis(value_table.columns, axis=1)
    value_table = _to_float_table(value_table.rename(columns=str))
    features_by_player = {column_name: groups.get(column_name, [column_name]) for column_name in value_table}
    features = alignment.select_columns(
        [column for member_features in features_by_player.values() for column in member_features], table
    )
    validate_missing_codes(table, [column_name for column_name in table if str(column_name) in features])
    row_indices = alignment.match_rows(data_with_ids, features, value_table, values_with_ids.ids)
    row_ids = (
        values_with_ids.ids
        if values_with_ids.ids is not None
        else table.index[row_indices]
        if data_with_ids.ids is None
        else data_with_ids.ids[row_indices]
    )
    explained_values = ExplainedValues(
        value_table.set_axis(row_ids),
        features.iloc[row_indices].set_axis(row_ids),
        features_by_player,
        is_conditional=options.conditional,
        interactions=None if tensor is None else _wrap_interaction_tensor(tensor),
    )
    if (
        len(value_table) >= 100
        and alignment.compute_alignment_score(explained_values.features, explained_values.values) < 3
    ):
        note = "The values hardly follow their features. Check that both tables have their rows in one order."
        explained_values = replace(explained_values, notes=(note,))
    return _attach_outcome(options, explained_values, data_with_ids, observed_outcome, row_indices, outcome)


def _check_result_kind(result_kind: str) -> None:
    if result_kind not in (ShapleyResult.kind, InteractionsResult.kind):
        raise OptionError(
            f"`values` must be a result of shapley or interactions, got a result of {result_kind}."
        )


def _read_result(directory: Path) -> Result:
    summary = read_summary(directory)
    _check_result_kind(summary["kind"])
    return Result.types_by_kind[summary["kind"]].read_files(directory, summary)


def _load_from_result(
    options: ValuesOptions, data: TableLike | None, result: Any, outcome: Any
) -> ExplainedValues:
    _check_result_kind(result.kind)
    if options.groups is not None:
        raise OptionError(
            "`groups` cannot be set when the values are a result, which defines them. "
            "To test other groups, compute their Shapley values first."
        )
    values = result.values
    if values.columns.nlevels > 1:
        output_names = values.columns.unique(0)
        values = values[output_names[_select_output_index(options.output_index, len(output_names))]]
    result_options = result.options if isinstance(result.options, dict) else result.options.model_dump()
    explained_values = ExplainedValues(
        values,
        result.features.set_axis(values.index),
        {player_name: result.groups.get(player_name, [player_name]) for player_name in values},
        is_conditional=options.conditional or result_options.get("method") == "conditional",
        is_pooled=bool(result.features.attrs.get("pooled")),
    )
    if result.kind == "interactions":
        player_names = values.columns
        interaction_values = InteractionValues(
            result.strength.to_numpy, lambda j, k: result.pair(player_names[j], player_names[k])
        )
        explained_values = replace(explained_values, interactions=interaction_values)
    if packed_mask_hex := result.features.attrs.get("seen"):
        training_mask = np.unpackbits(
            np.frombuffer(bytes.fromhex(packed_mask_hex), np.uint8), count=len(values)
        )
        explained_values = replace(explained_values, training_mask=training_mask.astype(bool))
    row_indices: IntArray
    if data is None:
        if isinstance(outcome, str | None) and options.outcome is not None:
            raise OptionError(
                f"The outcome column {options.outcome!r} is not in the result. Pass `data` that contains it."
            )
        data_with_ids, row_indices = (
            alignment.detect_row_ids(explained_values.features),
            np.arange(len(values)),
        )
    else:
        data_with_ids = alignment.detect_row_ids(to_dataframe(data, "data"), options.id_column)
        explained_values, row_indices = _align_with_data(explained_values, data_with_ids)
    return _attach_outcome(
        options,
        explained_values,
        data_with_ids,
        _get_observed_outcome(options, data_with_ids, outcome),
        row_indices,
        outcome,
    )


def _align_with_data(
    explained_values: ExplainedValues, data_with_ids: alignment.TableWithIds
) -> tuple[ExplainedValues, IntArray]:
    """Return the values aligned with the data, and the index of each explained row in the data.

    The data may have additional rows. Its columns, which may use other units, replace the result's features
    unless those were adjusted for confounders.
    """
    result_features = explained_values.features
    column_matches = zip(
        result_features,
        find_matching_columns(list(result_features), data_with_ids.table.columns),
        strict=True,
    )
    data_features = alignment.select_columns(
        [column_name for column_name, column_indices in column_matches if len(column_indices) == 1],
        data_with_ids.table,
    )
    row_ids = explained_values.values.index
    has_default_index = (
        row_ids.equals(pd.RangeIndex(len(row_ids))) and row_ids.name not in data_with_ids.table
    )
    row_indices = alignment.match_rows(
        data_with_ids, data_features, explained_values.values, None if has_default_index else row_ids
    )
    data_features = data_features.iloc[row_indices].set_axis(row_ids)
    column_pairs = [
        (result_features[feature_name], data_features[feature_name])
        for feature_name in data_features
        if all(
            pd.api.types.is_numeric_dtype(feature_table[feature_name])
            for feature_table in (result_features, data_features)
        )
    ]
    correlations = [
        abs(result_column.reset_index(drop=True).corr(data_column.reset_index(drop=True)))
        for result_column, data_column in column_pairs
        if result_column.nunique() > 1
    ]
    is_adjusted = result_features.attrs.get("adjusted")
    if len(row_ids) > 2 and correlations and not np.nanmedian(correlations) > (0.2 if is_adjusted else 0.8):
        raise TableError(
            "The feature values in `data` do not match those stored in the result. Pass the explained rows."
        )
    if is_adjusted:  # The unadjusted columns would reintroduce the confounder effects.
        return explained_values, row_indices
    features = result_features.copy(deep=False)
    for column_name in data_features:
        features[column_name] = (
            data_features[column_name].where(result_features[column_name].notna().to_numpy()).array
        )
    features.attrs = data_with_ids.table.attrs
    return replace(explained_values, features=features), row_indices


def _get_observed_outcome(
    options: ValuesOptions, data_with_ids: alignment.TableWithIds, outcome: Any
) -> pd.Series | None:
    """Return the outcome for each data row, or None if neither `outcome` nor `options.outcome` is set."""
    if outcome is None or isinstance(outcome, str):
        return None if options.outcome is None else get_outcome_column(data_with_ids.table, options.outcome)
    table = data_with_ids.table
    index = getattr(outcome, "index", None)
    if isinstance(index, pd.Index) and data_with_ids.id_column is not None and not index.equals(table.index):
        table = (
            table.set_axis(data_with_ids.ids)
            if data_with_ids.ids is not None and data_with_ids.ids.isin(index).all()
            else table
        )
    return get_outcome_column(table, outcome)


def _attach_outcome(
    options: ValuesOptions,
    explained_values: ExplainedValues,
    data_with_ids: alignment.TableWithIds,
    observed_outcome: pd.Series | None,
    row_indices: IntArray,
    outcome_argument: Any,
) -> ExplainedValues:
    if observed_outcome is None:
        return explained_values
    outcome = observed_outcome.iloc[row_indices].set_axis(explained_values.values.index)
    same_name_feature = explained_values.features.get(str(observed_outcome.name))
    if same_name_feature is not None and (
        isinstance(outcome_argument, str | None) or same_name_feature.equals(outcome)
    ):
        raise OptionError(
            f"The outcome {observed_outcome.name!r} must not be one of the model's own features."
        )
    subjects = identify_subjects(data_with_ids.table, data_with_ids.id_column, options.subject_column)
    return replace(explained_values, outcome=outcome, subject_codes=subjects.indices[row_indices])


def _unpack_explanation(
    options: ValuesOptions, data: Any, explanation: Any
) -> tuple[Any, FloatArray, ValuesOptions]:
    values, feature_names = np.asarray(explanation.values), explanation.feature_names
    feature_names = (
        None
        if feature_names is None or np.ndim(feature_names) != 1
        else [str(column_name) for column_name in feature_names]
    )
    if data is None:
        data = explanation.data
    if isinstance(data, np.ndarray):
        if data.ndim == 2 and feature_names and len(feature_names) == data.shape[1]:
            data = pd.DataFrame(data, columns=feature_names)
    elif feature_names == [f"Feature {i}" for i in range(len(feature_names or ()))]:
        feature_names = None  # shap's default names for the columns of an array
    return data, values, options.model_copy(update={"features": options.features or feature_names})


def _to_value_table(values: Any, output_index: int | None) -> tuple[pd.DataFrame, FloatArray | None]:
    """Return `values` as a DataFrame, and the interaction tensor (None unless `values` is one)."""
    if (
        isinstance(values, list | tuple)
        and values
        and all(np.ndim(class_matrix) == 2 for class_matrix in values)
    ):
        values = np.stack(values, axis=-1)  # shap's legacy format: one matrix per class
    if not isinstance(values, np.ndarray) or values.ndim == 2:
        return to_dataframe(values, "values"), None
    if values.ndim not in (3, 4) or values.dtype.kind not in "iuf" or not values.size:
        raise TableError(
            f"`values` has shape {values.shape} and dtype {values.dtype}. Expected a numeric array of shape "
            "(n_rows, n_features) or (n_rows, n_features, n_features)."
        )
    if values.ndim == 4 or not _is_symmetric(values):
        return _to_value_table(
            values[..., _select_output_index(output_index, values.shape[-1], values.shape)], None
        )
    return pd.DataFrame(values.sum(axis=2, dtype=np.float64)), values


def _parse_interaction_tensor(value_table: pd.DataFrame) -> tuple[FloatArray, list[str]] | None:
    """Parse columns named "a:a", "a:b", ..., "b:a", ... into an interaction tensor and its feature names.

    Return None if the columns of `value_table` do not follow this pattern.
    """
    column_names, feature_count = (
        [str(column_name) for column_name in value_table],
        math.isqrt(value_table.shape[1]),
    )
    feature_names = [column[: len(column) // 2] for column in column_names[:: feature_count + 1]]
    if column_names != [
        f"{first_feature}:{second_feature}"
        for first_feature in feature_names
        for second_feature in feature_names
    ]:
        return None
    if not all(dtype.kind == "f" for dtype in value_table.dtypes):
        value_table = _to_float_table(value_table)
    tensor = value_table.to_numpy().reshape(len(value_table), feature_count, feature_count)
    if not _is_symmetric(tensor):
        raise TableError("The interaction values are not symmetric: I[:, j, k] must equal I[:, k, j].")
    return tensor, feature_names


def _is_symmetric(values: FloatArray) -> bool:
    if values.shape[1] != values.shape[2]:
        return False
    sample_rows = np.nan_to_num(values[:: len(values) // 100 + 1].astype(float))
    return bool(
        np.abs(sample_rows - sample_rows.transpose(0, 2, 1)).max() <= 1e-3 * np.abs(sample_rows).max()
    )


def _wrap_interaction_tensor(tensor: FloatArray) -> InteractionValues:
    return InteractionValues(
        lambda: np.array([np.abs(tensor[:, j]).mean(axis=0, dtype=float) for j in range(tensor.shape[1])]),
        lambda j, k: tensor[:, j, k],
    )


def _select_output_index(
    output_index: int | None, output_count: int, shape: tuple[int, ...] | None = None
) -> int:
    """Validate and return `output_index`. With at most two outputs, it defaults to the last one."""
    if output_index is None and output_count <= 2:
        return output_count - 1
    if output_index is None or output_index >= output_count:
        shape_clause = f" (shape {shape}, which is not a symmetric interaction tensor)" if shape else ""
        raise OptionError(
            f"The values have {output_count} outputs{shape_clause}. Set `output_index` to a zero-based "
            f"index, got {output_index}."
        )
    return output_index


def _to_float_table(value_table: pd.DataFrame) -> pd.DataFrame:
    if not value_table.shape[1]:
        raise TableError("`values` has only an id column; at least one numeric column is required.")
    if non_numeric_columns := [
        column_name
        for column_name, dtype in value_table.infer_objects().dtypes.items()
        if dtype.kind not in "iuf"
    ]:
        raise TableError(
            f"The value columns {format_names(non_numeric_columns)} must be numeric. If one contains row "
            "ids, set `id_column`."
        )
    float_values = value_table.to_numpy(float, na_value=np.nan)
    if not np.isfinite(float_values).all():
        row_index, column_index = np.argwhere(~np.isfinite(float_values))[0]
        raise TableError(
            f"The value of {value_table.columns[column_index]!r} in row {row_index + 1} is missing or "
            "infinite."
        )
    return pd.DataFrame(float_values, columns=value_table.columns)


def _resolve_groups(
    options: ValuesOptions, data_with_ids: alignment.TableWithIds, excluded_columns: Collection[Any]
) -> dict[str, list[str]]:
    if isinstance(options.groups, str):
        return brain_groups(
            [str(column_name) for column_name in data_with_ids.table if column_name not in excluded_columns],
            options.groups,
        )
    return options.groups or {}


def _infer_player_names(
    options: ValuesOptions,
    data_with_ids: alignment.TableWithIds,
    groups: dict[str, list[str]],
    player_count: int,
    excluded_columns: list[Any],
) -> list[str]:
    """Return names for `player_count` unnamed value columns: the groups, then the ungrouped features."""
    if groups and player_count == len(groups):
        return list(groups)
    grouped_feature_count = sum(map(len, groups.values()))
    features = alignment.infer_feature_names(
        data_with_ids, player_count + grouped_feature_count - len(groups), options.features, excluded_columns
    )
    return list(build_players(groups, features).names)
