"""Tests of `read_table` on unmodified public datasets."""

import numpy as np
import pandas as pd
import pytest

from shapward import read_table

pytestmark = pytest.mark.filterwarnings("ignore:The join left out")


def test_delimited_values_match_python_parsing(shared_directory):
    paths = sorted((shared_directory / "data").rglob("*.[ct]sv"))
    assert len(paths) > 30
    na_options = {"keep_default_na": False, "na_values": ["", "n/a", "NA"]}
    for path in paths:
        raw_table = pd.read_csv(path, sep="\t" if path.suffix == ".tsv" else ",", dtype=object, **na_options)
        table = read_table(path)
        assert table.columns.tolist() == raw_table.columns.tolist()
        for name in table.select_dtypes("number"):
            np.testing.assert_array_equal(table[name], raw_table[name].map(float))
        for name in table.select_dtypes(exclude=["number", "bool"]):
            assert table[name].dropna().tolist() == raw_table[name].dropna().str.strip().tolist()


def test_joins_abide_tables(shared_directory, table_reader):
    files = sorted((shared_directory / "data/abide1").glob("*.?sv"))
    table, report = table_reader(*files, id_columns="FILE_ID", missing_codes=[-9999])
    assert (len(table), report.join.unmatched_ids) == (1035, ["no_filename"])
    subject_row = table.set_index("FILE_ID").loc["Caltech_0051456"]
    assert (subject_row["SUB_ID"], subject_row["lh_bankssts_thickness"]) == (51456, 2.296)
    assert table["FIQ"].min() > 0
    assert sum(bool(column.suspect_codes) for column in table_reader(files[0])[1].columns) == 46
    assert table_reader(shared_directory / "data/abide1/FS_data_ABIDE_common.xlsx")[0].shape == (1097, 55)


def test_joins_piop2_tables(shared_directory, table_reader):
    table, report = table_reader(*sorted((shared_directory / "data/aomic_piop2").iterdir()))
    assert (len(table), report.join.merged_columns) == (226, ["BrainSegVolNotVent", "eTIV"])
    ventricle_values = table.loc[0, ["Left-Lateral-Ventricle_volume", "Left-Lateral-Ventricle_intensity"]]
    assert ventricle_values.tolist() == [4245.9, 30.4424]
    assert set(table["sex"].dropna()) == {"F", "M"}


def test_reports_conflicting_ids_in_ixi_tables(shared_directory, table_reader):
    table, report = table_reader(*sorted((shared_directory / "data/ixi").iterdir()))
    assert (len(table), report.join.conflicting_ids) == (556, ["sub-IXI219", "sub-IXI328"])


def test_reads_stata_spss_and_sas_files(shared_directory, table_reader):
    data_directory = shared_directory / "data/clinical"
    expected_stata_table = pd.read_stata(data_directory / "abm.dta", convert_categoricals=False)
    np.testing.assert_array_equal(
        table_reader(data_directory / "abm.dta")[0].to_numpy(float), expected_stata_table.to_numpy(float)
    )
    assert set(table_reader(data_directory / "electric.sav")[0]["DAYOFWK"].dropna()) == set(range(1, 8))
    nhanes_table, _ = table_reader(data_directory / "DEMO_I.xpt", data_directory / "BMX_I.xpt")
    assert (len(nhanes_table), nhanes_table["SEQN"][0], nhanes_table["RIDAGEYR"].min()) == (9544, 83732, 0)
