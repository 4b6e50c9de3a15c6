"""Comparisons of the statistical routines with SciPy, statsmodels and closed-form references."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit

import shapward
from shapward.methods.patterns.curve_fitting import CURVE_FAMILIES, fit_curve, select_best_curve
from shapward.statistics import hypothesis_tests, linear_algebra, logistic, regression, splines
from shapward.statistics.features import Feature


def test_q_values_match_benjamini_hochberg_and_skip_nan():
    p = np.random.default_rng(0).random(40) ** 3
    q = regression.compute_q_values(np.insert(p, 5, np.nan))
    assert np.isnan(q[5])
    np.testing.assert_allclose(np.delete(q, 5), sm.stats.multipletests(p, method="fdr_bh")[1])
    assert np.isnan(regression.compute_q_values([np.nan, np.nan])).all()


@pytest.mark.parametrize("df", [1, 2, 4, 9])
def test_spline_matches_truncated_power_basis(df):
    x = np.random.default_rng(0).lognormal(size=200)
    knots = np.quantile(x, np.linspace(0, 1, df + 1))
    # The truncated power basis of Hastie, Tibshirani and Friedman, equations 5.4 and 5.5.
    points = np.append(knots, x)[:, None]
    cubics = (points - knots[:-1]).clip(0) ** 3 / (knots[-1] - knots[:-1])
    basis = np.hstack([np.ones_like(points), points, cubics[:, :-1] - cubics[:, -1:]])
    expected = basis[df + 1 :] @ np.linalg.inv(basis[: df + 1])[:, 1:]
    np.testing.assert_allclose(splines.build_natural_spline_basis(x, df), expected, atol=1e-9)


@pytest.mark.parametrize("group_sizes", [(5, 6, 5), (40, 300, 9, 70)])
def test_tukey_matches_scipy(group_sizes):
    rng = np.random.default_rng(1)
    groups = [rng.normal(0.3 * i, 1, group_size) for i, group_size in enumerate(group_sizes)]
    expected = stats.tukey_hsd(*groups)
    interval = expected.confidence_interval(0.95)
    for i, j, estimate, p in hypothesis_tests.compute_tukey_hsd(groups, 0.05):
        assert p == pytest.approx(expected.pvalue[j, i], rel=1e-4, abs=1e-9)
        assert estimate == pytest.approx(
            (expected.statistic[j, i], interval.low[j, i], interval.high[j, i]), abs=1e-5
        )


def test_ranks_auc_and_rank_sum_test_match_references():
    rng = np.random.default_rng(4)
    x, case_labels = rng.normal(size=300).round(1), rng.integers(2, size=300)
    first_sample, second_sample = x[case_labels == 1], x[case_labels == 0]
    u_statistic = (
        np.sum(first_sample[:, None] > second_sample) + np.sum(first_sample[:, None] == second_sample) / 2
    )
    assert regression.compute_auc(case_labels, x) == pytest.approx(
        u_statistic / len(first_sample) / len(second_sample)
    )
    p = hypothesis_tests.compare_paired(first_sample, second_sample, "rank-sum")[1]
    assert p == pytest.approx(stats.ranksums(first_sample, second_sample).pvalue)
    feature_with_missing = Feature("x", np.append(x, [np.nan, np.nan]))
    np.testing.assert_array_equal(feature_with_missing.ranks, [*stats.rankdata(x), 150.5, 150.5])


@pytest.mark.parametrize("warm_start_scale", [None, 0.8, -50])
def test_logistic_fit_matches_statsmodels_for_any_warm_start(warm_start_scale):
    rng = np.random.default_rng(5)
    x = rng.normal(size=(30_000, 6))
    true_logits = x @ np.linspace(-1, 1, 6) - 1
    y = (rng.logistic(size=len(x)) < true_logits) * 1.0
    fitted_logits = logistic.fit_logits(
        y, linear_algebra.orthonormalize_columns(x), warm_start_scale and warm_start_scale * true_logits
    )
    np.testing.assert_allclose(
        fitted_logits, sm.Logit(y, sm.add_constant(x)).fit(disp=False).fittedvalues, atol=1e-4
    )


def test_mean_difference_matches_welch_interval():
    rng = np.random.default_rng(2)
    first_sample, second_sample = rng.normal(1, 3, 12), rng.normal(size=50)
    expected = stats.ttest_ind(first_sample, second_sample, equal_var=False).confidence_interval()
    assert hypothesis_tests.estimate_mean_difference(first_sample, second_sample)[1:] == pytest.approx(
        tuple(expected)
    )


@pytest.mark.parametrize(
    ("group_count", "is_skewed", "expected_test"),
    [(2, False, "t"), (2, True, "Mann-Whitney"), (3, False, "ANOVA"), (3, True, "Kruskal-Wallis")],
)
def test_selects_test_by_normality(group_count, is_skewed, expected_test):
    sample = (stats.expon if is_skewed else stats.norm).ppf(np.linspace(0.01, 0.99, 80))
    assert hypothesis_tests.compare_samples([sample + i for i in range(group_count)])[0] == expected_test
    assert hypothesis_tests.compare_with_zero(sample)[0] == ("signed-rank" if is_skewed else "t")


@pytest.mark.parametrize("is_binary", [False, True])
def test_validity_p_values_match_statsmodels(is_binary):
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.normal(size=250)})
    y = 0.2 * data["x"] ** 2 + 0.1 * data["x"] + rng.normal(size=250)
    data["y"] = (y > 0).astype(int) if is_binary else y
    validity_row = shapward.validity(data, data[["x"]], "y", rows="held-out").loc["x"]
    for column, formula in (("p_linear", "y ~ x"), ("p_smooth", "y ~ cr(x, df=5) - 1")):
        model = (sm.Logit if is_binary else sm.OLS).from_formula(formula, data)
        expected = model.fit(disp=False).llr_pvalue if is_binary else model.fit().f_pvalue
        assert validity_row[column] == pytest.approx(expected, rel=1e-3)


def test_separable_classes_have_near_zero_p_value():
    x = np.linspace(-1, 1, 100)
    assert (
        regression.compute_logistic_p_value((x > 0) * 1.0, linear_algebra.normalize_vector(x)[:, None])
        < 1e-25
    )


@pytest.mark.parametrize(
    ("family", "true_function", "expected_parameters"),
    [
        ("linear", lambda x: 0.02 * x - 3, {"a": 0.02, "b": -3}),
        ("quadratic", lambda x: 0.001 * x**2 - 0.3 * x + 20, {"a": 0.001, "b": -0.3, "c": 20}),
        ("sigmoid", lambda x: -2 * expit(0.5 * (x - 170)) + 1, {"a": 0.5, "b": 1, "L": -2, "x0": 170}),
    ],
)
def test_curve_fit_recovers_parameters(family, true_function, expected_parameters):
    rng = np.random.default_rng(4)
    x = rng.normal(150, 30, 3000)
    z, y = (x - x.mean()) / x.std(), true_function(x) + rng.normal(0, 0.02, 3000)
    selected_curve = select_best_curve([fit_curve(name, z, y) for name in CURVE_FAMILIES], z, 0.05)
    assert selected_curve.family == family
    assert selected_curve.to_original_units(x.mean(), x.std()) == pytest.approx(expected_parameters, rel=0.02)


def test_selects_no_curve_for_cosine():
    z = np.linspace(-2, 2, 2000)
    assert select_best_curve([fit_curve(name, z, np.cos(15 * z)) for name in CURVE_FAMILIES], z, 0.05) is None
