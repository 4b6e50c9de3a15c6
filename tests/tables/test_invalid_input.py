import gzip
import io
import pickle

import joblib
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shapward import LimitError, TableError, read_table
from shapward.tables import limits

FRAME = pd.DataFrame({"x": [1.5, 2.5]})


def capture_bytes(writer):
    buffer = io.BytesIO()
    writer(buffer)
    return buffer.getvalue()


INVALID_FILES = {
    "zero bytes": (b"", "empty"),
    "blank lines": (b"\n \n,,\n", "empty"),
    "header only": (b"id,age\n", "no rows"),
    "header without a line end": (b"id,age", "no rows"),
    "no records": (b"[]", "empty"),
    "parquet without rows": (FRAME[:0].to_parquet(), "no rows"),
    "pickle": (pickle.dumps(FRAME), "pickle.*to_parquet"),
    "oldest pickle": (pickle.dumps(FRAME, 0), "pickle"),
    "compressed pickle": (gzip.compress(pickle.dumps(FRAME)), "pickle"),
    "compressed joblib": (capture_bytes(lambda file: joblib.dump(FRAME, file, compress=3)), "pickle"),
    "pickle in an array": (capture_bytes(lambda file: np.save(file, np.array([{}]))), "pickled"),
    "png image": (b"\x89PNG\r\n\x1a\n" + bytes(100), "not a table"),
    "random bytes": (np.random.default_rng(0).bytes(5000), "not a table"),
    "null bytes": (bytes(5000), "not a table"),
    "free text": (b"Dear colleague\nHere is the table that you asked for\nBest wishes\n", "not a table"),
    "model": (b'{"learner": {"attributes": {}}, "version": [3, 0, 0]}', "XGBoost model"),
    "other json": (b'{"a": {"b": [1]}, "c": 2}', "not a table"),
    "deep json": (b"[" * 100_000, "not a table"),
    "truncated json": (b'[{"x": 1}, {"x": 2}', "truncated"),
    "truncated gzip": (gzip.compress(b"x\n1\n" * 99)[:-9], "truncated"),
    "web page": (b"<!DOCTYPE html><html>", "HTML"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_rejects_invalid_file_with_cause(case, file_writer):
    content, expected_message = INVALID_FILES[case]
    with pytest.raises(TableError, match=f"^table.csv: .*{expected_message}"):
        read_table(file_writer(content))


def test_rejects_nonexistent_file(tmp_path):
    with pytest.raises(TableError, match=r"absent\.csv: .*No such file"):
        read_table(tmp_path / "absent.csv")


def write_max_extent_workbook(file):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save(file)


def write_repeated_long_text(file):
    texts = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["x" * 100_000])
    pq.write_table(pa.table({"x": texts}), file, store_schema=False, write_statistics=False)


OVERSIZED_FILE_FACTORIES = {
    "rows": lambda: b"x\n" + b"1\n" * (limits.MAX_ROWS + 1),
    "columns": lambda: (b"x," * limits.MAX_COLUMNS + b"x\n") * 2,
    "bytes in one row": lambda: b"x" * (limits.MAX_ROW_BYTES + 1),
    "times its size": lambda: gzip.compress(b"x,y\n") + gzip.compress(b"1" * 2**20 + b",2\n") * 300,
    "cells": lambda: capture_bytes(write_max_extent_workbook),
    "bytes in one column": lambda: capture_bytes(write_repeated_long_text),
    "rows.": lambda: capture_bytes(
        lambda file: pq.write_table(pa.table({"x": pa.nulls(limits.MAX_ROWS + 1)}), file)
    ),
}


@pytest.mark.parametrize("limit_unit", OVERSIZED_FILE_FACTORIES)
def test_rejects_file_exceeding_limit(limit_unit, file_writer):
    with pytest.raises(LimitError, match=f"limit of [0-9,]+ {limit_unit}"):
        read_table(file_writer(OVERSIZED_FILE_FACTORIES[limit_unit]()))


def test_limits_allow_million_rows_by_200_columns():
    limits.check_shape(1_500_000, 250)
    assert 1_000_000 * 200 * len("-1.2345678901234567e-05,") < limits.MAX_FILE_BYTES
