import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import stats
from sklearn.linear_model import LogisticRegression

import shapward
from shapward.methods.study.rank_stability import compute_group_values
from tests.methods.study.cohorts import FAST_OPTIONS, get_warning_kinds, make_cohort_table

GROUPS = {"body": ["weight", "pulse"]}
NUMERIC_FEATURES = ["age", "weight", "pulse", "salt"]


@pytest.fixture(scope="module")
def k_fold_study():
    return shapward.study(make_cohort_table(), outcome="stay", groups=GROUPS, folds=3, **FAST_OPTIONS)


@pytest.fixture(scope="module")
def holdout_study():
    return shapward.study(
        make_cohort_table(2000), outcome="stay", groups=GROUPS, background_rows=100, **FAST_OPTIONS
    )


@pytest.fixture(params=["k_fold_study", "holdout_study"])
def study_result(request):
    return request.getfixturevalue(request.param)


def test_pooled_values_override_rows_option_with_out_of_fold(k_fold_study):
    validity_result = shapward.validity(make_cohort_table(), k_fold_study.marginal, "stay", rows="held-out")
    assert validity_result.options.rows == "out-of-fold"


def test_true_effects_are_stable_across_refits_and_noise_is_not(study_result):
    players = study_result.stable_players.set_index(["method", "player"])
    assert players.always_associated["marginal"].to_dict() == {
        **dict.fromkeys(["age", "weight", "pulse", "habit"], True),
        "salt": False,
    }
    assert players.evidence["conditional", "salt"] == "model"
    assert players.always_top["sage_groups"][["body", "salt"]].tolist() == [True, False]
    edges = study_result.stable_arrows
    assert {edges.source[0], edges.target[0]} == {"weight", "pulse"}
    assert (edges.spearman[:2] > 0.5).all()
    assert edges.same_sign_in[:2].tolist() == [8, 8]
    assert edges.holds[:2].all()
    significant_interactions = study_result.findings.query("kind == 'interaction' and evidence != 'model'")
    assert {*significant_interactions.feature, *significant_interactions.partner} == {"weight", "pulse"}


def test_refit_configurations_match_paper(holdout_study):
    refits = holdout_study.refits.set_index("model")
    sensitivity_refits = refits.loc[["half rate", "double rate", "shallower", "deeper"]]
    assert sensitivity_refits.learning_rate.tolist() == [0.15, 0.6, 0.3, 0.3]
    assert sensitivity_refits.max_depth.tolist() == [3, 3, 2, 4]
    assert refits.rows.tolist() == [1600] * 4 + [400] * 4
    assert (refits.value > 0.7).all()


def test_agreement_equals_weighted_tau_of_rankings(holdout_study):
    comparison_counts = holdout_study.agreement.value_counts(["comparison", "method", "rows"])
    assert comparison_counts["robustness"].tolist() == [6] * 4
    assert comparison_counts["sensitivity"].tolist() == [10] * 6
    assert len(comparison_counts["methods"]) == len(comparison_counts["rows"]) == 2
    taus = holdout_study.agreement.set_index(["comparison", "method"]).tau.sort_index()
    expected = stats.weightedtau(
        holdout_study.marginal.values.abs().mean(), holdout_study.sage.values
    ).statistic
    assert taus["methods", "marginal and sage"].item() == expected
    marginal_rankings = holdout_study.rankings.query("method == 'marginal' and rows == 'unseen'")
    importances = marginal_rankings.pivot(index="player", columns="model", values="importance")
    row = holdout_study.agreement.query("comparison == 'robustness' and method == 'marginal'").iloc[0]
    assert row.tau == pytest.approx(
        stats.weightedtau(importances[row["first"]], importances[row.second]).statistic
    )


def test_values_sum_to_stored_model_predictions_in_each_partition(holdout_study):
    predictions = holdout_study.training.predictions
    for values, partition in (
        (holdout_study.marginal, "test"),
        (holdout_study.conditional_training, "training"),
    ):
        rows = predictions.loc[values.values.index]
        assert set(rows.part) == {partition}
        np.testing.assert_allclose(values.values.sum(axis=1) + values.base_value, rows.prediction, atol=1e-3)
        assert values.base_value == pytest.approx(holdout_study.marginal.base_value, abs=1e-4)


def test_pooled_fold_results_preserve_row_order(k_fold_study):
    table, predictions = make_cohort_table().set_index("patient_id"), k_fold_study.training.predictions
    assert k_fold_study.marginal.features[NUMERIC_FEATURES].equals(table[NUMERIC_FEATURES])
    offsets = (predictions.prediction - k_fold_study.marginal.values.sum(axis=1)).groupby(predictions.fold)
    assert offsets.std().max() < 1e-4
    np.testing.assert_allclose(
        k_fold_study.interactions.dense().sum(axis=2), k_fold_study.marginal.values, atol=1e-4
    )
    assert k_fold_study.sage.model_loss == pytest.approx(
        np.mean((predictions.outcome - predictions.prediction) ** 2)
    )
    assert k_fold_study.validity.outcome.equals(table.stay)


def test_study_round_trips_through_flat_directory(k_fold_study, tmp_path):
    k_fold_study.save(tmp_path)
    assert all(path.is_file() for path in tmp_path.iterdir())
    loaded_result = shapward.load_result(tmp_path)
    assert loaded_result.summary() == k_fold_study.summary()
    assert (loaded_result.interactions.dense() == k_fold_study.interactions.dense()).all()
    assert loaded_result.group_values.equals(k_fold_study.group_values)
    assert loaded_result.stable_players.equals(k_fold_study.stable_players)


def test_record_reproduces_study_with_one_thread(k_fold_study):
    rerun_result = shapward.study(make_cohort_table(), record=k_fold_study.record, threads=1, refits=False)
    assert rerun_result.conditional.values.equals(k_fold_study.conditional.values)
    assert rerun_result.sage.values.equals(k_fold_study.sage.values)
    assert rerun_result.findings.equals(k_fold_study.findings)
    assert rerun_result.refits.empty
    assert not rerun_result.stable_players.always_associated.any()


def test_group_value_is_mean_feature_quartile(holdout_study):
    features = holdout_study.conditional.features
    expected = sum(pd.qcut(features[name], 4, labels=False) + 1 for name in GROUPS["body"]) / 2
    assert compute_group_values(holdout_study.conditional).body.tolist() == expected.tolist()


@pytest.mark.parametrize("is_binary", [False, True])
def test_shuffled_outcome_is_at_chance_with_no_associations(is_binary):
    table = make_cohort_table(200)
    y = np.random.default_rng(1).permutation(table.pop("stay"))
    result = shapward.study(table, y > 3 if is_binary else y, folds=3, refits=not is_binary, **FAST_OPTIONS)
    assert result.at_chance
    assert get_warning_kinds(result)[0] == "chance"
    assert "out-of-fold" in result.notes[0]
    assert {*result.validity.evidence, *result.validity_groups.evidence, *result.findings.evidence} == {
        "model"
    }
    assert result.stable_players.associated_in.sum() == 0


@pytest.mark.parametrize("unseen_subject_count", [0, 50])
def test_outcome_tests_exclude_subjects_in_multiple_partitions(unseen_subject_count):
    table = make_cohort_table(300).assign(part=["training"] * 150 + ["validation"] * 50 + ["test"] * 100)
    table.loc[200 : 299 - unseen_subject_count, "patient_id"] = table.patient_id[
        : 100 - unseen_subject_count
    ].to_numpy()
    result = shapward.study(table, "stay", split_column="part", refits=False, **FAST_OPTIONS)
    assert "patients" in get_warning_kinds(result)
    assert (result.validity.evidence["age"] != "model") == bool(unseen_subject_count)
    assert result.validity.outcome.count() == (unseen_subject_count or 100)


def test_study_accepts_model_without_tree_splits():
    result = shapward.study(make_cohort_table(60), "stay", folds=3, **FAST_OPTIONS | {"reg_alpha": 1e9})
    assert result.at_chance
    assert not result.marginal.values.to_numpy().any()
    assert result.agreement.tau.isna().all()


def test_pretrained_model_is_explained_and_requires_rows_option():
    training_table, table = make_cohort_table(seed=1), make_cohort_table()
    model = xgboost.XGBRegressor(n_estimators=30, max_depth=3, n_jobs=1).fit(
        training_table[NUMERIC_FEATURES], training_table.stay
    )
    with pytest.raises(shapward.OptionError, match="`rows` is required"):
        shapward.study(table, "stay", model=model)
    with pytest.raises(shapward.OptionError, match="'confounders' apply only to training"):
        shapward.study(table, "stay", model=model, rows="held-out", confounders=["habit"])
    result = shapward.study(table, "stay", model=model, background=training_table[:80], rows="held-out")
    assert result.marginal.values.equals(
        shapward.shapley(model, table, background=training_table[:80]).values
    )
    assert result.performance["value"] == pytest.approx(
        model.score(table[NUMERIC_FEATURES], table.stay), abs=1e-5
    )
    assert result.validity.evidence["age"] == "adjusted"

    training_rows_result = shapward.study(
        training_table, "stay", model=model, rows="training", background_rows=50
    )
    assert get_warning_kinds(training_rows_result) == ["untested"]
    assert set(training_rows_result.findings.evidence) == {"model"}


def test_linear_classifier_with_string_labels_has_no_interactions(tmp_path):
    training_table, table = (
        cohort_table.assign(stay=np.where(cohort_table.stay > 3, "long", "short"))
        for cohort_table in (make_cohort_table(seed=1), make_cohort_table(150))
    )
    model = LogisticRegression().fit(training_table[NUMERIC_FEATURES], training_table.stay)
    shapward.study(table, "stay", model=model, rows="held-out").save(tmp_path)
    result = shapward.load_result(tmp_path)
    assert result.interactions is None
    assert result.performance["value"] > 0.85
    assert result.sage.values.idxmax() == "age"


def test_shapward_model_identifies_its_training_rows(holdout_study):
    result = shapward.study(make_cohort_table(2000), "stay", model=holdout_study, background_rows=50)
    assert result.marginal.values.index.equals(holdout_study.marginal.values.index)
    assert result.performance["value"] == pytest.approx(holdout_study.performance["value"])
