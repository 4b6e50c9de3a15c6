"""Figures with one row per player: bar chart, intervals, beeswarm, selection plot and waterfall."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.reports import privacy
from shapward.reports.figures.colours import (
    BLUE,
    GREEN,
    GREY,
    LIGHT_GREY,
    MIDPOINT_COLOUR,
    ORANGE,
    RED,
    SKY_BLUE,
    TEXT_COLOUR,
    apply_colour_map,
    to_rgb,
)
from shapward.reports.figures.layout import FigureLayout, Legend, Panel
from shapward.reports.formatting import format_number
from shapward.statistics.features import Feature

_BEESWARM_BIN_COUNT = 90


def draw_zero_line(panel: Panel, is_vertical: bool = True) -> None:
    (panel.axes.axvline if is_vertical else panel.axes.axhline)(0, color=GREY, linewidth=0.6, zorder=0)


def draw_bar_chart(layout: FigureLayout, table: pd.DataFrame, axis_label: str) -> None:
    """Draw horizontal bars with intervals. `table` has the columns name, value, low and high."""
    (panel,) = layout.add_row(1)
    y_positions = np.arange(len(table))
    panel.axes.barh(y_positions, table["value"], 0.7, color=np.where(table["value"] < 0, ORANGE, SKY_BLUE))
    panel.axes.hlines(y_positions, table["low"], table["high"], color=TEXT_COLOUR, linewidth=1)
    draw_zero_line(panel)
    panel.row_labels, panel.x_label, panel.height = list(table["name"]), axis_label, 30


def draw_intervals(panel: Panel, table: pd.DataFrame, axis_label: str, legend: Legend) -> None:
    """Draw a point and an interval for each row of `table`.

    `table` has the columns name, value, low, high, colour and solid. Rows with equal names share a y tick.
    """
    line_indices, row_labels = pd.factorize(table["name"])
    index_within_line = table.groupby(line_indices).cumcount().to_numpy()
    y_positions = line_indices + 0.7 * (
        (index_within_line + 0.5) / np.bincount(line_indices)[line_indices] - 0.5
    )
    colours, fill_colours = list(table["colour"]), list(table["colour"].where(table["solid"], "white"))
    panel.axes.hlines(y_positions, table["low"], table["high"], colors=colours, linewidth=1.2)
    panel.axes.scatter(
        table["value"], y_positions, 16, fill_colours, edgecolors=colours, linewidths=0.9, zorder=3
    )
    draw_zero_line(panel)
    panel.row_labels, panel.x_label, panel.legend = list(row_labels), axis_label, legend
    panel.height = max(len(row_labels) * (index_within_line.max() + 1) * 6, 30)


def normalize_ranks(feature: Feature) -> FloatArray:
    """Return the ranks of `feature` scaled to [0, 1] for the colour map, with NaN for missing values."""
    ranks = np.where(feature.observed_mask, feature.ranks, np.nan)
    return (ranks - np.nanmin(ranks)) / (np.nanmax(ranks) - np.nanmin(ranks))


def is_ordered_feature(feature: Feature | None) -> bool:
    return feature is not None and feature.is_ordered and len(feature.distinct_values) > 1


def build_colour_legend(title: str, has_missing: bool) -> Legend:
    legend = [
        ("", TEXT_COLOUR, f"{title}:"),
        ("●", BLUE, "low"),
        ("●", MIDPOINT_COLOUR, "middle"),
        ("●", RED, "high"),
    ]
    return legend + [("●", TEXT_COLOUR, "missing")] * has_missing


def draw_beeswarm(
    layout: FigureLayout,
    player_labels: Sequence[str],
    values: FloatArray,
    features: Sequence[Feature | None],
    axis_label: str,
) -> None:
    """Draw a beeswarm plot of `values`, of shape (n_rows, n_players). Unordered features are green."""
    (panel,) = layout.add_row(1)
    bin_width = (np.ptp(values) or 1) / _BEESWARM_BIN_COUNT
    x_arrays, y_arrays, colours, has_missing = [], [], [], False
    for j, feature in enumerate(features):
        row_indices = privacy.sample_rows(
            privacy.compute_disclosure_mask(feature) if feature else np.ones(len(values), bool)
        )
        x = values[row_indices, j]
        # The points in a bin alternate above and below the centre line.
        index_within_bin = pd.Series(x).groupby(np.round(x / bin_width)).cumcount().to_numpy()
        vertical_offsets = (index_within_bin + 1) // 2 * np.where(index_within_bin % 2, 1, -1)
        x_arrays.append(x)
        y_arrays.append(j + 0.38 * vertical_offsets / np.abs(vertical_offsets).max(initial=5))
        if feature and is_ordered_feature(feature):
            colours.append(apply_colour_map(normalize_ranks(feature)[row_indices]))
            has_missing |= not feature.observed_mask[row_indices].all()
        else:
            colours.append(np.tile(to_rgb(GREEN), (len(row_indices), 1)))
    marker_size = 7 if len(values) < 400 else 4
    panel.axes.scatter(
        np.concatenate(x_arrays),
        np.concatenate(y_arrays),
        marker_size,
        np.concatenate(colours),
        lw=0,
        rasterized=True,
    )
    draw_zero_line(panel)
    panel.row_labels, panel.x_label, panel.height = player_labels, axis_label, 17 * len(player_labels)
    if any(ordered_flags := [is_ordered_feature(feature) for feature in features]):
        unordered_entries = [("●", GREEN, "has no order")] * (not all(ordered_flags))
        panel.legend = [*build_colour_legend("Value of the feature", has_missing), *unordered_entries]


def draw_selection_plot(layout: FigureLayout, ranking: pd.DataFrame, axis_label: str) -> None:
    """Draw mean |value| by rank from the `ranking` of `patterns`, with a line at each candidate cut."""
    (panel,) = layout.add_row(1)
    selected_count = int(ranking["selected"].sum())
    colours = np.where(ranking["selected"], BLUE, LIGHT_GREY)
    panel.axes.barh(np.arange(len(ranking)), ranking["mean_abs"], 0.7, color=colours)
    for boundary_index in np.flatnonzero(ranking["cut"].to_numpy()[:-1]):
        panel.axes.axhline(boundary_index + 0.5, color=GREY, linewidth=0.6, linestyle=(0, (3, 3)))
    panel.axes.axhline(selected_count - 0.5, color=RED, linewidth=1.2)
    panel.row_labels, panel.x_label, panel.height = list(ranking["name"]), axis_label, 30
    panel.legend = [
        ("■", BLUE, "examined further"),
        ("╌╌", GREY, "the features above and below differ"),
        ("━━", RED, "the chosen cut"),
    ]


def draw_waterfall(
    layout: FigureLayout, contributions: pd.Series, base_value: float, axis_label: str
) -> None:
    """Draw a waterfall from `base_value` to a row's prediction. `contributions` is indexed by bar label."""
    (panel,) = layout.add_row(1)
    increments = contributions.to_numpy()
    cumulative_values, y_positions = base_value + increments.cumsum(), np.arange(len(contributions))
    panel.axes.use_sticky_edges = False
    panel.axes.barh(
        y_positions,
        increments,
        0.7,
        cumulative_values - increments,
        color=np.where(increments < 0, BLUE, RED),
    )
    panel.axes.vlines(
        cumulative_values[:-1], y_positions[:-1], y_positions[1:], color=GREY, linewidth=0.6, zorder=0
    )
    for y_position, increment, cumulative_value in zip(
        y_positions, increments, cumulative_values, strict=True
    ):
        value_label, anchor_point = (
            ("+" if increment > 0 else "") + format_number(increment),
            (max(cumulative_value, cumulative_value - increment), y_position),
        )
        panel.axes.annotate(value_label, anchor_point, (3, 0), textcoords="offset points", va="center")
    panel.axes.axvline(base_value, color=GREY, linewidth=0.8, linestyle=(0, (3, 3)), zorder=0)
    panel.axes.margins(x=0.18)
    panel.row_labels, panel.x_label, panel.height = (
        list(contributions.index),
        axis_label,
        16 * len(contributions),
    )
    panel.legend = [
        ("╌╌", GREY, f"start: {format_number(base_value)}"),
        ("■", RED, "raises the prediction"),
        ("■", BLUE, f"lowers it. End: {format_number(cumulative_values[-1])}"),
    ]
