import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapward import TableError, read_table

CANONICAL_CSV = "id,age,bmi,sex\n007,63,25.5,Male\n008,41,-1.25,Female\n009,70,,Male\n"
EXPECTED_TABLE = pd.DataFrame(
    {
        "id": ["007", "008", "009"],
        "age": [63, 41, 70],
        "bmi": [25.5, -1.25, np.nan],
        "sex": ["Male", "Female", "Male"],
    }
)
CSV_HEADER, CSV_BODY = CANONICAL_CSV.split("\n", 1)
CSV_VARIANTS = {
    "clean": CANONICAL_CSV,
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "bars": CANONICAL_CSV.replace(",", "|"),
    "decimal comma": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "aligned with spaces": CANONICAL_CSV.replace(",,", ",NA,").replace(",", "   "),
    "space after separator": CANONICAL_CSV.replace(",", ", "),
    "space before quote": CANONICAL_CSV.replace(",Male", ', "Male"'),
    "windows": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "old mac": CANONICAL_CSV.replace("\n", "\r"),
    "utf-16": CANONICAL_CSV.replace(",", "\t").encode("utf-16"),
    "separator hint": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "title": "Cohort, second wave\n\n" + CANONICAL_CSV,
    "padded title": "Cohort,,,\nRows,3,,\n,,,\n" + CANONICAL_CSV,
    "comments": "# made on 2 May, 10:00, by export, version 2.1\n" + CANONICAL_CSV,
    "group names": ",Body,,Other\n" + CANONICAL_CSV,
    "units": f"{CSV_HEADER}\n,years,kg/m2,-\n{CSV_BODY}",
    "totals": CANONICAL_CSV + "Total,174,24.25,\nMean,58,12.1,\n",
    "footnote": CANONICAL_CSV + ",,,\nWeighed without shoes,,,\n",
    "blank rows": CANONICAL_CSV.replace("008", ",,,\n  \n\n008") + ",,,\n",
    "trailing separator": CANONICAL_CSV.replace("\n", ",\n"),
    "trailing separator in rows": f"{CSV_HEADER}\n" + CSV_BODY.replace("\n", ",\n"),
    "code fence": f"```csv\n{CANONICAL_CSV}```\n",
    "typographic": CANONICAL_CSV.replace("-", "−").replace("63", "６３").replace("Female", "\xa0Female "),
    "missing word": CANONICAL_CSV.replace(",,", ",n/a,"),
    "gzip": gzip.compress(CANONICAL_CSV.encode()),
    "bzip2": bz2.compress(CANONICAL_CSV.encode()),
    "xz": lzma.compress(CANONICAL_CSV.encode()),
    "zstd": pa.compress(CANONICAL_CSV.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_parse_to_expected_table(variant, file_writer, table_reader):
    table, report = table_reader(file_writer(CSV_VARIANTS[variant], "upload"))
    pd.testing.assert_frame_equal(table, EXPECTED_TABLE)
    assert report.id_column == "id"


@pytest.mark.parametrize(
    ("encoding", "cell_text"),
    [("utf-8", "Roë Félä-Vuç"), ("cp1252", "Männlich"), ("cp1252", "µmol/L")],
)
def test_detects_encoding_from_last_cell(encoding, cell_text, file_writer):
    text = "x,word\n" + "1,plain\n" * 200_000 + f"2,{cell_text}\n"
    assert read_table(file_writer(text.encode(encoding)))["word"].iloc[-1] == cell_text


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=30), st.sampled_from([",.", ";,"]))
def test_floats_are_read_exactly(tmp_path_factory, numbers, separator_and_mark):
    path = tmp_path_factory.getbasetemp() / "floats.csv"
    text = "x,y\n" + "".join(f"{number!r},0.5\n" for number in numbers)
    path.write_text(text.translate(str.maketrans(",.", separator_and_mark)))
    assert read_table(path)["x"].tolist() == numbers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('x,y\n"1,234",0.5\n950,2.5\n', [1234, 950]),
        ('x,y\n"1,234.5",1\n"2,000",2\n', [1234.5, 2000]),
        ("x;y\n1.234;0,5\n950;2,5\n", [1234, 950]),
        ("x;y\n1,234;0,5\n950;2,5\n", [1.234, 950]),
        ("x;y\n1\xa0234,5;1\n7;2\n", [1234.5, 7]),
        ("x;y\n2.450;1\n2.731;2\n", [2.45, 2.731]),
        ('x,answers\n2.564,"1,2"\n2.200,"2,3"\n', [2.564, 2.2]),
        ('[{"x": 2.564, "y": "1,2"}, {"x": 950, "y": "2,3"}]', [2.564, 950]),
    ],
)
def test_infers_decimal_mark_from_other_cells(text, expected, file_writer, table_reader):
    assert table_reader(file_writer(text))[0]["x"].tolist() == expected


def test_ambiguous_decimal_mark_is_reported(file_writer, table_reader):
    table, report = table_reader(file_writer("x\ty\n1,234\t1\n950\t2\n"))
    assert table["x"].tolist() == ["1,234", "950"]
    assert "decimals or thousands" in report.columns[0].notes[0]
    with pytest.raises(TableError, match=r"'1\.234' may mark decimals or thousands"):
        read_table(file_writer("x;y\n1.234;1\n950;2\n"))


def test_reports_non_numeric_cell_in_last_row(file_writer, table_reader):
    table, report = table_reader(file_writer("x;y\n" + "1,5;1\n" * 40_000 + "NA;1\n<0,1;2\n"))
    non_numeric_cells = table["x"][pd.to_numeric(table["x"], errors="coerce").isna() & table["x"].notna()]
    assert non_numeric_cells.to_dict() == {40_001: "<0,1"}
    assert report.columns[0].type == "mixed"
    assert "'<0,1' in row 40002" in report.columns[0].notes[0]


@pytest.mark.parametrize("negative_format", ["({})", "{}-"])
def test_reports_majority_of_accounting_negatives(negative_format, file_writer, table_reader):
    cells = ["0.5", *map(negative_format.format, [1.5, 2.5, 3.5])]
    _, report = table_reader(file_writer("y,x\n" + "".join(f"1,{cell}\n" for cell in cells)))
    assert report.columns[1].type == "mixed"
    assert f"{cells[1]!r} in row 2" in report.columns[1].notes[0]


def test_keeps_ambiguous_missing_tokens_as_categories(file_writer, table_reader):
    table, _ = table_reader(
        file_writer("x,pain,region,sex,test\n1,None,NA,NA,NA\nNA,Mild,EU,Male,\n3,None,AS,Male,high\n")
    )
    assert table["pain"].tolist() == ["None", "Mild", "None"]
    assert table["region"].tolist() == ["NA", "EU", "AS"]
    assert table["test"][0] == "NA"
    assert table["sex"].isna().tolist() == [True, False, False]
    assert table_reader(file_writer("x,sex\n1,NA\n2,Male\n"))[0]["sex"].tolist() == ["NA", "Male"]


@pytest.mark.parametrize(
    "ids",
    [["0012", "12"], ["1.10", "1.1"], ["1E5", "2E5"], ["12345678901234567890", "9" * 20], ["9" * 18, "1"]],
)
@pytest.mark.parametrize("name", ["subject", "code"])
def test_preserves_id_text(ids, name, file_writer, table_reader):
    table, _ = table_reader(
        file_writer(f"x,{name}\n1,{ids[0]}\n2,{ids[1]}\n"), id_columns="code" if name == "code" else None
    )
    assert table[name].astype(str).tolist() == ids
    assert table.attrs["id_column"] == name


def test_parses_booleans_and_zero_padded_integers(file_writer, table_reader):
    table, _ = table_reader(file_writer("a,b,month\nTRUE,true,01\nFalse,,01\nfalse,FALSE,12\n"))
    assert table["a"].tolist() == [True, False, False]
    assert table["b"].tolist() == [True, pd.NA, False]
    assert table["month"].tolist() == [1, 1, 12]


@pytest.mark.parametrize(
    ("text", "expected_columns"),
    [
        ("0.5,2\n1.5,3\n", [0, 1]),
        ("5.0e-01 2.0e+00\n1.5e+00 3.0e+00\n", [0, 1]),
        ("0,1\n0.5,2\n1.5,3\n", ["0", "1"]),
        ("id,2019,2020\na,1.5,2\nb,2.5,3\n", ["id", "2019", "2020"]),
        ('"x" "y"\n"a" 1 2\n"b" 3 4\n', ["Unnamed: 0", "x", "y"]),
        (",sex,site\na,M,York\nb,F,Hull\n", ["Unnamed: 0", "sex", "site"]),
        ("chest pain\nat rest\nat rest\n", ["chest pain"]),
        ("# x y\n1 2\n3 4\n", ["x", "y"]),
        ("# visits,y\n1,2\n3,4\n", ["# visits", "y"]),
        ("x,x,y,y\n1,1,2,3\n4,4,5,6\n", ["x", "y (1)", "y (2)"]),
    ],
)
def test_detects_column_names(text, expected_columns, file_writer, table_reader):
    table, _ = table_reader(file_writer(text))
    assert (table.columns.tolist(), len(table)) == (expected_columns, 2)


def test_keeps_data_rows_resembling_totals_or_blank_rows(file_writer, table_reader):
    assert len(table_reader(file_writer("surgery,age\nTotal,60\nPartial,50\nTotal,70\n"))[0]) == 3
    assert len(table_reader(file_writer("surgery,age\nPartial,60\nPartial,50\nTotal,70\n"))[0]) == 3
    assert len(table_reader(file_writer("surgery,age\nPartial,60\nPartial,50\nTotal,110\n"))[0]) == 2
    assert len(table_reader(file_writer('y\n1\n""\n2\n""\n'))[0]) == 4
    assert len(table_reader(file_writer("a,b\n1,\n,\n,2\n3,4\n"))[0]) == 4
    assert len(table_reader(file_writer("id,a,b\np 1,1,2\np 2,3,4\np 3,,\n"))[0]) == 3


@given(st.integers(0, 2**32))
def test_pandas_csv_round_trips(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(2, 40)
    categories = ["None", "Total", "a, b", "x; y", "no pain", 'said "no"', "#1", "1-2", "Größe"]
    column_factories = [
        lambda: rng.integers(0, 3000, row_count),
        lambda: rng.normal(5, 2, row_count).round(rng.integers(1, 5)),
        lambda: np.where(rng.random(row_count) < 0.4, np.nan, rng.normal(size=row_count)),
        lambda: rng.choice(categories, row_count),
    ]
    column_names = rng.choice(
        ["age", "BMI (kg/m2)", "a, b", "Total", "2019", "dose; mg", "# visits"], 5, replace=False
    )
    frame = pd.DataFrame(
        {name: column_factories[rng.integers(4)]() for name in column_names[: rng.integers(1, 6)]}
    )
    frame.insert(rng.integers(len(frame.columns) + 1), "y", rng.normal(size=row_count))
    path = tmp_path_factory.getbasetemp() / "any.csv"
    separator, decimal_mark = rng.choice([",.", ";,", ";.", "\t.", "\t,"])
    frame.to_csv(path, sep=separator, decimal=decimal_mark, index=False)
    pd.testing.assert_frame_equal(read_table(path), frame, check_exact=True)


def test_quoted_cell_preserves_separators_and_newlines(file_writer, table_reader):
    table, _ = table_reader(file_writer('x,note\n1,"tired, dizzy\nand ""cold"", twice, at night"\n2,\n'))
    assert table["note"][0] == 'tired, dizzy\nand "cold", twice, at night'


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (CANONICAL_CSV + "010,5,2,5,Male\n", "Line 5 has 5 cell.* header has 4"),
        (CANONICAL_CSV + "010,5", "Line 5 has 2 cell"),
        (CANONICAL_CSV.replace("Female", '"Female'), "quote"),
        (CANONICAL_CSV.replace("Male", '"'), "quote"),
    ],
)
def test_reports_malformed_row(text, expected_message, file_writer):
    with pytest.raises(TableError, match=expected_message):
        read_table(file_writer(text))
