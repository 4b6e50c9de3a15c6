"""Disclosure control for reports: subsampled scatter points, and aggregates of at least five subjects."""

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.statistics.features import MIN_CATEGORY_ROWS, Feature

MAX_SCATTER_POINTS = 1500
MAX_CATEGORIES = 10
"""A numeric feature with at most this many distinct values is treated as categorical."""

PRIVACY_STATEMENT = (
    "This report holds no row ids and no table of individuals. Dots are stored as pictures, and categories "
    "of fewer than five people are left out of its figures and tables."
)


def format_count(subject_count: int) -> str:
    return "fewer than 5" if 0 < subject_count < MIN_CATEGORY_ROWS else f"{subject_count:,}"


def is_categorical(feature: Feature) -> bool:
    return feature.infer_type(MAX_CATEGORIES) != "continuous"


def compute_disclosure_mask(feature: Feature) -> BoolArray:
    """Return a mask of the rows whose category is large enough to disclose. Missing counts as a category."""
    if not is_categorical(feature):
        return feature.observed_mask | ((~feature.observed_mask).sum() >= MIN_CATEGORY_ROWS)
    _, category_indices, category_counts = np.unique(feature.values, return_inverse=True, return_counts=True)
    return category_counts[category_indices] >= MIN_CATEGORY_ROWS


def sample_rows(row_mask: BoolArray) -> IntArray:
    """Return at most `MAX_SCATTER_POINTS` indices from `row_mask`, shuffled to avoid overplotting bias."""
    return np.random.default_rng(0).permutation(np.flatnonzero(row_mask))[:MAX_SCATTER_POINTS]


def assign_bins(feature: Feature, max_bins: int) -> IntArray:
    """Return each row's bin index: one bin per category, or at most `max_bins` quantile bins.

    The index is -1 if the value is missing, or if its bin or category is below the minimum row count.
    """
    known_values = feature.values[feature.observed_mask]
    if len(feature.distinct_values) <= max_bins or not feature.is_ordered:
        bin_edges = feature.distinct_values[:-1]
    else:
        bin_edges = np.unique(np.quantile(known_values, np.arange(1, max_bins) / max_bins, method="lower"))
    bin_indices = np.searchsorted(bin_edges, feature.values)
    visible_mask = feature.observed_mask & compute_disclosure_mask(feature)
    visible_mask &= np.bincount(bin_indices, visible_mask)[bin_indices] >= MIN_CATEGORY_ROWS
    return np.where(visible_mask, np.searchsorted(np.unique(bin_indices[visible_mask]), bin_indices), -1)


def compute_bin_means(bin_indices: IntArray, values: FloatArray, min_bin_count: int = 0) -> FloatArray:
    """Return the mean of `values` in each bin, with NaN for a bin below the minimum row count."""
    row_counts = np.bincount(bin_indices + 1, minlength=min_bin_count + 1)[1:]
    return np.bincount(bin_indices + 1, values, min_bin_count + 1)[1:] / np.where(
        row_counts < MIN_CATEGORY_ROWS, np.nan, row_counts
    )
