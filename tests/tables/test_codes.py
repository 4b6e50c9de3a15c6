import numpy as np
import pandas as pd
import pytest

from shapward import OptionError, TableError
from shapward.tables import get_row_ids, read_table, validate_missing_codes, write_frame
from shapward.tables.missing_codes import detect_numeric_codes

CSV_WITH_MISSING_CODES = "id,iq,hand,age\n9,100,R,9\n2,-9999,-9999,30\n3,-9999.0,L,unknown\n"
RNG = np.random.default_rng(0)
AGES = RNG.integers(20, 90, 200)


@pytest.mark.parametrize(
    ("regular_values", "extra_values", "expected_codes"),
    [
        (AGES, [-9999], [-9999]),
        (AGES, [999, -99, np.nan], [-99, 999]),
        (AGES[:1], [-999, -9999], [-9999, -999]),
        ([], [-9999, np.nan], [-9999]),
        (AGES % 5, [77, 77, 99, 99], [77, 99]),
        (RNG.normal(size=50), np.float32([-999.9]), [-999.9]),
        (AGES, [99, 99, 99], []),  # plausible maximum age
        (AGES[:5] % 15, [99, 99], []),  # too few regular values
        (AGES * 7, [999], []),  # triglycerides
        (AGES - 1010, [-999], []),  # Hounsfield units
        (AGES - 100, [-99], []),  # percentage change
        (AGES % 5, [777], []),
        ([np.nan], [np.inf], []),
    ],
)
def test_detects_only_outlying_codes(regular_values, extra_values, expected_codes):
    assert (
        detect_numeric_codes(np.concatenate([regular_values, extra_values]).astype(float)) == expected_codes
    )


@pytest.mark.parametrize("repeat_count", [1, 2000])
@pytest.mark.parametrize("code", [-9999, 999, np.float32(-999.9)])
def test_rejects_undeclared_code_in_small_and_large_tables(code, repeat_count):
    ages = np.tile(AGES, repeat_count)
    table = pd.DataFrame({"age": ages, "words": "a", "coded": np.append(ages[1:], code).astype(type(code))})
    validate_missing_codes(table, ["age", "words"])
    with pytest.raises(TableError, match="'coded' contains"):
        validate_missing_codes(table, table.columns)


def test_detects_no_codes_in_lognormal_samples():
    rng = np.random.default_rng(1)
    for _ in range(3000):
        values = rng.lognormal(rng.uniform(0, 9), rng.uniform(0.1, 1), rng.integers(3, 500))
        assert not detect_numeric_codes(values.round() * rng.choice([-1, 1]))


def test_rejects_only_columns_with_undeclared_codes(file_writer, table_reader):
    table, report = table_reader(file_writer(CSV_WITH_MISSING_CODES))
    assert [column.suspect_codes for column in report.columns] == [[], [-9999], [-9999], []]
    validate_missing_codes(table, ["age"])
    validate_missing_codes(table, ["iq"], declared_codes=[-9999])
    with pytest.raises(TableError, match=r"'iq' contains -9999.*'hand'.*missing_codes=\[-9999\]"):
        validate_missing_codes(table, table.columns)


@pytest.mark.parametrize(
    "codes",
    [
        [-9999, "unknown", 9],
        "-9999, unknown,9",
        ["-9999", "unknown", "9.0"],
        '{"*": [-9999], "age": [9, "unknown"]}',
    ],
)
def test_masks_declared_codes_except_in_id_column(codes, file_writer, table_reader):
    table, _ = table_reader(file_writer(CSV_WITH_MISSING_CODES), missing_codes=codes)
    assert table.count().to_dict() == {"id": 3, "iq": 1, "hand": 2, "age": 1}
    assert table["age"].dtype == float
    validate_missing_codes(table, table.columns)


def test_resolved_columns_persist_through_slicing_and_storage(file_writer, table_reader, tmp_path):
    table, report = table_reader(file_writer(CSV_WITH_MISSING_CODES), missing_codes={"iq": []})
    assert table["iq"].min() == -9999
    assert not report.columns[1].suspect_codes
    write_frame(table.iloc[1:], tmp_path / "part")
    validate_missing_codes(table_reader(tmp_path / "part")[0], ["iq"])
    with pytest.raises(TableError, match="'hand'"):
        validate_missing_codes(table, ["iq", "hand"])


def test_validates_and_resolves_codes_in_dataframe_input():
    frame = pd.DataFrame({"iq": [100, -9999]}, index=["a", "b"])
    with pytest.raises(TableError, match="read_table"):
        validate_missing_codes(frame, ["iq"])
    validate_missing_codes(read_table(frame, missing_codes=[]), ["iq"])
    assert read_table(frame, missing_codes=-9999)["iq"].dropna().to_dict() == {"a": 100}
    assert frame["iq"].min() == -9999


@pytest.mark.parametrize(
    "option", [{"missing_codes": {"IQ": [1]}}, {"missing_codes": "[1"}, {"id_columns": "ID"}]
)
def test_rejects_invalid_option(option, file_writer):
    with pytest.raises(OptionError, match=next(iter(option))):
        read_table(file_writer(CSV_WITH_MISSING_CODES), **option)


@pytest.mark.parametrize(
    ("text", "expected_column"),
    [
        (",site_id,SUB_ID\n0,1,51\n1,1,52\n", "SUB_ID"),
        (",x\n4,1\n9,1\n", "Unnamed: 0"),
        ("name,x\nb,1\na,1\n", "name"),
        ("participant_id,x\na,1\na,2\nb,1\nc,1\n", "participant_id"),
        ("age,lipid,patient\n61,5,0\n62,6,1\n63,7,1\n", None),
    ],
)
def test_detects_id_column(text, expected_column, file_writer):
    table = read_table(file_writer(text))
    assert get_row_ids(table, None).name == expected_column
    assert get_row_ids(table, None, exclude=[expected_column]).equals(table.index)
    with pytest.raises(TableError, match="no id column 'absent'"):
        get_row_ids(table, "absent")
