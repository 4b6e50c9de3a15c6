import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from shapward import ShapwardError, TableError
from shapward.tables import get_row_ids, load_table, read_table, store_table, write_frame
from shapward.tables.formats import readstat

TABLE = pd.DataFrame(
    {
        "id": ["007", "008", "009"],
        "x": [1.234, 0.0, np.nan],
        "y": [-2.5, 1e-7, 12345.678],
        "pain": ["None", "Mild", None],
    }
)


def write_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data/table.csv", TABLE.to_csv(index=False))
        archive.writestr("__MACOSX/._table.csv", "")


WRITERS = {
    "xlsx": lambda path: TABLE.to_excel(path.open("wb"), index=False, engine="openpyxl"),
    "parquet": TABLE.to_parquet,
    "parquet with the id as index": TABLE.set_index("id").to_parquet,
    "json records": lambda path: TABLE.to_json(path, orient="records", indent=1),
    "json lines": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "json split": lambda path: TABLE.to_json(path, orient="split"),
    "json table": lambda path: TABLE.to_json(path, orient="table", index=False),
    "spss": lambda path: pyreadstat.write_sav(TABLE, path, row_compress=True),
    "stata": lambda path: pyreadstat.write_dta(TABLE, path),
    "old stata": lambda path: TABLE.to_stata(path, write_index=False, version=114),
    "sas": lambda path: pyreadstat.write_xport(TABLE, path),
    "zip": write_zip,
}


@pytest.mark.parametrize("file_format", WRITERS)
def test_detects_format_from_content(file_format, tmp_path, table_reader, monkeypatch):
    monkeypatch.setattr(readstat, "BATCH_CELL_COUNT", 8)
    WRITERS[file_format](tmp_path / "wrong.csv")
    table, report = table_reader(tmp_path / "wrong.csv")
    pd.testing.assert_frame_equal(table, TABLE, check_exact=True)
    assert [column.type for column in report.columns] == ["text", "number", "number", "text"]


@pytest.mark.parametrize("file_format", WRITERS)
def test_corrupt_file_parses_or_raises_shapward_error(file_format, tmp_path, file_writer):
    WRITERS[file_format](tmp_path / "whole")
    original_bytes = np.fromfile(tmp_path / "whole", dtype=np.uint8)
    rng = np.random.default_rng(0)
    rejection_count = 0
    for _ in range(30):
        corrupt_bytes = original_bytes[
            : rng.choice([len(original_bytes), rng.integers(1, len(original_bytes))])
        ].copy()
        corrupt_bytes[rng.integers(len(corrupt_bytes), size=2)] = rng.integers(256, size=2)
        try:
            read_table(file_writer(corrupt_bytes.tobytes()))
        except ShapwardError:
            rejection_count += 1
    assert rejection_count


def test_reads_spss_missing_codes_and_value_labels(tmp_path, table_reader):
    labels = {"day": {1: "Monday", 9: "Unknown"}}
    days = pd.DataFrame({"day": [1.0, 9.0]})
    pyreadstat.write_sav(days, tmp_path / "t.sav", variable_value_labels=labels, missing_ranges={"day": [9]})
    table, report = table_reader(tmp_path / "t.sav")
    np.testing.assert_array_equal(table["day"], [1, np.nan])
    assert table.attrs["value_labels"]["day"] == report.columns[0].value_labels == {"Monday": 1, "Unknown": 9}


def test_locates_table_in_multi_sheet_workbook(tmp_path, table_reader):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Data")
    for row in (
        [],
        [None, "Wave 2"],
        [],
        [None, "id", "x", "y"],
        [None, 1, 1.234, "2,5"],
        [None, 2, "#DIV/0!", "1,5"],
    ):
        sheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    table, report = table_reader(tmp_path / "t.xlsx")
    pd.testing.assert_frame_equal(table, pd.DataFrame({"id": [1, 2], "x": [1.234, np.nan], "y": [2.5, 1.5]}))
    assert all(phrase in " ".join(report.notes) for phrase in ("Sheet 'Data'", "1 error cell"))
    sheet["C5"] = "=1+1"
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(TableError, match="never been calculated"):
        read_table(tmp_path / "t.xlsx")


def test_reads_json_key_present_only_in_last_record(file_writer, table_reader):
    table, _ = table_reader(file_writer("[" + '{"x": 0.1},' * 120_000 + '{"y": true}]'))
    assert table.count().to_dict() == {"x": 120_000, "y": 1}


@pytest.mark.parametrize("memory_order", "CF")
def test_reads_npy_matrix_and_tensor(memory_order, tmp_path, table_reader):
    tensor = np.asarray(np.random.default_rng(0).normal(size=(4, 3, 3)), order=memory_order)
    np.save(tmp_path / "t.npy", tensor)
    np.testing.assert_array_equal(table_reader(tmp_path / "t.npy")[0]["0:2"], tensor[:, 0, 2])
    np.save(tmp_path / "t.npy", tensor[0])
    pd.testing.assert_frame_equal(table_reader(tmp_path / "t.npy")[0], pd.DataFrame(tensor[0]))


INDEXES = [
    pd.RangeIndex(3),
    pd.RangeIndex(5, 8),
    pd.Index(["b", "a", "b"], name="x"),
    pd.date_range("2020-01-01", periods=3),
    pd.MultiIndex.from_arrays([["a", "a", "b"], [1, 2, 1]], names=["person", None]),
]


@pytest.mark.parametrize("index", INDEXES)
def test_dataframe_round_trips_through_storage(index, tmp_path, table_reader):
    frame = pd.DataFrame(
        {
            "id": [7.0, 8.0, 9.0],
            "x": np.float32([0.1, np.nan, np.inf]),
            0: [" NA", "1", None],
            "grade": pd.Categorical(["low", None, "high"], ["low", "unused", "high"], ordered=True),
            "stage": pd.Categorical([3, 1, 3], [3, 2, 1]),
            "None": pd.Categorical([0.5, np.inf, 0.5]),
            "flag": pd.array([True, None, False]),
        },
        index=index,
    )
    write_frame(frame, tmp_path / "frame")
    table, _ = table_reader(tmp_path / "frame")
    pd.testing.assert_frame_equal(table, frame, check_exact=True, check_freq=False)
    assert get_row_ids(table, None).equals(index)


def test_reads_parquet_from_pandas_and_pyarrow(tmp_path, table_reader):
    frame = pd.DataFrame({"grade": pd.Categorical(["b", "a", "b"], ["c", "b", "a"])}, index=[4, 2, 9])
    frame.to_parquet(tmp_path / "t", row_group_size=2)
    pd.testing.assert_frame_equal(table_reader(tmp_path / "t")[0], frame)
    decimals = pa.array(["0.3", "2.675"]).cast(pa.decimal128(10, 3))
    pq.write_table(pa.table({"x": decimals, "list": [[1], [2]], "gap": [None, None]}), tmp_path / "t")
    table, report = table_reader(tmp_path / "t")
    assert table["x"].tolist() == [0.3, 2.675]
    assert [column.type for column in report.columns] == ["number", "empty"]
    assert "'list'" in report.notes[0]


def test_column_subset_includes_id_column(tmp_path):
    TABLE.to_parquet(tmp_path / "upload")
    store_table([(tmp_path / "upload", "t.parquet")], tmp_path / "stored")
    column_subset = load_table(io.BytesIO((tmp_path / "stored").read_bytes()), ["y", "absent"])
    pd.testing.assert_frame_equal(column_subset, TABLE[["id", "y"]])
    column_subset.loc[0, "y"] = 1.0
    assert get_row_ids(column_subset, None).tolist() == ["007", "008", "009"]


def test_loads_format_version_1_and_rejects_newer_version(tmp_path):
    metadata_json = (
        '{"format":1,"columns":{"id":{"name":"id"},"0":{"name":0,"levels":["b","a"],"settled":true}},'
        '"index":{},"id_column":"id","notes":[]}'
    )
    arrow_table = pa.table({"id": [5], "0": ["a"]})
    pq.write_table(arrow_table.replace_schema_metadata({"shapward.table": metadata_json}), tmp_path / "t")
    table = load_table(tmp_path / "t")
    assert (table[0].cat.codes.tolist(), table.attrs) == ([1], {"id_column": "id", "settled": ["0"]})
    newer_metadata_json = metadata_json.replace('"format":1', '"format":2')
    pq.write_table(
        arrow_table.replace_schema_metadata({"shapward.table": newer_metadata_json}), tmp_path / "t"
    )
    with pytest.raises(TableError, match="newer Shapward"):
        load_table(tmp_path / "t")
