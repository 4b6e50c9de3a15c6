"""Fixtures: a small cohort with special characters in its column names, and one result per method."""

import pytest
import xgboost

import shapward
from tests.reports.cohort import FEATURE_NAMES, GRADE_COLUMN, OUTCOME_COLUMN, generate_cohort
from tests.support.browser import browser, tab  # noqa: F401


@pytest.fixture(scope="session")
def table():
    return generate_cohort()


@pytest.fixture(scope="session")
def model(table):
    # XGBoost rejects "<" in feature names, so the model is fitted on an array.
    feature_matrix = (
        table[FEATURE_NAMES].assign(**{GRADE_COLUMN: table[GRADE_COLUMN].cat.codes}).to_numpy(float)
    )
    regressor = xgboost.XGBRegressor(n_estimators=60, max_depth=3, learning_rate=0.2, n_jobs=1)
    regressor.fit(feature_matrix, table[OUTCOME_COLUMN])
    return shapward.load_model(
        regressor, features=FEATURE_NAMES, categories={GRADE_COLUMN: list(table[GRADE_COLUMN].cat.categories)}
    )


@pytest.fixture(scope="session")
def results(table, model):
    interactions_result = shapward.interactions(model, table)
    return {
        "shapley": shapward.shapley(model, table, by=GRADE_COLUMN),
        "sage": shapward.sage(model, table, outcome=OUTCOME_COLUMN, tolerance=0.2),
        "lime": shapward.lime(model, table[:12], background=table, tolerance=0.5),
        "interactions": interactions_result,
        "interaction_graph": shapward.interaction_graph(None, interactions_result),
        "patterns": shapward.patterns(table, interactions_result, OUTCOME_COLUMN, rows="held-out"),
        "validity": shapward.validity(table, interactions_result, OUTCOME_COLUMN, rows="held-out"),
    }


@pytest.fixture(scope="session")
def reports(results):
    return {result_kind: result.report() for result_kind, result in results.items()}
