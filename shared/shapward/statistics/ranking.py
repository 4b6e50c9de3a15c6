"""Players ranked by mean |value|, with 95% intervals for the means and for the ranks."""

import numpy as np
import pandas as pd
from scipy.sparse import csc_array
from scipy.special import ndtri, stdtrit

from shapward.array_types import FloatArray, IntArray
from shapward.errors import OptionError, TableError, format_names
from shapward.statistics.features import MIN_CATEGORY_ROWS, MISSING_LABEL

ALPHA = 0.05
RESAMPLE_COUNT = 1_000
MAX_BUCKETS = 1_000
"""With more rows, the rows are randomly assigned to this many buckets, and the buckets are resampled."""
MAX_SUBGROUPS = 200
ALL_ROWS_LABEL = "(all)"


def rank_players(
    values: pd.DataFrame, errors: pd.DataFrame | None, *, by: pd.Series | None = None, seed: int = 0
) -> pd.DataFrame:
    """Rank the players over all rows, and within each category of `by`.

    Parameters
    ----------
    values, errors
        Contributions of shape (n_rows, n_players), and their Monte Carlo standard errors or None.
    by
        Shape (n_rows,), aligned by position. Missing values form a separate category.

    Returns
    -------
    The columns `subgroup` (first `(all)`), `player`, `rows`, `mean_abs`, `lower`, `upper`, `rank`,
    `rank_lower` and `rank_upper`, by rank within each subgroup. The intervals are for the population that
    the rows were sampled from, given the model. With fewer than five rows, `lower` and `upper` are NaN and
    the rank interval includes all ranks.
    """
    subgroups: dict[str, slice | IntArray] = {ALL_ROWS_LABEL: slice(None)}
    if by is not None:
        if len(by) != len(values):
            raise OptionError(f"by must have the same length as values ({len(values)}), got {len(by)}.")
        subgroups |= split_rows_by_category(by)
    magnitudes = np.abs(values.to_numpy(np.float64))
    monte_carlo_errors = (
        np.broadcast_to(0.0, magnitudes.shape) if errors is None else errors.to_numpy(np.float64)
    )
    rankings = []
    for subgroup, row_indices in subgroups.items():
        # Rows may share their draws, so their errors are treated as fully correlated. That also covers the
        # upward bias of |value| where the true value is near zero.
        columns = _compute_ranking_columns(
            magnitudes[row_indices], monte_carlo_errors[row_indices].mean(axis=0), np.random.default_rng(seed)
        )
        ranking = pd.DataFrame({"subgroup": subgroup, "player": values.columns, **columns})
        rankings.append(ranking.sort_values("rank", kind="stable"))
    return pd.concat(rankings, ignore_index=True)


def get_subgroup_column(data: pd.DataFrame, by: str | None) -> pd.Series | None:
    """Return column `by` of `data`, validated so that an invalid `by` fails before the computation."""
    if by is None:
        return None
    if by not in data:
        raise TableError(f"by={by!r} is not among the data's columns: {format_names(data)}.")
    split_rows_by_category(data[by])
    return data[by]


def split_rows_by_category(by: pd.Series) -> dict[str, IntArray]:
    """Return the row indices of each category of `by`."""
    codes, categories = pd.factorize(pd.Series(by), sort=True)
    if len(categories) > MAX_SUBGROUPS:
        raise OptionError(
            f"by has {len(categories):,} categories; the maximum is {MAX_SUBGROUPS}. "
            "Use a categorical column such as sex or site, or bin this column."
        )
    # Integer codes with missing values are read as floats, but are labelled "1" and "2", without ".0".
    names = [
        str(category).removesuffix(".0") if isinstance(category, float) else str(category)
        for category in categories
    ]
    row_labels = np.array([*names, MISSING_LABEL])[codes]
    indices_by_name = {name: np.flatnonzero(row_labels == name) for name in (*names, MISSING_LABEL)}
    return {
        f"{name} level" if name == ALL_ROWS_LABEL else name: row_indices
        for name, row_indices in indices_by_name.items()
        if len(row_indices)
    }


def _compute_ranking_columns(
    magnitudes: FloatArray, monte_carlo_errors: FloatArray, rng: np.random.Generator
) -> dict[str, object]:
    row_count, player_count = magnitudes.shape
    mean_abs = magnitudes.mean(axis=0)
    lower_bounds = upper_bounds = np.full(player_count, np.nan)
    larger_counts: IntArray = np.zeros(player_count, np.int64)
    smaller_counts = larger_counts
    if row_count >= MIN_CATEGORY_ROWS:
        bucket_deviations = _sum_buckets(magnitudes, mean_abs, rng) / row_count
        lower_margins, upper_margins = _compute_bootstrap_margins(bucket_deviations, rng)
        # A nearly constant player has zero-variance resamples, so clip the margins to the observed range.
        lower_margins, upper_margins = (
            np.fmin(lower_margins, mean_abs - magnitudes.min(axis=0)),
            np.fmin(upper_margins, magnitudes.max(axis=0) - mean_abs),
        )
        monte_carlo_margins = ndtri(1 - ALPHA / 2) * monte_carlo_errors
        lower_bounds, upper_bounds = (
            (mean_abs - np.hypot(lower_margins, monte_carlo_margins)).clip(0),
            mean_abs + np.hypot(upper_margins, monte_carlo_margins),
        )
        larger_counts, smaller_counts = _count_significant_differences(
            mean_abs, bucket_deviations, monte_carlo_errors
        )
    return {
        "rows": row_count,
        "mean_abs": mean_abs,
        "lower": lower_bounds,
        "upper": upper_bounds,
        "rank": 1 + np.searchsorted(np.sort(-mean_abs), -mean_abs),
        "rank_lower": 1 + larger_counts,
        "rank_upper": player_count - smaller_counts,
    }


def _sum_buckets(magnitudes: FloatArray, mean_abs: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return the sums of `magnitudes - mean_abs` in random buckets of rows, shape (n_buckets, n_players)."""
    row_count = len(magnitudes)
    if row_count <= MAX_BUCKETS:
        return magnitudes - mean_abs
    bucket_indices = rng.permutation(row_count) % MAX_BUCKETS
    assignment_matrix = csc_array((np.ones(row_count), bucket_indices, np.arange(row_count + 1)))
    return assignment_matrix @ magnitudes - np.outer(np.bincount(bucket_indices), mean_abs)


def _compute_bootstrap_margins(
    bucket_deviations: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return each mean's lower and upper margin. The bootstrap is studentized, as |values| are skewed."""
    bucket_count = len(bucket_deviations)
    resampled_indices = (
        rng.integers(bucket_count, size=(RESAMPLE_COUNT, bucket_count))
        + bucket_count * np.arange(RESAMPLE_COUNT)[:, None]
    )
    resample_counts = (
        np.bincount(resampled_indices.ravel(), minlength=RESAMPLE_COUNT * bucket_count)
        .reshape(RESAMPLE_COUNT, bucket_count)
        .T.astype(np.float64)
    )
    mean_shifts = bucket_deviations.T @ resample_counts
    variance = (bucket_deviations.T**2 @ resample_counts - mean_shifts**2 / bucket_count).clip(
        np.finfo(np.float64).tiny
    )
    pivots = np.sort(mean_shifts * np.sqrt((bucket_deviations**2).sum(axis=0))[:, None] / np.sqrt(variance))
    tail_count = round(RESAMPLE_COUNT * ALPHA / 2)
    return pivots[:, -tail_count].clip(0), (-pivots[:, tail_count - 1]).clip(0)


def _count_significant_differences(
    mean_abs: FloatArray, bucket_deviations: FloatArray, monte_carlo_errors: FloatArray
) -> tuple[IntArray, IntArray]:
    """Count each player's significantly larger and smaller players, by paired t-tests with Holm correction.

    Percentiles of resampled ranks would be narrower, but miss the true rank when players are nearly tied.
    """
    bucket_count, player_count = bucket_deviations.shape
    covariance = bucket_deviations.T @ bucket_deviations * (bucket_count / (bucket_count - 1)) + np.diag(
        monte_carlo_errors**2
    )
    variances = covariance.diagonal()
    mean_differences = mean_abs - mean_abs[:, None]
    t_statistics = mean_differences / np.sqrt(
        (variances + variances[:, None] - 2 * covariance).clip(np.finfo(np.float64).tiny)
    )
    sorted_statistics = np.take_along_axis(t_statistics, np.argsort(-np.abs(t_statistics))[:, :-1], axis=1)
    critical_values = stdtrit(bucket_count - 1, 1 - ALPHA / 2 / np.arange(player_count - 1, 0, -1))
    significant_mask = np.logical_and.accumulate(np.abs(sorted_statistics) > critical_values, axis=1)
    return (significant_mask & (sorted_statistics > 0)).sum(axis=1), (
        significant_mask & (sorted_statistics < 0)
    ).sum(axis=1)
