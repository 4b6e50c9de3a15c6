"""Polars, Arrow and sparse tables, and single rows, give the results of the equivalent pandas DataFrame."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost

import shapward
from shapward.tables import load_table, write_frame

COLUMNS = {
    "age": [40.0, None, 60.0, 71.0] * 10,
    "stage": ["II", "I", None, "III"] * 10,
    "smoker": [True, None, False, True] * 10,
}
STAGES = ["III", "I", "II"]


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(COLUMNS).astype({"stage": pd.CategoricalDtype(STAGES), "smoker": "boolean"})


@pytest.fixture(scope="module")
def model(frame):
    regressor = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1)
    return regressor.fit(frame, [1, 5, 2, 9] * 10)


@pytest.mark.parametrize("convert", [lambda table: table, pa.table], ids=["polars", "arrow"])
def test_arrow_tables_keep_names_categories_and_missing_values(convert, frame, model):
    table = convert(pl.DataFrame(COLUMNS, schema_overrides={"stage": pl.Enum(STAGES)}))
    actual = shapward.read_table(table)
    assert actual["stage"].cat.categories.tolist() == STAGES
    pd.testing.assert_frame_equal(actual.isna(), frame.isna())
    np.testing.assert_allclose(shapward.load_model(model).predict(table), model.predict(frame), rtol=1e-5)
    pd.testing.assert_frame_equal(
        shapward.shapley(model, table).values, shapward.shapley(model, frame).values
    )


def test_long_integers_with_nulls_keep_their_digits():
    assert shapward.read_table(pl.DataFrame({"id": [2**60 + 1, None]}))["id"][0] == str(2**60 + 1)


@pytest.mark.parametrize("row_index", range(3))
def test_one_row_as_a_series_or_a_dict(row_index, frame, model):
    expected = shapward.shapley(model, frame.iloc[[row_index]], background=frame).values.to_numpy()
    record = {name: values[row_index] for name, values in reversed(COLUMNS.items())}
    for row in (frame.iloc[row_index], record, [record]):
        np.testing.assert_array_equal(shapward.shapley(model, row, background=frame).values, expected)
        assert shapward.load_model(model).predict(row) == pytest.approx(model.predict(frame)[[row_index]])
        assert shapward.read_table(row).shape == (1, 3)


def test_a_sparse_matrix_stays_marked_in_storage(tmp_path):
    dense = np.array([[0, 2.0], [3, 0]])
    write_frame(shapward.read_table(scipy.sparse.csr_array(dense)), tmp_path / "table.parquet")
    table = load_table(tmp_path / "table.parquet")
    np.testing.assert_array_equal(table, dense)
    assert table.attrs["sparse"] is True


@pytest.mark.parametrize("table", [pl.LazyFrame(COLUMNS), pl.Series([1, 2])])
def test_an_unsupported_type_is_named_with_its_package(table, model):
    with pytest.raises(shapward.TableError, match=f"polars.{type(table).__name__}"):
        shapward.shapley(model, table)
