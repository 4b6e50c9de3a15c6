"""The report of `patterns`."""

from functools import partial

import pandas as pd

from shapward.methods.patterns.report_figures import FeatureFigureBuilder
from shapward.methods.patterns.report_tables import build_pattern_tables
from shapward.methods.patterns.result import PatternsResult
from shapward.methods.validity import report
from shapward.reports import privacy
from shapward.reports.document import Block, Document, Figure, Finding, FindingList, Section, Text
from shapward.reports.figures import importance
from shapward.reports.formatting import ReportLabels
from shapward.reports.options import ReportOptions
from shapward.reports.sections import common
from shapward.reports.sections.contributions import EXPLANATION_TEXT, Contributions

MAX_SUMMARY_FINDINGS = 5
MAX_FEATURE_FIGURES = 30
MAX_PLOTTED_RANKS = 35


def build_document(result: PatternsResult, options: ReportOptions) -> Document:
    common.reject_row_option(options, "patterns")
    method_options, row_count = result.options, len(result.contributions)
    labels = ReportLabels(
        method_options.labels, method_options.units, method_options.value_units or ReportLabels.value_units
    ).apply_options(options)
    outcome_label = method_options.label or method_options.outcome
    performance_blocks = common.build_performance_blocks(
        result.performance, outcome_label or "", method_options.rows
    )
    summary_blocks: list[Block] = [common.INSUFFICIENT_ROWS_TEXT]
    detail_sections = []
    if row_count >= privacy.MIN_CATEGORY_ROWS:
        summary_blocks = [
            *build_summary_blocks(result, outcome_label or "the outcome", MAX_SUMMARY_FINDINGS, labels),
            report.EVIDENCE_GRADES_TEXT,
        ]
        beeswarm_figure = _build_contributions(result, labels).build_beeswarm_figure(
            "beeswarm", "The features that are examined, with their partners."
        )
        detail_sections = [
            Section(
                "Which features matter",
                [EXPLANATION_TEXT, build_selection_figure(result, labels), beeswarm_figure],
            ),
            build_feature_section(result, labels),
            Section("Exact values", build_pattern_tables(result, labels)),
        ]
    row_counts = (
        report.build_row_counts(row_count, result.performance["rows"])
        if result.performance
        else [("Explained", row_count)]
    )
    return Document(
        f"Patterns in the model's predictions{f' of {outcome_label}' * bool(outcome_label)}",
        f"{len(result.selected)} of {len(result.ranking):,} features examined, in {row_count:,} rows",
        [
            common.build_summary_section(
                performance_blocks, summary_blocks, common.remove_chance_level_note(result.notes)
            ),
            *detail_sections,
            common.build_row_count_section(row_counts),
            common.build_methods_section(
                describe_method(result),
                report.describe_method(method_options.outcome and method_options.rows, method_options.fdr),
                options=options,
            ),
        ],
    )


def _build_contributions(result: PatternsResult, labels: ReportLabels) -> Contributions:
    ungrouped_features = [name for name in result.contributions if result.types[name] != "group"]
    return Contributions(
        result.contributions, result.features[ungrouped_features], labels, result.options.level_labels
    )


def _build_findings_block(table: pd.DataFrame) -> FindingList:
    return FindingList(list(map(Finding, table["evidence"], table["sentence"])))


def build_summary_blocks(
    result: PatternsResult, outcome_label: str, max_findings: int, labels: ReportLabels
) -> list[Block]:
    """Return up to `max_findings` findings by evidence grade, or the top features if none is significant."""
    findings = result.findings
    significant_findings = findings[findings["evidence"] != "model"]
    if significant_findings.empty:
        used_features = result.ranking["feature"][result.ranking["mean_abs"] > 0]
        top_feature_blocks = (
            [
                Text(
                    "The model's prediction moves most with "
                    f"{common.format_top_players(used_features, labels)}."
                )
            ]
            if len(used_features)
            else []
        )
        return [report.build_no_findings_text(findings, outcome_label, "feature"), *top_feature_blocks]
    top_findings = significant_findings.sort_values("evidence", kind="stable").head(max_findings)
    truncation_note = Text(
        f"These are {max_findings} of {len(significant_findings)} such findings. All are under “Feature by "
        "feature”.",
        "small",
    )
    return [
        _build_findings_block(top_findings),
        *[truncation_note] * (len(significant_findings) > max_findings),
    ]


def build_selection_figure(result: PatternsResult, labels: ReportLabels) -> Figure:
    # `p_next` is NaN after the last rank that feature selection tested.
    plotted_ranking = result.ranking.head(min(int(result.ranking["p_next"].count()) + 1, MAX_PLOTTED_RANKS))
    plotted_ranking = plotted_ranking.assign(name=plotted_ranking["feature"].map(labels.get_label))
    selection_rule = (
        "as requested" if result.options.manual_num else "chosen by where neighbouring ranks differ"
    )
    caption = (
        f"The first {len(result.selected)} of {len(result.ranking):,} features are examined further, "
        f"{selection_rule}."
    )
    axis_label = labels.append_value_units("Mean size of the contribution")
    return Figure(
        "selection",
        caption,
        partial(importance.draw_selection_plot, ranking=plotted_ranking, axis_label=axis_label),
    )


def build_feature_section(result: PatternsResult, labels: ReportLabels) -> Section:
    figure_builder, findings = (
        FeatureFigureBuilder(result, _build_contributions(result, labels)),
        result.findings,
    )
    blocks: list[Block] = [Text(figure_builder.legend_text, "small")]
    for rank, name in enumerate(result.selected, 1):
        blocks += [
            common.build_heading(f"{rank}. {labels.get_label(name)}"),
            _build_findings_block(findings[findings["feature"] == name]),
        ]
        if rank <= MAX_FEATURE_FIGURES:
            blocks += figure_builder.build_figure(name, rank)
    if len(unselected_findings := findings[~findings["feature"].isin(result.selected)]):
        blocks += [
            common.build_heading("Interactions of other features"),
            _build_findings_block(unselected_findings),
        ]
    return Section("Feature by feature", blocks)


def describe_method(result: PatternsResult) -> str:
    return (
        "Patterns were described following CLE-SH (Kim et al.). Features were ranked by mean absolute "
        f"contribution, and the first {len(result.selected)} were examined. Categories were compared by "
        "t-tests or analysis of variance, or by rank tests where normality was rejected, followed by "
        f"Tukey's test. Features with more than {result.options.cont_bound} distinct values were fitted "
        "with linear, quadratic and sigmoid curves. Each was analysed again within the strata of its "
        "likeliest partner, and an interaction was claimed only where the contribution differed between "
        "strata at like values of the feature. No rows were trimmed."
    )
