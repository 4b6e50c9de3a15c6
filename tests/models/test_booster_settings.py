"""Sentinels, sparse training, offsets, category lists and names that a booster's file leaves open."""

import itertools
import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse

import shapward
from shapward.errors import ModelError, TableError
from shapward.models import export_model, load_model
from shapward.models.formats.xgboost import _read_category_names

LIGHTGBM_OPTIONS = {"n_estimators": 12, "min_data_per_group": 5, "n_jobs": 1, "verbose": -1}


def fit_xgboost(table, outcome, base_margin=None, **options):
    estimator = xgboost.XGBRegressor(n_estimators=12, max_depth=3, n_jobs=1, **options)
    return estimator.fit(table, outcome, base_margin=base_margin)


def save_model(estimator):
    if isinstance(estimator, xgboost.XGBModel):
        return bytes(estimator.get_booster().save_raw("json"))
    return estimator.booster_.model_to_string().encode()


def assert_explains(model, table, expected, **options):
    result = shapward.shapley(model, table, threads=1, **options)
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, expected, rtol=1e-4, atol=1e-4)
    assert not any("calling" in note or "not verified" in note for note in result.notes)


@pytest.mark.parametrize("levels", [[1, 2, 3, 4], [0, 1, 2, 3], [2, 5], ["a", "b", "c", "d"]])
@pytest.mark.parametrize("first_site", [0, 1])
@pytest.mark.parametrize("kind", ["ordered", "undeclared", "declared"])
def test_lightgbm_category_list_goes_to_its_column(levels, first_site, kind):
    rng = np.random.default_rng(0)
    stage = pd.Categorical(rng.choice(levels, 200), ordered=kind == "ordered")
    full_table = pd.DataFrame(
        {"stage": stage, "site": first_site + rng.integers(3, size=200), "flag": rng.integers(2, size=200)}
    )
    outcome = 2 * stage.codes + 3 * (full_table["site"] == 1) + full_table["flag"]
    declared = ["site", "stage"] if kind == "declared" else ["site"]
    for columns in itertools.islice(itertools.permutations(full_table), 0, 6, 2):
        table = full_table[list(columns)]
        estimator = lightgbm.LGBMRegressor(**LIGHTGBM_OPTIONS).fit(
            table, outcome, categorical_feature=declared
        )
        assert_explains(estimator, table, estimator.predict(table))
        plain_table = table.assign(stage=np.asarray(stage))
        for given_table in (table, plain_table):
            np.testing.assert_allclose(
                load_model(save_model(estimator)).predict(given_table), estimator.predict(table)
            )


def test_ambiguous_lightgbm_category_list_is_refused():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"stage": pd.Categorical(rng.integers(1, 4, 200), ordered=True), "site": rng.integers(3, size=200)}
    )
    estimator = lightgbm.LGBMRegressor(**LIGHTGBM_OPTIONS)
    estimator.fit(table, table["stage"].cat.codes + table["site"], categorical_feature=["site"])
    rows = table[(table["site"] > 0) & (table["stage"] < 3)]
    with pytest.raises(TableError, match="categories="):
        load_model(save_model(estimator)).predict(rows.astype(int))
    model = load_model(save_model(estimator), categories={"stage": [1, 2, 3]})
    np.testing.assert_allclose(model.predict(rows.astype(int)), estimator.predict(rows))


def test_cvbooster_error_names_its_boosters():
    with pytest.raises(ModelError, match=r"boosters\[0\]"):
        load_model(lightgbm.CVBooster())


def test_quantiles_are_sorted_in_the_response_since_xgboost_3_4():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "outcome"])
    outcome = table.pop("outcome")
    estimator = fit_xgboost(table, outcome, objective="reg:quantileerror", quantile_alpha=[0.45, 0.5, 0.55])
    margin = estimator.predict(table[:20], output_margin=True)
    assert (np.diff(margin) < 0).any()
    content = json.dumps(json.loads(save_model(estimator)) | {"version": [3, 4, 0]}).encode()
    result = shapward.shapley(content, table[:20], output="response")
    totals = result.values.T.groupby(level="output").sum().T + np.asarray(result.base_value)
    np.testing.assert_allclose(totals, np.sort(margin), atol=1e-4)


@pytest.mark.parametrize(
    ("array_type", "dtype", "expected"), [(12, ">i2", 65532), (14, ">i4", 2**32 - 4), (11, ">i2", -4)]
)
def test_unsigned_categories_do_not_wrap(array_type, dtype, expected):
    entry = {"type": array_type, "values": np.array([1, -4], dtype)}
    assert _read_category_names(entry, [3, 4, 1]) == (1, expected)


@pytest.mark.parametrize("sentinel", [-1, -3])
@pytest.mark.parametrize("measurements", [np.linspace(0, 9, 50), range(3, 16), [10, 20, 30], range(6)])
def test_unrecorded_sentinel_is_refused(sentinel, measurements):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.choice(measurements, 200).astype(float), "age": rng.normal(60, 9, 200)})
    outcome = table["dose"] + rng.normal(size=200)
    table.loc[::5, "dose"] = sentinel
    estimator = fit_xgboost(table, outcome, missing=sentinel)
    for source in (save_model(estimator), estimator.get_booster()):
        with pytest.raises(ModelError, match=f"missing={sentinel}"):
            shapward.shapley(source, table)
    assert_explains(estimator, table, estimator.predict(table))
    assert_explains(load_model(save_model(estimator), missing=sentinel), table, estimator.predict(table))

    estimator = fit_xgboost(table, outcome)
    for source in (
        estimator,
        export_model(estimator).content,
        load_model(save_model(estimator), missing="none"),
    ):
        assert_explains(source, table, estimator.predict(table))


@pytest.mark.parametrize("values", [[-1, 0, 1], [-1, 1], range(-3, 4), range(-1, 6), np.linspace(-1, 1, 9)])
def test_ordinary_negative_values_are_accepted(values):
    table = pd.DataFrame({"score": np.random.default_rng(0).choice(values, 200)})
    estimator = fit_xgboost(table, table["score"])
    assert_explains(save_model(estimator), table, estimator.predict(table))


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
@pytest.mark.parametrize("kind", ["indicators", "counts", "amounts"])
def test_sparse_training(kind, tree_method):
    rng = np.random.default_rng(0)
    values = {
        "indicators": 1.0,
        "counts": rng.integers(1, 5, (300, 3)),
        "amounts": rng.uniform(1, 5, (300, 3)),
    }
    dense = (rng.random((300, 3)) < 0.5) * values[kind] * 1.0
    outcome, matrix = dense @ [3, -1, 2] + 4 * (dense[:, 1] == 0), sparse.csr_matrix(dense)
    estimator = fit_xgboost(matrix, outcome, tree_method=tree_method)
    expected = estimator.predict(matrix)
    for source in (estimator, save_model(estimator)):
        assert_explains(source, matrix, expected)
        assert_explains(load_model(source, missing=0), dense, expected)
        if (kind, tree_method) == ("indicators", "hist"):
            assert_explains(source, dense, expected)
        else:
            with pytest.raises(ModelError, match="missing=0"):
                shapward.shapley(source, dense)

    incomplete = np.where(rng.random(dense.shape) < 0.1, np.nan, dense)
    for training_rows in (dense, incomplete):
        estimator = fit_xgboost(training_rows, outcome, tree_method=tree_method)
        assert_explains(save_model(estimator), dense, estimator.predict(dense))


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("log_rate", [-1.5, 0, 1.5])
def test_offset(library, log_rate):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
    offset = np.log(rng.uniform(1, 10, 300))
    counts = rng.poisson(np.exp(offset + table["a"] / 2 + log_rate))
    if library == "xgboost":
        estimator = fit_xgboost(table, counts, offset, objective="count:poisson")
        expected = estimator.predict(table, base_margin=offset)
    else:
        estimator = lightgbm.LGBMRegressor(objective="poisson", **LIGHTGBM_OPTIONS).fit(
            table, counts, init_score=offset
        )
        expected = estimator.predict(table) * np.exp(offset)
    for source in (estimator, save_model(estimator)):
        with pytest.raises(ModelError, match="offset_column"):
            shapward.shapley(source, table)
        model = load_model(source, offset_column="years")
        assert_explains(model, table.assign(years=offset)[:10], expected[:10], output="response")
        assert_explains(load_model(source, offset_column="none"), table, np.log(estimator.predict(table)))
    with pytest.raises(TableError, match="offset_column='years' has a missing"):
        model.predict(table.assign(years=np.nan))


@pytest.mark.parametrize("subsample", [1.0, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_models_without_an_offset_are_accepted(subsample, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "c"])
    counts, balanced = rng.poisson(np.exp(table["a"] / 3)), (table["a"] > table["a"].median()).astype(int)
    options = {"subsample": subsample, "random_state": seed}
    estimators = [
        fit_xgboost(table, counts, objective="count:poisson", **options),
        fit_xgboost(table, counts, **options),
        fit_xgboost(table, counts > 1, objective="binary:logistic", scale_pos_weight=3, **options),
        lightgbm.LGBMClassifier(subsample_freq=1, **options, **LIGHTGBM_OPTIONS).fit(table, balanced),
        lightgbm.LGBMRegressor(objective="poisson", subsample_freq=1, **options, **LIGHTGBM_OPTIONS).fit(
            table, counts
        ),
    ]
    assert not any(load_model(estimator).booster_settings.has_offset_evidence for estimator in estimators)
    with pytest.raises(ModelError, match="unused column 'person_years'"):
        shapward.shapley(estimators[0], table.assign(person_years=2.0))


@pytest.mark.parametrize("prefix", ["f", "x", "Column_"])
def test_placeholder_names_are_not_trusted(prefix):
    rows = np.random.default_rng(0).normal(size=(100, 2))
    named_table = pd.DataFrame(rows, columns=[f"{prefix}0", f"{prefix}1"])
    estimator = fit_xgboost(named_table, rows @ [1, 3])
    assert_explains(estimator, pd.DataFrame(rows, columns=["age", "bmi"]), estimator.predict(rows))
    assert_explains(estimator, named_table.iloc[:, ::-1], estimator.predict(rows))


def test_columns_named_like_placeholders_in_another_order_are_refused():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["f1", "f0"])
    estimator = fit_xgboost(table.to_numpy(), table["f1"])
    with pytest.raises(TableError, match="features="):
        shapward.shapley(estimator, table)
    assert_explains(load_model(estimator, features=["f1", "f0"]), table, estimator.predict(table.to_numpy()))
