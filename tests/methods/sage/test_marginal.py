from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

import shapward
from tests.methods.sage.cases import compute_signal, make_correlated_rows, simulate_outcome
from tests.methods.sage.oracle import (
    assert_within_errors,
    compute_cross_entropy,
    compute_marginal_sage,
    compute_poisson_deviance,
    compute_squared_error,
    to_frame,
)
from tests.support.random_ensembles import make_random_ensemble, make_random_rows, make_tree_model

CATEGORY_COUNTS = {1: 4}
MODEL_CONFIGS = {
    "regression": ("regression", "identity", 1, compute_squared_error),
    "binary": ("binary", "logit", 1, compute_cross_entropy),
    "multiclass": ("multiclass", "softmax", 3, compute_cross_entropy),
    "one-versus-all": ("multiclass", "logit", 3, compute_cross_entropy),
    "count": ("count", "log", 1, compute_poisson_deviance),
    "gamma": ("regression", "log", 1, compute_squared_error),
    "softplus": ("regression", "softplus", 1, compute_squared_error),
}


def draw_outcomes(responses, loss):
    rng = np.random.default_rng(0)
    if loss is compute_cross_entropy:
        probabilities = np.c_[1 - responses, responses] if responses.shape[1] == 1 else responses
        return np.array([rng.choice(len(row), p=row / row.sum()) for row in probabilities])
    return (
        rng.poisson(responses[:, 0]) if loss is compute_poisson_deviance else rng.normal(responses[:, 0], 0.5)
    )


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("config_name", MODEL_CONFIGS)
def test_trees_with_missing_values_and_categories_match_brute_force(config_name, is_grouped):
    task, link, n_outputs, loss = MODEL_CONFIGS[config_name]
    ensembles = [
        make_random_ensemble(seed, depth=5, category_counts=CATEGORY_COUNTS) for seed in range(n_outputs)
    ]
    model = make_tree_model(
        *(ensemble._replace(value=ensemble.value / 2) for ensemble in ensembles),
        category_counts=CATEGORY_COUNTS,
        task=task,
        link=link,
    )
    model = replace(model, link_scale=1.5 if is_grouped and link != "identity" else 1.0)
    rows, background = (
        make_random_rows(1, 90, category_counts=CATEGORY_COUNTS),
        make_random_rows(2, 25, category_counts=CATEGORY_COUNTS),
    )
    predict = lambda table: model.compute_response(model.predict_margin(table))  # noqa: E731
    y = draw_outcomes(predict(rows), loss)
    groups, player_of_feature = ({"a": ["x0", "x3"]}, [0, 1, 2, 0, 3]) if is_grouped else (None, None)

    result = shapward.sage(model, to_frame(rows), outcome=y, background=to_frame(background), groups=groups)

    expected = compute_marginal_sage(predict, rows, y, background, loss, player_of_feature)
    assert_within_errors(result, expected)
    assert result.values.sum() == pytest.approx(expected.sum(), rel=1e-5)


@pytest.mark.parametrize("estimator", ["permutation", "regression"])
@pytest.mark.parametrize(
    "classifier",
    [
        RandomForestClassifier(10, random_state=0),
        LogisticRegression(),
        make_pipeline(SplineTransformer(), LogisticRegression()),
    ],
    ids=["unpruned forest", "linear", "pipeline"],
)
def test_three_class_classifiers_match_brute_force(classifier, estimator):
    training_rows, rows, background = (
        make_correlated_rows(0, 400),
        make_correlated_rows(1, 60),
        make_correlated_rows(2, 20),
    )
    labels = np.array(["high", "low", "middle"])
    y_train, y = (np.digitize(compute_signal(table, 0.5), [-1, 1]) for table in (training_rows, rows))
    classifier.fit(to_frame(training_rows), labels[y_train])

    result = shapward.sage(
        classifier, to_frame(rows), outcome=labels[y], background=to_frame(background), estimator=estimator
    )

    predict = lambda table: classifier.predict_proba(to_frame(table))  # noqa: E731
    assert_within_errors(result, compute_marginal_sage(predict, rows, y, background, compute_cross_entropy))
    assert result.model_loss == pytest.approx(log_loss(y, predict(rows)), rel=1e-5)
    assert result.options.estimator == estimator


def test_linear_model_matches_closed_form_on_large_table():
    rows, background = make_correlated_rows(1, 20_000), make_correlated_rows(2, 5_000) + 0.3
    y = simulate_outcome(rows, 0.3, False)
    model = LinearRegression().fit(to_frame(rows), y)

    result = shapward.sage(model, to_frame(rows), outcome=y, background=to_frame(background))

    linear_terms = model.coef_ * (rows - background.mean(axis=0))
    residual = y - model.predict(to_frame(background)).mean()
    expected = linear_terms.T @ (2 * residual - linear_terms.sum(axis=1)) / len(y)
    np.testing.assert_allclose(result.values, expected, atol=1e-7)
    assert result.errors.max() < 1e-5


def test_row_subsample_estimates_full_table_values():
    model = make_tree_model(make_random_ensemble(3, n_features=3), n_features=3)
    rows, background = make_random_rows(1, 60_000, n_features=3), make_random_rows(2, 5, n_features=3)
    y = draw_outcomes(model.predict_margin(rows), compute_squared_error)

    result = shapward.sage(model, to_frame(rows), outcome=y, background=to_frame(background))

    assert 256 * result.rounds < len(rows)
    expected = compute_marginal_sage(model.predict_margin, rows, y, background, compute_squared_error)
    assert_within_errors(result, expected)
    assert result.values.sum() == pytest.approx(expected.sum())


def test_background_sampling_does_not_bias_loss():
    """Without bias correction, 32 draws would shift the interacting features by several standard errors."""
    predict = lambda table: np.asarray(table) @ [0.5, 0, 0] + np.prod(np.asarray(table), axis=1)  # noqa: E731
    rows, background = make_correlated_rows(1, 16, 3), make_correlated_rows(2, 300, 3)
    y = predict(rows)

    result = shapward.sage(
        predict, to_frame(rows), outcome=y, background=to_frame(background), tolerance=0.01
    )

    assert_within_errors(result, compute_marginal_sage(predict, rows, y, background, compute_squared_error))
    assert "fresh sample" in result.notes[-1]


def test_two_level_estimator_removes_coarse_sample_bias():
    """The mean risk of a rare outcome depends on tail rows that a 32-row sample omits."""
    rows, background = make_correlated_rows(1, 600, 3), make_correlated_rows(2, 400, 3)
    y = (rows @ [2, 1, 0.5] > 4).astype(int)
    model = LogisticRegression(C=100).fit(rows, y)

    result = shapward.sage(model, rows, outcome=y, background=background)

    assert_within_errors(
        result, compute_marginal_sage(model.predict_proba, rows, y, background, compute_cross_entropy)
    )
    coarse_sample = background[np.argsort(model.decision_function(background))[6::12][:32]]
    biased_values = compute_marginal_sage(model.predict_proba, rows, y, coarse_sample, compute_cross_entropy)
    assert (np.abs(result.values - biased_values) > 4.5 * result.errors).any()
