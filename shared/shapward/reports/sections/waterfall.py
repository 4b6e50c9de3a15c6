"""The optional waterfall section for a single row."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shapward.errors import OptionError
from shapward.reports.document import Block, Figure, Section, Text
from shapward.reports.figures import importance
from shapward.reports.sections.contributions import Contributions

MAX_WATERFALL_BARS = 14
MIN_PERFORMANCE_BY_METRIC = {"r2": 0.75, "auc": 0.85}
"""The held-out performance below which the report warns against interpreting a single prediction."""


def build_waterfall_section(
    row_id: Any,
    contribution_data: Contributions,
    base_value: float | pd.Series,
    performance: Mapping[str, Any] | None = None,
) -> Section:
    """Build the waterfall section for `row_id`; the section is empty if `row_id` is None.

    `base_value` is the mean prediction: a float, or a Series with one value per output.
    """
    if row_id is None:
        return Section("One person", [])
    row_index, labels = find_row_index(contribution_data.values.index, row_id), contribution_data.labels
    values, class_suffix = contribution_data.values.iloc[row_index], ""
    if isinstance(base_value, pd.Series):
        values_by_output = values.to_numpy().reshape(len(base_value), -1)
        output_index = int(np.argmax(base_value.to_numpy() + values_by_output.sum(axis=1)))
        values, class_suffix = (
            values.iloc[output_index * values_by_output.shape[1] :][: values_by_output.shape[1]],
            f" of class {base_value.index[output_index]}",
        )
        base_value = float(base_value.iloc[output_index])
    values = values.sort_values(key=abs, ascending=False, kind="stable")
    top_values, remaining_values = values.iloc[:MAX_WATERFALL_BARS], values.iloc[MAX_WATERFALL_BARS:]
    bar_values = top_values.set_axis(
        [_format_bar_label(contribution_data, player_name, row_index) for player_name in top_values.index]
    )
    if len(remaining_values):
        bar_values = pd.concat(
            [bar_values, pd.Series({f"{len(remaining_values)} others together": remaining_values.sum()})]
        )
    draw_figure = partial(
        importance.draw_waterfall,
        contributions=bar_values,
        base_value=base_value,
        axis_label=labels.append_value_units("Prediction"),
    )
    caption = (
        f"From the average to the prediction{class_suffix} for row "
        f"{contribution_data.values.index[row_index]}, step by step."
    )
    return Section(
        "One person", [*_build_warning_blocks(performance), Figure("waterfall", caption, draw_figure)]
    )


def find_row_index(row_ids: pd.Index, row_id: Any) -> int:
    matching_indices = np.flatnonzero(row_ids.to_flat_index().map(_format_id) == _format_id(row_id))
    if len(matching_indices) != 1:
        id_source = (
            f"column {row_ids.name!r}" if row_ids.name else "the row numbers, because id_column is not set"
        )
        match_description = (
            f"{len(matching_indices)} of the explained rows have"
            if len(matching_indices)
            else "No explained row has"
        )
        raise OptionError(
            f"{match_description} the id {row_id!r}. `row` must match exactly one id in {id_source}."
        )
    return int(matching_indices[0])


def _format_id(row_id: Any) -> str:
    """Format `row_id` without a trailing ".0", because SAS and SPSS store integers as floats."""
    return str(row_id).removesuffix(".0") if isinstance(row_id, float) else str(row_id)


def _format_bar_label(contribution_data: Contributions, player_name: str, row_index: int) -> str:
    if player_name not in contribution_data.features:
        return contribution_data.labels.get_label(player_name)
    feature_value = contribution_data.features[player_name].iloc[row_index]
    if pd.isna(feature_value):
        return f"{contribution_data.labels.get_label(player_name)} is missing"
    value_text = f"{feature_value:.6g}" if isinstance(feature_value, float | np.floating) else feature_value
    return (
        f"{contribution_data.labels.get_label(player_name)} = {value_text} "
        f"{contribution_data.labels.column_units.get(player_name, '')}"
    ).rstrip()


def _build_warning_blocks(performance: Mapping[str, Any] | None) -> list[Block]:
    warning_suffix = (
        "one person's explanation should not be interpreted alone. Rely on the patterns across many people."
    )
    if performance is None:
        return [
            Text(
                "How well this model predicts was not assessed. Unless it predicts very well, "
                f"{warning_suffix}",
                "alert",
            )
        ]
    metric = performance.get("metric", "auc" if "auc" in performance else "r2")
    metric_value = performance.get(
        "value", performance.get("auc", max(performance["correlation"] or 0, 0) ** 2)
    )
    if metric_value < MIN_PERFORMANCE_BY_METRIC[metric]:
        return [Text(f"This model predicts only moderately or poorly, so {warning_suffix}", "alert")]
    return [
        Text(
            "This explains the model's prediction for one person. It is no diagnosis, and no advice on care."
        )
    ]
