import pandas as pd
import pytest

from shapward.tables import column_buffer, load_table, read_table, store_table


@pytest.fixture
def file_writer(tmp_path):
    def write_file(content, file_name="table.csv"):
        path = tmp_path / file_name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def table_reader(tmp_path, monkeypatch):
    """Return a function that asserts equal results of `read_table` and of `store_table` with disk spill."""
    monkeypatch.setattr(column_buffer, "_MAX_IN_MEMORY_BYTES", 0)

    def read_and_compare(*paths, **options):
        stored_path = tmp_path / "stored.parquet"
        report = store_table([(path, path.name) for path in paths], stored_path, **options)
        table, loaded_table = read_table(paths, **options), load_table(stored_path)
        pd.testing.assert_frame_equal(table, loaded_table, check_exact=True)
        assert table.attrs == loaded_table.attrs
        assert report.rows == len(table)
        assert [column.missing for column in report.columns] == table.isna().sum().tolist()
        return table, report

    return read_and_compare
