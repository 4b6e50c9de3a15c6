"""CatBoost models, against CatBoost's own predictions and values and against enumeration."""

import json
from functools import cache
from itertools import combinations
from math import factorial

import catboost
import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import shapward
from shapward.errors import LimitError, ModelError, TableError
from shapward.models import export_model
from shapward.models.formats.catboost.hashing import hash_categories
from shapward.trees.combinations import expansion

CATEGORICAL_COLUMNS = ["sex", "ward", "site"]
TRAINING_OPTIONS = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
CASES = {
    "binary": {"loss_function": "Logloss"},
    "nan-max": {"loss_function": "RMSE", "nan_mode": "Max"},
    "one-hot": {"loss_function": "Poisson", "one_hot_max_size": 20},
    "simple-ctr": {"loss_function": "Tweedie:variance_power=1.5", "max_ctr_complexity": 1},
    "multiclass": {"loss_function": "MultiClass"},
    "depthwise": {"loss_function": "MultiClassOneVsAll", "grow_policy": "Depthwise"},
    "lossguide": {"loss_function": "RMSE", "grow_policy": "Lossguide"},
    "ctr-types": {
        "loss_function": "RMSE",
        "depth": 6,
        "simple_ctr": ["Borders:TargetBorderCount=3", "Buckets:TargetBorderCount=3"],
        "combinations_ctr": ["BinarizedTargetMeanValue", "Counter", "Buckets"],
    },
}


def make_cohort(row_count=400):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": rng.normal(size=row_count),
            "sex": rng.choice(["F", "M"], row_count),
            "ward": pd.Categorical(rng.choice(["ICU", "icu", "Réa", "None"], row_count)),
            "ldl": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count)),
            "site": rng.integers(-2, 7, row_count),
        }
    )
    score = (
        table["age"] * (table["site"] % 2)
        + (table["ward"].cat.codes + table["site"]) % 3
        + table["ldl"].fillna(2) * (table["sex"] == "F")
    )
    return table, score + 0.3 * rng.normal(size=row_count)


@cache
def train_model(case):
    table, score = make_cohort()
    loss = CASES[case]["loss_function"]
    if loss == "Logloss" or loss.startswith("MultiClass"):
        labels = ["low", "high"] if loss == "Logloss" else ["low", "mid", "high"]
        outcome = pd.qcut(score, len(labels), labels).astype(str)
    else:
        outcome = score.abs()
    # CatBoost uses no feature combinations by default if it trains fewer than 200 trees.
    options = {"iterations": 40, "depth": 4, "max_ctr_complexity": 4, **TRAINING_OPTIONS, **CASES[case]}
    return catboost.CatBoost(options).fit(table, outcome, cat_features=CATEGORICAL_COLUMNS)


def make_new_rows():
    table = make_cohort()[0].head(12).astype({"ward": object})
    table.loc[0, "ward"], table.loc[1, "site"], table.loc[2, "sex"] = "renal", 99, ""
    table.loc[3, "age"], table.loc[4, "ward"] = np.nan, "nan"
    return table


def predict_raw(model, table):
    return model.predict(table, prediction_type="RawFormulaVal", thread_count=1).reshape(len(table), -1)


def enumerate_shapley_values(evaluate_coalition, player_count):
    """Return the values with shape (..., players), for a game whose values have shape (...)."""
    evaluate_coalition = cache(evaluate_coalition)
    return np.stack(
        [
            sum(
                factorial(size)
                * factorial(player_count - size - 1)
                / factorial(player_count)
                * (evaluate_coalition(frozenset({*subset, j})) - evaluate_coalition(frozenset(subset)))
                for size in range(player_count)
                for subset in combinations(set(range(player_count)) - {j}, size)
            )
            for j in range(player_count)
        ],
        axis=-1,
    )


def enumerate_marginal_values(model, rows, background):
    def evaluate_coalition(coalition):
        hybrid_rows = pd.DataFrame(
            {
                name: np.repeat(rows[name].to_numpy(), len(background))
                if j in coalition
                else np.tile(background[name].to_numpy(), len(rows))
                for j, name in enumerate(rows)
            }
        )
        return predict_raw(model, hybrid_rows).reshape(len(rows), len(background), -1).mean(axis=1)

    return enumerate_shapley_values(evaluate_coalition, rows.shape[1]).reshape(len(rows), -1)


@pytest.mark.parametrize("file_format", ["cbm", "json"])
@pytest.mark.parametrize("case", CASES)
def test_marginal_values_equal_enumeration(case, file_format, tmp_path):
    model, rows, background = train_model(case), make_new_rows(), make_cohort()[0].tail(30)
    model.save_model(str(tmp_path / "model"), format=file_format)
    result = shapward.shapley(tmp_path / "model", rows, background=background)
    np.testing.assert_allclose(result.values, enumerate_marginal_values(model, rows, background), atol=1e-5)
    np.testing.assert_allclose(np.ravel(result.base_value), predict_raw(model, background).mean(axis=0))

    loaded_model = shapward.load_model(tmp_path / "model").bind_tables(rows)
    for margin in (loaded_model.predict(rows), loaded_model.native_predictor.predict(rows).margin):
        np.testing.assert_allclose(margin.reshape(len(rows), -1), predict_raw(model, rows), atol=1e-12)


@pytest.mark.parametrize("case", ["binary", "nan-max", "multiclass", "ctr-types"])
def test_cases_contain_feature_combinations(case):
    assert any(c.input_splits for c in shapward.load_model(train_model(case)).split_trees.combinations)


@pytest.mark.parametrize("case", [case for case in CASES if "grow_policy" not in CASES[case]])
def test_tree_path_values_equal_catboost(case):
    model, rows = train_model(case), make_cohort()[0].head(50)
    pool = catboost.Pool(rows, cat_features=CATEGORICAL_COLUMNS)
    expected = model.get_feature_importance(pool, type="ShapValues", thread_count=1)
    result = shapward.shapley(model, rows, method="tree-path")
    np.testing.assert_allclose(result.values, expected[..., :-1].reshape(len(rows), -1), atol=1e-5)
    np.testing.assert_allclose(result.base_value, expected[0, ..., -1], atol=1e-6)


def test_tree_path_values_of_non_symmetric_trees_equal_enumeration(tmp_path):
    table, score = make_cohort()
    table = table[["age", "site"]].assign(noise=np.arange(len(table)) % 7)
    model = catboost.CatBoostRegressor(iterations=10, grow_policy="Depthwise", **TRAINING_OPTIONS)
    model.fit(table, score).save_model(str(tmp_path / "model"), format="json")
    document, row = json.loads((tmp_path / "model").read_text()), table.iloc[0].to_numpy()

    def compute_mean_and_weight(node, coalition):
        if "split" not in node:
            return node["value"], node["weight"]
        means, weights = np.array([compute_mean_and_weight(node[k], coalition) for k in ("left", "right")]).T
        j = node["split"]["float_feature_index"]
        if j in coalition:
            return means[int(row[j] > node["split"]["border"])], weights.sum()
        return means @ weights / weights.sum(), weights.sum()

    expected = enumerate_shapley_values(
        lambda coalition: sum(compute_mean_and_weight(tree, coalition)[0] for tree in document["trees"]), 3
    )
    np.testing.assert_allclose(
        shapward.shapley(model, table, method="tree-path").values[:1], [expected], 1e-4
    )


@pytest.mark.parametrize("method", ["tree-path", "marginal"])
def test_interactions_sum_to_the_values(method):
    model, rows = train_model("binary"), make_cohort()[0].head(40)
    interactions = shapward.interactions(model, rows, method=method).dense()
    values = shapward.shapley(model, rows, method=method).values
    np.testing.assert_allclose(interactions.sum(axis=2), values, atol=1e-5)
    assert np.abs(interactions[:, 2, 4]).max() > 0.01


def test_tree_path_interactions_equal_catboost():
    model, rows = train_model("one-hot"), make_cohort()[0].head(5)
    pool = catboost.Pool(rows, cat_features=CATEGORICAL_COLUMNS)
    expected = model.get_feature_importance(pool, type="ShapInteractionValues", thread_count=1)
    np.testing.assert_allclose(shapward.interactions(model, rows).dense(), expected[:, :-1, :-1], atol=1e-5)


@pytest.mark.parametrize("limit_name", ["MAX_EXPANDED_NODES", "MAX_TRUTH_TABLE_SIZE"])
def test_model_above_the_expansion_limit_is_called(limit_name, monkeypatch):
    monkeypatch.setattr(expansion, limit_name, 100)
    model, rows, background = train_model("binary"), make_new_rows(), make_cohort()[0].tail(10)
    result = shapward.shapley(model, rows, background=background)
    assert any("The model was called" in note for note in result.notes)
    np.testing.assert_allclose(result.values, enumerate_marginal_values(model, rows, background), atol=1e-5)
    with pytest.raises(LimitError, match="max_ctr_complexity=1"):
        shapward.interactions(model, rows, background=background)


def test_hashes_equal_catboost_at_every_length(tmp_path):
    texts = [("Zürich-" + "0123456789abcdefg" * 16)[:length] for length in range(270)]
    pool = catboost.Pool(
        pd.DataFrame({"text": texts, "x": range(270)}), np.arange(270), cat_features=["text"]
    )
    model = catboost.CatBoostRegressor(iterations=1, **TRAINING_OPTIONS).fit(pool)
    model.save_model(str(tmp_path / "model"), format="json", pool=pool)
    entries = json.loads((tmp_path / "model").read_text())["features_info"]["cat_features_hash"]
    expected = {entry["value"]: entry["hash"] for entry in entries}
    assert dict(zip(texts, hash_categories(texts).view(np.uint32).tolist(), strict=True)) == expected


@pytest.mark.parametrize(
    ("case", "prediction_type"),
    [
        ("binary", "Probability"),
        ("multiclass", "Probability"),
        ("one-hot", "Exponent"),
        ("simple-ctr", "Exponent"),
    ],
)
def test_export_preserves_classes_and_response(case, prediction_type):
    model, rows = train_model(case), make_new_rows()
    loaded_model = shapward.load_model(export_model(model).content)
    expected = model.predict(rows, prediction_type=prediction_type)
    response = loaded_model.compute_response(loaded_model.predict(rows))
    np.testing.assert_allclose(response, expected[:, 1] if case == "binary" else expected, rtol=1e-6)
    assert list(loaded_model.classes or ()) == list(model.classes_)


def test_scale_bias_and_values_on_borders():
    table, score = make_cohort()
    model = catboost.CatBoostRegressor(iterations=20, **TRAINING_OPTIONS).fit(
        table[["age"]].to_numpy(), score
    )
    model.set_scale_and_bias(-2.5, 7.0)
    borders = np.array(model.get_borders()[0], np.float32)
    rows = np.concatenate([borders, np.nextafter(borders, np.float32(np.inf)), borders.astype(float) + 1e-12])
    np.testing.assert_allclose(
        shapward.load_model(model).predict(rows[:, None]), model.predict(rows[:, None])
    )


def test_categories_survive_a_table_reader():
    model, table = train_model("binary"), make_cohort()[0]
    parsed_table = table.astype({"site": float}).assign(ward=table["ward"].cat.remove_categories("None"))
    np.testing.assert_allclose(
        shapward.load_model(model).predict(parsed_table), predict_raw(model, table)[:, 0]
    )
    with pytest.raises(TableError, match="'sex' has a missing value in row 1"):
        shapward.shapley(model, table.assign(sex=table["sex"].shift()))


def test_numbers_that_were_text_in_training_require_categories():
    table, score = make_cohort()
    text_table = table.assign(site=table["site"].map("{:03d}".format))
    model = catboost.CatBoostRegressor(iterations=20, cat_features=CATEGORICAL_COLUMNS, **TRAINING_OPTIONS)
    model.fit(text_table, score)
    with pytest.raises(TableError, match="none of the values of column 'site'"):
        shapward.load_model(model).predict(table)
    loaded_model = shapward.load_model(model, categories={"site": text_table["site"].unique()})
    np.testing.assert_allclose(loaded_model.predict(table), model.predict(text_table))


@pytest.mark.parametrize("case", ["binary", "simple-ctr"])
def test_sampling_methods_accept_the_model(case):
    model, table = train_model(case), make_cohort()[0]
    result = shapward.shapley(model, table.head(3), background=table.head(100), method="conditional")
    np.testing.assert_allclose(
        result.values.sum(axis=1) + result.base_value, predict_raw(model, table.head(3))[:, 0], atol=1e-5
    )


def test_unsupported_models_are_rejected(tmp_path):
    with pytest.raises(ModelError, match="not a fitted model"):
        shapward.load_model(catboost.CatBoostClassifier())
    with pytest.raises(ModelError, match="corrupt or truncated"):
        shapward.load_model(export_model(train_model("binary")).content[:500])

    table = pd.DataFrame({"note": ["chest pain at rest", "no pain today"] * 50, "age": range(100)})
    model = catboost.CatBoostClassifier(iterations=2, text_features=["note"], **TRAINING_OPTIONS)
    model.fit(table, [0, 1] * 50).save_model(str(tmp_path / "model"))
    for source in (model, tmp_path / "model"):
        with pytest.raises(ModelError, match="text_features"):
            shapward.load_model(source)


def test_split_index_out_of_range_is_rejected(tmp_path):
    train_model("binary").save_model(str(tmp_path / "model"), format="json")
    document = json.loads((tmp_path / "model").read_text())
    document["oblivious_trees"][0]["splits"][0]["split_index"] = 10**6
    with pytest.raises(ModelError, match="split_index is out of range"):
        shapward.load_model(json.dumps(document).encode())


def test_ctrs_of_several_targets_are_called_or_rejected(tmp_path):
    table, score = make_cohort()
    model = catboost.CatBoostRegressor(
        iterations=10, loss_function="MultiRMSE", max_ctr_complexity=3, **TRAINING_OPTIONS
    )
    model.fit(table, np.column_stack([score, table["age"]]), cat_features=CATEGORICAL_COLUMNS)
    rows, background = make_new_rows(), table.tail(5)
    result = shapward.shapley(model, rows, background=background)
    np.testing.assert_allclose(result.values, enumerate_marginal_values(model, rows, background), atol=1e-5)
    model.save_model(str(tmp_path / "model"), format="json")
    with pytest.raises(ModelError, match=r"model\.cbm"):
        shapward.load_model(tmp_path / "model")


def test_sum_of_constant_models_has_its_link_and_zero_values():
    table, score = make_cohort()
    table = table[["age", "ldl"]]
    model = catboost.CatBoostClassifier(iterations=2, depth=0, **TRAINING_OPTIONS).fit(table, score > 0)
    loaded_model = shapward.load_model(catboost.sum_models([model, model]))
    assert loaded_model.link == "logit"
    assert not shapward.shapley(loaded_model, table, method="tree-path").values.to_numpy().any()


def test_pipeline_with_categorical_features():
    table, score = make_cohort()
    model = catboost.CatBoostClassifier(iterations=10, cat_features=CATEGORICAL_COLUMNS, **TRAINING_OPTIONS)
    pipeline = make_pipeline(FunctionTransformer(lambda rows: rows.assign(age=2 * rows["age"])), model)
    pipeline.fit(table, score > 1)
    result = shapward.shapley(pipeline, table.head(5), background=table.tail(5))
    expected = pipeline.predict(table.head(5), prediction_type="RawFormulaVal")
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, expected, atol=1e-6)
