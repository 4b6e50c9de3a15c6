import json
import re

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import stats

import shapward
from tests.statistics.cohorts import (
    get_effect_findings,
    get_interaction_findings,
    make_cohort,
    make_normal_table,
    make_product_tensor,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LABEL_OPTIONS = {
    "units": {"glucose": "mg/dL"},
    "labels": {"glucose": "Fasting glucose"},
    "value_units": "points",
}


@pytest.fixture(scope="module")
def held_out_result():
    return shapward.patterns(*make_cohort(), "held-out", **LABEL_OPTIONS)


def get_reference_paths(shared_directory, dataset_name):
    return [
        shared_directory / "data" / "cle-sh" / dataset_name / file_name
        for file_name in ("features.csv", "shap.csv")
    ]


@pytest.mark.parametrize("dataset_name", ["MS", "BC", "HF", "DR", "IBD"])
def test_matches_cle_sh_reference_datasets(shared_directory, dataset_name):
    expected = json.loads((shared_directory / "reference" / "cle-sh" / f"{dataset_name}.json").read_text())
    result = shapward.patterns(
        *get_reference_paths(shared_directory, dataset_name),
        selection_test="paired-t" if dataset_name == "DR" else "auto",
    )
    assert len(result.selected) == expected["paper_table_2"]["n"]
    assert result.selected == [feature["feature"] for feature in expected["features"]]
    r2 = result.fits[result.fits["partner"].isna()].set_index(["feature", "family"])["r2"]
    for feature in expected["features"]:
        assert result.types[feature["feature"]] == feature["type"]
        for family, reference_r2 in (feature["multistart_r2"] or {}).items():
            assert r2[feature["feature"], family] >= reference_r2 - 0.01
    if dataset_name == "MS":
        assert "above about 100 " in get_effect_findings(result)["sentence"]["BloodGlucose"]
        assert "above about 150 " in get_effect_findings(result)["sentence"]["Triglycerides"]


def test_default_selection_test_selects_all_dr_features(shared_directory):
    assert len(shapward.patterns(*get_reference_paths(shared_directory, "DR")).selected) == 19


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({}, 15),
        ({"candidate_num_max": 14}, 12),
        ({"candidate_num_min": 3, "candidate_num_max": 9}, 3),
        ({"candidate_num_min": 16, "candidate_num_max": 30}, 24),
        ({"p_feature_selection": 1e-300}, 10),
        ({"manual_num": 2}, 2),
    ],
)
def test_selects_cutoff_with_largest_distance_to_next(options, expected_count):
    scales = np.repeat([8.0, 3, 1], [12, 3, 9])
    signs = pd.DataFrame(np.random.default_rng(0).choice([-1, 1], (30, 24))).add_prefix("x")
    values = signs * scales * np.linspace(1, 1.5, 30)[:, None]
    assert shapward.patterns(signs * 0, values, **options).selected == list(signs)[:expected_count]


def test_recovers_patterns_effect_sizes_and_thresholds(held_out_result):
    findings = get_effect_findings(held_out_result)
    assert findings["pattern"].to_dict() == {
        "glucose": "sigmoid",
        "age": "linear",
        "sodium": "quadratic",
        "sex": "categories",
        "stage": "categories",
        "noise": "linear",
    }
    assert findings["threshold"][["glucose", "sodium"]].tolist() == pytest.approx([110, 140], abs=0.1)
    assert findings["size"][["sex", "stage"]].tolist() == pytest.approx([0.9, 0.7], abs=0.01)
    assert ((findings["low"] < findings["size"]) & (findings["size"] < findings["high"])).all()
    assert findings["direction"]["age"] == "lower"
    assert held_out_result.types["stage"] == "discrete"
    pairs = held_out_result.tukey[held_out_result.tukey["partner"].isna()]
    assert list(pairs["reject"]) == list(pairs["second"] == "4")
    assert get_interaction_findings(held_out_result).empty


def test_sentences_match_evidence_grade(held_out_result):
    findings = get_effect_findings(held_out_result)
    assert set(findings["evidence"].drop("noise")) == {"adjusted"}
    assert re.match(
        r"Fasting glucose above about 110 mg/dL, .* is associated with higher risk .* also after adjusting"
        r" for .* higher by 2\.\d+ points \(95% interval",
        findings["sentence"]["glucose"],
    )
    assert "sex = male, compared with sex = female" in findings["sentence"]["sex"]
    assert "model's prediction of risk" in findings["sentence"]["noise"]
    assert "did not confirm" in findings["sentence"]["noise"]
    assert "associated" not in findings["sentence"]["noise"]
    assert not findings["sentence"].str.contains("cause|lead|increase|decrease|raise|reduce|effect").any()


@pytest.mark.parametrize(("rows", "reason"), [(None, "no outcome"), ("training", "trained on these rows")])
def test_untested_findings_report_skip_reason(rows, reason):
    data, values, outcome = make_cohort(200)
    findings = shapward.patterns(data, values, outcome if rows else None, rows).findings
    assert set(findings["evidence"]) == {"model"}
    assert findings["p_outcome"].isna().all()
    assert findings["sentence"].str.contains(f"not tested .*{reason}").all()


def test_outcome_requires_rows_option():
    with pytest.raises(shapward.OptionError, match="rows"):
        shapward.patterns(*make_cohort(50))


@pytest.mark.parametrize(("scale", "shift"), [(1 / 18, 0), (1e9, 0), (1e-9, 0), (1.8, 32)])
def test_findings_are_invariant_to_affine_feature_transform(held_out_result, scale, shift):
    data, values, outcome = make_cohort()
    numeric_columns = ["glucose", "age", "sodium", "stage", "noise"]
    data[numeric_columns] = data[numeric_columns] * scale + shift
    findings = shapward.patterns(data, values, outcome, "held-out").findings
    unit_dependent_columns = ["sentence", "subject", "baseline", "region", "threshold"]
    pd.testing.assert_frame_equal(
        findings.drop(columns=unit_dependent_columns),
        held_out_result.findings.drop(columns=unit_dependent_columns),
    )
    np.testing.assert_allclose((findings["threshold"] - shift) / scale, held_out_result.findings["threshold"])


def test_handles_missing_constant_and_non_ascii_columns(held_out_result, tmp_path):
    data, values, outcome = make_cohort()
    data.loc[0, ["glucose", "sex"]] = np.nan
    data.loc[1, "stage"] = 9
    outcome[2] = np.nan
    data["site"], values["site"], data["empty"], values["empty"] = 1, 0.0, np.nan, 0.0
    new_names = {"sodium": "β-creatinine (mg/dL)"}
    result = shapward.patterns(
        data.rename(columns=new_names), values.rename(columns=new_names), outcome, "held-out"
    )
    findings, expected = (
        get_effect_findings(result),
        get_effect_findings(held_out_result).rename(index=new_names),
    )
    pd.testing.assert_frame_equal(findings[["pattern", "evidence"]][:6], expected[["pattern", "evidence"]])
    assert findings["sentence"][new_names["sodium"]].startswith(new_names["sodium"])
    assert findings.loc["glucose", ["rows", "missing"]].tolist() == [599, 1]
    assert result.types["site"] == result.types["empty"] == "constant"
    categories = result.categories[result.categories["partner"].isna()].set_index(["feature", "category"])
    singleton_categories = categories.loc[[("stage", "9"), ("sex", "(missing)"), ("glucose", "(missing)")]]
    assert (singleton_categories["rows"] == 1).all()
    assert singleton_categories[["mean", "p"]].isna().all(axis=None)
    assert any("1 of 600 rows" in note for note in result.notes)
    result.save(tmp_path)
    loaded_result = shapward.load_result(tmp_path)
    assert loaded_result.summary() == result.summary()
    pd.testing.assert_frame_equal(loaded_result.fits, result.fits)


@pytest.mark.parametrize("row_count", [1, 2, 6, 12, 25])
def test_accepts_small_row_counts(row_count):
    data, values, outcome = make_cohort(row_count)
    assert len(get_effect_findings(shapward.patterns(data, values, outcome, "out-of-fold"))) == 6
    assert len(shapward.validity(data, values, outcome, rows="held-out")) == 6


def test_missing_values_are_a_category():
    data, values, outcome = make_cohort()
    missing_mask = np.arange(len(data)) < 60
    data.loc[missing_mask, ["glucose", "noise"]] = np.nan
    values.loc[missing_mask, "glucose"] = 5
    values["noise"] = missing_mask * 1.0
    findings = get_effect_findings(shapward.patterns(data, values, outcome + 3 * missing_mask, "held-out"))
    assert "In the 60 rows where glucose is missing" in findings["sentence"]["glucose"]
    assert findings["sentence"]["noise"].startswith(
        "A missing noise, compared with a recorded one, is associated"
    )


def test_applies_user_category_labels():
    data, values, _ = make_cohort(200)
    result = shapward.patterns(data, values, level_labels={"stage": {"4": "metastatic"}}, label="death")
    assert (
        "prediction of death is higher for stage = metastatic"
        in get_effect_findings(result)["sentence"]["stage"]
    )
    with pytest.raises(shapward.OptionError, match="'glucos'"):
        shapward.patterns(data, values, units={"glucos": "mg/dL"})


def test_partners_match_shap_approximate_interactions():
    shap = pytest.importorskip("shap")
    data = make_normal_table(400, "abcdef").round(1)
    matrix = xgboost.DMatrix(data, data["a"] * data["d"] + data["b"] * (data["e"] > 0))
    values = xgboost.train({"nthread": 1}, matrix, 15).predict(matrix, pred_contribs=True)[:, :-1]
    partners = shapward.patterns(data, values).ranking.set_index("feature")["partner"]
    for name in data:
        assert partners[name] == data.columns[shap.utils.approximate_interactions(name, values, data)[0]]


@pytest.mark.parametrize(("case", "discrete_columns"), [(1, "ab"), (2, "a"), (3, "b"), (4, "")])
def test_detects_each_interaction_case(case, discrete_columns):
    data = make_normal_table(900)
    for name in discrete_columns:
        data[name] = data[name].round().clip(-1, 1)
    values = make_product_tensor(data, 0.8).sum(axis=2) + make_normal_table(900, seed=1).to_numpy() / 20
    outcome = values.sum(axis=1) + make_normal_table(900, seed=2)["a"]
    result = shapward.patterns(data, values, outcome, "held-out")
    findings = get_interaction_findings(result).set_index("feature")
    assert findings["partner"].to_dict() == {"a": "b", "b": "a"}
    assert set(findings["evidence"]) == {"associated"}
    assert result.interactions.set_index("feature")["case"]["a"] == case

    stratum_count = 3 if "b" in discrete_columns else 2
    pair_query = "feature == 'a' and partner == 'b'"
    first_stratum_mask = data["b"] == -1 if "b" in discrete_columns else data["b"] <= data["b"].mean()
    if case <= 2:
        assert len(result.comparisons.query(pair_query)) == stratum_count
        assert len(result.tukey.query(pair_query)) == 3 * stratum_count
        samples = [values[first_stratum_mask & (data["a"] == category), 0] for category in (-1, 0, 1)]
        row = result.comparisons.query(pair_query).iloc[0]
        reference_test = {"ANOVA": stats.f_oneway, "Kruskal-Wallis": stats.kruskal}[row["test"]]
        assert row["p"] == pytest.approx(reference_test(*samples).pvalue, rel=1e-6, abs=0)
    else:
        fits = result.fits.query(pair_query)
        assert (len(fits), fits["rows"].iloc[0]) == (stratum_count, first_stratum_mask.sum())
        assert fits["a"].iloc[0] == pytest.approx(
            np.polyfit(data["a"][first_stratum_mask], values[first_stratum_mask, 0], 1)[0]
        )
        assert len(result.margins.query(pair_query)) == stratum_count * (stratum_count - 1) / 2


@pytest.mark.parametrize("rows", ["held-out", "out-of-fold"])
@pytest.mark.parametrize("has_interaction", [False, True])
def test_tensor_pairs_are_tested_against_outcome(has_interaction, rows):
    data = make_normal_table(800)
    margin = make_product_tensor(data, has_interaction).sum(axis=(1, 2))
    outcome = margin + np.random.default_rng(1).logistic(size=800) > 0
    findings = get_interaction_findings(shapward.patterns(data, make_product_tensor(data), outcome, rows))
    assert set(findings["feature"]) == {"a", "b"}
    assert set(findings["evidence"]) == {"associated" if has_interaction else "model"}


@pytest.mark.parametrize("seed", range(6))
def test_additive_model_has_no_interaction_with_correlated_features(seed):
    data = make_normal_table([120, 1500][seed % 2], "abcd", seed)
    data["b"], data["c"] = data["a"] + data["b"] / 3, (data["a"] + data["c"] > 0) * 1
    outcome = np.sin(2 * data).sum(axis=1) + make_normal_table(len(data), seed=99)["a"]
    booster = xgboost.train({"max_depth": 1, "nthread": 1}, xgboost.DMatrix(data, outcome), 150)
    tree_contributions = booster.predict(xgboost.DMatrix(data), pred_contribs=True)[:, :-1]
    for values in tree_contributions, np.sin(2 * data), shapward.interactions(booster, data):
        assert get_interaction_findings(shapward.patterns(data, values, outcome, "held-out")).empty


def test_findings_are_independent_of_thread_count(held_out_result):
    single_thread_result = shapward.patterns(*make_cohort(), "held-out", threads=1, **LABEL_OPTIONS)
    pd.testing.assert_frame_equal(single_thread_result.findings, held_out_result.findings, check_exact=True)
