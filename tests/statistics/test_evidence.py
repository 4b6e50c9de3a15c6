import numpy as np
import pandas as pd
import pytest

import shapward
from tests.statistics import fdr_simulation
from tests.statistics.cohorts import (
    get_effect_findings,
    get_interaction_findings,
    make_cohort,
    make_normal_table,
)


def draw_noise(row_count, seed):
    return np.random.default_rng([seed, 1]).normal(size=row_count)


def test_simulated_fdr_and_power_are_within_bounds():
    metrics = pd.concat(
        [fdr_simulation.simulate_design(design, 2) for design in fdr_simulation.DESIGNS]
    ).mean()
    # At an error rate of 5%, the probability of false discoveries in more than 3 of 16 runs is below 1%.
    assert metrics[["noise: patterns", "noise: validity"]].max() <= 3 / 16
    assert metrics.filter(like="FDR").max() <= 0.1
    assert metrics["proxy adjusted"] <= 0.1
    assert metrics.filter(like="power").min() >= 0.6


def test_out_of_fold_test_controls_error_rate_under_outcome_leakage():
    """Use maximal leakage: every contribution equals the tested outcome."""
    false_positive_flags = []
    for seed in range(60):
        data, y = make_normal_table(200, "abcd", seed), draw_noise(200, seed)
        table = shapward.validity(data, np.tile(y[:, None], 4), y, rows="out-of-fold")
        assert (table["q_linear"] < 1e-9).all()
        false_positive_flags.append((table["evidence"] != "model").any())
    assert np.mean(false_positive_flags) <= 0.1


def test_noise_feature_in_interaction_is_not_associated():
    data = make_normal_table(2000, ["real", "idle"])
    values = data.assign(idle=data["real"] * data["idle"] / 4)
    table = shapward.validity(
        data, values, data["real"] ** 2 + data["real"] + draw_noise(2000, 0), rows="held-out"
    )
    assert table.loc["idle", "q_smooth"] < 1e-6
    assert list(table["evidence"]) == ["adjusted", "model"]


def test_effect_with_wrong_sign_is_not_associated():
    data = make_normal_table(300, "a")
    table = shapward.validity(data, -data, data["a"] + draw_noise(300, 0), rows="held-out")
    assert table.loc["a", "p_linear"] < 1e-9
    assert table.loc["a", "evidence"] == "model"
    assert "no better than chance" in table.notes[0]


@pytest.mark.parametrize("rows", ["held-out", "out-of-fold"])
def test_proxy_is_not_adjusted_under_misspecified_main_effect(rows):
    data = make_normal_table(4000, ["real", "proxy"])
    data["proxy"] = data["real"] + data["proxy"] / 3
    values = data.assign(real=np.sign(data["real"]))
    outcome = 2 * data["real"] + np.exp(data["real"] / 2) + draw_noise(4000, 0)
    assert list(shapward.validity(data, values, outcome, rows=rows)["evidence"]) == ["adjusted", "associated"]


def test_nonlinear_main_effect_does_not_confirm_proxy_interaction():
    data = make_normal_table(5000, "ab")
    data["b"] = data["a"] + data["b"] / 3
    values = data.add(data["a"] * data["b"] / 2, axis=0)
    findings = get_interaction_findings(
        shapward.patterns(data, values, np.exp(data["a"] / 1.5) + draw_noise(5000, 0), "held-out")
    )
    assert set(findings["evidence"]) == {"model"}


def test_collinear_features_are_not_graded_adjusted():
    data = make_normal_table(300, "a").assign(b=lambda table: 2 * table["a"])
    table = shapward.validity(data, data, data["a"] + draw_noise(300, 0), rows="held-out")
    assert list(table["evidence"]) == ["associated"] * 2


def test_single_row_or_caseless_category_is_not_associated():
    data = pd.DataFrame({"rare": np.arange(400) < 1, "few": np.arange(400) >= 390}).astype(float)
    table = shapward.validity(data, data * [1, -1], np.arange(400) < 12, rows="held-out")
    assert list(table["evidence"]) == ["model", "model"]
    assert list(table["outcome_test"]) == ["not tested", "not passed"]


def test_conditional_values_are_graded_at_most_associated():
    data = make_normal_table(200)
    outcome = data["a"] + data["b"] + draw_noise(200, 0)

    def predict_sum(x):
        return np.asarray(x)[:, :2].sum(axis=1)

    for method, expected_grade in (("marginal", "adjusted"), ("conditional", "associated")):
        result = shapward.shapley(predict_sum, data, method=method, tolerance=0.2)
        assert list(shapward.validity(data, result, outcome, rows="held-out")["evidence"]) == [
            expected_grade,
            expected_grade,
            "model",
        ]


def test_grades_feature_groups():
    data, values, outcome = make_cohort()
    groups = {"blood": ["glucose", "sodium"], "person": ["age", "sex", "stage"]}
    group_values = pd.DataFrame({name: values[columns].sum(axis=1) for name, columns in groups.items()})
    group_values["noise"] = values["noise"]
    table = shapward.validity(data, group_values.to_numpy(), outcome, rows="held-out", groups=groups)
    assert table["evidence"].to_dict() == {"blood": "adjusted", "person": "adjusted", "noise": "model"}
    findings = get_effect_findings(shapward.patterns(data, group_values, outcome, "held-out", groups=groups))
    assert findings["sentence"]["blood"].startswith("blood is associated with risk")
    with pytest.raises(shapward.TableError, match="`groups`"):
        shapward.validity(data, group_values, outcome, rows="held-out")


def test_training_rows_have_regression_tests_but_model_grade(tmp_path):
    shapward.validity(*make_cohort(), rows="training").save(tmp_path)
    table = shapward.load_result(tmp_path)
    assert table.loc["glucose", "q_linear"] < 1e-9
    assert set(table["evidence"]) == {"model"}
    assert set(table["outcome_test"]) == {"not tested"}


def test_positive_option_selects_case_categories():
    data, values, outcome = make_cohort()
    data["status"] = np.select([outcome > 2, outcome > 0], ["dead", "ill"], "well")
    result = shapward.validity(data, values, "status", rows="held-out", positive=["dead", "ill"])
    assert result.loc["glucose", "evidence"] == "adjusted"
    assert result.performance["auc"] > 0.85
    assert (
        "other class" in shapward.validity(data, values, "status", rows="held-out", positive="well").notes[1]
    )
