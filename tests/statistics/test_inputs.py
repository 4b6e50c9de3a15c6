"""All input formats produce the same validity table, and mismatched inputs raise specific errors."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xgboost

import shapward
from tests.statistics.cohorts import make_cohort

DATA, VALUES, OUTCOME = make_cohort(150)
DATA_WITH_OUTCOME = DATA.assign(risk=OUTCOME)
SUBJECT_IDS = pd.Index([f"P{i}" for i in range(150)], name="patient")
PERMUTATION = np.random.default_rng(0).permutation(150)


def compute_validity_table(data, values, outcome="risk", **options):
    return shapward.validity(data, values, outcome, rows="held-out", **options).table


def assert_matches_reference(table):
    pd.testing.assert_frame_equal(
        table, compute_validity_table(DATA_WITH_OUTCOME, VALUES), rtol=1e-5, atol=1e-12
    )


@pytest.mark.parametrize(
    "arguments",
    [
        (DATA_WITH_OUTCOME, VALUES.to_numpy()),
        (DATA_WITH_OUTCOME, [-VALUES.to_numpy(), VALUES.to_numpy()]),
        (DATA_WITH_OUTCOME, np.stack([-VALUES, VALUES], axis=2)),
        (DATA_WITH_OUTCOME[DATA_WITH_OUTCOME.columns[::-1]].assign(extra=1), VALUES),
        (DATA_WITH_OUTCOME.rename(columns=str.upper), VALUES),
        (DATA_WITH_OUTCOME.set_axis(SUBJECT_IDS), VALUES.set_axis(SUBJECT_IDS).iloc[PERMUTATION]),
        (
            DATA_WITH_OUTCOME.set_axis(SUBJECT_IDS).reset_index(),
            VALUES.set_axis(SUBJECT_IDS).iloc[PERMUTATION].reset_index(),
        ),
        (
            DATA_WITH_OUTCOME.set_axis(SUBJECT_IDS).reset_index(),
            VALUES.set_axis(SUBJECT_IDS).iloc[PERMUTATION],
        ),
        (DATA_WITH_OUTCOME, VALUES.iloc[PERMUTATION]),
        (DATA_WITH_OUTCOME.iloc[PERMUTATION], VALUES),
        (DATA_WITH_OUTCOME.set_axis(PERMUTATION), VALUES),
        (DATA.set_axis(PERMUTATION), VALUES.to_numpy(), OUTCOME.to_numpy()),
        (DATA, VALUES, OUTCOME.iloc[PERMUTATION]),
    ],
)
def test_in_memory_input_formats_are_equivalent(arguments):
    assert_matches_reference(compute_validity_table(*arguments))


@pytest.mark.parametrize("ids", [SUBJECT_IDS, 1000 + PERMUTATION, 1000.0 + PERMUTATION])
@pytest.mark.parametrize("id_position", [0, -1])
def test_detects_id_column_of_any_position_and_type(ids, id_position):
    values = VALUES.assign(key=ids).iloc[PERMUTATION].reset_index(drop=True)
    values = values if id_position else values[["key", *VALUES]]
    assert_matches_reference(compute_validity_table(DATA_WITH_OUTCOME.assign(key=ids), values))


def test_outcome_series_aligns_by_position_for_unlabelled_rows():
    data, values, outcome = (table.iloc[PERMUTATION] for table in (DATA, VALUES, OUTCOME))
    explanation = SimpleNamespace(
        values=values.to_numpy(), base_values=0, data=data.to_numpy(), feature_names=list(data)
    )
    assert_matches_reference(compute_validity_table(None, explanation, outcome))
    assert_matches_reference(compute_validity_table(data.to_numpy(), values.reset_index(drop=True), outcome))
    with pytest.raises(shapward.ShapwardError, match="150 values, but the data has 100 rows"):
        compute_validity_table(data[:100].reset_index(drop=True), values[:100].to_numpy(), OUTCOME)


def test_rejects_outcome_series_that_is_a_feature():
    with pytest.raises(shapward.ShapwardError, match="own features"):
        compute_validity_table(DATA_WITH_OUTCOME, VALUES.assign(risk=OUTCOME / 2), DATA_WITH_OUTCOME["risk"])


def test_sentences_name_positive_category():
    data = DATA.assign(status=np.where(OUTCOME.median() < OUTCOME, "dead", "alive"))
    findings = shapward.patterns(data, VALUES, "status", "held-out", positive="dead").findings
    assert "odds of status = dead" in findings["sentence"][0]


def test_repeated_subject_rows_do_not_change_evidence():
    repeated_indices = np.repeat(np.arange(150), 4)
    data = DATA_WITH_OUTCOME.assign(patient_id=SUBJECT_IDS).iloc[repeated_indices].reset_index(drop=True)
    result = shapward.validity(
        data, VALUES.iloc[repeated_indices].to_numpy(), "risk", "held-out", features=list(DATA)
    )
    columns = ["evidence", "p_outcome", "p_adjusted"]
    pd.testing.assert_frame_equal(result[columns], compute_validity_table(DATA_WITH_OUTCOME, VALUES)[columns])
    assert any("450 rows repeat a patient" in note for note in result.notes)


def test_stored_split_overrides_rows_option():
    model = shapward.train(DATA_WITH_OUTCOME, "risk", max_depth=2, n_estimators=5, folds=3)
    values = shapward.shapley(model, DATA_WITH_OUTCOME, background=DATA_WITH_OUTCOME[:20])
    for method in (shapward.validity, shapward.patterns):
        assert method(DATA_WITH_OUTCOME, values, "risk", rows="held-out").options.rows == "training"


def test_file_inputs_are_equivalent(tmp_path):
    data_path, values_path = tmp_path / "data.csv", tmp_path / "values.csv"
    DATA_WITH_OUTCOME.set_axis(SUBJECT_IDS).to_csv(data_path)
    VALUES.set_axis(SUBJECT_IDS).iloc[PERMUTATION].to_csv(values_path)
    np.save(tmp_path / "values.npy", VALUES.to_numpy())
    assert_matches_reference(compute_validity_table(data_path, values_path))
    assert_matches_reference(compute_validity_table(data_path, tmp_path / "values.npy"))
    DATA_WITH_OUTCOME.set_axis(PERMUTATION).to_csv(data_path)
    VALUES.set_axis(PERMUTATION).sort_index().to_csv(values_path)
    assert_matches_reference(compute_validity_table(data_path, values_path))
    assert_matches_reference(compute_validity_table(pd.read_csv(data_path), pd.read_csv(values_path)))
    assert_matches_reference(compute_validity_table(data_path, values_path, OUTCOME.set_axis(PERMUTATION)))


def test_rejects_pickled_array(tmp_path):
    np.save(tmp_path / "values.npy", VALUES.to_numpy(object))
    with pytest.raises(shapward.TableError, match="pickled"):
        compute_validity_table(DATA_WITH_OUTCOME, tmp_path / "values.npy")


def test_accepts_shap_explanation():
    shap = pytest.importorskip("shap")
    explanation = shap.Explanation(VALUES.to_numpy(), data=DATA.to_numpy(), feature_names=list(DATA))
    assert_matches_reference(compute_validity_table(None, explanation, OUTCOME))
    assert_matches_reference(
        compute_validity_table(DATA_WITH_OUTCOME[DATA_WITH_OUTCOME.columns[::-1]], explanation)
    )


def test_features_option_names_array_columns():
    assert_matches_reference(
        compute_validity_table(
            DATA_WITH_OUTCOME[DATA_WITH_OUTCOME.columns[::-1]].assign(extra=1),
            VALUES.to_numpy(),
            features=list(DATA),
        )
    )


@pytest.mark.parametrize("index", [pd.RangeIndex(150), SUBJECT_IDS])
def test_result_rows_are_aligned_with_data(index, tmp_path):
    data = DATA_WITH_OUTCOME.drop(columns="sex").set_axis(index)
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(data.drop(columns="risk"), data["risk"]), 5)
    rows = data.iloc[PERMUTATION[:100]]
    result = shapward.shapley(booster, rows)
    result.save(tmp_path)
    expected = compute_validity_table(rows, result.values.to_numpy())
    for arguments in (
        (data, result),
        (rows, tmp_path),
        (None, result, data["risk"]),
        (rows, tmp_path / "values.csv"),
    ):
        pd.testing.assert_frame_equal(compute_validity_table(*arguments), expected)
    with pytest.raises(shapward.OptionError, match="Pass `data`"):
        compute_validity_table(None, result)
    with pytest.raises(shapward.TableError, match="do not match those stored"):
        compute_validity_table(data.iloc[::-1].set_axis(index), result)


def test_multi_output_result_requires_output_index():
    data = DATA.drop(columns="sex")
    classes = pd.qcut(OUTCOME, 3, labels=False)
    booster_parameters = {"objective": "multi:softprob", "num_class": 3, "nthread": 1}
    result = shapward.shapley(xgboost.train(booster_parameters, xgboost.DMatrix(data, classes), 3), data)
    with pytest.raises(shapward.OptionError, match="output_index"):
        shapward.patterns(None, result)
    assert (
        compute_validity_table(None, result, classes, output_index=2, positive=2)["evidence"]["glucose"]
        == "adjusted"
    )


@pytest.mark.parametrize(
    ("data", "values", "expected_message"),
    [
        (DATA_WITH_OUTCOME, VALUES[:-1], "150 rows, but `values` has 149"),
        (DATA_WITH_OUTCOME, VALUES.to_numpy()[:, :5], "for 5 features, but the data has 6"),
        (DATA_WITH_OUTCOME, np.ones((150, 7)), "base value"),
        (DATA_WITH_OUTCOME, np.ones(150), r"shape \(150,\)"),
        (DATA_WITH_OUTCOME, VALUES.rename(columns={"age": "years"}), "'years'"),
        (DATA_WITH_OUTCOME, VALUES.assign(age=np.nan), "'age' in row 1"),
        (DATA_WITH_OUTCOME, VALUES.assign(age="x"), "must be numeric"),
        (DATA_WITH_OUTCOME, VALUES.assign(risk=0.5), "one of the model's own features"),
        (
            DATA_WITH_OUTCOME.set_axis(SUBJECT_IDS),
            VALUES.set_axis(SUBJECT_IDS + "x"),
            "150 row ids of `values` are not in `data`",
        ),
        (
            DATA_WITH_OUTCOME.set_axis(SUBJECT_IDS[PERMUTATION // 2]),
            VALUES.set_axis(SUBJECT_IDS[np.arange(150) // 2]),
            "repeat",
        ),
        (DATA_WITH_OUTCOME.assign(age=np.inf), VALUES, "infinite"),
        (DATA_WITH_OUTCOME.assign(age=["<30", *DATA["age"][1:]]), VALUES, "'<30'"),
        (DATA_WITH_OUTCOME.assign(age=[-9999] * 3 + [*DATA["age"][3:]]), VALUES, "-9999"),
        (DATA_WITH_OUTCOME.assign(age=pd.Timestamp("2020")), VALUES, "dates"),
        (None, VALUES, "`data` .* is required"),
    ],
)
def test_rejects_mismatched_inputs(data, values, expected_message):
    with pytest.raises(shapward.ShapwardError, match=expected_message):
        compute_validity_table(data, values)


def test_warns_on_permuted_rows_without_ids():
    result = shapward.patterns(DATA, VALUES.to_numpy()[PERMUTATION])
    assert "hardly follow" in result.notes[0]


def test_saves_mixed_text_and_numeric_column(tmp_path):
    shapward.patterns(DATA.assign(stage=DATA["stage"].replace({4: "late"})), VALUES).save(tmp_path)
    assert "stage = late" in " ".join(shapward.load_result(tmp_path).findings["sentence"])
