"""The report of `train`. The report of `study` reuses its sections."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from shapward.array_types import FloatArray
from shapward.methods.train.result import TrainResult
from shapward.outcomes.base import TrainingTask
from shapward.reports import privacy
from shapward.reports.document import Block, Document, Figure, MetricGrid, MetricTile, Section, Text
from shapward.reports.figures import model_performance as performance_figures
from shapward.reports.figures.layout import FigureLayout, Panel
from shapward.reports.formatting import (
    ReportLabels,
    format_interval,
    format_list,
    format_number,
    format_p_value_statement,
    format_score,
)
from shapward.reports.options import ReportOptions
from shapward.reports.sections import common

_METRIC_LABELS = {
    "r2": "Variance explained (R²)",
    "mae": "Mean absolute error",
    "rmse": "Root-mean-square error",
    "sd": "Standard deviation of the outcome",
    "auc": "AUC",
    "brier": "Brier score",
    "log_loss": "Log loss",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
}


class _PerformanceLayout(NamedTuple):
    tile_metrics: tuple[str, ...]
    metric_explanation: str
    draw_predictions: Callable[[Panel, FloatArray, FloatArray, str], None]
    """Called with the panel, the predictions, the outcomes and the axis label."""
    axis_label: str | None = None
    """None selects the outcome's name and unit."""


_LAYOUTS: dict[TrainingTask, _PerformanceLayout] = {
    "continuous": _PerformanceLayout(
        tile_metrics=("r2", "mae"),
        metric_explanation="An R² of 0 is no better than guessing the average, and 1 is perfect.",
        draw_predictions=performance_figures.draw_prediction_scatter,
    ),
    "binary": _PerformanceLayout(
        tile_metrics=("auc", "calibration_slope"),
        metric_explanation="An AUC of 0.5 is chance, and 1 is perfect. A calibration slope of 1 is ideal.",
        draw_predictions=lambda panel, predictions, outcomes, _: performance_figures.draw_roc_curve(
            panel, predictions, outcomes
        ),
        axis_label="share of cases",
    ),
}


def build_document(result: TrainResult, options: ReportOptions) -> Document:
    common.reject_row_option(options, "train")
    labels = ReportLabels().apply_options(options)
    return Document(
        f"A model of {labels.get_label(result.options.outcome)}",
        f"XGBoost on {len(result.features):,} features of {len(result.predictions):,} rows",
        [
            common.build_summary_section(
                [*build_performance_blocks(result, labels), *build_accuracy_figure(result, labels)],
                [],
                list_warning_texts(result),
            ),
            Section("The model's accuracy", build_metrics_table(result)),
            build_row_counts_section(result, labels),
            common.build_methods_section(describe_method(result, labels), options=options),
        ],
    )


def list_warning_texts(result: TrainResult) -> list[str]:
    return [warning.text for warning in result.cautions if warning.kind != "chance"]


def _get_evaluation_partition(result: TrainResult) -> str:
    return result.metrics["part"].iloc[-1]


def build_performance_blocks(result: TrainResult, labels: ReportLabels) -> list[Block]:
    outcome_label, performance = labels.get_label(result.options.outcome), result.performance
    if performance is None:
        return [Text("Not assessed: too few of these people, or none, were unseen by the model.")]
    evaluation_metrics = result.metrics[
        result.metrics["part"] == _get_evaluation_partition(result)
    ].set_index("metric")
    layout, tiles = _LAYOUTS[result.task], []
    for name in layout.tile_metrics:
        value, lower_bound, upper_bound = (
            evaluation_metrics[["value", "lower", "upper"]].reindex([name]).iloc[0]
        )
        format_value, unit = (
            (format_number, labels.column_units.get(result.options.outcome, ""))
            if name == "mae"
            else (format_score, "")
        )
        tiles.append(
            MetricTile(
                f"{format_value(value)} {unit}".rstrip(),
                _METRIC_LABELS[name],
                f"95% interval {format_interval(lower_bound, upper_bound, format_value)}",
            )
        )
    tiles.append(MetricTile(f"{performance['rows']:,}", "People", "unseen by the model"))
    summary_text = Text(
        f"The model predicts {outcome_label} {'no better' if result.at_chance else 'better'} than chance "
        f"({format_p_value_statement('p', performance['p'])}) in "
        f"{common.ROW_ORIGIN_DESCRIPTIONS[result.rows]}. {layout.metric_explanation}"
    )
    if (positive_option := result.options.positive) is not None:
        positive_categories = ", ".join(
            map(str, positive_option if isinstance(positive_option, list) else [positive_option])
        )
        summary_text = Text(
            f"{summary_text.text} These levels of {outcome_label} count as a case: {positive_categories}."
        )
    return [
        MetricGrid(tiles),
        summary_text,
        *[common.build_chance_level_alert(outcome_label)] * result.at_chance,
    ]


def build_accuracy_figure(result: TrainResult, labels: ReportLabels) -> list[Block]:
    bins = result.calibration[result.calibration["rows"] >= privacy.MIN_CATEGORY_ROWS]
    layout = _LAYOUTS[result.task]
    axis_label = layout.axis_label or labels.format_axis_label(result.options.outcome)

    def draw_figure(figure_layout: FigureLayout) -> None:
        rows = result.predictions.dropna(subset=["prediction", "outcome"])
        if (evaluation_mask := rows["part"] == _get_evaluation_partition(result)).any():
            rows = rows[evaluation_mask]
        predictions, outcomes = rows[["prediction", "outcome"]].to_numpy(float).T
        left_panel, right_panel = figure_layout.add_row(2)
        layout.draw_predictions(left_panel, predictions, outcomes, axis_label)
        performance_figures.draw_calibration(right_panel, bins, axis_label)

    caption = (
        f"Predictions against outcomes in {common.ROW_ORIGIN_DESCRIPTIONS[result.rows]}. On the right, "
        "people are grouped by their prediction, with 95% intervals. A well-calibrated model follows the "
        "dashed line there."
    )
    return [Figure("calibration", caption, draw_figure)] if len(bins) else []


def build_metrics_table(result: TrainResult) -> list[Block]:
    metrics = result.metrics[result.metrics["rows"] >= privacy.MIN_CATEGORY_ROWS]
    columns = {
        "Rows": metrics["part"],
        "Measure": (_METRIC_LABELS.get(name, name) for name in metrics["metric"]),
        "Value": map(format_number, metrics["value"]),
        "95% interval": map(format_interval, metrics["lower"], metrics["upper"]),
        "People": map(privacy.format_count, metrics["rows"]),
    }
    return common.build_table("Accuracy in each part of the data. Training rows flatter a model.", columns, 2)


def build_row_counts_section(result: TrainResult, labels: ReportLabels, *extra_blocks: Block) -> Section:
    reasons = result.left_out.groupby("reason", sort=False)["column"].agg(
        lambda names: ", ".join(map(labels.get_label, names))
    )
    excluded_columns_table = common.build_table(
        "The columns that were not used as features.", {"Why": reasons.index, "Columns": reasons}, 2
    )
    note_blocks = [Text(note) for note in result.informational_notes if "`left_out`" not in note]
    row_counts = zip(result.accounting["step"], result.accounting["rows"], strict=True)
    return common.build_row_count_section(row_counts, *note_blocks, *excluded_columns_table, *extra_blocks)


def describe_method(result: TrainResult, labels: ReportLabels) -> str:
    options, outcome_label = result.options, labels.get_label(result.options.outcome)
    if result.design == "given":
        return f"An existing model of {outcome_label} was evaluated on {result.rows} rows."
    split_clause = "training, validation and test parts (80:10:10)"
    if options.split_column:
        split_clause = f"the parts given by {labels.get_label(options.split_column)}"
    elif result.design == "k-fold":
        split_clause = f"{pd.Series(result.predictions['fold']).nunique()} folds for cross-validation"
    grouping_clause = (
        f", keeping each level of {labels.get_label(options.split_by)} on one side"
        if options.split_by
        else ""
    )
    confounders_sentence = ""
    if options.confounders:
        confounder_labels = format_list([labels.get_label(name) for name in options.confounders])
        confounders_sentence = (
            f" The features were adjusted for {confounder_labels} by a regression fitted on training rows "
            "only."
        )
    parameters_text = ", ".join(f"{name} = {value:g}" for name, value in result.parameters.items())
    search_clause = f"chosen among {len(result.search):,} candidates" if len(result.search) > 1 else "fixed"
    return (
        f"Gradient-boosted trees (XGBoost; Chen and Guestrin, 2016) were trained to predict {outcome_label} "
        f"from {len(result.features):,} features. The {len(result.predictions):,} rows were split into "
        f"{split_clause}{grouping_clause} (seed {options.seed}).{confounders_sentence} Hyperparameters were "
        f"{search_clause}, with early stopping on validation rows: {parameters_text}."
    )
