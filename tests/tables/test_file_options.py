"""Tests of `sheet`, `header_rows`, `encoding` and `separator`, and of the errors that ask for them."""

import numpy as np
import pandas as pd
import pytest

from shapward import OptionError, TableError, read_table
from shapward.tables import describe_table
from shapward.tables.formats import text_file

NAMES = ["id", "age", "sex", "bmi"]
ROWS = [[f"P{index}", 40 + index, "FM"[index % 2], 20.5 + index] for index in range(6)]


@pytest.fixture(params=["csv", "xlsx"])
def rows_writer(request, tmp_path):
    def write_rows(rows):
        path, frame = tmp_path / f"table.{request.param}", pd.DataFrame(rows, dtype=object)
        (frame.to_csv if request.param == "csv" else frame.to_excel)(path, index=False, header=False)
        return path

    return write_rows


AMBIGUOUS_HEADERS = {
    "question text": ([NAMES, ["Your id", "How old are you?", "Your sex", "Body mass"]], [1], NAMES),
    "two description rows": ([NAMES, ["Record", "Years", "Sex", "Mass"], list("abcd")], [1], NAMES),
    "notes as wide as the table": ([["Study", "Heart", "Site", "Oslo"], [None] * 4, NAMES], [3], NAMES),
    "names in two rows": (
        [["id", "Patient", None, "Body"], [None, "age", "sex", "bmi"]],
        [1, 2],
        ["id", "Patient age", "Patient sex", "Body bmi"],
    ),
    "repeated names below groups": (
        [[None, "Before", None, "After"], ["id", "score", "sex", "score"]],
        [1, 2],
        ["id", "Before score", "Before sex", "After score"],
    ),
    "numbers below groups": (
        [["id", "Day", None, "Week"], [None, 1, 2, 3]],
        [1, 2],
        ["id", "Day 1", "Day 2", "Week 3"],
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS_HEADERS)
def test_ambiguous_header_requires_header_rows(case, rows_writer, table_reader):
    leading_rows, header_rows, expected_names = AMBIGUOUS_HEADERS[case]
    path = rows_writer([*leading_rows, *ROWS])
    with pytest.raises(TableError, match="header_rows"):
        read_table(path)
    table, _ = table_reader(path, header_rows=header_rows)
    pd.testing.assert_frame_equal(table, pd.DataFrame(ROWS, columns=expected_names))


@pytest.mark.parametrize(
    "leading_rows",
    [
        [["Patient", "Patient", "Patient", "Body"], NAMES],
        [["Cohort", None, None, None], [None] * 4, NAMES],
        [NAMES, [None, "years", None, "kg/m2"]],
        [NAMES, [None, "-", None, "-"]],
    ],
)
def test_unambiguous_header_is_detected(leading_rows, rows_writer):
    table = read_table(rows_writer([*leading_rows, *ROWS]))
    pd.testing.assert_frame_equal(table, pd.DataFrame(ROWS, columns=NAMES))


@pytest.mark.parametrize(
    "first_row", [["P9", "refused", "F", "not done"], ["P9", None, None, None], ["P9", "-", None, "-"]]
)
def test_first_patient_without_numbers_is_data(first_row, rows_writer):
    table = read_table(rows_writer([NAMES, first_row, *ROWS]))
    assert table["id"].tolist() == ["P9", *(row[0] for row in ROWS)]


@pytest.mark.parametrize("rows", [[[1], [0], [1]], [["P0", 41], ["P1", 40], ["P2", 44]]])
def test_first_row_of_plausible_values_requires_header_rows(rows, rows_writer):
    with pytest.raises(TableError, match="header_rows"):
        read_table(rows_writer(rows))
    assert read_table(rows_writer(rows), header_rows=[]).to_numpy().tolist() == rows


def test_several_tables_require_sheet(tmp_path, table_reader):
    path = tmp_path / "volumes.xlsx"
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"id": [1, 2], "left": [1.5, 2.5]}).to_excel(writer, sheet_name="Left", index=False)
        right_table = pd.DataFrame({"id": np.arange(50, 0, -1), "right": np.arange(50) + 0.5})
        right_table.to_excel(writer, sheet_name="Right", index=False)
    with pytest.raises(TableError, match="Set sheet to one of 'Left', 'Right'"):
        read_table(path)
    with pytest.raises(TableError, match="sheet must be one of 'Left', 'Right', got 'Both'"):
        read_table(path, sheet="Both")
    pd.testing.assert_frame_equal(table_reader(path, sheet="Right")[0], right_table)
    assert describe_table(path, sheet={"volumes.xlsx": "Left"}).rows == 2
    with pytest.warns(UserWarning, match="48 unmatched"):
        joined_table = read_table([path, path], sheet=["Left", "Right"])
    assert joined_table.to_dict("list") == {"id": [1, 2], "left": [1.5, 2.5], "right": [49.5, 48.5]}


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "Männlich"), ("cp1251", "женский"), ("utf-16-le", "très")]
)
def test_detects_encoding(encoding, word, file_writer):
    assert read_table(file_writer(f"id,x\n1,{word}\n2,a\n".encode(encoding)))["x"][0] == word


@pytest.mark.parametrize(("encoding", "word"), [("cp1250", "mężczyzna"), ("cp1252", "Århus")])
def test_ambiguous_code_page_requires_encoding(encoding, word, file_writer, table_reader):
    path = file_writer(f"id,x\n1,{word}\n2,a\n".encode(encoding))
    with pytest.raises(TableError, match="Set encoding"):
        read_table(path)
    assert table_reader(path, encoding=encoding)[0]["x"][0] == word


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1251", "женский"), ("cp932", "女性"), ("gb18030", "男"), ("cp949", "여자"), ("cp1250", "mężczyzna")],
)
@pytest.mark.parametrize(("ascii_row_count", "repeat_count"), [(0, 1), (0, 50), (5000, 1)])
def test_short_label_is_decoded_or_requires_encoding(
    encoding, word, ascii_row_count, repeat_count, file_writer
):
    text = "id,x\n" + "1,plain\n" * ascii_row_count + f"2,3.4\n1,{word}\n" * repeat_count
    path = file_writer(text.encode(encoding))
    try:
        table = read_table(path)
    except TableError as error:
        assert "Set encoding" in str(error)
        table = read_table(path, encoding=encoding)
    assert table["x"].iloc[-1] == word


@pytest.mark.parametrize("labels", [["남", "여"], ["양성", "무"]])
def test_similar_cjk_code_pages_require_encoding(labels, file_writer):
    rows = "".join(f"P{index},{labels[index % 2]},General surgery\n" for index in range(60))
    path = file_writer(f"patient_id,성별,ward\n{rows}".encode("cp949"))
    with pytest.raises(TableError, match="Set encoding"):
        read_table(path)
    assert set(read_table(path, encoding="cp949")["성별"]) == set(labels)


def test_detects_code_page_from_late_byte(file_writer):
    path = file_writer(("x,word\n" + f"1,{'plain ' * 200}\n" * 5000 + "2,Männlich\n").encode("cp1252"))
    assert read_table(path)["word"].iloc[-1] == "Männlich"


@pytest.mark.parametrize(
    ("text", "expected"), [("x\n2,5\n3\n4,25\n", [2.5, 3, 4.25]), ("x\n2,5\n4,25\n", [2.5, 4.25])]
)
def test_reads_single_column_with_decimal_commas(text, expected, file_writer):
    assert read_table(file_writer(text)).to_dict("list") == {"x": expected}


@pytest.mark.parametrize(
    "notes",
    [
        [["Study", "Heart"]],
        [["Study", "Heart"], [None, None]],
        [["Study", "Heart"], ["Rows", 6]],
        [["Exported", "2024-01-31"], ["Site", "Oslo"], [None, None]],
    ],
)
@pytest.mark.parametrize("names", [["id", "sex"], ["sex", "age"], ["id", "age"], ["age", "bmi"]])
def test_two_column_notes_are_never_the_header(notes, names, rows_writer):
    expected = pd.DataFrame(ROWS, columns=NAMES)[names]
    path = rows_writer([*notes, names, *expected.to_numpy(object).tolist()])
    try:
        table = read_table(path)
    except TableError as error:
        assert "header_rows" in str(error)
        table = read_table(path, header_rows=[len(notes) + 1])
    pd.testing.assert_frame_equal(table, expected)


def test_invalid_byte_beyond_detection_limit_requires_encoding(file_writer, monkeypatch):
    monkeypatch.setattr(text_file, "_MAX_DETECTION_BYTES", 1000)
    path = file_writer(("x,word\n" + "1,plain\n" * 5000 + "2,женский\n").encode("cp1251"))
    with pytest.raises(TableError, match=r"not valid utf-8.*Set encoding"):
        read_table(path)
    assert read_table(path, encoding="cp1251")["word"].iloc[-1] == "женский"


@pytest.mark.parametrize(
    ("text", "separator", "expected"),
    [
        ("x^y\na^1\nb^2\n", "^", {"x": ["a", "b"], "y": [1, 2]}),
        ("x, kg;y, cm\n70,5;170,2\n80,1;181,5\n", ";", {"x, kg": [70.5, 80.1], "y, cm": [170.2, 181.5]}),
        ("x\n1,5\n2,25\n", "tab", {"x": [1.5, 2.25]}),
    ],
)
def test_ambiguous_dialect_requires_separator(text, separator, expected, file_writer, table_reader):
    with pytest.raises(TableError, match=r"[Ss]et separator"):
        read_table(file_writer(text))
    assert table_reader(file_writer(text), separator=separator)[0].to_dict("list") == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("header_rows", [0]),
        ("header_rows", "first"),
        ("encoding", "zlib"),
        ("separator", ";;"),
        ("sheet", {"other.xlsx": "Data"}),
        ("sheet", ["Left", "Right"]),
    ],
)
def test_rejects_invalid_option(name, value, file_writer):
    with pytest.raises(OptionError, match=f"^{name} "):
        read_table(file_writer("x,y\n1,2\n"), **{name: value})
