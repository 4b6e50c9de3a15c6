"""Tests that reading a binary format does not change or lose values."""

import zipfile
from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlsxwriter

from shapward import read_table
from shapward.models.schema.conventions import share_declared_codes
from shapward.models.schema.encoding import compute_category_codes

DURATION_SECONDS = [6 * 3600, 30 * 3600, 54 * 3600 + 0.5, -3600]


@pytest.mark.parametrize(
    ("file_format", "display_format", "units_per_second"),
    [("sav", "DTIME11", 1), ("sav", "TIME8", 1), ("xport", "TIME8.", 1), ("dta", "%tcHH:MM:SS", 1000)],
)
def test_statistical_durations_are_seconds(
    file_format, display_format, units_per_second, tmp_path, table_reader
):
    frame = pd.DataFrame({"stay": np.multiply(DURATION_SECONDS, units_per_second)})
    write_file = getattr(pyreadstat, f"write_{file_format}")
    write_file(frame, tmp_path / "t", variable_format={"stay": display_format})
    assert table_reader(tmp_path / "t")[0]["stay"].tolist() == DURATION_SECONDS


@pytest.mark.parametrize("number_format", ["[h]:mm:ss", "h:mm"])
@pytest.mark.parametrize("is_1904", [False, True])
def test_excel_durations_are_seconds(number_format, is_1904, tmp_path):
    expected = [*DURATION_SECONDS, 1800, 86_400, 70 * 86_400 + 60]
    if number_format == "h:mm":
        expected.remove(-3600)  # Excel displays a negative time as #####
    with xlsxwriter.Workbook(tmp_path / "t", {"date_1904": is_1904}) as workbook:
        duration_format = workbook.add_format({"num_format": number_format})
        workbook.add_worksheet().write_column("A1", ["stay", *np.divide(expected, 86_400)], duration_format)
    assert read_table(tmp_path / "t")["stay"].tolist() == expected


@pytest.mark.parametrize(("lower", "upper"), [(90, 99), (90, np.inf)])
def test_spss_missing_range_applies_to_later_tables(lower, upper, tmp_path, table_reader):
    ranges = {"score": [{"lo": lower, "hi": upper}, -1]}
    pyreadstat.write_sav(pd.DataFrame({"score": [3.0, 95.0]}), tmp_path / "t", missing_ranges=ranges)
    background, _ = table_reader(tmp_path / "t")
    for values in ([89.5, 90, 97.5, -1], [89.5, "90", 97.5, -1]):
        data, _ = share_declared_codes(pd.DataFrame({"score": values}), background)
        assert data["score"].isna().tolist() == [False, True, True, True]
    table = read_table(pd.DataFrame({"score": [89, 90, 99, None, 100]}), missing_codes=["90 thru 99"])
    assert table["score"].dropna().tolist() == [89, 100]


@pytest.mark.parametrize("file_format", ["sav", "xport", "dta"])
def test_statistical_dates_round_trip(file_format, tmp_path, table_reader):
    days = [date(1931, 5, 17), date(2024, 2, 29)]
    timestamps = [datetime(1955, 1, 2, 3, 4, 5), datetime(2024, 2, 29, 23, 59, 59)]
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "day": [*days, None], "moment": [*timestamps, None]})
    getattr(pyreadstat, f"write_{file_format}")(frame, tmp_path / "t")
    table, _ = table_reader(tmp_path / "t")
    assert (table["day"].dropna().tolist(), table["moment"].dropna().tolist()) == (days, timestamps)


@pytest.mark.parametrize("file_format", ["dta", "parquet"])
def test_date_out_of_range_is_missing(file_format, tmp_path, table_reader):
    if file_format == "dta":
        frame = pd.DataFrame({"x": [1.5, 2.5], "day": [3653.0, 1e9]})
        pyreadstat.write_dta(frame, tmp_path / "t", variable_format={"day": "%td"})
    else:
        pq.write_table(pa.table({"x": [1.5, 2.5], "day": pa.array([0, 10**9], pa.date32())}), tmp_path / "t")
    table, report = table_reader(tmp_path / "t")
    assert (table["x"].tolist(), table["day"].dropna().tolist()) == ([1.5, 2.5], [date(1970, 1, 1)])
    assert "1 date(s) outside" in report.columns[1].notes[0]


@pytest.mark.parametrize("file_format", ["sav", "dta"])
def test_codes_that_share_label_keep_it(file_format, tmp_path, table_reader):
    labels = {"site": {1: "Lung", 2: "Other", 3: "Other"}}
    write_file = getattr(pyreadstat, f"write_{file_format}")
    write_file(pd.DataFrame({"site": [1, 2, 3]}), tmp_path / "t", variable_value_labels=labels)
    table, report = table_reader(tmp_path / "t")
    assert report.columns[0].value_labels == {"Lung": 1, "Other": [2, 3]}
    assert compute_category_codes(table["site"], ["Lung", "Other"], None).tolist() == [0, 1, 1]


@pytest.mark.parametrize("file_format", ["sav", "xport", "dta"])
def test_invalid_byte_affects_only_its_string(file_format, tmp_path, table_reader):
    path, frame = tmp_path / "t", pd.DataFrame({"marker": [15.5, 80.0], "unit": ["Xmol", "Größe"]})
    getattr(pyreadstat, f"write_{file_format}")(frame, path, column_labels=["Xmol/L", "Unit"])
    path.write_bytes(path.read_bytes().replace(b"Xmol", b"\xb5mol"))
    assert table_reader(path)[0].to_dict("list") == {"marker": [15.5, 80.0], "unit": ["µmol", "Größe"]}
    assert read_table(path, encoding="cp437")["unit"][0] == "╡mol"


def test_parquet_keeps_binary_cells_and_long_decimal_ids(tmp_path, table_reader):
    ids = ["123456789012345678", "123456789012345679"]
    columns = {"id": pa.array(ids).cast(pa.decimal128(38, 0)), "unit": [b"\xb5mol", b""]}
    pq.write_table(pa.table(columns), tmp_path / "t")
    assert table_reader(tmp_path / "t")[0].to_dict("list") == {
        "id": list(map(int, ids)),
        "unit": ["\\xb5mol", ""],
    }


def test_merged_ranges_fill_their_cells(tmp_path, table_reader):
    with xlsxwriter.Workbook(tmp_path / "t") as workbook:
        sheet = workbook.add_worksheet()
        for cell_range, value in {
            "B2:E2": "Eye clinic",
            "B3:B4": "id",
            "C3:C4": "age",
            "D3:E3": "Pressure",
            "B5:B6": "P1",
            "C5:C6": 40,
            "D6:E6": 17,
            "B7:B8": "P2",
            "C7:C8": 50,
            "D7:D8": 18,
            "E7:E8": 19,
            "B10:E10": "Measured in the morning",
        }.items():
            sheet.merge_range(cell_range, value)
        sheet.write_row("D4", ["before", "after"])
        sheet.write_row("D5", [15, 16])
    assert table_reader(tmp_path / "t")[0].to_dict("list") == {
        "id": ["P1", "P1", "P2"],
        "age": [40, 40, 50],
        "before": [15, 17, 18],
        "after": [16, 17, 19],
    }


def test_reads_xlsx_with_parts_at_package_root(tmp_path):
    frame = pd.DataFrame({"age": [50, 60], "bmi": [22.5, 31.5]})
    frame.to_excel(tmp_path / "source.xlsx", index=False, engine="xlsxwriter")
    with zipfile.ZipFile(tmp_path / "source.xlsx") as source, zipfile.ZipFile(tmp_path / "t", "w") as target:
        for name in source.namelist():
            content = source.read(name).replace(b'"/xl/', b'"/').replace(b'"xl/', b'"')
            target.writestr(name.removeprefix("xl/"), content)
    pd.testing.assert_frame_equal(read_table(tmp_path / "t"), frame)
