"""Plots of model performance and of ranking agreement between refits."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from shapward.array_types import FloatArray
from shapward.reports import privacy
from shapward.reports.figures.colours import BLUE, GREY, SKY_BLUE, TEXT_COLOUR
from shapward.reports.figures.layout import FigureLayout, Panel
from shapward.reports.formatting import format_score

_DIAGONAL_STYLE = {"color": GREY, "linewidth": 0.8, "linestyle": (0, (3, 3)), "zorder": 0}
_MAX_ROC_POINTS = 40


def draw_calibration(panel: Panel, bins: pd.DataFrame, quantity_label: str) -> None:
    """Draw a calibration plot. `bins` has the columns predicted, observed, lower and upper."""
    diagonal_limits = [np.min(bin_means := bins[["predicted", "observed"]].to_numpy()), np.max(bin_means)]
    panel.axes.plot(diagonal_limits, diagonal_limits, **_DIAGONAL_STYLE)  # type: ignore[arg-type]
    panel.axes.vlines(bins["predicted"], bins["lower"], bins["upper"], color=BLUE, linewidth=1)
    panel.axes.scatter(bins["predicted"], bins["observed"], 16, BLUE, lw=0, zorder=3)
    panel.title, panel.x_label, panel.y_label, panel.height = (
        "Calibration",
        f"Predicted {quantity_label}",
        f"Observed {quantity_label}",
        150,
    )


def draw_prediction_scatter(
    panel: Panel, prediction: FloatArray, outcome: FloatArray, quantity_label: str
) -> None:
    row_indices = privacy.sample_rows(np.ones(len(outcome), bool))
    panel.axes.scatter(
        prediction[row_indices], outcome[row_indices], 6, BLUE, alpha=0.45, lw=0, rasterized=True
    )
    panel.axes.plot(diagonal_limits := np.quantile(outcome, [0.01, 0.99]), diagonal_limits, **_DIAGONAL_STYLE)  # type: ignore[arg-type]
    panel.title, panel.x_label, panel.y_label = (
        "Each person",
        f"Predicted {quantity_label}",
        f"Observed {quantity_label}",
    )


def draw_roc_curve(panel: Panel, prediction: FloatArray, case_indicator: FloatArray) -> None:
    """Draw the ROC curve at up to `_MAX_ROC_POINTS` thresholds, with five or more subjects between them."""
    point_count = int(np.clip(len(case_indicator) // (2 * privacy.MIN_CATEGORY_ROWS), 1, _MAX_ROC_POINTS))
    bin_indices = ((rankdata(-prediction, "min") - 1) * point_count // len(case_indicator)).astype(int)
    x, y = (
        np.cumsum([0, *np.bincount(bin_indices, class_indicator)]) / max(class_indicator.sum(), 1)
        for class_indicator in (1 - case_indicator, case_indicator)
    )
    panel.axes.plot([0, 1], [0, 1], **_DIAGONAL_STYLE)  # type: ignore[arg-type]
    panel.axes.plot(x, y, color=BLUE, linewidth=1.4)
    panel.title, panel.x_label, panel.y_label = (
        "Telling cases from others (ROC)",
        "1 − specificity",
        "Sensitivity",
    )


def draw_agreement_matrices(layout: FigureLayout, tables: Mapping[str, pd.DataFrame]) -> None:
    """Draw a triangular heatmap of τ per title. Each of `tables` has the columns first, second and tau."""
    for panel, (title, table) in zip(layout.add_grid(len(tables), 2), tables.items(), strict=True):
        (x, column_labels), (y, row_labels) = pd.factorize(table["first"]), pd.factorize(table["second"])
        tau_matrix = np.full((len(row_labels), len(column_labels)), np.nan)
        tau_matrix[y, x] = table["tau"]
        mesh_edges = np.arange(len(column_labels) + 1) - 0.5, np.arange(len(row_labels) + 1) - 0.5
        panel.axes.pcolormesh(
            *mesh_edges, tau_matrix, cmap="Blues", vmin=0, vmax=1.1, edgecolors="white", linewidth=1
        )
        for i, j, tau in zip(x, y, table["tau"], strict=True):
            panel.axes.text(
                i,
                j,
                format_score(tau),
                ha="center",
                va="center",
                color="white" if tau > 0.65 else TEXT_COLOUR,
            )
        panel.axes.spines["bottom"].set_visible(False)
        panel.axes.tick_params(length=0)
        panel.title, panel.row_labels, panel.category_labels, panel.height = (
            title,
            list(row_labels),
            list(column_labels),
            18 * len(row_labels),
        )


def draw_rank_ranges(layout: FigureLayout, table: pd.DataFrame) -> None:
    """Draw each rank with its range. `table` has the columns name, rank, best_rank and worst_rank."""
    (panel,) = layout.add_row(1)
    y_positions = np.arange(len(table))
    panel.axes.hlines(
        y_positions, table["best_rank"] - 0.2, table["worst_rank"] + 0.2, color=SKY_BLUE, linewidth=4
    )
    panel.axes.scatter(table["rank"], y_positions, 14, TEXT_COLOUR, lw=0, zorder=3)
    max_rank = int(table[["rank", "worst_rank"]].max().max())
    tick_stride = next(
        candidate_stride
        for candidate_stride in (1, 5, 10, 25, 100, 1000, max_rank)
        if max_rank / candidate_stride <= (20 if candidate_stride == 1 else 12)
    )
    panel.axes.set_xticks(sorted({1, *range(tick_stride, max_rank + 1, tick_stride)}))
    panel.row_labels, panel.x_label, panel.height = list(table["name"]), "Rank (1 is the most important)", 30
    panel.legend = [("●", TEXT_COLOUR, "the main model"), ("■", SKY_BLUE, "the range over the refits")]
