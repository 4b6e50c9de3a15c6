"""Masking of declared missing codes, and detection of undeclared ones such as -9999."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shapward.errors import OptionError, TableError, format_names
from shapward.tables.number_formats import mask_values, match_tokens
from shapward.tables.table import Column, is_number, is_text

MissingCode = str | float
MissingCodes = MissingCode | Sequence[MissingCode] | Mapping[str, MissingCode | Sequence[MissingCode]] | None

_ALL_NINES_CODES = {float("9" * digit_count) for digit_count in range(2, 10)}
_CONVENTIONAL_CODES = (
    {float(digit * digit_count) for digit in "789" for digit_count in range(2, 10)}
    | {nines - offset for nines in _ALL_NINES_CODES if nines > 99 for offset in (1, 2)}
    | {99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99}
)
_RANGE_SEPARATOR = " thru "
_MAX_PREFILTER_CELLS = 1_000_000
_MIN_REGULAR_VALUES = 20
"""With fewer regular values, only codes of -777 or below are detected: the value range is too uncertain."""


@dataclass(frozen=True)
class MissingCodeSpec:
    """The parsed `missing_codes` option. An entry of `codes_by_column` replaces `default_codes`."""

    default_codes: tuple[str, ...] | None = None
    codes_by_column: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def from_option(cls, option: MissingCodes) -> "MissingCodeSpec":
        parsed_option = parse_form_option(option, "missing_codes")
        if not isinstance(parsed_option, Mapping):
            return cls(None if parsed_option is None else _normalize_codes(parsed_option))
        codes_by_column = {str(name): _normalize_codes(codes) for name, codes in parsed_option.items()}
        return cls(codes_by_column.pop("*", None), codes_by_column)

    def get_codes(self, name: object, *, is_id: bool) -> tuple[str, ...]:
        return self.codes_by_column.get(str(name), () if is_id else self.default_codes or ())

    def is_resolved(self, name: object) -> bool:
        return str(name) in self.codes_by_column or self.default_codes == ()


def parse_form_option(option: Any, option_name: str) -> Any:
    """Parse `option` if it is a form or command-line string: JSON, or a comma-separated list."""
    if isinstance(option, list | tuple) and len(option) == 1 and isinstance(option[0], str):
        option = option[0]
    if not isinstance(option, str):
        return option
    if not option.lstrip().startswith(("[", "{")):
        return [item.strip() for item in option.split(",")] if option.strip() else None
    try:
        return json.loads(option)
    except (ValueError, RecursionError):
        raise OptionError(
            f"{option_name} is not valid JSON: {option[:60]!r}. Check its quotes and brackets."
        ) from None


def _normalize_codes(codes: Any) -> tuple[str, ...]:
    code_list = list(codes) if isinstance(codes, list | tuple | set | np.ndarray) else [codes]
    if not all(isinstance(code, str | Real) for code in code_list):
        raise OptionError(
            "missing_codes must be a list of numbers and strings, such as [-9999, 'unknown'], "
            f"or {{column: [codes]}}, got {codes!r:.60}."
        )
    return tuple(str(code).strip() for code in code_list)


def _parse_float(text: object) -> float:
    try:
        return float(str(text))
    except ValueError:
        return math.nan


def format_code_range(lower: float, upper: float) -> str:
    """Return the code that matches every number from `lower` to `upper`, in the syntax of SPSS."""
    return f"{lower}{_RANGE_SEPARATOR}{upper}"


def _match_code_ranges(values: np.ndarray, codes: Iterable[str]) -> np.ndarray:
    """Return a mask of the `values` that lie in one of the ranges among `codes`."""
    range_mask = np.zeros(values.shape, bool)
    for code in codes:
        lower, separator, upper = code.partition(_RANGE_SEPARATOR)
        if separator:
            range_mask |= (values >= _parse_float(lower)) & (values <= _parse_float(upper))
    return range_mask


def mask_missing_codes(column: Column, codes: Collection[str]) -> Column:
    """Return `column` with `codes` replaced by null. -9999 also matches -9999.0, as a number or a string."""
    if not codes:
        return column
    column = replace(column, missing_codes=tuple(dict.fromkeys((*column.missing_codes, *codes))))
    values = column.buffer.load_values()
    numeric_codes = {number for number in map(_parse_float, codes) if not math.isnan(number)}
    if is_number(values.type):
        float_type = values.type if pa.types.is_floating(values.type) else pa.float64()
        code_mask = pc.is_in(values.cast(float_type, safe=False), pa.array(list(numeric_codes), float_type))
        code_mask = pc.or_(code_mask, _match_code_ranges(values.to_numpy(zero_copy_only=False), codes))
    elif is_text(values.type):
        formatted_codes = (
            f"{number:.{decimal_places}f}" for number in numeric_codes for decimal_places in range(4)
        )
        code_mask = match_tokens(
            values, {*codes, *(text for text in formatted_codes if float(text) in numeric_codes)}
        )
    else:
        return column
    if not code_mask.true_count:
        return column
    if column.levels is not None:
        removed_categories = set(values.filter(code_mask).unique().to_pylist())
        column = replace(
            column, levels=[category for category in column.levels if category not in removed_categories]
        )
    return column.replace_values(
        mask_values(values, code_mask), f"{code_mask.true_count} cell(s) hold a declared missing code."
    )


def get_declared_codes(table: pd.DataFrame) -> dict[str, list[str]]:
    """Return the missing codes that were declared for each column of `table` when it was read.

    A code that occurs in its column is omitted: the column has been recomputed since the declaration.
    """
    if "missing_codes" not in table.attrs:
        return {}
    declared_codes = json.loads(table.attrs["missing_codes"])
    codes_by_column = {
        name: declared_codes[name] for name in map(str, table.columns) if name in declared_codes
    }
    for column_index, _ in _find_code_cells(table, codes_by_column):
        name, column = str(table.columns[column_index]), table.iloc[:, column_index]
        codes_by_column[name] = [
            code for code in codes_by_column[name] if not _match_codes(column, [code]).any()
        ]
    return {name: codes for name, codes in codes_by_column.items() if codes}


def apply_missing_codes(table: pd.DataFrame, codes_by_column: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Return `table` with the codes in `codes_by_column` replaced by missing values."""
    if not (code_cells := _find_code_cells(table, codes_by_column)):
        return table
    table = table.copy(deep=False)
    for column_index, code_mask in code_cells:
        table.isetitem(column_index, table.iloc[:, column_index].mask(code_mask).array)
    return table


def _find_code_cells(
    table: pd.DataFrame, codes_by_column: Mapping[str, Sequence[str]]
) -> list[tuple[int, np.ndarray]]:
    """Return the index and the row mask of each column of `table` that contains one of its codes."""
    if not codes_by_column:
        return []
    table = pd.DataFrame(table, copy=False)  # without attrs, which pandas would copy for every column
    column_names, dtypes = [str(name) for name in table.columns.tolist()], table.dtypes.tolist()
    column_indices = [j for j, name in enumerate(column_names) if name in codes_by_column]
    if table.size <= _MAX_PREFILTER_CELLS:
        # One comparison of all float64 columns is faster than an access to each.
        float_indices = [j for j in column_indices if dtypes[j] == np.float64]
        all_codes, values = set().union(*codes_by_column.values()), table.iloc[:, float_indices].to_numpy()
        has_code = (
            np.isin(values, list(map(_parse_float, all_codes))) | _match_code_ranges(values, all_codes)
        ).any(axis=0)
        column_indices = sorted(set(column_indices) - set(compress(float_indices, np.ravel(~has_code))))
    column_masks = (
        (j, _match_codes(table.iloc[:, j], codes_by_column[column_names[j]])) for j in column_indices
    )
    return [(column_index, code_mask) for column_index, code_mask in column_masks if code_mask.any()]


def _match_codes(column: pd.Series, codes: Sequence[str]) -> np.ndarray:
    numeric_codes = [number for number in map(_parse_float, codes) if not math.isnan(number)]
    if column.dtype.kind in "iuf":
        float_type = np.float32 if column.dtype == np.float32 else np.float64
        values = column.to_numpy(float_type, na_value=np.nan)
        code_mask = (values == np.array(numeric_codes, float_type)[:, None]).any(axis=0)
        return code_mask | _match_code_ranges(values, codes)
    value_indices, unique_values = pd.factorize(column)
    numbers = np.array(list(map(_parse_float, unique_values)))
    is_code = np.isin(numbers, numeric_codes) | _match_code_ranges(numbers, codes)
    is_code |= np.array([str(value).strip() in codes for value in unique_values], bool)
    return np.array([*is_code, False])[value_indices]


def detect_numeric_codes(values: np.ndarray) -> list[float]:
    """Return the conventional missing codes, such as -9999 or 999, that are extreme outliers in `values`."""
    if not len(values):
        return []
    detected_codes = []
    for sign, extremum_ufunc in ((-1, np.fmin), (1, np.fmax)):
        regular_values, count_by_code = values, {}
        while (
            len(regular_values)
            and sign * (extreme_value := round(float(extremum_ufunc.reduce(regular_values)), 2))
            in _CONVENTIONAL_CODES
        ):
            extreme_mask = regular_values == extremum_ufunc.reduce(regular_values)
            count_by_code[extreme_value], regular_values = (
                int(extreme_mask.sum()),
                regular_values[~extreme_mask],
            )
        if count_by_code:
            detected_codes += _select_outlying_codes(
                count_by_code, regular_values[~np.isnan(regular_values)], sign
            )
    return sorted(detected_codes)


def _select_outlying_codes(
    count_by_code: dict[float, int], regular_values: np.ndarray, sign: int
) -> list[float]:
    """Return the codes in `count_by_code` that are outliers relative to `regular_values`.

    `sign` is -1 for the lower tail of the column and 1 for the upper tail.
    """
    max_magnitude = max(float(np.max(sign * regular_values.astype(float), initial=0)), 0)
    detected_codes = []
    for code, occurrence_count in count_by_code.items():
        code_magnitude = abs(code)
        if code <= -777:
            is_outlier = code_magnitude > 2 * max_magnitude
        elif len(regular_values) < _MIN_REGULAR_VALUES or math.floor(code_magnitude) % 10 != 9:
            is_outlier = False
        elif code < 0:
            is_outlier = code_magnitude > 5 * max_magnitude
        elif code_magnitude < 100:
            is_outlier = occurrence_count > 1 and code_magnitude > 5 * max_magnitude
        else:
            # Laboratory values are heavy-tailed, so a rare value needs a larger ratio than a repeated one.
            is_outlier = code_magnitude > (2 if occurrence_count > 2 else 5) * max_magnitude
        if is_outlier:
            detected_codes.append(code)
    # A code such as 7777 ("refused") is reported only together with an outlier such as 9999 ("unknown").
    return [
        code
        for code in count_by_code
        if code in detected_codes
        or (detected_codes and abs(code) > 2 * max_magnitude and count_by_code[code] > 1)
    ]


def detect_category_codes(categories: Iterable[object]) -> list[float]:
    """Return the negative missing codes, such as -9999, among the `categories` of a text column."""
    numbers = {_parse_float(category) for category in categories if str(category).startswith("-9")}
    return sorted(number for number in numbers if -number in _CONVENTIONAL_CODES)


def _prefilter_columns(table: pd.DataFrame, column_indices: list[int]) -> list[int]:
    """Return `column_indices` without the numeric columns whose minimum and maximum are not missing codes.

    For a small `table`, this vectorized check is faster than checking each column separately.
    """
    dtypes = table.dtypes.tolist()
    numeric_indices = [column_index for column_index in column_indices if dtypes[column_index].kind in "iuf"]
    numeric_values = table.iloc[:, numeric_indices].to_numpy(float, na_value=np.nan)
    minima, maxima = (
        np.fmin.reduce(numeric_values, initial=0).tolist(),
        np.fmax.reduce(numeric_values, initial=0).tolist(),
    )
    code_free_indices = {
        column_index
        for column_index, minimum, maximum in zip(numeric_indices, minima, maxima, strict=True)
        if _CONVENTIONAL_CODES.isdisjoint((round(-minimum, 2), round(maximum, 2)))
    }
    return [column_index for column_index in column_indices if column_index not in code_free_indices]


def validate_missing_codes(
    table: pd.DataFrame, columns: Iterable[Any], declared_codes: Collection[float] = ()
) -> None:
    """Raise `TableError` if any of `columns` contains an undeclared missing code, such as -9999.

    The check uses the values of `table`, so it applies to any DataFrame. It skips the columns listed in
    `table.attrs["settled"]` and ignores `declared_codes`, the values that the model treats as missing.
    """
    requested_columns = {str(name) for name in columns} - set(table.attrs.get("settled", ()))
    rounded_declared_codes = {round(float(code), 2) for code in declared_codes}
    table_without_attrs = pd.DataFrame(
        table, copy=False
    )  # without attrs, which pandas would copy for every column
    selected_indices = [
        column_index
        for column_index, name in enumerate(table_without_attrs.columns.tolist())
        if str(name) in requested_columns
    ]
    unresolved_codes = {}
    for column_index in (
        selected_indices
        if table_without_attrs.size > _MAX_PREFILTER_CELLS
        else _prefilter_columns(table_without_attrs, selected_indices)
    ):
        name, series = table_without_attrs.columns[column_index], table_without_attrs.iloc[:, column_index]
        if series.dtype.kind in "iuf":
            candidate_codes = detect_numeric_codes(series.to_numpy(dtype=float, na_value=np.nan))
        else:
            candidate_codes = (
                detect_category_codes(series.astype(str).unique()) if series.dtype.kind == "O" else []
            )
        if candidate_codes := [code for code in candidate_codes if code not in rounded_declared_codes]:
            unresolved_codes[str(name)] = ", ".join(f"{code:.10g}" for code in candidate_codes)
    if unresolved_codes:
        name, codes = next(iter(unresolved_codes.items()))
        other_columns_message = (
            f" Such codes are also in {format_names(list(unresolved_codes)[1:])}."
            if len(unresolved_codes) > 1
            else ""
        )
        raise TableError(
            f"Column {name!r} contains {codes}, which is probably a missing-value "
            f"code.{other_columns_message} To treat it as missing, upload the table or call read_table with "
            f"missing_codes=[{codes}]. To keep it as a valid value, use "
            f"missing_codes={json.dumps({name: []}, ensure_ascii=False)}."
        )
