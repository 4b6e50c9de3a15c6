"""The upload options that settle what a model file does not record, through the service."""

import numpy as np
import pandas as pd
import pytest
import xgboost

import shapward
from shapward.errors import ModelError
from tests.models.test_verification import RecalibratedClassifier, sum_values


def test_upload_options_apply_to_jobs_and_explanations(embedded_service):
    client, rng = embedded_service.client, np.random.default_rng(0)
    table = pd.DataFrame({"gcs": rng.choice([-1, *range(3, 9)], 200), "age": rng.normal(60, 9, 200)})
    offset = np.log(rng.uniform(1, 10, 200))
    estimator = xgboost.XGBRegressor(objective="count:poisson", n_estimators=8, missing=-1, n_jobs=1)
    estimator.fit(table, rng.poisson(np.exp(offset + table["gcs"] / 4)), base_margin=offset)
    expected = estimator.predict(table, base_margin=offset, output_margin=True)
    data = client.upload_dataset(table.assign(years=offset, predicted=expected)[:40])
    content = bytes(estimator.get_booster().save_raw("json"))

    for options, message in (
        ({}, "offset_column"),
        ({"offset_column": "none"}, "missing=-1"),
        (
            {"offset_column": "years", "missing": "none", "prediction_column": "predicted"},
            "does not reproduce",
        ),
    ):
        with pytest.raises(ModelError, match=message):
            client.shapley(client.upload_model(content, **options), data)

    model = client.upload_model(
        shapward.load_model(estimator, base_margin="years"), prediction_column="predicted"
    )
    np.testing.assert_allclose(sum_values(client.shapley(model, data)), expected[:40], atol=1e-4)
    response = client.explain(model, table.assign(years=offset)[:1], background=data)
    assert response["explanations"][0]["margin"] == pytest.approx(expected[0], abs=1e-4)


def test_client_refuses_an_export_that_differs(embedded_service):
    table = pd.DataFrame({"age": np.arange(60.0)})
    estimator = RecalibratedClassifier(n_estimators=3, n_jobs=1).fit(table, table["age"] > 30)
    with pytest.raises(ModelError, match="exported model differs"):
        embedded_service.client.shapley(estimator, table)
