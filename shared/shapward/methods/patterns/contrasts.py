"""Contrasts that summarize a feature's analysis as the mean difference between two groups of rows."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray
from shapward.methods.patterns.curve_fitting import Curve
from shapward.methods.patterns.feature_analysis import AnalysisRecord, FeatureAnalysis, get_strata
from shapward.methods.patterns.interaction_partners import MIN_RELATIVE_EFFECT_SIZE, compute_interaction_test
from shapward.methods.patterns.text_generation import SentenceBuilder
from shapward.statistics.features import MIN_CATEGORY_ROWS, MISSING_LABEL, Feature
from shapward.statistics.hypothesis_tests import compare_samples, estimate_mean_difference

_MIN_VERTEX_SIDE_FRACTION = 0.1
"""A parabola is reported as U-shaped only if this fraction of the rows lies on each side of its vertex."""


class Contrast(NamedTuple):
    subject: str
    baseline: str
    subject_mask: BoolArray
    baseline_mask: BoolArray
    shape: str
    threshold: float = np.nan
    comparison_count: int = 1
    """The number of candidate comparisons, used for the Bonferroni correction of the interval."""


def describe_effect(
    analysis: FeatureAnalysis, sentence_builder: SentenceBuilder, outcome: FloatArray | None
) -> AnalysisRecord:
    """Return the record of the feature's main contrast, with both groups' mean `outcome` if available."""
    feature, contribution = analysis.feature, analysis.contribution
    record: AnalysisRecord = {"type": analysis.feature_type, "pattern": "none", "p": analysis.p_value}
    record |= {"rows": int(feature.observed_mask.sum()), "missing": int((~feature.observed_mask).sum())}
    main_contrast = (
        None
        if analysis.feature_type == "continuous"
        else _build_category_contrast(feature, contribution, sentence_builder)
    )
    if analysis.curve:
        main_contrast = _build_curve_contrast(feature, analysis.curve, sentence_builder)
    missing_contrast = Contrast(
        f"a missing {sentence_builder.get_feature_label(feature)}",
        "a recorded one",
        ~feature.observed_mask,
        feature.observed_mask,
        "missing",
    )
    main_record, missing_record = (
        _estimate_contrast(main_contrast, contribution, outcome),
        _estimate_contrast(missing_contrast, contribution, outcome),
    )
    if main_record and missing_record:
        main_record["missing_size"] = missing_record["size"]
    if main_record:
        return record | main_record | {"pattern": analysis.curve.family if analysis.curve else "categories"}
    if missing_record:
        p_value = (
            analysis.p_value
            if analysis.feature_type != "continuous"
            else _compute_missingness_p_value(feature, contribution)
        )
        return record | missing_record | {"pattern": "missing", "p": p_value}
    return record


def describe_interaction(
    analysis: FeatureAnalysis, partner: Feature, contribution: FloatArray, sentence_builder: SentenceBuilder
) -> AnalysisRecord:
    """Test whether `contribution` depends on `partner`, and return a record of the strongest contrast.

    `contribution` has shape (n_rows,) and contains the feature's Shapley values or the pair's interactions.
    """
    feature, cont_bound = analysis.feature, analysis.options.cont_bound
    strata = get_strata(partner, cont_bound)
    if analysis.feature_type == "continuous":
        regions = _split_into_tertiles(feature, sentence_builder)
    else:
        regions = {
            sentence_builder.format_category(feature, name): row_mask
            for name, row_mask in feature.get_category_masks().items()
        }
    interaction_test = compute_interaction_test(feature, contribution, regions, strata)
    is_continuous = partner.infer_type(cont_bound) == "continuous"
    record: AnalysisRecord = {
        "case": 1 + is_continuous + 2 * (analysis.feature_type == "continuous"),
        "rows": len(contribution),
        "p": interaction_test.p_value,
        "material": abs(interaction_test.estimate.size)
        >= MIN_RELATIVE_EFFECT_SIZE * analysis.contribution.std(),
    }
    if interaction_test.stratum is None:
        return record
    other_strata = [
        name
        for name, row_mask in strata.items()
        if name != interaction_test.stratum and row_mask.sum() >= MIN_CATEGORY_ROWS
    ]
    subject = sentence_builder.format_category(partner, interaction_test.stratum)
    if is_continuous and interaction_test.stratum != MISSING_LABEL:
        record["threshold"] = partner.values[partner.observed_mask].mean()
        subject = (
            f"{sentence_builder.get_feature_label(partner)} {interaction_test.stratum} "
            f"({sentence_builder.format_feature_value(partner, record['threshold'])})"
        )
    baseline = (
        sentence_builder.format_category(partner, other_strata[0])
        if len(other_strata) == 1 and not is_continuous
        else "the others"
    )
    return (
        record
        | interaction_test.estimate._asdict()
        | {"region": interaction_test.region, "subject": subject, "baseline": baseline}
    )


def _estimate_contrast(
    contrast: Contrast | None, contribution: FloatArray, outcome: FloatArray | None
) -> AnalysisRecord | None:
    """Return the record of `contrast`, or None if a group is too small or the interval contains zero."""
    if contrast is None or min(contrast.subject_mask.sum(), contrast.baseline_mask.sum()) < MIN_CATEGORY_ROWS:
        return None
    group_masks = contrast.subject_mask, contrast.baseline_mask
    estimate = estimate_mean_difference(
        contribution[group_masks[0]], contribution[group_masks[1]], 0.05 / contrast.comparison_count
    )
    if estimate.low <= 0 <= estimate.high or abs(estimate.size) < 1e-6 * np.abs(contribution).max():
        return None
    record: AnalysisRecord = {
        field_name: getattr(contrast, field_name)
        for field_name in ("subject", "baseline", "shape", "threshold")
    }
    if outcome is not None:
        group_outcomes = [outcome[row_mask & ~np.isnan(outcome)] for row_mask in group_masks]
        if min(map(len, group_outcomes)) >= MIN_CATEGORY_ROWS:
            record["observed_subject"], record["observed_baseline"] = (
                group_outcome.mean() for group_outcome in group_outcomes
            )
    return record | estimate._asdict()


def _compute_missingness_p_value(feature: Feature, contribution: FloatArray) -> float:
    return compare_samples([contribution[feature.observed_mask], contribution[~feature.observed_mask]])[1]


def _build_category_contrast(
    feature: Feature, contribution: FloatArray, sentence_builder: SentenceBuilder
) -> Contrast | None:
    """Contrast the two non-missing categories with the largest standardized difference in `contribution`.

    The category that sorts first is the baseline. Return None if fewer than two have enough rows.
    """
    category_masks = {
        category: row_mask
        for category, row_mask in feature.get_category_masks().items()
        if category != MISSING_LABEL and row_mask.sum() >= MIN_CATEGORY_ROWS
    }
    if len(category_masks) < 2:
        return None
    means, row_counts = (
        {category: contribution[row_mask].mean() for category, row_mask in category_masks.items()},
        {category: row_mask.sum() for category, row_mask in category_masks.items()},
    )
    baseline_category, subject_category = max(
        combinations(category_masks, 2),
        key=lambda pair: (
            (means[pair[0]] - means[pair[1]]) ** 2 / (1 / row_counts[pair[0]] + 1 / row_counts[pair[1]])
        ),
    )
    labels = (
        sentence_builder.format_category(feature, subject_category),
        sentence_builder.format_category(feature, baseline_category),
    )
    return Contrast(
        *labels,
        category_masks[subject_category],
        category_masks[baseline_category],
        "categories",
        comparison_count=math.comb(len(category_masks), 2),
    )


def _build_curve_contrast(feature: Feature, curve: Curve, sentence_builder: SentenceBuilder) -> Contrast:
    """Return the contrast for the shape of `curve`.

    A sigmoid is split at its midpoint, and a parabola at the median distance from its vertex. For a line,
    or if one side has too few rows, the top quartile is compared with the bottom quartile.
    """
    z_scores, feature_label = feature.z_scores, sentence_builder.get_feature_label(feature)
    observed_values = feature.values[feature.observed_mask]
    if curve.family != "linear":
        is_sigmoid = curve.family == "sigmoid"
        centre_z = (
            curve.coefficients[3] if is_sigmoid else -curve.coefficients[1] / (2 * curve.coefficients[0])
        )
        threshold = observed_values.mean() + centre_z * observed_values.std()
        threshold_text = f"about {sentence_builder.format_feature_value(feature, threshold)}"
        min_side_row_count = min((z_scores > centre_z).sum(), (z_scores <= centre_z).sum())
        if is_sigmoid and min_side_row_count >= MIN_CATEGORY_ROWS:
            return Contrast(
                f"{feature_label} above {threshold_text}",
                "values below that",
                z_scores > centre_z,
                z_scores <= centre_z,
                "step",
                threshold,
            )
        if not is_sigmoid and min_side_row_count >= _MIN_VERTEX_SIDE_FRACTION * len(observed_values):
            distance = np.abs(z_scores - centre_z)
            median_distance = np.nanmedian(distance)
            subject_text = (
                f"{feature_label} more than "
                f"{sentence_builder.format_feature_value(feature, median_distance * observed_values.std())} "
                f"away from {threshold_text}"
            )
            return Contrast(
                subject_text,
                "values nearer to that",
                distance > median_distance,
                distance <= median_distance,
                "turn",
                threshold,
            )
    lower_quartile = min(
        float(np.quantile(observed_values, 0.25, method="lower")), feature.distinct_values[-2]
    )
    upper_quartile = max(
        float(np.quantile(observed_values, 0.75, method="higher")),
        feature.distinct_values[feature.distinct_values > lower_quartile][0],
    )
    return Contrast(
        f"{feature_label} of {sentence_builder.format_feature_value(feature, upper_quartile)} or more",
        f"values of {sentence_builder.format_feature_value(feature, lower_quartile)} or less",
        feature.values >= upper_quartile,
        feature.values <= lower_quartile,
        "line" if curve.family == "linear" else "curve",
    )


def _split_into_tertiles(feature: Feature, sentence_builder: SentenceBuilder) -> dict[str, BoolArray]:
    feature_values, feature_label = feature.values, sentence_builder.get_feature_label(feature)
    lower_tertile, upper_tertile = np.quantile(
        feature_values[feature.observed_mask], [1 / 3, 2 / 3], method="lower"
    )
    lower_text, upper_text = (
        sentence_builder.format_feature_value(feature, lower_tertile),
        sentence_builder.format_feature_value(feature, upper_tertile),
    )
    return {
        f"{feature_label} up to {lower_text}": feature_values <= lower_tertile,
        f"{feature_label} between {lower_text} and {upper_text}": (feature_values > lower_tertile)
        & (feature_values <= upper_tertile),
        f"{feature_label} above {upper_text}": feature_values > upper_tertile,
    } | {
        sentence_builder.format_category(feature, MISSING_LABEL): row_mask
        for row_mask in feature.get_missing_category_mask().values()
    }
