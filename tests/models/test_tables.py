"""Tests column matching and value encoding of the tables passed to a model."""

import numpy as np
import pandas as pd
import pytest

from shapward import ModelError, OptionError, TableError, load_model
from tests.models.cohorts import WARDS, assert_close, make_cohort
from tests.models.test_xgboost import predict_xgboost_margin, train_booster

TABLE, OUTCOME = make_cohort(with_ward=True)
TEXT_TABLE = TABLE.astype({"ward": object})
NUMERIC_TABLE = TABLE.drop(columns="ward")
SUBJECT_IDS = [f"p{i}" for i in range(len(TABLE))]


@pytest.fixture(scope="module")
def booster():
    return train_booster({}, TABLE, OUTCOME)


@pytest.fixture(scope="module")
def unnamed_booster():
    return train_booster({}, NUMERIC_TABLE.to_numpy(), OUTCOME)


def make_table_with_value(column, value):
    table = TEXT_TABLE.astype({column: object})
    table.loc[2, column] = value
    return table


@pytest.mark.parametrize(
    "table",
    [
        TEXT_TABLE.iloc[:, ::-1].assign(id=SUBJECT_IDS, outcome=OUTCOME),
        TEXT_TABLE.rename(columns=lambda name: f" {name.upper()}\xa0"),
        TEXT_TABLE.assign(AGE=0.0),
        TEXT_TABLE.assign(ward=TEXT_TABLE["ward"].str.title().fillna("") + " "),
        TABLE.assign(ward=TABLE["ward"].cat.reorder_categories(sorted(WARDS))),
        TEXT_TABLE.astype(str),
        TEXT_TABLE.fillna({"ward": "None"}),
        TEXT_TABLE.convert_dtypes(),
        TEXT_TABLE.convert_dtypes(dtype_backend="pyarrow"),
        TEXT_TABLE.set_axis([7] * len(TEXT_TABLE)),
    ],
    ids=range(10),
)
def test_equivalent_tables_give_equal_margins(booster, table):
    original_table = table.copy()
    assert_close(load_model(booster, missing=-999).predict(table), predict_xgboost_margin(booster, TABLE))
    pd.testing.assert_frame_equal(table, original_table)


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        (TEXT_TABLE.drop(columns="sbp"), "missing column.*'sbp'"),
        (pd.concat([TEXT_TABLE, TEXT_TABLE["sbp"]], axis=1), "'sbp' is duplicated"),
        (TEXT_TABLE.rename(columns={"sbp": "SBP"}).assign(Sbp=1), "'SBP', 'Sbp'"),
        (TEXT_TABLE.to_numpy(), "no column names"),
        (make_table_with_value("crp", "<0.5"), "'crp' has the text '<0.5' in row 3"),
        (make_table_with_value("crp", np.inf), "'crp' has an infinite value in row 3"),
        (make_table_with_value("ward", "dental"), "'ward' has 'dental' in row 3"),
        (TEXT_TABLE.assign(age=pd.Timestamp("2020-01-01")), "'age' has the text"),
    ],
    ids=range(8),
)
def test_rejects_incompatible_table_with_cause(booster, table, expected_message):
    with pytest.raises(TableError, match=expected_message):
        load_model(booster).predict(table)


def test_rejects_undeclared_missing_code(booster):
    table = TEXT_TABLE.fillna({"crp": -9999})
    with pytest.raises(TableError, match="9999"):
        load_model(booster).predict(table)
    assert_close(load_model(booster, missing=-9999).predict(table), predict_xgboost_margin(booster, TABLE))


def test_value_labels_map_codes_to_categories(booster):
    labels = {ward: 10 + code for code, ward in enumerate(sorted(WARDS))}
    table = TEXT_TABLE.assign(ward=TEXT_TABLE["ward"].map(labels))
    table.attrs["value_labels"] = {"ward": labels}
    assert_close(load_model(booster).predict(table), predict_xgboost_margin(booster, TABLE))


def test_booleans_and_declared_categories_encode_as_numbers():
    table = NUMERIC_TABLE.assign(smoker=OUTCOME > 1)
    booster = train_booster({}, table, OUTCOME)
    for smoker in (table["smoker"], table["smoker"].astype("boolean"), table["smoker"].astype(str)):
        assert_close(
            load_model(booster).predict(table.assign(smoker=smoker)), predict_xgboost_margin(booster, table)
        )
    text_table = table.assign(smoker=np.where(table["smoker"], "yes", "no"))
    assert_close(
        load_model(booster, categories={"Smoker": ["no", "yes"]}).predict(text_table),
        predict_xgboost_margin(booster, table),
    )


def test_unnamed_model_matches_columns_by_position_if_unambiguous(unnamed_booster):
    model, expected = (
        load_model(unnamed_booster),
        predict_xgboost_margin(unnamed_booster, NUMERIC_TABLE.to_numpy()),
    )
    table_with_id = NUMERIC_TABLE.assign(patient_id=SUBJECT_IDS)[["patient_id", *NUMERIC_TABLE]]
    table_with_outcome = table_with_id.assign(outcome=OUTCOME)
    for table in (NUMERIC_TABLE, NUMERIC_TABLE.to_numpy(), table_with_id):
        assert_close(model.predict(table), expected)
    for bound_model in (
        model.bind_tables(table_with_outcome, ignored_columns=["outcome"]),
        model.bind_tables(table_with_outcome, NUMERIC_TABLE),
    ):
        assert bound_model.features == tuple(NUMERIC_TABLE)
        assert_close(bound_model.predict(NUMERIC_TABLE.iloc[:, ::-1]), expected)
    for table in (
        table_with_outcome,
        table_with_id.drop(columns="crp").assign(patient_id=range(len(SUBJECT_IDS))),
    ):
        with pytest.raises(TableError, match="features="):
            model.predict(table)
    assert_close(
        load_model(unnamed_booster, features=list(NUMERIC_TABLE)).predict(table_with_outcome), expected
    )


@pytest.mark.parametrize(
    "options",
    [
        {"missing": "unknown"},
        {"features": ["a", "b"]},
        {"features": list(TABLE)[::-1]},
        {"categories": {"sex": ["F", "M"]}},
        {"categories": {"age": "FM"}},
        {"categories": {"age": {"F", "M"}}},
        {"categories": {"age": ["F", "F"]}},
        {"categories": ["F", "M"]},
    ],
)
def test_rejects_invalid_options(booster, options):
    with pytest.raises(OptionError):
        load_model(booster, **options)


def test_function_input_excludes_id_and_outcome(booster):
    model = load_model(lambda table: predict_xgboost_margin(booster, table))
    table = TABLE.assign(patient_id=SUBJECT_IDS, outcome=OUTCOME)[["patient_id", "outcome", *TABLE]]
    bound_model = model.bind_tables(table, ignored_columns=["outcome"])
    assert bound_model.features == tuple(TABLE)
    assert not bound_model.thread_safe
    assert_close(
        bound_model.predict_margin(bound_model.encode_features(table)),
        predict_xgboost_margin(booster, TABLE)[:, None],
    )


def test_function_receives_text_and_booleans_from_all_tables():
    def compute_score(table):
        return table["ward"].str.len() + ~table["smoker"]

    data = pd.DataFrame({"WARD": ["ICU", "onco"], "smoker": [True, False], "other": 1})
    background = pd.DataFrame({"smoker": [True, True], "ward": ["renal", "ICU"]})
    bound_model = load_model(compute_score, features=["ward", "smoker"]).bind_tables(data, background)
    assert [
        bound_model.predict_margin(bound_model.encode_features(table)).ravel().tolist()
        for table in (data, background)
    ] == [
        [3, 5],
        [5, 3],
    ]


def test_function_receives_digit_strings_as_text():
    table = pd.DataFrame({"site": ["007", "7", "007"]})
    assert load_model(lambda table: table["site"] == "007").predict(table).tolist() == [1, 0, 1]


def test_function_receives_array_for_array_input():
    rows = np.arange(6.0).reshape(3, 2)
    assert_close(load_model(lambda matrix: matrix[:, 1]).predict(rows), rows[:, 1])


@pytest.mark.parametrize(
    ("output", "task", "n_outputs"),
    [
        ([0.3], "unknown", 1),
        ([0.3, 0.7], "binary", 1),
        ([0.2, 0.3, 0.5], "multiclass", 3),
        ([2, 5], "unknown", 2),
    ],
)
def test_infers_task_and_output_count_from_function(output, task, n_outputs):
    bound_model = load_model(lambda table: np.tile(output, (len(table), 1))).bind_tables(NUMERIC_TABLE)
    assert (bound_model.task, bound_model.n_outputs) == (task, n_outputs)
    assert (
        bound_model.predict_margin(bound_model.encode_features(NUMERIC_TABLE))[0].tolist()
        == output[-n_outputs:]
    )


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [
        (lambda table: table["weight"], "KeyError"),
        (lambda table: 1.0, "for each row"),
        (lambda table: table["crp"], "missing or infinite"),
    ],
)
def test_function_failure_reports_cause(function, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        load_model(function).predict(NUMERIC_TABLE)


def test_rejects_single_text_value_in_numeric_function_input():
    with pytest.raises(TableError, match="'sbp' has the text 'high' in row 3"):
        load_model(lambda table: table["sbp"]).predict(make_table_with_value("sbp", "high"))
