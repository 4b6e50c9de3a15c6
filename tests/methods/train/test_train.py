import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xgboost
from sklearn import metrics

import shapward
from shapward.methods.train import boosting, cohort, grid_search
from tests.methods.study.cohorts import (
    FAST_OPTIONS,
    get_exclusion_reasons,
    get_warning_kinds,
    make_cohort_table,
)


def train_model(table, outcome="stay", **options):
    return shapward.train(table, outcome, threads=1, **FAST_OPTIONS | options)


def get_partition_metrics(result, partition):
    return result.metrics[result.metrics.part == partition].set_index("metric")


@pytest.fixture(scope="module")
def table():
    table = make_cohort_table(600)
    table["sex"] = np.where(np.arange(600) % 2, "f", "m")
    table["height"] = 170 + 10 * np.random.default_rng(1).normal(size=600)
    table["weight"] += 0.1 * (table.height - 170) + (table.sex == "m")
    table.loc[::9, "weight"] = np.nan
    return table


HOLDOUT_OPTIONS = {"split": "holdout", "confounders": ["sex", "height"], "max_depth": [2, 4]}


@pytest.fixture(scope="module")
def holdout_result(table):
    return train_model(table, **HOLDOUT_OPTIONS)


def test_regression_metrics_match_scikit_learn(table, holdout_result):
    assert holdout_result.predictions.part.value_counts().to_dict() == {
        "training": 480,
        "validation": 60,
        "test": 60,
    }
    np.testing.assert_allclose(holdout_result.model.predict(table), holdout_result.predictions.prediction)
    for partition, rows in holdout_result.predictions.groupby("part"):
        actual, metric_arguments = (
            get_partition_metrics(holdout_result, partition),
            (rows.outcome, rows.prediction),
        )
        expected = [
            rows.outcome.std(),
            metrics.root_mean_squared_error(*metric_arguments),
            metrics.mean_absolute_error(*metric_arguments),
            metrics.r2_score(*metric_arguments),
        ]
        np.testing.assert_allclose(actual.value[["sd", "rmse", "mae", "r2"]], expected)
        assert ((actual.lower < actual.value) & (actual.value < actual.upper)).all()
    assert holdout_result.performance["value"] > 0.4
    assert not holdout_result.at_chance


def test_classification_metrics_match_scikit_learn_and_statsmodels():
    table = make_cohort_table()
    table["grade"] = pd.qcut(table.pop("stay"), 4, labels=False)
    result = train_model(table, "grade", positive=[2, 3])
    y, probabilities = result.predictions.outcome, result.predictions.prediction
    assert y.tolist() == (table.grade >= 2).tolist()
    logits = np.log(probabilities / (1 - probabilities))
    family = sm.families.Binomial()
    expected = {
        "auc": metrics.roc_auc_score(y, probabilities),
        "brier": metrics.brier_score_loss(y, probabilities),
        "log_loss": metrics.log_loss(y, probabilities),
        "calibration_slope": sm.GLM(y, sm.add_constant(logits), family).fit().params.iloc[1],
        "calibration_intercept": sm.GLM(y, np.ones(len(y)), family, offset=logits).fit().params.iloc[0],
    }
    assert get_partition_metrics(result, "out-of-fold").value.to_dict() == pytest.approx(expected, abs=1e-5)
    assert result.calibration.rows.sum() == 400
    assert result.predictions.groupby("fold").outcome.sum().tolist() == [40] * 5


def test_fitted_model_is_independent_of_test_rows(table, holdout_result):
    modified_table, test_mask = table.copy(), (holdout_result.predictions.part == "test").to_numpy()
    numeric_columns = ["age", "weight", "pulse", "salt", "height", "stay"]
    modified_table.loc[test_mask, numeric_columns] = 50 * np.random.default_rng(2).normal(
        size=(test_mask.sum(), 6)
    )
    modified_table.loc[test_mask, ["habit", "sex"]] = "another"
    rerun_result = train_model(modified_table, **HOLDOUT_OPTIONS)
    assert rerun_result.model_file == holdout_result.model_file
    assert rerun_result.search.equals(holdout_result.search)
    assert rerun_result.performance["value"] < 0.1

    modified_table = table.copy()
    modified_table.loc[np.flatnonzero(holdout_result.predictions.part == "training")[0], "height"] += 1
    assert train_model(modified_table, **HOLDOUT_OPTIONS).model_file != holdout_result.model_file


def test_model_is_independent_of_block_size(table, holdout_result, monkeypatch):
    monkeypatch.setattr(cohort, "_MAX_BLOCK_ELEMENTS", 500)
    rerun_result = train_model(table, **HOLDOUT_OPTIONS)
    assert rerun_result.model_file == holdout_result.model_file
    pd.testing.assert_frame_equal(rerun_result.predictions, holdout_result.predictions)


def test_candidates_share_matrices_and_model_is_independent_of_thread_count(
    table, holdout_result, monkeypatch
):
    assert (
        shapward.train(table, "stay", threads=2, **FAST_OPTIONS | HOLDOUT_OPTIONS).model_file
        == holdout_result.model_file
    )
    matrices = []

    class RecordedMatrix(xgboost.QuantileDMatrix):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            matrices.append(self)

    monkeypatch.setattr(xgboost, "QuantileDMatrix", RecordedMatrix)
    assert len(train_model(table, **HOLDOUT_OPTIONS).search) == 2
    assert len(matrices) == 1


def test_fold_predictions_are_independent_of_fold_outcomes(table):
    options = HOLDOUT_OPTIONS | {"split": "k-fold", "folds": 3}
    original_predictions = train_model(table, **options).predictions
    fold_mask = (original_predictions.fold == 2).to_numpy()
    modified_predictions = train_model(
        table.assign(stay=table.stay.where(~fold_mask, -table.stay)), **options
    ).predictions
    assert modified_predictions.prediction[fold_mask].equals(original_predictions.prediction[fold_mask])
    assert not modified_predictions.prediction[~fold_mask].equals(original_predictions.prediction[~fold_mask])


def test_confounder_step_matches_least_squares_on_training_rows(table, holdout_result):
    training_mask = (holdout_result.predictions.part == "training").to_numpy()
    design_matrix = sm.add_constant(pd.DataFrame({"height": table.height, "male": (table.sex == "m") * 1.0}))
    fit = sm.OLS(table.weight[training_mask], design_matrix[training_mask], missing="drop").fit()
    adjusted_values = holdout_result.model.encode_features(table)[:, holdout_result.features.index("weight")]
    residuals = table.weight - fit.predict(design_matrix)
    np.testing.assert_allclose(
        adjusted_values - np.nanmean(adjusted_values - residuals), residuals, atol=1e-9
    )
    with pytest.raises(shapward.TableError, match="lacks 'height'"):
        holdout_result.model.predict(table.drop(columns="height"))


def test_integer_site_confounder_is_categorical():
    table = make_cohort_table().assign(site=np.arange(400) % 3)
    table["salt"] += 5 * (table.site == 1)
    result = train_model(table, confounders=["site"], folds=3)
    site_means = (
        pd.Series(result.model.encode_features(table)[:, result.features.index("salt")])
        .groupby(table.site)
        .mean()
    )
    np.testing.assert_allclose(site_means, table.salt.mean())


def test_stored_model_accepts_raw_tables_and_loads_in_xgboost(table, holdout_result, tmp_path):
    holdout_result.save(tmp_path)
    expected = holdout_result.model.predict(table)
    for source in (tmp_path, tmp_path / "model.json", shapward.load_result(tmp_path)):
        assert (shapward.load_model(source).predict(table[::-1].iloc[:, ::-1])[::-1] == expected).all()
    booster = xgboost.Booster(model_file=tmp_path / "model.json")
    assert booster.num_boosted_rounds() == holdout_result.parameters["n_estimators"]
    np.testing.assert_allclose(
        booster.inplace_predict(holdout_result.model.encode_features(table)), expected, atol=1e-4
    )


def test_segmented_boosting_matches_single_xgboost_run(monkeypatch):
    monkeypatch.setattr(boosting, "SEGMENT_SECONDS", 0)
    table = make_cohort_table().drop(columns="habit")
    result = train_model(
        table, split="holdout", subsample=1, colsample_bynode=1, learning_rate=0.1, n_estimators=300
    )
    features, partitions = table[result.features], result.predictions.part.to_numpy()
    training_matrix, validation_matrix = (
        xgboost.DMatrix(features[partitions == name], table.stay[partitions == name])
        for name in ("training", "validation")
    )
    parameters = {"max_depth": 3, "eta": 0.1, "max_bin": 64, "nthread": 1}
    evals = [(validation_matrix, "validation")]
    booster = xgboost.train(
        parameters, training_matrix, 300, evals=evals, early_stopping_rounds=8, verbose_eval=False
    )
    assert 30 < result.parameters["n_estimators"] == booster.best_iteration + 1 < 290
    expected = booster[: booster.best_iteration + 1].predict(xgboost.DMatrix(features))
    np.testing.assert_allclose(result.predictions.prediction, expected, atol=1e-4)


@pytest.mark.parametrize(("factor", "offset"), [(1e-7, 0), (1e12, 0), (1, 1e7)])
def test_predictions_are_equivariant_to_outcome_scale_and_offset(table, holdout_result, factor, offset):
    result = train_model(table.assign(stay=factor * table.stay + offset), **HOLDOUT_OPTIONS)
    np.testing.assert_allclose(
        (result.predictions.prediction - offset) / factor,
        holdout_result.predictions.prediction,
        atol=0.5 if offset else 1e-3,
    )
    assert result.performance["value"] == pytest.approx(holdout_result.performance["value"], abs=0.02)


def test_selects_shallower_candidate_within_loss_tolerance():
    candidates, losses = [{"max_depth": 6}, {"max_depth": 3}], np.linspace(1, 2, 50)
    assert grid_search.select_candidate(candidates, [losses, 1.005 * losses]) == 1
    assert grid_search.select_candidate(candidates, [losses, 1.05 * losses]) == 0


def test_training_rows_are_excluded_from_outcome_tests(table, holdout_result, tmp_path):
    training_table = table[(holdout_result.predictions.part != "test").to_numpy()]
    training_table.sample(frac=1, random_state=0).drop(columns="patient_id").to_csv(
        tmp_path / "seen.csv", index=False
    )
    training_table = shapward.read_table(tmp_path / "seen.csv")
    shapward.shapley(holdout_result, training_table).save(tmp_path / "values")
    training_validity = shapward.validity(training_table, tmp_path / "values", "stay", rows="held-out")
    assert set(training_validity.evidence) == {"model"}
    assert "trained on these rows" in training_validity.reason.iloc[0]
    findings = shapward.patterns(
        training_table, shapward.interactions(holdout_result, training_table), "stay", "out-of-fold"
    ).findings
    assert set(findings.evidence) == {"model"}

    mixed_validity = shapward.validity(
        table, shapward.shapley(holdout_result, table), "stay", rows="held-out"
    )
    assert set(mixed_validity["rows"]) == {60}
    unseen_table = table.assign(**make_cohort_table(600, seed=5)[["age", "pulse", "salt", "habit", "stay"]])
    unseen_validity = shapward.validity(
        unseen_table, shapward.shapley(holdout_result, unseen_table), "stay", rows="held-out"
    )
    assert set(unseen_validity["rows"]) == {600}
    assert unseen_validity.evidence["age"] == "adjusted"


def test_subjects_with_identical_features_are_distinguished_by_id():
    table = make_cohort_table()
    table[["age", "pulse"]] = (table[["age", "pulse"]] > 0) * 1
    result = train_model(table, features=["age", "pulse"], split="holdout")
    assert result.model.compute_training_mask(table).tolist() == (result.predictions.part != "test").tolist()
    assert result.model.compute_training_mask(table.drop(columns="patient_id")).all()


def test_ids_and_outcome_duplicates_are_excluded_with_reasons():
    table, rng = make_cohort_table(), np.random.default_rng(0)
    extra_columns = {
        "X": rng.permutation(400) + 5000,
        "scan": [f"scan-{i}" for i in range(400)],
        "code": [f"{i:05}" for i in rng.permutation(400)],
        "hours": table.stay * 24,
        "long": np.where(table.stay > 5, "yes", "no"),
        "guess": table.stay + 0.7 * rng.normal(size=400),
        "volume": rng.choice(10**6, 400, replace=False),
        "seen": pd.Timestamp("2020-01-01"),
    }
    result = train_model(table.assign(**extra_columns))
    assert get_exclusion_reasons(result) == {
        **dict.fromkeys(["patient_id", "X", "scan", "code"], "an id"),
        **dict.fromkeys(["hours", "long"], "a twin of the outcome"),
        "stay": "the outcome",
        "seen": "a date or a time",
    }
    assert get_warning_kinds(result) == ["near-outcome", "left-out"]
    assert "'guess'" in result.cautions[0].text
    assert train_model(table.assign(**extra_columns), features=["age", "X", "hours"]).features == ["age"]
    assert not train_model(table).cautions


def test_split_groups_rows_by_subject_and_warns_about_overlap():
    visit_table = pd.concat([make_cohort_table(150), make_cohort_table(150, seed=1)], ignore_index=True)
    result = train_model(visit_table)
    assert result.predictions.groupby(level=0).fold.nunique().max() == 1
    assert "patients" not in get_warning_kinds(result)
    duplicated_table = pd.concat([make_cohort_table(150)] * 2, ignore_index=True).drop(columns="patient_id")
    folds = train_model(duplicated_table).predictions.fold.to_numpy()
    assert (folds[:150] == folds[150:]).all()

    hourly_table = pd.concat([make_cohort_table(30, seed) for seed in range(25)], ignore_index=True)
    hourly_table.attrs = {}
    for table in (
        hourly_table,
        hourly_table.assign(hour=hourly_table.index // 30).set_index(["patient_id", "hour"]),
    ):
        assert (
            train_model(table).predictions.groupby(hourly_table.patient_id.to_numpy()).fold.nunique().max()
            == 1
        )

    visit_table["part"] = ["train"] * 200 + ["Validation"] * 50 + ["test"] * 50
    overlapping_result = train_model(visit_table, split_column="part")
    assert get_warning_kinds(overlapping_result) == ["untested", "patients"]
    assert overlapping_result.cautions[1].text.startswith("100 patient(s) have rows on both sides")


def test_hospital_number_columns_are_excluded_as_ids():
    id_values = np.random.default_rng(0).choice(10**6, (2, 150), replace=False)
    result = train_model(make_cohort_table(150).assign(nhs_number=id_values[0], HospitalNo=id_values[1]))
    assert not {"nhs_number", "HospitalNo"} & set(result.features)


def test_split_by_site_prevents_site_leakage():
    rng, site = np.random.default_rng(0), np.arange(400) % 10
    table = pd.DataFrame({"site": site, "scanner_gain": rng.normal(size=10)[site], "x": rng.normal(size=400)})
    table["stay"] = 2 * rng.normal(size=10)[site] + rng.normal(size=400)
    random_split_result, site_split_result = train_model(table), train_model(table, split_by="site")
    assert "sites" in get_warning_kinds(random_split_result)
    assert site_split_result.predictions.groupby(site).fold.nunique().max() == 1
    assert site_split_result.performance["value"] < 0.2 < 0.5 < random_split_result.performance["value"]


def test_warns_when_adjustment_contaminates_independent_feature(table):
    table = table.assign(stay=table.stay + 0.3 * table.height)
    (warning,) = train_model(table, confounders=["height"]).cautions
    assert warning.kind == "confounders"
    for name in ("age", "weight", "pulse", "salt"):
        fit = sm.OLS(table[name], sm.add_constant(table.height), missing="drop").fit()
        assert (repr(name) in warning.text) == (fit.f_pvalue >= 0.05)


def test_accepts_arbitrary_column_names_and_array_outcome():
    table = make_cohort_table(200).rename(columns={"age": "age [y] <65", "salt": 7})
    y = np.where(table.pop("stay") > 3, "long", "short")
    result = train_model(table, y, positive="long")
    assert result.model.features == ("age [y] <65", "weight", "pulse", "7", "habit")
    assert result.model.classes == ("short", "long")
    assert shapward.sage(result, table, outcome=y).model_loss < 0.4


def test_record_reproduces_model_and_rejects_different_data(table, holdout_result, tmp_path):
    record = json.loads(json.dumps(holdout_result.record))
    table.to_parquet(tmp_path / "table.parquet")
    assert shapward.train(tmp_path / "table.parquet", record=record).model_file == holdout_result.model_file
    with pytest.raises(shapward.OptionError, match="hash of `data` does not match `record`"):
        shapward.train(table.assign(salt=table.salt + 1), record=record)


@pytest.mark.parametrize(
    ("modify_table", "options", "message"),
    [
        (lambda t: t[:30], {}, "at least 40 non-missing values"),
        (lambda t: t.assign(stay=1), {}, "is nearly constant"),
        (lambda t: t.assign(stay=t.habit), {}, "positive"),
        (lambda t: t[["patient_id", "stay"]], {}, "no feature column"),
        (lambda t: t.assign(age=t.age.where(t.index % 9 > 0, -9999)), {}, "missing-value code"),
        (lambda t: t.assign(age=t.age.astype(str).where(t.index != 7, "<5")), {}, "'<5' in row 8"),
        (lambda t: t.assign(age=t.age.where(t.index != 7, np.inf)), {}, "infinite value in row 8"),
        (None, {"confounders": ["sex"]}, "confounders contains 'sex'"),
        (None, {"confounders": ["stay"]}, "cannot also be"),
        (None, {"groups": "brain-16"}, "requires columns with brain region names"),
        (lambda t: t.assign(site=t.index % 2), {"split_by": "site"}, "at least 3 categories"),
        (None, {"split_column": "habit"}, "training, validation or test"),
        (None, {"max_depth": []}, "at least one value"),
        (None, {"record": {}}, "record.json"),
    ],
)
def test_rejects_invalid_input_with_specific_message(modify_table, options, message):
    with pytest.raises(shapward.ShapwardError, match=message):
        train_model(
            modify_table(make_cohort_table(100)) if modify_table else make_cohort_table(100), **options
        )
