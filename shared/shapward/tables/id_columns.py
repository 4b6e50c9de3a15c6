"""Detection of id columns and parsing of the `id_columns` option."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shapward.errors import OptionError, TableError, format_names
from shapward.tables.missing_codes import parse_form_option
from shapward.tables.table import Column, Table, is_text

IdColumns = str | Sequence[str | None] | Mapping[str, str] | None

_SUBJECT_ID_PATTERN = re.compile(
    r"(subject|subj|participant|patient)|(subject|subj|sub|participant|patient|pat|pt|person|case|record|"
    r"sample|study|row)[ _.-]?(id|no|nr|nbr|num|number|names?)|id|eid|f\.eid|iid|pid|rid|seqn|mrn|usubjid|"
    r"(nhs|hospital|chart|accession|medical[ _.-]?record)[ _.-]?(no|nr|num|number)",
    re.IGNORECASE,
)
_PERSON_ID_PATTERN = re.compile(
    r"(.*[ _.-])?(subject|subj|sub|participant|patient|pat|pt|person)[ _.-]?"
    r"(id|no|nr|nbr|num|number|names?)?|mrn|usubjid",
    re.IGNORECASE,
)
SITE_PATTERN = re.compile(
    r"(?:^|[ _.-])(?:site|cent(?:er|re)|hospital|scanner|clinic|location)(?:$|[ _.-]|id$)", re.IGNORECASE
)
_FREESURFER_HEADER_PATTERN = re.compile(
    r"Measure:\w+|[lr]h\.[\w.]+\.(area|volume|thickness\w*|\w+curv|foldind|curvind)"
)
_ID_SUFFIX_PATTERN = re.compile(r".*([ _.-](?i:id)|[a-z]I[Dd])")
_ROW_NUMBER_PATTERN = re.compile(r"Unnamed: \d+(\.\d+)?|\.\.\.1|index|level_0")


def is_subject_id_header(name: object) -> bool:
    """Return whether `name` is a header of subject or record ids, including FreeSurfer's first header."""
    return bool(_SUBJECT_ID_PATTERN.fullmatch(str(name))) or is_freesurfer_header(name)


def is_person_id_header(name: object) -> bool:
    """Return whether `name` is an id header that names a person, as opposed to a record, sample or study."""
    return is_id_header(name) and bool(_PERSON_ID_PATTERN.fullmatch(str(name)))


def is_freesurfer_header(name: object) -> bool:
    """Return whether `name` is the header of FreeSurfer's id column, which names the table's measure."""
    return bool(_FREESURFER_HEADER_PATTERN.fullmatch(str(name)))


def is_row_number_header(name: object) -> bool:
    """Return whether `name` is a header that pandas or R assigns to saved row numbers."""
    return bool(_ROW_NUMBER_PATTERN.fullmatch(str(name)))


def is_id_header(name: object) -> bool:
    return (
        is_subject_id_header(name)
        or is_row_number_header(name)
        or bool(_ID_SUFFIX_PATTERN.fullmatch(str(name)))
    )


def has_id_cardinality(distinct_count: int, row_count: int) -> bool:
    """Return whether `distinct_count` values in `row_count` rows are enough for an id column.

    A subject may have several rows, but a binary column named `patient` is not an id.
    """
    return distinct_count == row_count or distinct_count > min(max(2, row_count / 10), 20)


def to_id_array(column: Column) -> pa.Array | None:
    """Return `column` as strings or integers, or None if its values cannot be ids.

    Integer-valued floats are accepted, because SAS and SPSS store all numbers as floats.
    """
    values = column.buffer.load_values()
    if not pa.types.is_floating(values.type):
        return values if is_text(values.type) or pa.types.is_integer(values.type) else None
    try:
        return values.cast(pa.int64())
    except pa.ArrowInvalid:
        return None


def _count_distinct_ids(column: Column) -> int:
    ids = to_id_array(column)
    return 0 if ids is None else len(pc.drop_null(ids.unique()))


def find_id_column(table: Table) -> Column | None:
    """Return the most likely id column of `table`, or None.

    Columns with an id header and enough distinct values take priority over a first column of unique strings.
    """
    header_matches = [
        (column, _count_distinct_ids(column)) for column in table.columns if is_id_header(column.name)
    ]
    unique_columns = [
        column for column, distinct_count in header_matches if distinct_count == table.row_count
    ]
    first_column = table.columns[0]
    candidates = [
        *(column for column in unique_columns if is_subject_id_header(column.name)),
        *(column for column in unique_columns if not is_row_number_header(column.name)),
        *(
            column
            for column, distinct_count in header_matches
            if is_subject_id_header(column.name) and has_id_cardinality(distinct_count, table.row_count)
        ),
        *unique_columns,
    ]
    if candidates:
        return candidates[0]
    is_free_text = (
        is_text(first_column.buffer.type) and not first_column.is_mixed and first_column.levels is None
    )
    return first_column if is_free_text and _count_distinct_ids(first_column) == table.row_count else None


def find_join_key(table: Table) -> Column:
    """Return the default join key of `table`: the first column, unless another is a more likely id."""
    first_column = table.columns[0]
    if is_subject_id_header(first_column.name) or (
        is_text(first_column.buffer.type) and _count_distinct_ids(first_column) == table.row_count
    ):
        return first_column
    return find_id_column(table) or first_column


def parse_id_columns(option: IdColumns, file_names: Sequence[str]) -> list[list[str]]:
    """Return the candidate id column names in `option` for each of `file_names`, in order of priority."""
    parsed_option: Any = parse_form_option(option, "id_columns")
    if parsed_option is None:
        return [[] for _ in file_names]
    if (
        isinstance(parsed_option, list | tuple)
        and parsed_option
        and all("=" in str(entry) for entry in parsed_option)
    ):
        parsed_option = dict(str(entry).split("=", 1) for entry in parsed_option)
    if isinstance(parsed_option, Mapping):
        column_by_file = {
            str(file_name).replace("\\", "/").rpartition("/")[2]: str(name)
            for file_name, name in parsed_option.items()
        }
        if unknown_files := [file_name for file_name in column_by_file if file_name not in file_names]:
            raise OptionError(
                f"id_columns contains unknown files: {format_names(unknown_files)}. Available files: "
                f"{format_names(file_names)}."
            )
        return [
            [column_by_file[file_name]] if file_name in column_by_file else [] for file_name in file_names
        ]
    if not isinstance(parsed_option, list | tuple):
        raise OptionError(
            "id_columns must be a name, a list with one name for each file, or {file: name}, "
            f"got {type(parsed_option).__name__}."
        )
    column_names = ["" if entry is None else str(entry) for entry in parsed_option]
    specified_names = [name for name in column_names if name]
    if len(column_names) == len(file_names):
        return [[name, *specified_names] if name else [] for name in column_names]
    return [specified_names for _ in file_names]


def get_row_ids(table: pd.DataFrame, id_column: str | None, *, exclude: Collection[str] = ()) -> pd.Index:
    """Return the row ids of `table`, taken from `id_column` if it is specified.

    The default is the column `table.attrs["id_column"]`, or the index if that is absent or in `exclude`.
    """
    if id_column is None:
        detected_column = table.attrs.get("id_column")
        if detected_column in exclude or detected_column not in table.columns:
            return table.index
        id_column = detected_column
    elif id_column not in table.columns:
        if id_column in table.index.names:
            return table.index.get_level_values(id_column)
        raise TableError(
            f"The table has no id column {id_column!r}. Available columns: {format_names(table.columns)}."
        )
    return pd.Index(table.loc[:, [id_column]].iloc[:, 0])
