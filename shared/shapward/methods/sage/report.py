"""The report of `sage`."""

from functools import partial

import pandas as pd

from shapward.methods.sage.result import SageResult
from shapward.methods.shapley.report import CORRELATED_FEATURES_WARNING, describe_imputation
from shapward.reports import privacy
from shapward.reports.document import Block, Document, Figure, MetricGrid, MetricTile, Section, Text
from shapward.reports.figures import importance
from shapward.reports.formatting import ReportLabels, format_interval, format_number
from shapward.reports.options import ReportOptions
from shapward.reports.sections import common
from shapward.reports.sections.contributions import MAX_PLOTTED_PLAYERS, format_truncation_note

EXPLANATION_TEXT = Text(
    "SAGE divides the model's gain in accuracy among its features: a value is how much of the prediction "
    "error that feature removes. A negative value means that the feature made these predictions worse."
)


def build_document(result: SageResult, options: ReportOptions) -> Document:
    common.reject_row_option(options, "sage")
    labels, player_noun = ReportLabels().apply_options(options), common.get_player_type(result.groups)
    outcome_label, has_min_rows = (
        labels.get_label(result.options.outcome),
        result.rows >= privacy.MIN_CATEGORY_ROWS,
    )
    positive_players = result.ranking["player"][result.ranking["value"] > 0]
    finding_blocks: list[Block] = [build_bar_figure(result, "sage", labels)]
    if len(positive_players):
        finding_blocks.insert(
            0,
            Text(
                f"The model's accuracy rests most on {common.format_top_players(positive_players, labels)}."
            ),
        )
    cautions = [
        *result.notes,
        "Unless the model never saw these rows, its accuracy is overstated, and so are the features that it "
        "memorised. No feature was tested for an association with the outcome.",
        *[CORRELATED_FEATURES_WARNING] * (result.options.method == "conditional"),
    ]
    return Document(
        f"What the model's accuracy rests on: {outcome_label}",
        f"{result.options.method.capitalize()} SAGE values of {len(result.groups):,} {player_noun}s",
        [
            common.build_summary_section(
                _build_performance_blocks(result, outcome_label)
                if has_min_rows
                else [common.INSUFFICIENT_ROWS_TEXT],
                finding_blocks * has_min_rows,
                cautions,
            ),
            Section(
                "Shares of the accuracy",
                [EXPLANATION_TEXT, *build_values_table(result, labels)] * has_min_rows,
            ),
            common.build_row_count_section(
                [("Scored, with an outcome", result.rows)], *common.build_group_table(result.groups, labels)
            ),
            common.build_methods_section(describe_method(result), options=options),
        ],
    )


def _build_performance_blocks(result: SageResult, outcome_label: str) -> list[Block]:
    relative_loss_reduction = 1 - result.model_loss / result.base_loss if result.base_loss else 0.0
    tiles = [
        MetricTile(
            f"{relative_loss_reduction:.0%}".replace("-", "−"),
            "Of the error is removed",
            f"in {result.rows:,} rows",
        ),
        MetricTile(format_number(result.model_loss), "Error of the model", _get_loss_label(result)),
        MetricTile(
            format_number(result.base_loss),
            "Error of a constant guess",
            "the average prediction for everyone",
        ),
    ]
    baseline_alert = Text(
        f"In these rows the model predicts {outcome_label} no better than a constant guess.", "alert"
    )
    return [MetricGrid(tiles), *[baseline_alert] * (relative_loss_reduction <= 0)]


def _get_loss_label(result: SageResult) -> str:
    loss_labels = {"squared-error": "squared error", "poisson-deviance": "Poisson deviance", "auto": "loss"}
    return loss_labels.get(result.options.loss, result.options.loss)


def _build_interval_table(result: SageResult, labels: ReportLabels) -> pd.DataFrame:
    ranking = result.ranking
    half_width = 1.96 * ranking["error"]
    return ranking.assign(
        name=ranking["player"].map(labels.get_label),
        low=ranking["value"] - half_width,
        high=ranking["value"] + half_width,
    )


def build_bar_figure(result: SageResult, figure_name: str, labels: ReportLabels) -> Figure:
    top_players = _build_interval_table(result, labels).head(MAX_PLOTTED_PLAYERS)
    caption = (
        f"How much of the prediction error each {common.get_player_type(result.groups)} removes. The 95% "
        "intervals cover the computation's sampling, not the choice of "
        f"people.{format_truncation_note(len(result.groups))}"
    )
    return Figure(
        figure_name,
        caption,
        partial(
            importance.draw_bar_chart,
            table=top_players,
            axis_label=f"SAGE value ({_get_loss_label(result)} removed)",
        ),
    )


def build_values_table(result: SageResult, labels: ReportLabels) -> list[Block]:
    ranking, player_noun = _build_interval_table(result, labels), common.get_player_type(result.groups)
    columns = {
        player_noun.capitalize(): ranking["name"],
        "SAGE value": map(format_number, ranking["value"]),
        "Standard error": map(format_number, ranking["error"]),
        "95% interval": map(format_interval, ranking["low"], ranking["high"]),
    }
    return common.build_table(
        f"SAGE values of all {player_noun}s, as {_get_loss_label(result)} removed.", columns
    )


def describe_method(result: SageResult) -> str:
    return (
        f"The reduction in {_get_loss_label(result)} over {result.rows:,} rows was divided among "
        f"{len(result.groups):,} {common.get_player_type(result.groups)}s with SAGE (Covert et al., 2020); "
        f"{describe_imputation(result.options, result.dependence_fit)}. The largest standard error was "
        f"{result.precision:.1%} of the range of the values (seed {result.options.seed})."
    )
