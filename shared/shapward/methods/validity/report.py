"""The report of `validity`, and the evidence-grade blocks that other reports reuse."""

from collections.abc import Mapping

import pandas as pd

from shapward.methods.validity.result import ValidityResult
from shapward.reports import privacy
from shapward.reports.document import Block, Document, Figure, Finding, FindingList, Section, Text
from shapward.reports.figures import colours, effects, importance
from shapward.reports.figures.layout import FigureLayout
from shapward.reports.formatting import (
    EVIDENCE_LABELS,
    NOT_TESTED_LABEL,
    ReportLabels,
    format_interval,
    format_p_value,
    format_score,
)
from shapward.reports.options import ReportOptions
from shapward.reports.sections import common
from shapward.reports.sections.contributions import (
    MAX_DEPENDENCE_PLOTS,
    MAX_PLOTTED_PLAYERS,
    Contributions,
    format_truncation_note,
)
from shapward.reports.sections.waterfall import build_waterfall_section

MAX_LISTED_PLAYERS = 8

EVIDENCE_GRADES_TEXT = Text(
    "“Associated” means that what the model learned from this feature alone (its own effect) tracks the "
    "observed outcome in people that the model did not see. “Holds after adjusting” means that it still "
    "does, given the other features. “Model only” describes the model: that test was not passed, or could "
    "not be made.",
    "small",
)
_RAW_TEST_CAVEAT = (
    "The linear and smooth tests are two-sided, and use the raw contribution, through which an irrelevant "
    "feature can inherit the signal of others. They do not decide the verdict."
)


def build_document(result: ValidityResult, options: ReportOptions) -> Document:
    labels, player_type = ReportLabels().apply_options(options), common.get_player_type(result.groups)
    outcome_label, row_count, known_outcome_count = (
        labels.get_label(result.options.outcome),
        len(result.outcome),
        int(result.outcome.count()),
    )
    performance_blocks = common.build_performance_blocks(
        result.performance, outcome_label, result.options.rows
    )
    contribution_data = Contributions(result.contributions, result.contributions[[]], labels)
    has_min_rows = known_outcome_count >= privacy.MIN_CATEGORY_ROWS
    return Document(
        f"Which {player_type}s track {outcome_label}",
        f"{len(result.groups):,} {player_type}s, tested in {known_outcome_count:,} "
        f"{common.ROW_ORIGIN_DESCRIPTIONS[result.options.rows]}",
        [
            common.build_summary_section(
                performance_blocks,
                [*build_finding_blocks(result, outcome_label, labels), EVIDENCE_GRADES_TEXT],
                common.remove_chance_level_note(result.notes),
            ),
            Section(
                "Tests against the outcome",
                [*build_figures(result, "validity", outcome_label, labels), *build_tables(result, labels)]
                if has_min_rows
                else [],
            ),
            build_waterfall_section(options.row, contribution_data, 0.0, result.performance),
            common.build_row_count_section(
                build_row_counts(row_count, known_outcome_count),
                *common.build_group_table(result.groups, labels),
            ),
            common.build_methods_section(
                describe_method(result.options.rows, result.options.fdr),
                RAW_TEST_DESCRIPTION,
                options=options,
            ),
        ],
    )


def build_row_counts(row_count: int, known_outcome_count: int) -> list[tuple[str, int]]:
    excluded_label = "Set aside: no outcome, or a patient who is already counted or was trained on"
    return [
        ("Explained", row_count),
        (excluded_label, row_count - known_outcome_count),
        ("Remaining, with an outcome", known_outcome_count),
    ]


def build_finding_blocks(result: ValidityResult, outcome_label: str, labels: ReportLabels) -> list[Block]:
    """Build one finding per evidence grade, which lists the players that are significant at that grade."""
    sorted_table, player_type = _sort_by_significance(result), common.get_player_type(result.groups)
    findings = []
    for evidence, adjustment_clause in (
        ("adjusted", f", also after adjusting for the other {player_type}s"),
        ("associated", ""),
    ):
        if player_labels := [
            labels.get_label(player_name)
            for player_name in sorted_table.index[sorted_table["evidence"] == evidence]
        ]:
            subject_phrase = (
                f"{common.format_truncated_list(player_labels, MAX_LISTED_PLAYERS)} "
                f"{'is' if len(player_labels) == 1 else 'are each'}"
            )
            sentence = (
                f"{subject_phrase} associated with {outcome_label} in rows that the model did not "
                f"see{adjustment_clause}."
            )
            findings.append(Finding(evidence, sentence))
    return [
        FindingList(findings)
        if findings
        else build_no_findings_text(sorted_table, outcome_label, player_type)
    ]


def build_no_findings_text(evidence_table: pd.DataFrame, outcome_label: str, player_type: str) -> Text:
    if len(evidence_table) and (evidence_table["outcome_test"] == NOT_TESTED_LABEL).all():
        return Text(
            f"No {player_type} was tested against the observed outcome, since "
            f"{evidence_table['reason'].iloc[0]}."
        )
    return Text(
        f"No {player_type} passed the test against {outcome_label}. That does not show that none is related "
        "to it."
    )


def format_test_status(row: Mapping) -> str:
    is_significant = row["evidence"] != "model"
    return EVIDENCE_LABELS[row["evidence"]] if is_significant else row["outcome_test"].capitalize()


def format_test_columns(table: pd.DataFrame) -> dict:
    return {
        "Verdict": map(format_test_status, table[["evidence", "outcome_test"]].to_dict("records")),
        "p": map(format_p_value, table["p_outcome"]),
        "q": map(format_p_value, table["q_outcome"]),
        "Adjusted|p": map(format_p_value, table["p_adjusted"]),
        "Adjusted|q": map(format_p_value, table["q_adjusted"]),
    }


def _sort_by_significance(result: ValidityResult) -> pd.DataFrame:
    return result.table.sort_values(["p_outcome", "mean_abs"], ascending=[True, False], kind="stable")


def build_figures(
    result: ValidityResult, figure_name: str, outcome_label: str, labels: ReportLabels
) -> list[Block]:
    tested_table, player_type = (
        _sort_by_significance(result).dropna(subset="r"),
        common.get_player_type(result.groups),
    )

    def draw_forest_plot(layout: FigureLayout) -> None:
        top_rows = tested_table.head(MAX_PLOTTED_PLAYERS).rename(
            columns={"r": "value", "r_low": "low", "r_high": "high"}
        )
        top_rows = top_rows.sort_values("value", ascending=False, kind="stable")
        point_colours, filled_mask = (
            top_rows["evidence"].map(colours.EVIDENCE_COLOURS),
            top_rows["evidence"] != "model",
        )
        legend = [
            ("○" if grade == "model" else "●", colours.EVIDENCE_COLOURS[grade], grade_label)
            for grade, grade_label in EVIDENCE_LABELS.items()
        ]
        table = top_rows.assign(
            name=top_rows.index.map(labels.get_label), colour=point_colours, solid=filled_mask
        )
        importance.draw_intervals(
            layout.add_row(1)[0], table, f"Correlation of the own effect with {outcome_label}", legend
        )

    def draw_curves(layout: FigureLayout) -> None:
        known_mask, players = result.outcome.notna().to_numpy(), tested_table.index[:MAX_DEPENDENCE_PLOTS]
        y = result.outcome.to_numpy(float)[known_mask]
        for panel, player in zip(layout.add_grid(len(players), 3), players, strict=True):
            x = result.contributions[player].to_numpy(float)[known_mask]
            effects.draw_binned_means(panel, x, y)
            effects.draw_spline(panel, x, y)
            panel.title, panel.x_label, panel.height = (
                labels.get_label(player),
                labels.append_value_units("Contribution"),
                85,
            )
            panel.y_label = (
                "Share of cases"
                if set(y) <= {0, 1}
                else f"Mean {labels.format_axis_label(result.options.outcome)}"
            )

    forest_caption = (
        f"How closely each {player_type}'s own effect tracks {outcome_label}, with its 95% interval."
    )
    forest_caption += format_truncation_note(len(tested_table))
    curves_caption = (
        f"Observed {outcome_label} against the leading contributions: means of similar people, and a smooth "
        "curve."
    )
    figure_blocks: list[Block] = [
        Figure(figure_name, forest_caption, draw_forest_plot),
        Figure(f"{figure_name}-curves", curves_caption, draw_curves),
    ]
    return figure_blocks if len(tested_table) else []


def build_tables(result: ValidityResult, labels: ReportLabels) -> list[Block]:
    sorted_table, player_type = _sort_by_significance(result), common.get_player_type(result.groups)
    player_labels = [labels.get_label(player_name) for player_name in sorted_table.index]
    test_columns = format_test_columns(sorted_table)
    univariate_columns = {
        player_type.capitalize(): player_labels,
        "Verdict": test_columns.pop("Verdict"),
        "Correlation|(95% interval)": (
            "–"
            if pd.isna(r)
            else f"{format_score(r)} ({format_interval(lower_bound, upper_bound, format_score)})"
            for r, lower_bound, upper_bound in sorted_table[["r", "r_low", "r_high"]].to_numpy(float)
        ),
        **test_columns,
    }
    raw_test_columns = {player_type.capitalize(): player_labels} | {
        f"{fit_type.capitalize()} {statistic_symbol}": map(
            format_p_value, sorted_table[f"{statistic_symbol}_{fit_type}"]
        )
        for fit_type in ("linear", "smooth")
        for statistic_symbol in "pq"
    }
    optimism_note = {
        "training": " On training rows they are small even for pure noise.",
        "out-of-fold": " On pooled out-of-fold rows they are often too small.",
    }.get(result.options.rows, "")
    return [
        *common.build_table(
            f"One-sided tests of each {player_type}'s own effect. q allows for the number of tests.",
            univariate_columns,
            2,
        ),
        *common.build_table(
            f"The outcome regressed on each {player_type}'s contribution. {_RAW_TEST_CAVEAT}{optimism_note}",
            raw_test_columns,
        ),
    ]


RAW_TEST_DESCRIPTION = (
    "The outcome was also regressed on each raw contribution, linearly and with a natural spline of four "
    "degrees of freedom (two-sided F-tests, or likelihood-ratio tests for a binary outcome)."
)


def describe_method(row_origin: str | None, fdr: float) -> str:
    if row_origin in (None, "training"):
        return "No association with the outcome is claimed, as no outcomes of unseen rows were available."
    pooling_clause = ", with an allowance for the dependence between folds" * (row_origin == "out-of-fold")
    return (
        "Each contribution was smoothed on its own features alone, without use of the outcome, and this own "
        f"effect was tested one-sidedly against the outcome in {row_origin} rows{pooling_clause}; for "
        "marginal values the test was repeated given the other own effects. The false discovery rate was "
        f"held at {100 * fdr:g}% (Benjamini and Hochberg, 1995)."
    )
