"""Tests of columns that a callable does not read: proxies are accepted, ids and outcomes are rejected."""

import numpy as np
import pytest
from sklearn import datasets, linear_model

import shapward
from tests.methods.shapley.oracles import make_correlated_table

TABLE = make_correlated_table(0, 500, 5)
NOISE = np.random.default_rng(1).normal(size=500)


def predict_risk(table):
    return table["x0"] - 2 * table["x1"] + table["x2"] + np.tanh(table["x3"])


def compute_conditional_shapley(model, table):
    return shapward.shapley(model, table[:5], background=table, method="conditional", tolerance=0.1)


@pytest.mark.parametrize(
    ("column_name", "column"),
    [
        ("hba1c", predict_risk(TABLE) + 2 * NOISE),
        ("died", np.where(predict_risk(TABLE) + NOISE > 1, "yes", "no")),
        ("Target", NOISE),
        ("visit_id", NOISE.argsort()),
        ("number", np.arange(500)),
        ("code", [f"P{i}" for i in NOISE.argsort()]),
    ],
)
def test_rejects_unused_id_or_outcome_unless_features_are_specified(column_name, column):
    table = TABLE.assign(**{column_name: column})
    with pytest.raises(shapward.TableError, match=f"does not read '{column_name}', which"):
        compute_conditional_shapley(predict_risk, table)

    result = compute_conditional_shapley(shapward.load_model(predict_risk, features=list(TABLE)), table)

    np.testing.assert_array_equal(result.values, compute_conditional_shapley(predict_risk, TABLE).values)


def test_rejects_outcome_predicted_on_log_scale():
    table = TABLE.assign(days=np.exp(3 + (predict_risk(TABLE) + NOISE) / 6))
    with pytest.raises(shapward.TableError, match="does not read 'days'"):
        compute_conditional_shapley(lambda batch: 3 + predict_risk(batch) / 6, table)


def test_unused_proxy_feature_has_nonzero_values():
    values = compute_conditional_shapley(predict_risk, TABLE.assign(proxy=TABLE["x1"] + NOISE / 10)).values
    assert values["proxy"].abs().mean() > 0.5 * values["x1"].abs().mean()


@pytest.mark.parametrize("load_dataset", [datasets.load_breast_cancer, datasets.load_wine])
def test_correlated_features_are_not_flagged_as_outcome(load_dataset):
    table, outcome = load_dataset(return_X_y=True, as_frame=True)
    used_columns = table.columns[::3]
    fitted_model = linear_model.LinearRegression().fit(table[used_columns], outcome)

    values = compute_conditional_shapley(
        lambda batch: fitted_model.predict(batch[used_columns]), table
    ).values

    assert values.drop(columns=used_columns).to_numpy().all()


def test_column_accessed_by_callable_is_a_feature():
    table = TABLE.assign(target=predict_risk(TABLE) + NOISE)
    assert (
        compute_conditional_shapley(lambda batch: predict_risk(batch) + 0 * batch["target"], table)
        .values["target"]
        .all()
    )
