"""Residualization of features on confounders, and detection of the artifacts that it can introduce."""

from collections.abc import Iterator

import numpy as np
from scipy import special
from scipy.stats import rankdata

from shapward.array_types import FloatArray, IntArray
from shapward.methods.train.cohort import Cohort
from shapward.models.training_metadata import ConfounderStep, build_confounder_terms
from shapward.statistics.linear_algebra import normalize_vector, orthonormalize_columns
from shapward.statistics.regression import compute_linear_p_value
from shapward.statistics.regression_families import REGRESSION_FAMILIES

_MAX_MODE_FRACTION = 0.2
"""The residuals of rows with one value differ only by their confounders, so frequent ties reveal those."""
_MAX_RESIDUAL_RANK_CORRELATION = 0.3
_MAX_SCREENING_ROWS = 1000


def fit_confounders(cohort: Cohort, rows: IntArray) -> ConfounderStep | None:
    """Regress each feature on the confounders by least squares on `rows`. Return None without confounders."""
    if not cohort.confounders:
        return None
    terms, term_means = _compute_centred_terms(cohort, rows)
    term_scales = np.where(terms.any(axis=0), terms.std(axis=0), 1)
    design_matrix = np.column_stack([np.ones(len(rows)), terms / term_scales])
    pseudoinverse, slopes = (
        np.linalg.pinv(design_matrix, 1e-9),
        np.zeros((design_matrix.shape[1], len(cohort.features))),
    )
    for j, feature_values in _iterate_adjustable_features(cohort, rows):
        if (known_mask := ~np.isnan(feature_values)).all():
            slopes[:, j] = pseudoinverse @ feature_values
        else:
            centred_design = design_matrix[known_mask] - design_matrix[known_mask].mean(axis=0)
            slopes[:, j] = np.linalg.lstsq(
                centred_design, feature_values[known_mask] - feature_values[known_mask].mean(), 1e-9
            )[0]
        sample = np.flatnonzero(known_mask)[:: known_mask.sum() // _MAX_SCREENING_ROWS + 1]
        if _is_order_dominated(feature_values[sample], design_matrix[sample, 1:] @ slopes[1:, j]):
            slopes[:, j] = 0
    return ConfounderStep(
        columns=cohort.confounders,
        levels={name: cohort.categories[name] for name in cohort.confounders if name in cohort.categories},
        centre=term_means.tolist(),
        slopes=(slopes[1:] / term_scales[:, None]).tolist(),
    )


def compute_adjusted_features(
    cohort: Cohort, confounder_step: ConfounderStep | None, rows: IntArray
) -> FloatArray:
    """Return the adjusted features of `rows` as XGBoost input: float32, shape (n_rows, n_features)."""
    adjusted_features = np.empty((len(rows), len(cohort.features)), np.float32)
    confounders = cohort.table[cohort.confounders]
    for block in cohort.split_into_blocks(np.arange(len(rows))):
        feature_values = cohort.get_encoded_rows(rows[block])
        adjusted_features[block] = (
            confounder_step.adjust_features(feature_values, confounders.iloc[rows[block]])
            if confounder_step
            else feature_values
        )
    return adjusted_features


def list_unadjusted_features(cohort: Cohort) -> list[str]:
    confounder_step = fit_confounders(cohort, cohort.fitting_rows)
    adjusted_indices = set(np.nonzero(np.array(confounder_step.slopes))[1]) if confounder_step else set()
    unadjusted_columns = (
        (j, feature_values[cohort.fitting_rows])
        for j, feature_values in enumerate(cohort.feature_columns)
        if j not in adjusted_indices
    )
    return [
        cohort.features[j]
        for j, feature_values in unadjusted_columns
        if np.fmax.reduce(feature_values) > np.fmin.reduce(feature_values)
    ]


def list_contaminated_features(cohort: Cohort) -> list[str]:
    """Return the features of `cohort` that depend on the confounders only as a result of the adjustment.

    The estimation error of the slopes adds a confounder component to an independent feature. The feature is
    reported if the confounders predict the outcome, or if that component determines the ranks of tied values.
    """
    rows = cohort.fitting_rows
    if (confounder_step := fit_confounders(cohort, rows)) is None:
        return []
    centred_terms, slopes = _compute_centred_terms(cohort, rows)[0], np.array(confounder_step.slopes)
    terms = np.column_stack([normalize_vector(term) for term in centred_terms.T])
    basis, contaminated_features = orthonormalize_columns(terms), []
    is_outcome_associated = (
        REGRESSION_FAMILIES[cohort.outcome_type].compute_p_value(cohort.y[rows], basis) < 0.05
    )
    for j, feature_values in _iterate_adjustable_features(cohort, rows):
        known_mask = ~np.isnan(feature_values)
        if slopes[:, j].any() and (
            compute_linear_p_value(
                feature_values[known_mask],
                basis if known_mask.all() else orthonormalize_columns(terms[known_mask]),
            )
            >= 0.05
        ):
            adjustment = -centred_terms[known_mask] @ slopes[:, j]
            z_score = (
                normalize_vector(rankdata(feature_values[known_mask] + adjustment))
                @ normalize_vector(adjustment)
                * known_mask.sum() ** 0.5
            )
            if is_outcome_associated or special.ndtr(-abs(z_score)) < 1e-4:
                contaminated_features.append(cohort.features[j])
    return contaminated_features


def _compute_centred_terms(cohort: Cohort, rows: IntArray) -> tuple[FloatArray, FloatArray]:
    terms = build_confounder_terms(
        cohort.table[cohort.confounders].iloc[rows], cohort.confounders, cohort.categories
    )
    term_means = np.nansum(terms, axis=0) / np.maximum((~np.isnan(terms)).sum(axis=0), 1)
    nonconstant_mask = np.fmax.reduce(terms) > np.fmin.reduce(terms)
    return np.nan_to_num(terms - term_means) * nonconstant_mask, term_means


def _is_order_dominated(feature_values: FloatArray, fitted_values: FloatArray) -> bool:
    """Return whether the ranks of the residuals follow `fitted_values` more than those of the feature do.

    This occurs if a few large values determine the slopes, which then exceed the spread of the other values.
    """
    direction = normalize_vector(fitted_values)

    def compute_rank_correlation(values: FloatArray) -> float:
        return abs(float(normalize_vector(rankdata(values)) @ direction))

    residual_correlation = compute_rank_correlation(feature_values - fitted_values)
    return (
        residual_correlation > _MAX_RESIDUAL_RANK_CORRELATION
        and residual_correlation > compute_rank_correlation(feature_values)
    )


def _iterate_adjustable_features(cohort: Cohort, rows: IntArray) -> Iterator[tuple[int, FloatArray]]:
    """Yield (feature index, values in `rows`) for each numeric feature without a frequent value.

    The residuals of a categorical, discrete or mostly zero feature would reveal the confounders.
    """
    for j, name in enumerate(cohort.features):
        if name in cohort.categories:
            continue
        feature_values = cohort.feature_columns[j][rows]
        value_counts = np.unique(feature_values[~np.isnan(feature_values)], return_counts=True)[1]
        if len(value_counts) and value_counts.max() < _MAX_MODE_FRACTION * value_counts.sum():
            yield j, feature_values
