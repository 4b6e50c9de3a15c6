"""The CLE-SH tests on contributions: rank-based if Shapiro-Wilk rejects normality, otherwise parametric."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from shapward.array_types import FloatArray
from shapward.statistics.linear_algebra import has_variation

_MAX_SHAPIRO_SAMPLE_SIZE = 5000


class ConfidenceInterval(NamedTuple):
    size: float
    low: float
    high: float

    @classmethod
    def from_standard_error(
        cls, estimate: float, standard_error: float, df: float, alpha: float = 0.05
    ) -> "ConfidenceInterval":
        half_width = (
            standard_error * special.stdtrit(df, 1 - alpha / 2) if standard_error > 0 else standard_error
        )
        return cls(float(estimate), float(estimate - half_width), float(estimate + half_width))


def is_normal(sample: FloatArray) -> bool:
    if len(sample) < 3 or not has_variation(sample):
        return False
    if len(sample) > _MAX_SHAPIRO_SAMPLE_SIZE:
        quantile_positions = (
            (np.arange(_MAX_SHAPIRO_SAMPLE_SIZE) + 0.5) / _MAX_SHAPIRO_SAMPLE_SIZE * (len(sample) - 1)
        )
        sample = np.interp(quantile_positions, np.arange(len(sample)), np.sort(sample))
    return bool(stats.shapiro(sample / np.ptp(sample)).pvalue > 0.05)


def estimate_mean(sample: FloatArray) -> ConfidenceInterval:
    standard_error = sample.std(ddof=1) / np.sqrt(len(sample)) if len(sample) > 1 else np.nan
    return ConfidenceInterval.from_standard_error(sample.mean(), standard_error, len(sample) - 1)


def estimate_mean_difference(
    first_sample: FloatArray, second_sample: FloatArray, alpha: float = 0.05
) -> ConfidenceInterval:
    """Return the mean of `first_sample` minus that of `second_sample`, with Welch's interval.

    Constant samples are common among tree contributions, and `scipy.stats.ttest_ind` warns on them.
    """
    sample_sizes = np.array([len(first_sample), len(second_sample)])
    mean_variances = np.array([first_sample.var(ddof=1), second_sample.var(ddof=1)]) / sample_sizes
    df = (
        1 / np.sum((mean_variances / mean_variances.sum()) ** 2 / (sample_sizes - 1))
        if mean_variances.any()
        else 1
    )
    return ConfidenceInterval.from_standard_error(
        first_sample.mean() - second_sample.mean(), np.sqrt(mean_variances.sum()), df, alpha
    )


def compare_with_zero(sample: FloatArray) -> tuple[str, float]:
    if is_normal(sample):
        return "t", float(stats.ttest_1samp(sample, 0).pvalue)
    if not sample.any():
        return "signed-rank", 1.0
    # With ties, SciPy's default method for a small sample is a slow permutation test.
    has_ties = len(np.unique(np.abs(sample))) < len(sample) or not sample.all()
    return "signed-rank", float(stats.wilcoxon(sample, method="asymptotic" if has_ties else "auto").pvalue)


def compare_paired(
    first_sample: FloatArray, second_sample: FloatArray, test_name: str = "auto"
) -> tuple[str, float]:
    """Return the test name and p-value. "auto" follows CLE-SH: paired t if both are normal, else rank-sum."""
    if test_name == "auto":
        test_name = "paired-t" if is_normal(first_sample) and is_normal(second_sample) else "rank-sum"
    if test_name == "rank-sum":
        return test_name, float(
            stats.ranksums(first_sample.astype(float), second_sample.astype(float)).pvalue
        )
    if not has_variation(first_sample - second_sample):
        return test_name, float(len(first_sample) < 2 or not (first_sample - second_sample).any())
    return test_name, float(stats.ttest_rel(first_sample, second_sample).pvalue)


def compare_samples(samples: Sequence[FloatArray]) -> tuple[str, float]:
    are_all_normal = all(is_normal(sample) for sample in samples)
    if len(samples) == 2:
        test_name, test_function = (
            ("t", stats.ttest_ind) if are_all_normal else ("Mann-Whitney", stats.mannwhitneyu)
        )
    else:
        test_name, test_function = (
            ("ANOVA", stats.f_oneway) if are_all_normal else ("Kruskal-Wallis", stats.kruskal)
        )
    return test_name, float(test_function(*samples).pvalue) if has_variation(np.concatenate(samples)) else 1.0


def compute_tukey_hsd(
    samples: Sequence[FloatArray], alpha: float
) -> list[tuple[int, int, ConfidenceInterval, float]]:
    """Return (i, j, simultaneous interval of mean j - mean i, p-value) for all i < j, by Tukey-Kramer."""
    group_count = len(samples)
    df = sum(map(len, samples)) - group_count
    pooled_variance = sum(len(sample) * sample.var() for sample in samples) / df
    critical_value = optimize.brentq(
        lambda q: _compute_studentized_range_tail(q, group_count, df) - alpha, 0, 1e4, xtol=1e-8
    )
    comparisons = []
    for i, j in combinations(range(group_count), 2):
        mean_difference = samples[j].mean() - samples[i].mean()
        standard_error = np.sqrt(pooled_variance / 2 * (1 / len(samples[i]) + 1 / len(samples[j])))
        p_value = (
            _compute_studentized_range_tail(abs(mean_difference) / standard_error, group_count, df)
            if standard_error > 0
            else float(mean_difference == 0)
        )
        comparisons.append(
            (
                i,
                j,
                ConfidenceInterval(
                    mean_difference,
                    mean_difference - critical_value * standard_error,
                    mean_difference + critical_value * standard_error,
                ),
                p_value,
            )
        )
    return comparisons


def _compute_studentized_range_tail(q: float, group_count: int, df: int) -> float:
    """Return the upper tail probability of the studentized range at `q`, by the trapezoidal rule.

    SciPy's adaptive integration would dominate the time of `patterns` (benchmark `statistics-tukey`).
    """
    min_log_scale, max_log_scale = np.log(special.chdtri(df, [1 - 1e-12, 1e-12]) / df) / 2
    log_scale = np.linspace(min_log_scale, max_log_scale, 60)
    log_weights = df * (log_scale - np.exp(2 * log_scale) / 2)
    weights = special.softmax(log_weights)
    maximum_grid = np.linspace(-8, 16, 121)
    maximum_cdf = special.ndtr(maximum_grid)
    exceedance_probability = special.ndtr(maximum_grid - q * np.exp(log_scale)[:, None]) / maximum_cdf
    density = np.exp(-(maximum_grid**2) / 2) * maximum_cdf ** (group_count - 1)
    any_exceedance_probability = -np.expm1(
        (group_count - 1) * np.log1p(-np.minimum(exceedance_probability, 1 - 1e-16))
    )
    return min(float(weights @ any_exceedance_probability @ density / density.sum()), 1.0)
