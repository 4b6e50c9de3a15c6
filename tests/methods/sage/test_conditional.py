import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.linear_model import LinearRegression

import shapward
from tests.methods.sage.cases import make_correlated_rows, simulate_outcome
from tests.methods.sage.oracle import (
    assert_within_errors,
    compute_gaussian_sage,
    compute_shapley_values,
    compute_squared_error,
    to_frame,
)


@pytest.mark.parametrize("estimator", ["permutation", "regression"])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_linear_model_matches_gaussian_closed_form(is_grouped, estimator):
    rows, background = make_correlated_rows(1, 2_000), make_correlated_rows(2, 500)
    y = simulate_outcome(rows, 0.2, False)
    model = LinearRegression().fit(to_frame(rows), y)
    groups, player_of_feature = (
        ({"a": ["x0", "x4"], "b": ["x2", "x5"]}, [0, 2, 1, 3, 0, 1]) if is_grouped else (None, None)
    )

    result = shapward.sage(
        model,
        to_frame(rows),
        outcome=y,
        background=to_frame(background),
        method="conditional",
        approach="gaussian",
        groups=groups,
        estimator=estimator,
        tolerance=0.005,
    )

    compute_mean_response = lambda conditional_means, _: model.predict(to_frame(conditional_means))[:, None]  # noqa: E731
    assert_within_errors(
        result,
        compute_gaussian_sage(
            compute_mean_response, rows, y, background, compute_squared_error, player_of_feature
        ),
    )


def test_auto_selects_regression_and_attributes_value_to_proxy():
    """The other features are uncorrelated, so the game reduces to the model's feature and its proxy."""
    rng = np.random.default_rng(0)
    rows = np.linalg.qr(np.c_[np.ones(400), rng.normal(size=(400, 40))])[0][:, 1:] * 20
    rows[:, 1] = 0.8 * rows[:, 0] + 0.6 * rows[:, 1]
    predict_first_column = lambda table: np.asarray(table)[:, 0]  # noqa: E731

    result = shapward.sage(
        predict_first_column, to_frame(rows), outcome=rows[:, 0], method="conditional", approach="gaussian"
    )

    assert result.options.estimator == "regression"
    assert_within_errors(result, np.r_[1 - 0.64 / 2, 0.64 / 2, np.zeros(38)])


@pytest.mark.parametrize("approach", ["auto", "empirical", "combined"])
def test_discrete_distribution_matches_exact_values(approach):
    rng = np.random.default_rng(0)
    site_codes = rng.integers(3, size=900)
    is_smoker = rng.random(900) < np.array([0.2, 0.8, 0.5])[site_codes]
    is_treated = rng.random(900) < 0.3 + 0.4 * is_smoker
    table = pd.DataFrame(
        {
            "site": pd.Categorical.from_codes(site_codes, ["b", "c", "a"]),
            "smoker": 1 * is_smoker,
            "treated": 1 * is_treated,
        }
    )
    y = 1 * (rng.random(900) < 0.1 + 0.5 * is_smoker + 0.3 * (site_codes == 2) * is_treated)
    model = xgboost.XGBClassifier(n_estimators=20, max_depth=3, enable_categorical=True, n_jobs=1).fit(
        table, y
    )

    result = shapward.sage(model, table, outcome=y, method="conditional", approach=approach)

    risk = pd.Series(model.predict_proba(table)[:, 1], dtype=float)

    def evaluate_coalition(coalition):
        strata = [table[name] for name in table.columns[coalition]] or np.zeros(900)
        conditional_risk = risk.groupby(strata, observed=True).transform("mean")
        return np.log(np.where(y, conditional_risk, 1 - conditional_risk)).mean()

    assert_within_errors(result, compute_shapley_values(evaluate_coalition, 3))


@pytest.mark.parametrize("approach", ["gaussian", "copula"])
def test_multiclass_with_missing_values_satisfies_efficiency_and_ranking(approach):
    rows = make_correlated_rows(1, 400)
    y = np.digitize(rows[:, 0] + 0.3 * rows[:, 1], [-0.5, 0.5])
    rows[np.random.default_rng(0).random(rows.shape) < 0.05] = np.nan
    model = xgboost.XGBClassifier(n_estimators=10, max_depth=2, n_jobs=1).fit(to_frame(rows), y)

    result = shapward.sage(model, to_frame(rows), outcome=y, method="conditional", approach=approach)

    assert result.converged
    assert list(result.ranking["player"][:2]) == ["x0", "x1"]
    assert result.values.sum() == pytest.approx(result.base_loss - result.model_loss)
