"""The report of `study`."""

from dataclasses import replace

import pandas as pd

from shapward.methods.interactions.report import build_graph_pages
from shapward.methods.patterns import report
from shapward.methods.patterns.report_tables import build_pattern_tables
from shapward.methods.sage import report as sage
from shapward.methods.shapley import report as shapley
from shapward.methods.study import report_stability
from shapward.methods.study.result import StudyResult
from shapward.methods.train import report as train
from shapward.methods.validity import report as validity
from shapward.outcomes.registry import TYPES_BY_TRAINING_TASK
from shapward.reports.document import Block, Document, Section, Text
from shapward.reports.formatting import ReportLabels
from shapward.reports.options import ReportOptions
from shapward.reports.sections import common, contributions
from shapward.reports.sections.contributions import Contributions
from shapward.reports.sections.interaction_graph import GraphSectionBuilder
from shapward.reports.sections.waterfall import build_waterfall_section, find_row_index

MAX_SUMMARY_FINDINGS = 4


def build_document(result: StudyResult, options: ReportOptions) -> Document:
    train_result, labels = result.training, _build_labels(result, options)
    outcome_label, graph_section_builder = (
        labels.get_label(result.options.outcome),
        _build_graph_pages(result, labels),
    )
    marginal_contributions = Contributions.from_values(
        result.marginal.values, result.marginal.features, result.marginal.groups, labels
    )
    has_groups = common.get_player_type(result.groups) == "group"
    finding_blocks = [
        *report.build_summary_blocks(result.patterns, outcome_label, MAX_SUMMARY_FINDINGS, labels),
        *(validity.build_finding_blocks(result.validity_groups, outcome_label, labels) if has_groups else []),
        *report_stability.build_summary_blocks(result, labels),
        validity.EVIDENCE_GRADES_TEXT,
    ]
    test_figures = [*validity.build_figures(result.validity, "validity", outcome_label, labels)]
    test_figures += (
        validity.build_figures(result.validity_groups, "validity-conditional", outcome_label, labels)
        if has_groups
        else []
    )
    return Document(
        f"What predicts {outcome_label}",
        f"A study of {len(train_result.features):,} features in {len(train_result.predictions):,} rows",
        [
            common.build_summary_section(
                train.build_performance_blocks(train_result, labels),
                finding_blocks,
                [
                    *train.list_warning_texts(train_result),
                    *_list_convergence_warnings(result),
                    _SINGLE_COHORT_WARNING,
                ],
            ),
            Section(
                "The model's accuracy",
                [
                    *train.build_accuracy_figure(train_result, labels),
                    *train.build_metrics_table(train_result),
                ],
            ),
            _build_importance_section(result, marginal_contributions, labels),
            Section(
                "Tests against the outcome",
                [validity.EVIDENCE_GRADES_TEXT, _TEST_FAMILIES_NOTE, *test_figures] if test_figures else [],
            ),
            report.build_feature_section(result.patterns, labels),
            graph_section_builder.build_section() if graph_section_builder else Section("Interactions", []),
            report_stability.build_section(result, labels),
            build_waterfall_section(
                options.row,
                marginal_contributions,
                _get_waterfall_base_value(result, options),
                result.performance,
            ),
            train.build_row_counts_section(
                train_result, labels, *common.build_group_table(result.groups, labels)
            ),
            common.build_methods_section(
                *_describe_methods(result, labels, graph_section_builder), options=options
            ),
            Section("Exact values", _build_value_tables(result, labels)),
        ],
    )


_TEST_FAMILIES_NOTE = Text(
    "The sentences elsewhere in this report allow for the tests of interactions too, so a borderline "
    "feature's verdict may differ there.",
    "small",
)
_SKIPPED_TESTS_NOTE = (
    "As the model was no better than chance, no association with the outcome was tested or claimed."
)
_SINGLE_COHORT_WARNING = (
    "The findings come from one data set. They may not hold in other hospitals or populations."
)


def _build_labels(result: StudyResult, options: ReportOptions) -> ReportLabels:
    study_options = result.options
    column_labels = study_options.labels | (
        {study_options.outcome: study_options.label} if study_options.label else {}
    )
    value_units = (
        result.patterns.options.value_units
        or study_options.units.get(study_options.outcome)
        or ReportLabels.value_units
    )
    return ReportLabels(column_labels, study_options.units, value_units).apply_options(options)


def _get_waterfall_base_value(result: StudyResult, options: ReportOptions) -> float | pd.Series:
    """Return the base value of the waterfall plot of `options.row`. Base values differ between folds."""
    if options.row is None or result.training.design != "k-fold":
        return result.marginal.base_value
    values, predictions = result.marginal.values, result.training.predictions["prediction"]
    prediction = predictions.iloc[find_row_index(predictions.index, options.row)]
    margin = TYPES_BY_TRAINING_TASK[result.training.task].convert_to_margin(prediction)
    return float(margin - values.iloc[find_row_index(values.index, options.row)].sum())


def _list_convergence_warnings(result: StudyResult) -> list[str]:
    method_results = result.marginal, result.conditional, result.sage, result.sage_groups
    warning = "Some values are less precise than was asked. The methods give the precision that was reached."
    return [warning] * any(method_result and not method_result.converged for method_result in method_results)


def _build_graph_pages(result: StudyResult, labels: ReportLabels) -> GraphSectionBuilder | None:
    edges = result.stable_arrows
    same_sign_labels = {
        (edge.source, edge.target): f"{edge.same_sign_in} of {edge.refits}"
        for edge in edges.itertuples()
        if edge.refits
    }
    return build_graph_pages(result.interactions, labels, same_sign_labels) if result.interactions else None


def _build_importance_section(
    result: StudyResult, marginal_contributions: Contributions, labels: ReportLabels
) -> Section:
    conditional_contributions = Contributions.from_values(
        result.conditional.values, result.conditional.features, result.groups, labels
    )
    caption = "Conditional Shapley values, which share credit among correlated features."
    if group_names := [name for name in result.groups if name not in conditional_contributions.features]:
        conditional_contributions = replace(
            conditional_contributions,
            features=conditional_contributions.features.assign(
                **{name: result.group_values[name].to_numpy() for name in group_names}
            ),
        )
        caption = (
            "Conditional Shapley values of groups. A group's colour is the mean of its features' quartiles."
        )
    blocks: list[Block] = [
        contributions.EXPLANATION_TEXT,
        marginal_contributions.build_beeswarm_figure(
            "beeswarm", "Marginal Shapley values, which show what the model itself uses."
        ),
        conditional_contributions.build_beeswarm_figure("beeswarm-conditional", caption),
        sage.EXPLANATION_TEXT,
        sage.build_bar_figure(result.sage, "sage", labels),
        *([sage.build_bar_figure(result.sage_groups, "sage-groups", labels)] if result.sage_groups else []),
        report.build_selection_figure(result.patterns, labels),
    ]
    return Section("Which features matter", blocks)


def _build_value_tables(result: StudyResult, labels: ReportLabels) -> list[Block]:
    player_type = common.get_player_type(result.groups)
    return [
        common.build_heading("Marginal Shapley values"),
        *contributions.build_ranking_tables(result.marginal.ranking, None, "feature", labels),
        *validity.build_tables(result.validity, labels),
        common.build_heading("Conditional Shapley values"),
        *contributions.build_ranking_tables(result.conditional.ranking, None, player_type, labels),
        *validity.build_tables(result.validity_groups, labels),
        common.build_heading("SAGE"),
        *sage.build_values_table(result.sage, labels),
        *(sage.build_values_table(result.sage_groups, labels) if result.sage_groups else []),
        common.build_heading("Patterns"),
        *build_pattern_tables(result.patterns, labels),
    ]


def _describe_methods(
    result: StudyResult, labels: ReportLabels, graph_section_builder: GraphSectionBuilder | None
) -> list[str]:
    return [
        train.describe_method(result.training, labels),
        "\n",
        shapley.describe_method(result.marginal),
        shapley.describe_method(result.conditional),
        *shapley.describe_dependence_fit(result.conditional),
        sage.describe_method(result.sage),
        "\n",
        _SKIPPED_TESTS_NOTE
        if result.training.at_chance
        else validity.describe_method(result.training.rows, result.options.fdr),
        validity.RAW_TEST_DESCRIPTION,
        report.describe_method(result.patterns),
        "\n",
        graph_section_builder.describe_method() if graph_section_builder else "",
        report_stability.describe_method(result),
    ]
