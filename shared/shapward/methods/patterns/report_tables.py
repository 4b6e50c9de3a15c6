"""The tables of estimates and p-values in the report of `patterns`."""

import pandas as pd

from shapward.methods.patterns.result import PatternsResult
from shapward.methods.validity.report import format_test_columns
from shapward.reports import privacy
from shapward.reports.document import Block
from shapward.reports.formatting import (
    ReportLabels,
    format_interval,
    format_number,
    format_p_value,
    format_score,
)
from shapward.reports.sections.common import build_table


def build_pattern_tables(result: PatternsResult, labels: ReportLabels) -> list[Block]:
    def format_key_columns(source_table: pd.DataFrame) -> dict:
        stratum_labels = (
            "everyone" if pd.isna(partner) else f"{labels.get_label(partner)}: {stratum}"
            for partner, stratum in zip(source_table["partner"], source_table["stratum"], strict=True)
        )
        return {"Feature": map(labels.get_label, source_table["feature"]), "Among": stratum_labels}

    def format_p_value_columns(source_table: pd.DataFrame) -> dict:
        return {
            column: map(format_p_value, source_table[column]) for column in "pq" if column in source_table
        }

    def format_estimate_columns(source_table: pd.DataFrame, column: str, title: str) -> dict:
        return {
            title: map(format_number, source_table[column]),
            "95% interval": map(format_interval, source_table["low"], source_table["high"]),
        }

    findings, interactions, tukey_table, margins = (
        result.findings,
        result.interactions,
        result.tukey,
        result.margins,
    )
    effects, fits = findings[findings["kind"] == "effect"], result.fits[result.fits["chosen"]]
    categories = result.categories[result.categories["rows"] >= privacy.MIN_CATEGORY_ROWS]
    tested_ranking = result.ranking[result.ranking["p_next"].notna() | result.ranking["selected"]]
    units = labels.value_units
    finding_labels = [
        labels.get_label(name)
        if pd.isna(partner)
        else f"{labels.get_label(name)} with {labels.get_label(partner)}"
        for name, partner in zip(findings["feature"], findings["partner"], strict=True)
    ]
    return [
        *build_table(
            "Each finding's one-sided test against the observed outcome. q allows for the number of tests.",
            {"Finding": finding_labels, **format_test_columns(findings)},
            2,
        ),
        *build_table(
            f"The pattern in each contribution, in {units}. This table and those below describe the model: "
            "they find patterns even in a model of pure noise.",
            {
                "Feature": map(labels.get_label, effects["feature"]),
                "Pattern": effects["pattern"],
                **format_estimate_columns(effects, "size", "Size"),
                "Missing": map(privacy.format_count, effects["missing"].fillna(0)),
                **format_p_value_columns(effects),
            },
            2,
        ),
        *build_table(
            "The ranking, and the test of each feature against the next.",
            {
                "Feature": map(labels.get_label, tested_ranking["feature"]),
                "Type": tested_ranking["type"],
                "Rank": map(str, tested_ranking["rank"]),
                "Mean size": map(format_number, tested_ranking["mean_abs"]),
                "p": map(format_p_value, tested_ranking["p_next"]),
            },
            2,
        ),
        *build_table(
            "Whether each contribution depends on its partner. A very small dependence counts as none.",
            {
                "Feature": map(labels.get_label, interactions["feature"]),
                "Partner": map(labels.get_label, interactions["partner"]),
                "Found in|the model": interactions["in_model"].map({True: "yes", False: "no"}),
                **format_p_value_columns(interactions),
            },
            2,
        ),
        *build_table(
            "The fitted curves, with a sigmoid's midpoint, which may lie outside the data.",
            {
                **format_key_columns(fits),
                "Curve": fits["family"],
                "Midpoint": map(format_number, fits["x0"]),
                "R²": map(format_score, fits["r2"]),
                **format_p_value_columns(fits),
            },
            2,
        ),
        *build_table(
            f"The mean gap between two strata's curves, in {units}. Fitted values are no observations, "
            "so p is too small.",
            {
                "Feature": map(labels.get_label, margins["feature"]),
                "Strata": margins["partner"].map(labels.get_label).astype("string")
                + ": "
                + margins["second"]
                + " − "
                + margins["first"],
                "Gap": map(format_number, margins["difference"]),
                **format_p_value_columns(margins),
            },
            2,
        ),
        *build_table(
            f"The mean contribution in each category, in {units}, tested against zero.",
            {
                **format_key_columns(categories),
                "Category": categories["category"],
                "People": map(privacy.format_count, categories["rows"]),
                **format_estimate_columns(categories, "mean", "Mean"),
                **format_p_value_columns(categories),
            },
            3,
        ),
        *build_table(
            "Whether a feature's categories differ.",
            {
                **format_key_columns(result.comparisons),
                "Test": result.comparisons["test"],
                **format_p_value_columns(result.comparisons),
            },
            2,
        ),
        *build_table(
            f"Tukey's comparisons of categories, in {units}.",
            {
                **format_key_columns(tukey_table),
                "Comparison": tukey_table["second"] + " − " + tukey_table["first"],
                **format_estimate_columns(tukey_table, "difference", "Difference"),
                **format_p_value_columns(tukey_table),
            },
            3,
        ),
    ]
