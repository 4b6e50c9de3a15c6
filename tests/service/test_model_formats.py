"""CatBoost models and MLflow directories give the library's values through the service."""

import numpy as np

import shapward
from tests.models.test_catboost import make_cohort, predict_raw, train_model
from tests.models.test_mlflow import TABLE, save_model, zip_directory
from tests.service.conftest import assert_results_equal


def test_catboost_with_feature_combinations(embedded_service, tmp_path):
    client, model, table = embedded_service.client, train_model("binary"), make_cohort()[0]
    expected = shapward.shapley(model, table)
    assert_results_equal(client.shapley(model, table), expected)

    model.save_model(str(tmp_path / "model.json"), format="json")
    table.to_csv(tmp_path / "table.csv", index=False)
    result = client.shapley(tmp_path / "model.json", tmp_path / "table.csv")
    np.testing.assert_allclose(
        result.values.sum(axis=1) + result.base_value, predict_raw(model, table)[:, 0], atol=1e-5
    )


def test_mlflow_directory_and_zip(embedded_service, tmp_path):
    expected = save_model(tmp_path / "model", "catboost")
    for source in (tmp_path / "model", zip_directory(tmp_path / "model")):
        result = embedded_service.client.shapley(source, TABLE.iloc[:, ::-1])
        np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, expected, atol=1e-5)
