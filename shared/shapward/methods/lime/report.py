"""The report of `lime`."""

import numpy as np
import pandas as pd

from shapward.methods.lime.result import LimeResult
from shapward.methods.shapley.report import build_summary_blocks
from shapward.reports import privacy
from shapward.reports.document import Block, Document, Section, Text
from shapward.reports.formatting import ReportLabels, format_score
from shapward.reports.options import ReportOptions
from shapward.reports.sections import common, contributions
from shapward.reports.sections.contributions import Contributions
from shapward.reports.sections.waterfall import build_waterfall_section, find_row_index

_EXPLANATION_TEXT = Text(
    "Around each person, a straight-line formula was fitted to the model's predictions. A feature's "
    "contribution is its slope in that formula times the person's distance from the average."
)


def build_document(result: LimeResult, options: ReportOptions) -> Document:
    labels, row_count = ReportLabels.from_options(options, result.value_units), len(result.values)
    feature_contributions = Contributions.from_values(
        result.values, result.features, {name: [name] for name in result.features}, labels
    )
    finding_blocks: list[Block] = [common.INSUFFICIENT_ROWS_TEXT]
    detail_blocks: list[Block] = []
    fit_note = "The straight-line formulas only approximate the model."
    if row_count >= privacy.MIN_CATEGORY_ROWS:
        fit_note += (
            f" For the typical person, they capture {np.median(result.r2):.0%} of its variation nearby."
        )
        finding_blocks = build_summary_blocks(
            feature_contributions, contributions.build_ranking_figure(result.ranking, labels)
        )
        ranking_tables = contributions.build_ranking_tables(
            result.ranking, result.options.by, "feature", labels
        )
        detail_blocks = [
            _EXPLANATION_TEXT,
            feature_contributions.build_beeswarm_figure("beeswarm"),
            *feature_contributions.build_dependence_figures(),
            *ranking_tables,
        ]
    kernel_width = result.options.kernel_width or 0.75 * result.features.shape[1] ** 0.5
    method_description = (
        f"The model's {result.options.output} was approximated around each of {row_count:,} rows by a "
        "weighted linear model (LIME; Ribeiro et al., 2016), with a kernel width of "
        f"{format_score(kernel_width)} standard deviations (seed {result.options.seed}). The "
        f"root-mean-square standard error of the contributions was {result.precision:.1%} of their size."
    )
    return Document(
        "What moves the model's predictions",
        f"Local linear models (LIME) of {result.features.shape[1]:,} features in {row_count:,} rows",
        [
            common.build_summary_section(
                [common.NOT_ASSESSED_TEXT],
                finding_blocks,
                [*result.notes, fit_note, common.MODEL_ONLY_WARNING],
            ),
            Section("Contributions", detail_blocks),
            build_waterfall_section(options.row, feature_contributions, _get_intercept(result, options)),
            common.build_row_count_section([("Explained", row_count)]),
            common.build_methods_section(method_description, options=options),
        ],
    )


def _get_intercept(result: LimeResult, options: ReportOptions) -> float | pd.Series:
    """Return the intercept of the local model of `options.row`, or 0 if no row is requested."""
    if options.row is None:
        return 0.0
    fit_statistics = result.fits.iloc[find_row_index(result.fits.index, options.row)]
    return (
        fit_statistics["intercept"]
        if fit_statistics.index.nlevels == 1
        else fit_statistics.xs("intercept", level=1)
    )
