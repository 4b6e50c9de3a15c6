"""Plots of a contribution against its feature: scatter plots, fitted curves, box plots, Tukey intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv, expit, stdtrit

from shapward.array_types import BoolArray, FloatArray
from shapward.reports import privacy
from shapward.reports.figures.colours import (
    BLUE,
    RED,
    SERIES_COLOURS,
    TEXT_COLOUR,
    adjust_lightness,
    apply_colour_map,
)
from shapward.reports.figures.importance import (
    build_colour_legend,
    draw_intervals,
    draw_zero_line,
    normalize_ranks,
)
from shapward.reports.figures.layout import Panel
from shapward.reports.formatting import ReportLabels
from shapward.statistics.features import Feature
from shapward.statistics.smoothed_effects import SPLINE_DF
from shapward.statistics.splines import build_natural_spline_basis

_LOG_SCALE_RATIO = 25
"""The x axis is logarithmic if the feature's maximum exceeds this multiple of its upper quartile."""


def draw_scatter(
    panel: Panel,
    feature: Feature,
    y: FloatArray,
    labels: ReportLabels,
    colours: Any = BLUE,
    row_mask: BoolArray | None = None,
) -> None:
    """Plot `y` against `feature` for the rows in `row_mask`. `colours` is one colour, or one per row."""
    visible_mask = feature.observed_mask & privacy.compute_disclosure_mask(feature)
    row_indices = privacy.sample_rows(visible_mask if row_mask is None else visible_mask & row_mask)
    x, panel.x_label = feature.values[row_indices], labels.format_axis_label(feature.name)
    if privacy.is_categorical(feature):
        categories, category_indices = np.unique(x, return_inverse=True)
        x = category_indices + np.random.default_rng(0).uniform(-0.25, 0.25, len(x))
        panel.category_labels = [feature.get_label(category) for category in categories]
    elif len(x) and x.min() >= 0 and x.max() > _LOG_SCALE_RATIO * np.quantile(x[x > 0], 0.75):
        linear_threshold = 10 ** np.floor(np.log10(np.quantile(x[x > 0], 0.25)))
        panel.axes.set_xscale("symlog", linthresh=linear_threshold, linscale=1)
        powers_of_ten = 10 ** np.arange(np.log10(linear_threshold), np.log10(x.max()))
        tick_stride = -(-len(powers_of_ten) // 3)
        panel.axes.set_xticks([0, *powers_of_ten[tick_stride - 1 :: tick_stride]])
        panel.axes.minorticks_off()
        panel.x_label += ", logarithmic scale"
    marker_size, point_colours = (
        9 if len(x) < 400 else 5,
        colours if isinstance(colours, str) else colours[row_indices],
    )
    panel.axes.scatter(x, y[row_indices], marker_size, point_colours, alpha=0.55, lw=0, rasterized=True)
    draw_zero_line(panel, is_vertical=False)


def draw_coloured_scatter(
    panel: Panel, feature: Feature, y: FloatArray, colour_feature: Feature, labels: ReportLabels
) -> None:
    """Plot `y` against `feature`, with the points coloured by `colour_feature`."""
    if privacy.is_categorical(colour_feature):
        draw_stratified_scatter(
            panel,
            feature,
            y,
            labels.get_label(colour_feature.name),
            select_largest_strata(colour_feature.get_category_masks(), len(SERIES_COLOURS)),
            labels,
        )
    else:
        draw_scatter(
            panel,
            feature,
            y,
            labels,
            apply_colour_map(normalize_ranks(colour_feature)),
            privacy.compute_disclosure_mask(colour_feature),
        )
        panel.legend = build_colour_legend(
            labels.get_label(colour_feature.name),
            bool((privacy.compute_disclosure_mask(colour_feature) & ~colour_feature.observed_mask).any()),
        )


def select_largest_strata(strata: Mapping[str, BoolArray], max_count: int) -> dict[str, BoolArray]:
    """Return the `max_count` largest `strata` in input order, omitting those below the minimum row count."""
    largest_names = sorted(strata, key=lambda stratum_name: -strata[stratum_name].sum())[:max_count]
    return {
        stratum_name: row_mask
        for stratum_name, row_mask in strata.items()
        if stratum_name in largest_names and row_mask.sum() >= privacy.MIN_CATEGORY_ROWS
    }


def build_strata_legend(partner_label: str, strata: Sequence[str]) -> list[tuple[str, str, str]]:
    return [
        ("", TEXT_COLOUR, f"{partner_label}:"),
        *(("●", colour, stratum_name) for colour, stratum_name in zip(SERIES_COLOURS, strata, strict=False)),
    ]


def draw_stratified_scatter(
    panel: Panel,
    feature: Feature,
    y: FloatArray,
    partner_label: str,
    strata: Mapping[str, BoolArray],
    labels: ReportLabels,
) -> None:
    stratum_indices = np.full(len(y), -1)
    for i, row_mask in enumerate(strata.values()):
        stratum_indices[row_mask] = i
    draw_scatter(panel, feature, y, labels, np.array(SERIES_COLOURS)[stratum_indices], stratum_indices >= 0)
    panel.legend = build_strata_legend(partner_label, list(strata))


def draw_fitted_curve(panel: Panel, fit: Any, feature_values: FloatArray, colour: str = TEXT_COLOUR) -> None:
    """Draw `fit`, a row of the `fits` table, over the range of `feature_values`, which it was fitted on."""
    if panel.category_labels:
        return
    # Space the vertices evenly in axis coordinates, so that no vertex discloses a subject's value.
    axis_transform = panel.axes.xaxis.get_transform()
    lower_bound, upper_bound = axis_transform.transform(np.quantile(feature_values, [0.002, 0.998]))
    x = axis_transform.inverted().transform(np.linspace(lower_bound, upper_bound, 200))
    if fit.family == "sigmoid":
        y = fit.L * expit(fit.a * (x - fit.x0)) + fit.b
    else:
        y = np.polyval([fit.a, fit.b] if fit.family == "linear" else [fit.a, fit.b, fit.c], x)
    panel.axes.plot(x, y, color="white", linewidth=2.8)
    panel.axes.plot(x, y, color=adjust_lightness(colour, -0.3), linewidth=1.5)


def draw_box_plots(
    panel: Panel, table: pd.DataFrame, categories: Sequence[str], strata: Sequence[Any]
) -> None:
    """Draw a box for each row of `table`, grouped by `categories`, with one colour for each of `strata`."""
    for i, stratum in enumerate(strata):
        stratum_table = table if stratum is None else table[table["stratum"] == stratum]
        box_spacing, colour = 0.8 / len(strata), SERIES_COLOURS[i]
        x = pd.Index(categories).get_indexer(stratum_table["category"]) - 0.4 + box_spacing * (i + 0.5)
        box_width = min(0.8 * box_spacing, 0.5)
        panel.axes.vlines(
            x,
            stratum_table["whisker_low"],
            stratum_table["whisker_high"],
            color=colour,
            linewidth=0.8,
            zorder=1,
        )
        panel.axes.bar(
            x,
            stratum_table["q3"] - stratum_table["q1"],
            box_width,
            stratum_table["q1"],
            color=adjust_lightness(colour),
            ec=colour,
            lw=0.8,
        )
        panel.axes.hlines(
            stratum_table["median"], x - box_width / 2, x + box_width / 2, color=TEXT_COLOUR, linewidth=1
        )
    panel.axes.use_sticky_edges = False
    draw_zero_line(panel, is_vertical=False)
    panel.category_labels = categories


def draw_tukey_intervals(panel: Panel, table: pd.DataFrame, strata: Sequence[Any], axis_label: str) -> None:
    """Draw the interval of each Tukey comparison in `table`, coloured by stratum."""
    colours = table["stratum"].map(dict(zip(strata, SERIES_COLOURS, strict=False))) if strata[0] else BLUE
    labelled_table = table.assign(name=table["second"] + " − " + table["first"], colour=colours)
    legend = [("●", TEXT_COLOUR, "differs"), ("○", TEXT_COLOUR, "no clear difference")]
    draw_intervals(
        panel, labelled_table.rename(columns={"difference": "value", "reject": "solid"}), axis_label, legend
    )


def draw_binned_means(panel: Panel, x: FloatArray, y: FloatArray, max_bins: int = 10) -> None:
    """Draw the mean of `y` with its 95% interval in each of at most `max_bins` quantile bins of `x`."""
    bin_indices = privacy.assign_bins(Feature("", x), min(max_bins, max(len(x) // 15, 2)))
    x_means, y_means = privacy.compute_bin_means(bin_indices, x), privacy.compute_bin_means(bin_indices, y)
    bin_counts = np.bincount(bin_indices + 1)[1:]
    if np.isin(y, (0, 1)).all():
        # Use the Jeffreys interval, which has nonzero width for a bin without positive cases.
        interval_bounds = [
            betaincinv(bin_counts * y_means + 0.5, bin_counts * (1 - y_means) + 0.5, quantile)
            for quantile in (0.025, 0.975)
        ]
    else:
        standard_errors = np.sqrt(
            np.maximum(privacy.compute_bin_means(bin_indices, y**2) - y_means**2, 0) / (bin_counts - 1)
        )
        interval_bounds = [
            y_means + stdtrit(bin_counts - 1, quantile) * standard_errors for quantile in (0.025, 0.975)
        ]
    panel.axes.vlines(x_means, interval_bounds[0], interval_bounds[1], color=BLUE, linewidth=1)
    panel.axes.scatter(x_means, y_means, 14, BLUE, lw=0, zorder=3)


def draw_spline(panel: Panel, x: FloatArray, y: FloatArray) -> None:
    """Draw a least-squares fit of `y` on the smooth test's spline basis, over the central 95% of `x`."""
    if len(np.unique(x)) > privacy.MAX_CATEGORIES:
        basis = np.column_stack(
            [np.ones(len(x)), build_natural_spline_basis((x - x.mean()) / x.std(), SPLINE_DF)]
        )
        fitted_values, sort_order = basis @ np.linalg.lstsq(basis, y)[0], np.argsort(x)
        x_grid = np.linspace(np.quantile(x, 0.025), np.quantile(x, 0.975), 80)
        y_grid = np.interp(x_grid, x[sort_order], fitted_values[sort_order]).clip(y.min(), y.max())
        panel.axes.plot(x_grid, y_grid, color=RED, linewidth=1.2)
