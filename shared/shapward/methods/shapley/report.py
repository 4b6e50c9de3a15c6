"""The report of `shapley`."""

import numpy as np
import pandas as pd

from shapward.games.options import GameOptions
from shapward.games.samplers.registry import APPROACHES
from shapward.methods.shapley.result import ShapleyResult
from shapward.reports import privacy
from shapward.reports.document import Block, Document, Figure, Section, Text
from shapward.reports.formatting import ReportLabels
from shapward.reports.options import ReportOptions
from shapward.reports.sections import common, contributions
from shapward.reports.sections.contributions import Contributions
from shapward.reports.sections.waterfall import build_waterfall_section

_IMPUTATION_DESCRIPTIONS = {
    "marginal": "features treated as unknown were taken from a background sample",
    "kernel": "features treated as unknown were taken from a background sample",
    "tree-path": "features treated as unknown followed the training counts of the trees",
    "conditional": "features treated as unknown were drawn given the known ones",
}
CORRELATED_FEATURES_WARNING = (
    "Conditional values share credit among correlated features, so a feature can rank high because it "
    "resembles one that the model uses."
)


def build_document(result: ShapleyResult, options: ReportOptions) -> Document:
    labels, player_type, row_count = (
        ReportLabels.from_options(options, result.value_units),
        common.get_player_type(result.groups),
        len(result.values),
    )
    contribution_data = Contributions.from_values(result.values, result.features, result.groups, labels)
    method = result.options.method
    summary_blocks: list[Block] = [common.INSUFFICIENT_ROWS_TEXT]
    detail_blocks: list[Block] = []
    if row_count >= privacy.MIN_CATEGORY_ROWS:
        summary_blocks = build_summary_blocks(
            contribution_data, contributions.build_ranking_figure(result.ranking, labels)
        )
        detail_blocks = [
            contributions.EXPLANATION_TEXT,
            contribution_data.build_beeswarm_figure("beeswarm"),
            *contribution_data.build_dependence_figures(),
            *contributions.build_ranking_tables(result.ranking, result.options.by, player_type, labels),
        ]
    warning_notes = [
        *result.notes,
        *describe_dependence_fit(result),
        common.MODEL_ONLY_WARNING,
        *[CORRELATED_FEATURES_WARNING] * (method == "conditional"),
    ]
    interval_description = (
        "Intervals for the mean absolute values come from a studentised bootstrap over rows."
    )
    return Document(
        "What moves the model's predictions",
        f"{method.capitalize()} Shapley values of {len(result.groups):,} {player_type}s in {row_count:,} "
        "rows",
        [
            common.build_summary_section([common.NOT_ASSESSED_TEXT], summary_blocks, warning_notes),
            Section("Contributions", detail_blocks),
            build_waterfall_section(options.row, contribution_data, result.base_value),
            common.build_row_count_section(
                [("Explained", row_count)], *common.build_group_table(result.groups, labels)
            ),
            common.build_methods_section(describe_method(result), interval_description, options=options),
        ],
    )


def build_summary_blocks(contribution_data: Contributions, figure: Figure) -> list[Block]:
    nonzero_players = [
        player_name
        for player_name in contribution_data.ranked_players[: common.MAX_NAMED_PLAYERS]
        if contribution_data.values[player_name].any()
    ]
    if not nonzero_players:
        return [Text("The model's prediction is the same for everyone.")]
    return [
        Text(
            "The model's prediction moves most with "
            f"{common.format_top_players(nonzero_players, contribution_data.labels)}."
        ),
        figure,
    ]


def describe_imputation(options: GameOptions, dependence_fit: pd.DataFrame | None) -> str:
    """Return a clause that describes how `options.method` imputes the features outside a coalition."""
    description = _IMPUTATION_DESCRIPTIONS[options.method]
    if options.method != "conditional":
        return description
    if dependence_fit is None:  # A result of release 0.1.0, in which auto was always a copula.
        return f"{description}, using {APPROACHES.get(options.approach, APPROACHES['copula']).description}"
    (approach,) = dependence_fit["approach"][dependence_fit["chosen"]]
    selection_clause = f", chosen from {len(dependence_fit)} candidates by cross-validation" * (
        len(dependence_fit) > 1
    )
    return f"{description}, using {APPROACHES[approach].description}{selection_clause}"


def describe_dependence_fit(result: ShapleyResult) -> list[str]:
    """Return a sentence on how well the dependence between features was captured, if it was modelled."""
    if result.total_errors is None or result.dependence_fit is None or not result.values.any(axis=None):
        return []
    relative_error = np.linalg.norm(result.total_errors) / np.linalg.norm(result.values)
    sentence = (
        "How the features depend on each other was estimated from the background, which leaves the "
        f"conditional values uncertain by about {relative_error:.0%} of their typical size"
    )
    if len(result.dependence_fit) == 1:
        return [f"{sentence}, if the requested approach suits these data; no other was tried."]
    return [f"{sentence}; the intervals of the ranking include this."]


def describe_method(result: ShapleyResult) -> str:
    options, player_type = result.options, common.get_player_type(result.groups)
    accuracy_sentence = "The values are exact."
    if result.precision:
        accuracy_sentence = (
            f"The values were estimated by sampling (seed {options.seed}), to a root-mean-square standard "
            f"error of {result.precision:.1%} of their size."
        )
    return (
        f"The model's {options.output} for {len(result.values):,} rows was decomposed into "
        f"{options.method} Shapley values of {len(result.groups):,} {player_type}s (Lundberg and Lee, 2017); "
        f"{describe_imputation(options, result.dependence_fit)}. {accuracy_sentence}"
    )
