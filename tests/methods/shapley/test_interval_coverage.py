"""Test of confidence interval coverage: a reduced version of `benchmarks/accuracy/shapley_coverage.py`."""

import numpy as np
import pytest

import shapward
from tests.methods.shapley.oracles import (
    NonlinearModel,
    compute_gaussian_values,
    compute_marginal_values,
    make_correlated_table,
)


@pytest.mark.parametrize("nonlinearity", [0.3, 6], ids=["nearly linear", "strongly non-linear"])
@pytest.mark.parametrize(("method", "n_background"), [("conditional", 200), ("kernel", 200), ("kernel", 30)])
def test_95_percent_intervals_have_nominal_coverage(method, n_background, nonlinearity):
    model, rows, background = (
        NonlinearModel(11, nonlinearity),
        make_correlated_table(1, 4, 11),
        make_correlated_table(0, n_background, 11),
    )
    options = {"background": background, "method": method, "tolerance": 0.05}
    if method == "conditional":
        options["approach"] = "gaussian"
        expected = compute_gaussian_values(
            model.compute_expectation, rows, background, model(background).mean()
        )
    else:
        expected = compute_marginal_values(model, rows.values, background.values)

    results = [shapward.shapley(model, rows, seed=seed, **options) for seed in range(25)]

    assert (
        0.9
        <= np.mean([(result.values - expected).abs() <= 1.96 * result.errors for result in results])
        <= 0.99
    )
