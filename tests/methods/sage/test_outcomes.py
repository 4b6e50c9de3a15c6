import numpy as np
import pandas as pd
import pytest

from shapward import OptionError, TableError
from shapward.outcomes.binary import BINARY
from shapward.outcomes.continuous import CONTINUOUS
from shapward.outcomes.count import COUNT
from shapward.outcomes.multiclass import MULTICLASS
from shapward.outcomes.parsing import get_outcome_column, read_outcome

NAN = np.nan


@pytest.mark.parametrize(
    ("raw_values", "outcome_type", "options", "expected"),
    [
        ([True, None, False], BINARY, {}, [1, NAN, 0]),
        (["Yes", " no", ""], BINARY, {}, [1, 0, NAN]),
        ([0.2, 1, 0], BINARY, {}, [0.2, 1, 0]),
        ([2, 1, 2], None, {"positive": 2}, [1, 0, 1]),
        ([2, 1, 2], BINARY, {"positive": 1}, [0, 1, 0]),
        ([0, 1, 3, NAN], BINARY, {"positive": ["1", 3]}, [0, 1, 1, NAN]),
        ([0, 1, 1], BINARY, {"positive": 0, "classes": (0, 1)}, [1, 0, 0]),
        (["ill", "well"], BINARY, {"positive": "ill", "classes": ("ill", "well")}, [0, 1]),
        ([1, 0], BINARY, {"classes": ("control", "patient")}, [1, 0]),
        (["c", "a", None], MULTICLASS, {"classes": ("a", "b", "c")}, [2, 0, NAN]),
        (["a", None, "b"], COUNT, {"positive": "b", "classes": ("a", "b")}, [0, NAN, 1]),
        (["1.5", "2", "7"], None, {}, [1.5, 2, 7]),
    ],
)
def test_parses_supported_outcome_encodings(raw_values, outcome_type, options, expected):
    np.testing.assert_array_equal(
        read_outcome(pd.Series(raw_values, name="y"), outcome_type, **options).values, expected
    )


@pytest.mark.parametrize(
    ("raw_values", "outcome_type", "options", "error_type", "message_pattern"),
    [
        ([2, 1, 2], None, {}, TableError, "Set positive"),
        ([1, 2], BINARY, {"classes": (0, 1)}, TableError, "positive"),
        (["a", "b"], BINARY, {"positive": "c"}, OptionError, "'c'"),
        (["a", "b"], BINARY, {"positive": []}, OptionError, "at least one category"),
        ([1, 2, 3], MULTICLASS, {"classes": (0, 1, 2)}, TableError, "classes="),
        (["61", "89+"], CONTINUOUS, {}, TableError, "89"),
        ([1, np.inf], CONTINUOUS, {}, TableError, "infinite in row 2"),
        ([1, -2], COUNT, {}, TableError, "negative in row 2"),
        ([NAN, NAN], CONTINUOUS, {}, TableError, "every row"),
    ],
)
def test_rejects_invalid_outcome_values(raw_values, outcome_type, options, error_type, message_pattern):
    with pytest.raises(error_type, match=message_pattern):
        read_outcome(pd.Series(raw_values, name="y"), outcome_type, **options)


def test_aligns_outcome_series_by_index_or_rejects_mismatch():
    data = pd.DataFrame({"x": [0, 0]}, index=["b", "a"])
    assert list(get_outcome_column(data, pd.Series({"a": 1, "b": 2, "c": 3}))) == [2, 1]
    assert list(get_outcome_column(data, pd.Series([1, 2]))) == [1, 2]
    with pytest.raises(TableError, match="index does not match"):
        get_outcome_column(data, pd.Series({"a": 1, "z": 2}))
    with pytest.raises(TableError, match="3 values"):
        get_outcome_column(data, [1, 2, 3])


def test_rejects_undeclared_missing_code_in_outcome():
    with pytest.raises(TableError, match="-9999"):
        get_outcome_column(pd.DataFrame({"iq": [*range(80, 130), -9999, -9999]}), "iq")
