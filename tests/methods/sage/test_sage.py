"""Tests of the public `sage` API: inputs, stopping criteria, notes and serialization."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xgboost

import shapward
from shapward import ModelError, OptionError, TableError
from shapward.methods.sage.api import prepare_computation
from shapward.methods.sage.options import SageOptions
from tests.methods.sage.cases import make_correlated_rows, simulate_outcome
from tests.methods.sage.oracle import to_frame
from tests.support.random_ensembles import make_random_ensemble, make_tree_model

FEATURES = to_frame(make_correlated_rows(1, 200))
TABLE = FEATURES.assign(y=simulate_outcome(FEATURES.to_numpy(), 0.5, False))
BINARY_OUTCOME = 1 * (TABLE["y"] > 0)


@pytest.fixture(scope="module")
def regressor():
    return shapward.load_model(
        xgboost.XGBRegressor(n_estimators=15, max_depth=3, n_jobs=1).fit(FEATURES, TABLE["y"])
    )


@pytest.fixture(scope="module")
def classifier():
    return shapward.load_model(
        xgboost.XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1).fit(FEATURES, BINARY_OUTCOME)
    )


def assert_results_equal(actual, expected):
    pd.testing.assert_series_equal(actual.values, expected.values, check_exact=True)
    pd.testing.assert_series_equal(actual.errors, expected.errors, check_exact=True)


@pytest.mark.parametrize("options", [{}, {"estimator": "regression"}, {"method": "conditional"}])
def test_sequential_and_threaded_shards_give_identical_results(classifier, options):
    table = FEATURES.assign(y=BINARY_OUTCOME)

    def create_computation():
        return prepare_computation(SageOptions(outcome="y", tolerance=0.05, **options), classifier, table)

    finished_shards = []
    while shards := create_computation().plan_stage(finished_shards).shards:
        finished_shards += [
            (shard, create_computation().run_shard_with_inputs(shard, finished_shards.copy))
            for shard in shards
        ]

    threaded_result = shapward.sage(classifier, table, outcome="y", tolerance=0.05, threads=2, **options)

    assert_results_equal(create_computation().merge_shards(finished_shards), threaded_result)


def test_accepts_outcome_as_name_series_or_array_in_any_column_order(regressor):
    table = TABLE.sample(frac=1, random_state=0)
    expected_result = shapward.sage(regressor, table, outcome="y")
    for outcome in (TABLE["y"], table["y"].to_numpy(), list(table["y"])):
        assert_results_equal(
            shapward.sage(regressor, table[list(FEATURES)[::-1]], outcome=outcome), expected_result
        )


def test_excludes_outcome_from_callable_features():
    for outcome in ("y", TABLE["y"]):
        result = shapward.sage(lambda table: table["x0"] - table["x1"], TABLE, outcome=outcome, tolerance=0.2)
        assert list(result.values.index) == list(FEATURES)
        assert np.abs(result.values[2:]).max() < 1e-9


def test_excludes_and_counts_rows_with_missing_outcome(regressor):
    incomplete_table = TABLE.assign(y=TABLE["y"].where(TABLE.index >= 30))
    result = shapward.sage(regressor, incomplete_table, outcome="y")
    assert_results_equal(result, shapward.sage(regressor, TABLE[30:], outcome="y", background=TABLE))
    assert result.rows == 170
    assert "30 of 200 rows" in result.notes[0]


def test_string_labels_require_positive_class_and_warn_if_inverted(classifier):
    table = FEATURES.assign(y=BINARY_OUTCOME.map({0: "control", 1: "autism"}))
    with pytest.raises(TableError, match="positive"):
        shapward.sage(classifier, table, outcome="y")
    expected = shapward.sage(classifier, FEATURES, outcome=BINARY_OUTCOME)
    assert_results_equal(shapward.sage(classifier, table, outcome="y", positive="autism"), expected)
    assert_results_equal(
        shapward.sage(classifier, table, outcome="y", classes=["control", "autism"]), expected
    )
    assert "does worse" in shapward.sage(classifier, table, outcome="y", positive="control").notes[-1]


def test_classifier_supports_brier_score(classifier):
    result = shapward.sage(classifier, FEATURES, outcome=BINARY_OUTCOME, loss="squared-error")
    risk = classifier.compute_response(classifier.predict(FEATURES))
    assert result.values.sum() == pytest.approx(
        ((BINARY_OUTCOME - risk.mean()) ** 2 - (BINARY_OUTCOME - risk) ** 2).mean()
    )


@pytest.mark.parametrize("method", ["marginal", "conditional"])
def test_single_player_value_equals_loss_reduction_without_sampling(regressor, method):
    result = shapward.sage(regressor, TABLE, outcome="y", groups={"all": list(FEATURES)}, method=method)
    assert (result.converged, result.rounds, result.errors["all"]) == (True, 0, 0)
    predictions = regressor.predict(TABLE)
    loss_reductions = (TABLE["y"] - predictions.mean()) ** 2 - (TABLE["y"] - predictions) ** 2
    assert result.values["all"] == pytest.approx(loss_reductions.mean())


@pytest.mark.parametrize("estimator", ["permutation", "regression"])
@pytest.mark.parametrize("method", ["marginal", "conditional"])
@pytest.mark.parametrize(
    "model",
    [make_tree_model(make_random_ensemble(0, depth=0), n_features=6), lambda table: np.full(len(table), 0.1)],
    ids=["trees", "function"],
)
def test_constant_model_converges_to_zero_in_first_stage(model, method, estimator):
    result = shapward.sage(model, TABLE, outcome="y", method=method, estimator=estimator)
    assert result.converged
    assert result.rounds <= 64
    assert np.abs(result.values).max() < 1e-12
    assert not any("worse" in note for note in result.notes)


def test_equal_values_converge():
    sign_table = to_frame(np.array(np.meshgrid(*[[-1.0, 1.0]] * 3)).reshape(3, -1).T)
    predict_symmetric = lambda table: table.prod(axis=1) + 3 * table.sum(axis=1)  # noqa: E731
    result = shapward.sage(predict_symmetric, sign_table, outcome=predict_symmetric(sign_table))
    assert result.converged
    np.testing.assert_allclose(result.values, 28 / 3, rtol=0.01)


def test_reports_non_convergence_at_max_rounds(regressor):
    progress_values = []
    result = shapward.sage(
        regressor, TABLE, outcome="y", tolerance=1e-5, max_rounds=100, progress=progress_values.append
    )
    assert (result.converged, result.rounds) == (False, 100)
    assert "budget of 100 rounds" in result.notes[-1]
    assert progress_values == sorted(progress_values)


def test_result_round_trips_through_save_and_load(regressor, tmp_path):
    result = shapward.sage(regressor, TABLE, outcome="y", groups=3)
    result.save(tmp_path)
    loaded_result = shapward.load_result(tmp_path)
    assert_results_equal(loaded_result, result)
    assert loaded_result.summary() == result.summary()
    assert (loaded_result.options.loss, loaded_result.options.estimator) == ("squared-error", "permutation")
    pd.testing.assert_frame_equal(loaded_result.dendrogram, result.dendrogram)
    assert list(pd.read_csv(tmp_path / "values.csv")) == ["player", "value", "error"]


@pytest.mark.parametrize(
    ("model_overrides", "options", "error_type", "message_pattern"),
    [
        ({"task": "survival"}, {}, ModelError, "censored"),
        ({"task": "binary", "link": "logit"}, {}, TableError, "two classes"),
        ({"task": "count", "link": "log"}, {}, TableError, "negative"),
        ({"n_outputs": 2}, {}, ModelError, "one outcome"),
        ({}, {"loss": "cross-entropy"}, OptionError, "cannot score"),
        ({}, {"classes": ["a", "b"]}, OptionError, "classifiers"),
        ({}, {"outcome": "x0"}, OptionError, "own features"),
        ({}, {"outcome": "z"}, TableError, "'z' matches no column"),
        ({}, {"tolerence": 0.1}, OptionError, "tolerence"),
    ],
)
def test_rejects_unsupported_models_and_options(
    regressor, model_overrides, options, error_type, message_pattern
):
    with pytest.raises(error_type, match=message_pattern):
        shapward.sage(replace(regressor, **model_overrides), TABLE, **{"outcome": "y", **options})


def test_rejects_non_probability_predictions_for_binary_outcome():
    with pytest.raises(ModelError, match="not probabilities"):
        shapward.sage(lambda table: table["x0"], FEATURES, outcome=BINARY_OUTCOME)
