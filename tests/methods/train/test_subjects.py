import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import shapward
from shapward.tables.subject_ids import identify_subjects
from tests.methods.study.cohorts import FAST_OPTIONS, get_exclusion_reasons


def make_visit_table(header, subject_count=60, visit_count=4, noise=0.05):
    """Return shuffled visits whose outcome is independent of the features."""
    rng = np.random.default_rng(1)
    subjects = rng.permutation(np.arange(subject_count).repeat(visit_count))
    values = rng.normal(size=(subject_count, 4))[subjects] + noise * rng.normal(size=(len(subjects), 4))
    return pd.DataFrame(values, columns=["a", "b", "c", "y"]).assign(**{header: 7 * subjects + 100})


def train_model(table, **options):
    return shapward.train(table, "y", threads=1, **FAST_OPTIONS | options)


def count_folds_per_subject(result, subjects):
    return result.predictions.fold.groupby(subjects.to_numpy()).nunique().max()


@pytest.mark.parametrize("header", ["src_subject_id", "patient_nbr", "animal_id", "MouseID", "id"])
@pytest.mark.parametrize(("subject_count", "visit_count"), [(60, 4), (6, 10)])
def test_id_column_groups_rows_for_any_header_and_subject_count(header, subject_count, visit_count):
    table = make_visit_table(header, subject_count, visit_count, noise=0.7)
    result = train_model(table)
    assert count_folds_per_subject(result, table[header]) == 1
    assert f"Patients are identified by {header!r}." in result.notes


@pytest.mark.parametrize("convert_ids", [int, float, "name {}".format])
@pytest.mark.parametrize(
    ("subject_count", "visit_count", "noise"), [(60, 4, 0.3), (100, 2, 0.3), (6, 20, 0.05)]
)
def test_near_identical_rows_require_subject_column(convert_ids, subject_count, visit_count, noise):
    table = make_visit_table("code", subject_count, visit_count, noise)
    table["code"] = table.code.map(convert_ids)
    with pytest.raises(shapward.TableError, match=r"'code' are near-identical.*subject_column='none'"):
        train_model(table)


@pytest.mark.parametrize("option_name", ["subject_column", "split_by"])
def test_declared_column_prevents_leakage(option_name):
    table = make_visit_table("code")
    result = train_model(table, **{option_name: "code"})
    assert count_folds_per_subject(result, table.code) == 1
    assert "code" in get_exclusion_reasons(result)
    assert result.accounting.set_index("step").rows["people"] == 60
    assert result.performance["value"] < 0.2


@pytest.mark.parametrize("header", ["code", "patient_id"])
def test_subject_column_none_declares_independent_rows(header):
    result = train_model(make_visit_table(header), subject_column="none")
    assert result.accounting.set_index("step").rows["people"] == 240


def test_ids_of_sites_visits_and_arms_are_not_subjects():
    table = make_visit_table("animal_id")
    table = table.assign(visit_id=table.groupby("animal_id").cumcount(), site_id=table.animal_id % 3)
    assert identify_subjects(table, None, None).columns == ["animal_id"]
    independent_table = make_visit_table("code", 200, 1).assign(arm_id=np.arange(200) % 3)
    assert identify_subjects(independent_table, None, None).indices.max() == 199


@pytest.mark.parametrize("method", [shapward.validity, shapward.patterns])
def test_outcome_tests_use_one_row_per_declared_subject(method):
    table = make_visit_table("code")
    values = table[["a", "b", "c"]].to_numpy()
    with pytest.raises(shapward.TableError, match="Set subject_column"):
        method(table, values, "y", "held-out", features=["a", "b", "c"])
    assert method(table, values, "y", "held-out", subject_column="code").performance["rows"] == 60


@pytest.mark.parametrize(("subject_count", "visit_count"), [(60, 4), (6, 10)])
def test_study_explains_one_row_per_declared_subject(subject_count, visit_count):
    table = make_visit_table("code", subject_count, visit_count)
    result = shapward.study(table, "y", subject_column="code", refits=False, threads=1, **FAST_OPTIONS)
    assert len(result.marginal.values) == subject_count
    assert result.record["options"]["subject_column"] == "code"


@pytest.mark.parametrize(
    ("subject_column", "message"),
    [("absent", "is not a column"), ("partial", "no missing values, got 1"), ("y", "cannot also be")],
)
def test_rejects_invalid_subject_column(subject_column, message):
    table = make_visit_table("code")
    with pytest.raises(shapward.ShapwardError, match=message):
        train_model(table.assign(partial=table.code.where(table.index > 0)), subject_column=subject_column)


def test_correlated_and_derived_columns_are_not_subject_markers():
    rng = np.random.default_rng(0)
    age, diagnosis = rng.integers(20, 80, 500), pd.Series(rng.integers(25, size=500))
    tables = [
        pd.DataFrame({"age": age, "square": age**2, "y": age + rng.normal(size=500)}),
        pd.get_dummies(diagnosis).assign(diagnosis=diagnosis, age=age, a=rng.random(500), y=rng.random(500)),
        datasets.load_iris(as_frame=True).frame,
        datasets.load_breast_cancer(as_frame=True).frame.round(1),
    ]
    for table in tables:
        assert identify_subjects(table, None, None).indices.max() > 0.98 * len(table)


def test_public_datasets_need_no_subject_column(shared_directory):
    paths = [path for path in (shared_directory / "data").glob("*/**/*.*") if path.is_file()]
    assert paths
    for path in paths:
        table = shapward.read_table(path)
        subjects = identify_subjects(table, table.attrs.get("id_column"), None)
        assert subjects.indices.max() > 0.85 * len(table), path.name
