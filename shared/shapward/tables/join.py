"""Inner join of several tables on their id columns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapward.array_types import BoolArray, IntArray
from shapward.errors import TableError, format_names
from shapward.tables import limits
from shapward.tables.id_columns import is_freesurfer_header, is_id_header, is_row_number_header, to_id_array
from shapward.tables.read_report import JoinFileReport, JoinReport
from shapward.tables.table import Column, Table, is_number

_MEASURE_BY_HEADER = {"Measure:volume": "volume", "Measure:mean": "intensity"}
"""The measure for each first header of FreeSurfer's aseg tables. Their other headers are identical."""
_MAX_REPORTED_IDS = 1000
_RELATIVE_TOLERANCE = 5e-6
"""The relative error of a number printed with six digits, as FreeSurfer and awk print some."""


@dataclass(eq=False)
class JoinInput:
    """One input table of a join, with its file name and key column."""

    file_name: str
    table: Table
    key_column: Column

    def __post_init__(self) -> None:
        ids = to_id_array(self.key_column)
        if ids is None or ids.null_count == len(ids):
            raise TableError(
                f"{self.file_name}: column {self.key_column.name!r} contains no string or integer ids. "
                "Specify the id column in id_columns."
            )
        self.ids = ids.cast(pa.string())
        self.value_columns = [column for column in self.table.columns if column is not self.key_column]


class _IdRows(NamedTuple):
    """The location of all ids of a join in one of its inputs."""

    id_indices: IntArray  # (rows,): index of each row's id, or -1 for a row without an id
    first_rows: IntArray  # (ids,): each id's first row, or -1 if it is absent
    varying_mask: BoolArray  # (ids,): whether the id has rows that differ
    copied_mask: BoolArray  # (ids,): whether the id has several rows, all equal

    def has_accidental_duplicates(self) -> bool:
        """Return whether repeated ids are entry errors: few, and at least half of them exact copies."""
        varying_count = self.varying_mask.sum()
        return bool(varying_count <= min(self.copied_mask.sum(), (self.first_rows >= 0).sum() / 5))


def join_tables(join_inputs: Sequence[JoinInput]) -> tuple[Table, JoinReport]:
    """Inner-join `join_inputs` in the row order of the first. One of them may have several rows per id."""
    all_ids = pa.chunked_array([join_input.ids for join_input in join_inputs]).unique().drop_null()
    matched_mask, conflicting_id_mask = np.ones(len(all_ids), dtype=bool), np.zeros(len(all_ids), dtype=bool)
    id_rows = {}
    for join_input in join_inputs:
        id_rows[join_input] = _locate_ids(join_input, all_ids)
        if not (id_rows[join_input].first_rows[matched_mask] >= 0).any():
            raise _build_no_common_id_error(join_inputs[0], join_input, all_ids.filter(matched_mask))
        matched_mask &= id_rows[join_input].first_rows >= 0
    long_input = _find_long_input(id_rows, matched_mask, all_ids)
    for join_input in join_inputs:
        if join_input is not long_input:
            conflicting_id_mask |= id_rows[join_input].varying_mask & matched_mask
    retained_mask = matched_mask & ~conflicting_id_mask
    retained_indices: IntArray = np.flatnonzero(retained_mask)
    rows_by_input: dict[JoinInput, IntArray] = {}
    if long_input is not None:
        id_indices = id_rows[long_input].id_indices
        long_rows = np.flatnonzero((id_indices >= 0) & retained_mask[id_indices])
        if long_input is not join_inputs[0]:
            long_rows = long_rows[np.argsort(id_indices[long_rows], kind="stable")]
        retained_indices, rows_by_input[long_input] = id_indices[long_rows], long_rows
    for join_input in join_inputs:
        rows_by_input.setdefault(join_input, id_rows[join_input].first_rows[retained_indices])
    columns, conflict_mask, merged_names, renamed_columns = _combine_columns(
        join_inputs, rows_by_input, is_many_to_one=long_input is not None
    )
    conflicting_id_mask[retained_indices[conflict_mask]] = True
    file_reports = [
        _count_rows(
            join_input.file_name,
            id_rows[join_input].id_indices,
            rows_by_input[join_input][~conflict_mask],
            ~matched_mask,
            conflicting_id_mask,
        )
        for join_input in join_inputs
    ]
    report = JoinReport(
        n_unmatched=(~matched_mask).sum(),
        unmatched_ids=all_ids.filter(~matched_mask)[:_MAX_REPORTED_IDS].to_pylist(),
        n_conflicting=conflicting_id_mask.sum(),
        conflicting_ids=all_ids.filter(conflicting_id_mask)[:_MAX_REPORTED_IDS].to_pylist(),
        merged_rows=sum(file_report.rows_merged for file_report in file_reports),
        merged_columns=merged_names,
        renamed_columns=renamed_columns,
        files=file_reports,
    )
    if conflict_mask.all():
        raise TableError(
            "The join result is empty: every common id has conflicting rows "
            f"({format_names(report.conflicting_ids, 2)}). Set id_columns to a column with one row per id."
        )
    if conflict_mask.any():
        columns = [
            column.replace_values(column.buffer.load_values().filter(~conflict_mask)) for column in columns
        ]
    notes = _build_join_notes(join_inputs, long_input, report)
    return Table(columns, id_column=str(columns[0].name), notes=notes), report


def select_key_columns(file_names: Sequence[str], tables: Sequence[Table]) -> None:
    """Replace the detected `id_column` of `tables` by an id column common to all, if one exists.

    A table of visits often starts with a visit id, although it refers to the other tables by patient id.
    """
    key_names = list(dict.fromkeys(table.id_column for table in tables))
    foreign_keys = [
        name
        for name in key_names
        if not is_row_number_header(name)
        and any(table.id_column != name and table.get_column(name) for table in tables)
    ]
    shared_keys = [name for name in foreign_keys if all(table.get_column(name) for table in tables)]
    if shared_keys:
        key_name = min(shared_keys, key=lambda name: not is_id_header(name))
        for table in tables:
            table.id_column = key_name
    elif any(map(is_id_header, foreign_keys)):
        keys = ", ".join(
            f"{table.id_column!r} of {name}" for name, table in zip(file_names, tables, strict=True)
        )
        raise TableError(
            f"The files have different kinds of id: {keys}. Specify each file's key in id_columns, or join "
            "the files that share an id first, and then join the result to the others."
        )


def _locate_ids(join_input: JoinInput, all_ids: pa.Array) -> _IdRows:
    first_rows = pc.index_in(all_ids, join_input.ids).fill_null(-1).to_numpy()
    id_indices = pc.index_in(join_input.ids, all_ids).fill_null(-1).to_numpy()
    duplicate_rows = np.flatnonzero(
        (id_indices >= 0) & (first_rows[id_indices] != np.arange(len(id_indices)))
    )
    mismatch_mask = np.zeros(len(duplicate_rows), dtype=bool)
    for column in join_input.value_columns if len(duplicate_rows) else ():
        if not is_row_number_header(column.name):
            values = column.buffer.load_values()
            mismatch_mask |= _compute_mismatch_mask(
                values.take(duplicate_rows), values.take(first_rows[id_indices[duplicate_rows]])
            )
    varying_mask, repeated_mask = np.zeros((2, len(all_ids)), dtype=bool)
    varying_mask[id_indices[duplicate_rows[mismatch_mask]]] = True
    repeated_mask[id_indices[duplicate_rows]] = True
    return _IdRows(id_indices, first_rows, varying_mask, repeated_mask & ~varying_mask)


def _find_long_input(
    id_rows: dict[JoinInput, _IdRows], matched_mask: BoolArray, all_ids: pa.Array
) -> JoinInput | None:
    """Return the input that has several records per matched id, or None. Reject a many-to-many join."""
    long_inputs = [
        join_input
        for join_input, rows in id_rows.items()
        if (rows.varying_mask & matched_mask).any() and not rows.has_accidental_duplicates()
    ]
    if len(long_inputs) > 1:
        examples = " and ".join(
            f"{join_input.file_name} (such as "
            f"{all_ids.filter(id_rows[join_input].varying_mask & matched_mask)[0].as_py()!r})"
            for join_input in long_inputs
        )
        raise TableError(
            f"The join is many-to-many: ids have several different rows in {examples}. Only one file may "
            "repeat an id. Add a column that combines the id and the visit to those files and specify it in "
            "id_columns, or reduce all but one of them to one row per id."
        )
    return long_inputs[0] if long_inputs else None


def _count_rows(
    file_name: str,
    id_indices: IntArray,
    kept_rows: IntArray,
    unmatched_id_mask: BoolArray,
    conflicting_id_mask: BoolArray,
) -> JoinFileReport:
    known_indices = id_indices[id_indices >= 0]
    kept_count = len(np.unique(kept_rows))
    unmatched_count, conflicting_count = (
        int(id_mask[known_indices].sum()) for id_mask in (unmatched_id_mask, conflicting_id_mask)
    )
    return JoinFileReport(
        name=file_name,
        rows_read=len(id_indices),
        rows_kept=kept_count,
        rows_without_id=len(id_indices) - len(known_indices),
        rows_unmatched=unmatched_count,
        rows_conflicting=conflicting_count,
        rows_merged=len(known_indices) - kept_count - unmatched_count - conflicting_count,
    )


def _combine_columns(
    join_inputs: Sequence[JoinInput], rows_by_input: dict[JoinInput, IntArray], *, is_many_to_one: bool
) -> tuple[list[Column], BoolArray, list[str], dict[str, list[str]]]:
    """Select `rows_by_input` from all columns, and merge or rename the columns that share a name.

    In a many-to-one join, columns that differ in any row are renamed: a visit may differ from its patient.
    Return the columns, a mask of the rows with conflicting values, the merged names and the renamed names.
    """
    row_count = len(rows_by_input[join_inputs[0]])
    limits.check_shape(row_count, 1 + sum(len(join_input.value_columns) for join_input in join_inputs))
    columns_by_name: dict[str, list[tuple[JoinInput, Column]]] = defaultdict(list)
    key_names = [join_input.key_column.name for join_input in join_inputs]
    key_name = next(
        (name for name in key_names if not (is_freesurfer_header(name) or is_row_number_header(name))),
        key_names[0],
    )
    columns_by_name[str(key_name)].append((join_inputs[0], replace(join_inputs[0].key_column, name=key_name)))
    for join_input in join_inputs:
        for column in join_input.value_columns:
            columns_by_name[str(column.name)].append((join_input, column))
    columns, merged_names, renamed_columns = [], [], {}
    conflict_mask = np.zeros(row_count, dtype=bool)
    used_names = set(columns_by_name)
    for name, same_name_columns in columns_by_name.items():
        aligned_arrays = [
            column.buffer.load_values().take(rows_by_input[join_input])
            for join_input, column in same_name_columns
        ]
        if len(same_name_columns) == 1:
            columns.append(same_name_columns[0][1].replace_values(aligned_arrays[0]))
        elif (
            merge_result := _merge_values(
                name, [join_input for join_input, _ in same_name_columns], aligned_arrays
            )
        ) is not None and not (is_many_to_one and merge_result[1].any()):
            columns.append(_build_merged_column([column for _, column in same_name_columns], merge_result[0]))
            conflict_mask |= merge_result[1]
            merged_names.append(name)
        else:
            renamed_columns[name] = [
                _generate_unique_name(name, join_input, used_names) for join_input, _ in same_name_columns
            ]
            for new_name, (_, column), values in zip(
                renamed_columns[name], same_name_columns, aligned_arrays, strict=True
            ):
                columns.append(replace(column.replace_values(values), name=new_name))
    return columns, conflict_mask, merged_names, renamed_columns


def _compute_mismatch_mask(left_values: pa.Array, right_values: pa.Array) -> BoolArray:
    """Return a mask of the rows where `left_values` and `right_values` differ. Null equals only null."""
    if (
        is_number(left_values.type)
        and is_number(right_values.type)
        and not left_values.type == right_values.type == pa.int64()
    ):
        left_floats, right_floats = (
            values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            for values in (left_values, right_values)
        )
        within_tolerance_mask = np.isclose(left_floats, right_floats, rtol=_RELATIVE_TOLERANCE, atol=0) & (
            (left_floats != np.floor(left_floats)) | (right_floats != np.floor(right_floats))
        )
        return ~(
            (left_floats == right_floats)
            | within_tolerance_mask
            | (np.isnan(left_floats) & np.isnan(right_floats))
        )
    equal_mask = pc.equal(left_values.cast(pa.string()), right_values.cast(pa.string()))
    return ~pc.coalesce(equal_mask, pc.and_(left_values.is_null(), right_values.is_null())).to_numpy(
        zero_copy_only=False
    )


def _merge_values(
    name: str, join_inputs: list[JoinInput], aligned_arrays: list[pa.Array]
) -> tuple[pa.Array, BoolArray] | None:
    """Coalesce `aligned_arrays`, the columns called `name`, and return the values and a conflict mask.

    Return None if the columns are different variables and must be renamed instead.
    """
    values = aligned_arrays[0]
    conflict_mask, compared_mask = np.zeros((2, len(values)), dtype=bool)
    for next_values in aligned_arrays[1:]:
        both_valid_mask = pc.and_(values.is_valid(), next_values.is_valid()).to_numpy(zero_copy_only=False)
        compared_mask |= both_valid_mask
        conflict_mask |= _compute_mismatch_mask(values, next_values) & both_valid_mask
        if values.null_count and values.type != next_values.type:
            common_type = (
                pa.float64() if is_number(values.type) and is_number(next_values.type) else pa.string()
            )
            values, next_values = (
                values.cast(common_type, safe=False),
                next_values.cast(common_type, safe=False),
            )
        values = pc.coalesce(values, next_values) if values.null_count else values
    # An absent structure is 0 in both aseg tables, but its volume and intensity are different variables.
    has_both_measures = {
        _MEASURE_BY_HEADER.get(join_input.key_column.name) for join_input in join_inputs
    } >= set(_MEASURE_BY_HEADER.values())
    if has_both_measures and (conflict_mask.any() or (is_number(values.type) and not pc.max(values).as_py())):
        return None
    if conflict_mask.any() and (is_row_number_header(name) or conflict_mask.sum() > compared_mask.sum() / 3):
        return None
    return values, conflict_mask


def _build_merged_column(same_name_columns: list[Column], values: pa.Array) -> Column:
    first_column = same_name_columns[0]
    categories = (
        first_column.levels
        if all(column.levels == first_column.levels for column in same_name_columns)
        else None
    )
    return replace(
        first_column.replace_values(values),
        levels=categories,
        missing_codes=tuple(
            dict.fromkeys(code for column in same_name_columns for code in column.missing_codes)
        ),
    )


def _generate_unique_name(name: str, join_input: JoinInput, used_names: set[str]) -> str:
    new_name = stem = (
        f"{name}_{_MEASURE_BY_HEADER.get(join_input.key_column.name) or PurePath(join_input.file_name).stem}"
    )
    suffix_number = 1
    while new_name in used_names:
        suffix_number += 1
        new_name = f"{stem}_{suffix_number}"
    used_names.add(new_name)
    return new_name


def _build_no_common_id_error(
    first_input: JoinInput, join_input: JoinInput, matched_ids: pa.Array
) -> TableError:
    remedy = "Specify the id column of each file in id_columns."
    if [column.name for column in first_input.value_columns] == [
        column.name for column in join_input.value_columns
    ]:
        remedy = (
            "A join adds columns, but these files have identical columns: concatenate their rows instead."
        )
    for searched_input, ids in ((join_input, matched_ids), (first_input, join_input.ids)):
        for column in searched_input.value_columns:
            values = to_id_array(column)
            if values is not None and 2 * pc.is_in(ids, values.cast(pa.string())).true_count > len(ids):
                remedy = (
                    f"Column {column.name!r} of {searched_input.file_name} has matching ids: specify it in "
                    "id_columns."
                )
                break
    return TableError(
        f"The files have no id in common: {first_input.file_name} has {matched_ids[0].as_py()!r} in "
        f"{first_input.key_column.name!r}, and {join_input.file_name} has "
        f"{join_input.ids.drop_null()[0].as_py()!r} in {join_input.key_column.name!r}. {remedy}"
    )


def _build_join_notes(
    join_inputs: Sequence[JoinInput], long_input: JoinInput | None, report: JoinReport
) -> list[str]:
    notes = [
        f"{join_input.file_name}: {note}" for join_input in join_inputs for note in join_input.table.notes
    ]
    notes.append(
        "Joined on "
        + ", ".join(f"{join_input.key_column.name!r} of {join_input.file_name}" for join_input in join_inputs)
        + "."
    )
    if long_input is not None:
        notes.append(f"{long_input.file_name} has several rows per id, so the table has a row for each.")
    notes.append(f"Rows kept: {report.format_row_counts()}.")
    for join_input in join_inputs:
        if join_input.ids.null_count:
            notes.append(
                f"{join_input.file_name}: {join_input.ids.null_count} row(s) with no id were left out."
            )
    for id_count, ids, reason in (
        (report.n_unmatched, report.unmatched_ids, "are not in every file"),
        (report.n_conflicting, report.conflicting_ids, "have rows that disagree"),
    ):
        if id_count:
            notes.append(
                f"{id_count} id(s) {reason} and were left out, starting with {format_names(ids[:8])}."
            )
    return notes
