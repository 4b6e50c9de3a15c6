from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from shapward import TableError, read_table

pytestmark = pytest.mark.filterwarnings("ignore:The join left out")


def test_join_matches_pandas_merge(tmp_path, table_reader):
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame({"id": rng.permutation(20_000)[:19_000], name: rng.normal(size=19_000)})
        for name in "abc"
    ]
    frames[0].to_csv(tmp_path / "a", index=False)
    frames[1].astype(float).to_parquet(tmp_path / "b")
    frames[2].astype({"id": str}).to_parquet(tmp_path / "c")
    table, report = table_reader(*(tmp_path / name for name in "abc"))
    pd.testing.assert_frame_equal(table, frames[0].merge(frames[1]).merge(frames[2]), check_exact=True)
    assert report.join.n_unmatched == pd.concat(frames)["id"].nunique() - len(table)


def test_merges_duplicates_and_reports_conflicts(file_writer, table_reader):
    first_path = file_writer(
        "id,age\na,30\nb,40\nb,40\nc,50\nc,51\nd,60\ne,\nf,80\n,1\nonly,5\n", "first.csv"
    )
    second_path = file_writer("id,x,age\nf,6,80\ne,5,70\nd,4,61\nc,3,50\nb,2,40\na,1,30.0\n", "second.csv")
    table, report = table_reader(first_path, second_path)
    assert table.to_dict("list") == {"id": list("abef"), "age": [30, 40, 70, 80], "x": [1, 2, 5, 6]}
    assert (report.join.unmatched_ids, report.join.conflicting_ids) == (["only"], ["c", "d"])
    assert (report.join.merged_rows, report.join.merged_columns) == (1, ["age"])
    with pytest.warns(UserWarning, match="1 unmatched and 2 conflicting"):
        assert "'c', 'd'" in read_table([first_path, second_path]).attrs["notes"][-1]


@pytest.mark.parametrize("file_order", list(permutations(["visits", "patients", "genes"])), ids="-".join)
def test_many_to_one_join_matches_pandas_merge(file_order, tmp_path, table_reader):
    rng = np.random.default_rng(0)
    frames = {
        "visits": pd.DataFrame({"visit_id": range(200), "patient_id": rng.integers(0, 60, 200)}),
        "patients": pd.DataFrame({"patient_id": rng.permutation(60)[:50], "age": rng.integers(20, 90, 50)}),
        "genes": pd.DataFrame({"patient_id": rng.permutation(60)[:55], "apoe": rng.integers(0, 3, 55)}),
    }
    for name, frame in frames.items():
        frame.to_csv(tmp_path / name, index=False)
    table, report = table_reader(*(tmp_path / name for name in file_order))
    first, second, third = (frames[name] for name in file_order)
    expected = first.merge(second).merge(third)
    pd.testing.assert_frame_equal(table, expected, check_like=True)
    for file in report.join.files:
        kept_count = frames[file.name]["patient_id"].isin(expected["patient_id"]).sum()
        assert (file.rows_read, file.rows_kept) == (len(frames[file.name]), kept_count)
        assert file.rows_unmatched == file.rows_read - kept_count


def test_many_to_one_join_keeps_equal_visits_and_warns_of_dropped_rows(file_writer):
    visit_path = file_writer("id,age\na,30\na,30\na,31\nb,40\nc,5\nc,6\n,7\n", "visits.csv")
    with pytest.warns(UserWarning, match="left out 3 row.*4 of 7 in visits.csv, 2 of 2 in patients.csv"):
        table = read_table([visit_path, file_writer("id,age\na,30\nb,40\n", "patients.csv")])
    assert table.to_dict("list") == {
        "id": list("aaab"),
        "age_visits": [30, 30, 31, 40],
        "age_patients": [30, 30, 30, 40],
    }


def test_rejects_many_to_many_join(file_writer):
    paths = file_writer("id,x\na,1\na,2\n", "a.csv"), file_writer("id,y\na,3\na,4\n", "b.csv")
    with pytest.raises(TableError, match=r"many-to-many.*a\.csv.*b\.csv.*id_columns"):
        read_table(paths)


def test_rejects_files_with_different_kinds_of_id(file_writer):
    contents = "patient_id,age\n1,50\n2,60\n", "visit_id,patient_id\n1,2\n2,2\n", "visit_id,ldl\n1,3\n2,4\n"
    with pytest.raises(TableError, match="different kinds of id"):
        read_table([file_writer(content, f"{index}.csv") for index, content in enumerate(contents)])


def test_renames_conflicting_columns(file_writer, table_reader):
    table, _ = table_reader(
        file_writer(
            "Measure:volume\tCSF\t5th-Ventricle\teTIV\na\t900\t0\t1684160\nb\t800\t0\t7\n", "one.tsv"
        ),
        file_writer("Measure:mean\tCSF\t5th-Ventricle\teTIV\na\t40\t0\t1684159.8\nb\t41\t0\t7\n", "two.tsv"),
        file_writer("participant_id,score\na,1\nb,2\n", "before.csv"),
        file_writer("participant_id,score\na,3\nb,4\n", "after.csv"),
    )
    assert table.iloc[0].to_dict() == {
        "participant_id": "a",
        "CSF_volume": 900,
        "CSF_intensity": 40,
        "5th-Ventricle_volume": 0,
        "5th-Ventricle_intensity": 0,
        "eTIV": 1684160,
        "score_before": 1,
        "score_after": 3,
    }


@pytest.mark.parametrize(
    "option",
    ["scan", [None, "scan"], ["scan", "id"], ",scan", {"b.csv": "scan"}, "b.csv=scan", '["id", "scan"]'],
)
def test_id_columns_selects_join_key(option, file_writer, table_reader):
    files = file_writer("id,x\ns1,1\ns2,2\n", "a.csv"), file_writer("subject,scan\n7,s2\n8,s1\n", "b.csv")
    assert table_reader(*files, id_columns=option)[0]["subject"].tolist() == [8, 7]
    with pytest.raises(TableError, match=r"no id in common.*'scan' of b\.csv"):
        read_table(files)


def test_row_number_column_is_not_join_key(file_writer, table_reader):
    table, _ = table_reader(
        file_writer(",id,x\n0,a,1\n1,b,2\n", "a.csv"), file_writer(",id,y\n0,b,20\n1,a,10\n", "b.csv")
    )
    assert table["y"].tolist() == [10, 20]


def test_joins_dataframes_on_index():
    frames = pd.DataFrame({"x": [1, 2]}, index=["a", "b"]), pd.DataFrame({"y": [20, 10]}, index=["b", "a"])
    assert read_table(frames).to_dict("list") == {"id": ["a", "b"], "x": [1, 2], "y": [10, 20]}


@pytest.mark.parametrize(
    ("second_csv", "expected_message"),
    [
        ("id,x\nc,1\nd,2\n", "concatenate their rows"),
        ("bmi,y\n20.5,1\n21.5,2\n", "contains no string or integer ids"),
    ],
)
def test_rejects_unjoinable_files(second_csv, expected_message, file_writer):
    with pytest.raises(TableError, match=expected_message):
        read_table([file_writer("id,x\na,1\nb,2\n", "a.csv"), file_writer(second_csv, "b.csv")])
