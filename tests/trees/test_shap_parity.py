"""Compare the exact Shapley values of trained models with those of the shap package."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor

import shapward
from shapward.trees.shapley.explainer import ExactTreeExplainer


@pytest.fixture(scope="module")
def forest():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1600, 24)).astype(np.float32).astype(float)
    y = rows[:, 0] * rows[:, 1] + rows[:, 2] + rng.normal(size=len(rows))
    return RandomForestRegressor(3, random_state=0).fit(rows[100:], y[100:]), rows[:12], rows[12:100]


@pytest.mark.parametrize("is_marginal", [True, False])
def test_unpruned_forest_matches_shap(forest, is_marginal):
    import shap

    model, rows, background = forest
    background = background if is_marginal else None
    assert min(tree.get_depth() for tree in model) > 20
    shap_explainer = shap.TreeExplainer(model, background)
    explainer = ExactTreeExplainer(shapward.load_model(model).ensembles[0], np.arange(24), 24, background)
    tolerance = 3e-6 * model.predict(rows).std()
    np.testing.assert_allclose(
        explainer.compute_values(rows), shap_explainer.shap_values(rows), rtol=0, atol=tolerance
    )
    np.testing.assert_allclose(explainer.base_value, shap_explainer.expected_value, rtol=0, atol=tolerance)
    if not is_marginal:
        actual = shapward.interactions(model, rows).dense()
        np.testing.assert_allclose(
            actual, shap_explainer.shap_interaction_values(rows), rtol=0, atol=tolerance
        )
