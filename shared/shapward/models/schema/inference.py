"""Infers from tables the feature names and categories that a model does not store."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapward.errors import OptionError, TableError, format_names
from shapward.models.booster_settings import BoosterSettings
from shapward.models.schema.category_assignment import CATEGORIES_ADVICE, assign_category_lists
from shapward.models.schema.column_matching import (
    find_matching_columns,
    find_placeholder_prefix,
    has_default_columns,
    locate_features,
    normalize_for_matching,
)
from shapward.models.schema.encoding import (
    MISSING_CODE,
    REPLACEMENT_CHARACTER,
    UNKNOWN_CODE,
    InputSchema,
    build_unknown_category_error,
    compute_category_codes,
    compute_text_fraction,
    get_value_labels,
    is_text_column,
    to_numeric,
)
from shapward.tables.id_columns import has_id_cardinality, is_row_number_header, is_subject_id_header
from shapward.tables.number_formats import MISSING_TOKENS
from shapward.trees.ensemble import MAX_CATEGORY_CODE


class ModelSchema(NamedTuple):
    """The fields of a `Model` that can be inferred from tables."""

    features: tuple[str, ...]
    categories: Mapping[str, tuple[Any, ...]]
    input_schema: InputSchema
    notes: tuple[str, ...]


def infer_schema(
    schema: ModelSchema, tables: Sequence[pd.DataFrame], ignored_columns: Iterable[object]
) -> ModelSchema:
    """Return `schema` with feature names and categories inferred from `tables`; see `Model.bind_tables`."""
    if not tables:
        return schema
    input_schema, notes = schema.input_schema, list(schema.notes)
    if _matches_by_name(schema, tables[0]):
        features = tuple(str(tables[0].columns[j]) for j in locate_features(schema.features, tables[0]))
    else:
        features = _match_features_by_position(schema, tables, ignored_columns)
        input_schema = replace(input_schema, has_feature_names=False)
        if not has_default_columns(tables[0]):
            notes.append(f"The model has no feature names; it was given, in order, {format_names(features)}.")
    column_by_feature = dict(zip(schema.features, features, strict=True))
    categories = resolve_category_keys(
        {
            column_by_feature.get(name, name): column_categories
            for name, column_categories in schema.categories.items()
        },
        features,
    )

    if (
        categories
        or input_schema.accepts_text
        or input_schema.text_features
        or input_schema.unassigned_categories
        or input_schema.code_counts
    ):
        feature_tables = [
            table.iloc[:, locate_features(features, table, has_feature_names=input_schema.has_feature_names)]
            for table in tables
        ]
        if input_schema.unassigned_categories:
            provisional_names = {features[j] for j in input_schema.provisional_features}
            declared = {name: value for name, value in categories.items() if name not in provisional_names}
            assigned = assign_category_lists(features, feature_tables, declared, input_schema)
            categories = assigned | declared
            input_schema = replace(
                input_schema,
                unassigned_categories=(),
                provisional_features=(),
                code_counts=tuple(
                    item for item in input_schema.code_counts if features[item[0]] not in assigned
                ),
            )
        if input_schema.vocabularies:
            categories = _match_vocabularies(features, feature_tables, input_schema) | categories
        code_counts = dict(input_schema.code_counts)
        for j, (name, dtype) in enumerate(zip(features, feature_tables[0].dtypes, strict=True)):
            if (
                dtype.kind in "iuf"
                and name not in categories
                and j not in code_counts
                and j not in input_schema.text_features
            ):
                continue
            columns = [table.iloc[:, j] for table in feature_tables]
            if j in code_counts and name not in categories:
                categories[name] = _infer_category_codes(columns, code_counts[j], input_schema)
            elif j in input_schema.text_features or (
                input_schema.accepts_text and (name in categories or _is_categorical(columns[0]))
            ):
                categories[name] = _append_new_categories(columns, categories.get(name, ()), input_schema)
            elif name in categories and input_schema.unknown_as_missing and j not in code_counts:
                notes += _check_unknown_categories(columns, categories[name], input_schema)
            elif has_truncated_names(categories.get(name, ())):
                categories[name] = _restore_truncated_names(columns, categories[name], input_schema)
    return ModelSchema(features, categories, input_schema, tuple(dict.fromkeys(notes)))


def infer_zero_as_missing(
    schema: ModelSchema, settings: BoosterSettings, tables: Sequence[pd.DataFrame]
) -> ModelSchema:
    """Return `schema` with zero as missing if `tables` are sparse, or no other interpretation is valid."""
    if not any(table.attrs.get("sparse") for table in tables):
        if not (tables and settings.has_only_indicator_splits and "sparse" in settings.unrecorded):
            return schema
        has_feature_names = schema.input_schema.has_feature_names
        for table in tables:
            column_indices = locate_features(schema.features, table, has_feature_names=has_feature_names)
            if not table.iloc[:, column_indices].isin([0, 1]).all(axis=None):
                return schema
        # With zero as a number, the model would predict one constant for every table of zeros and ones.
        note = "The model was trained on sparse indicators, so zero is read as missing, as with missing=0."
        schema = schema._replace(notes=tuple(dict.fromkeys((*schema.notes, note))))
    all_features = tuple(range(len(schema.features)))
    return schema._replace(input_schema=replace(schema.input_schema, zero_as_missing_features=all_features))


def _matches_by_name(schema: ModelSchema, table: pd.DataFrame) -> bool:
    """Return whether the features are matched to the columns of `table` by name, and not by position."""
    has_feature_names, prefix = (
        schema.input_schema.has_feature_names,
        find_placeholder_prefix(schema.features),
    )
    if has_feature_names and prefix is None:
        return True
    matches = find_matching_columns(schema.features, table.columns)
    if has_feature_names:
        return any(matches)
    if not all(matches):
        return False
    # A table's own f0, f1, ... need not be the columns that the library numbered so.
    numbered_columns = [name for name in map(str, table.columns) if re.fullmatch(rf"{prefix}\d+", name)]
    if prefix and numbered_columns and numbered_columns != list(schema.features):
        raise TableError(
            f"The model has no feature names, and its placeholders {format_names(schema.features)} need not "
            f"be the table's columns {format_names(numbered_columns)}. Load the model with features=[...], "
            "the columns in training order."
        )
    return True


def resolve_category_keys(
    categories: Mapping[str, tuple[Any, ...]], features: Sequence[str]
) -> dict[str, tuple[Any, ...]]:
    """Return `categories` with each key replaced by the matching name in `features`."""
    matches = find_matching_columns(list(categories), features)
    if unmatched_names := [
        name for name, column_indices in zip(categories, matches, strict=True) if len(column_indices) != 1
    ]:
        raise OptionError(
            f"The keys {format_names(unmatched_names)} of categories must each match one of the features "
            f"{format_names(features)}."
        )
    return {
        features[j]: column_categories
        for (j,), column_categories in zip(matches, categories.values(), strict=True)
    }


def has_truncated_names(categories: Sequence[Any]) -> bool:
    return any(
        isinstance(category, str) and category.endswith(REPLACEMENT_CHARACTER) for category in categories
    )


def _restore_truncated_names(
    columns: Sequence[pd.Series], categories: tuple[str, ...], input_schema: InputSchema
) -> tuple[str, ...]:
    """Replace truncated `categories` by the values of `columns` with the same prefix and length."""
    restored_names = list(categories)
    for table_category in map(
        str, _append_new_categories(columns, categories, input_schema)[len(categories) :]
    ):
        matching_codes = [
            code
            for code, category in enumerate(categories)
            if len(category) == len(table_category.strip())
            and normalize_for_matching(table_category).startswith(
                normalize_for_matching(category.rstrip(REPLACEMENT_CHARACTER))
            )
        ]
        if len(matching_codes) != 1 or restored_names[matching_codes[0]] != categories[matching_codes[0]]:
            raise TableError(
                f"XGBoost truncated the last category names of {str(columns[0].name)!r}, so "
                f"{table_category[:80]!r} has no unique match. {CATEGORIES_ADVICE}"
            )
        restored_names[matching_codes[0]] = table_category
    return tuple(restored_names)


def _is_categorical(column: pd.Series) -> bool:
    """Return whether `column` must be passed to the model unconverted, including strings such as "007"."""
    inferred_type = pd.api.types.infer_dtype(column)
    return (
        inferred_type in ("categorical", "boolean")
        or is_text_column(column)
        or (inferred_type == "string" and not compute_text_fraction(column))
    )


def _append_new_categories(
    columns: Sequence[pd.Series], known_categories: tuple[Any, ...], input_schema: InputSchema
) -> tuple[Any, ...]:
    """Return `known_categories`, then the other values of `columns`, sorted to be row-order independent."""
    new_categories: set[Any] = set()
    for column in columns:
        unknown_values = (
            column[
                compute_category_codes(column, known_categories, input_schema.missing_sentinel)
                == UNKNOWN_CODE
            ]
            .drop_duplicates()
            .tolist()
        )
        labels = get_value_labels(column)
        uses_labels = not set(known_categories).isdisjoint(labels.values())
        new_categories.update(labels.get(value, value) if uses_labels else value for value in unknown_values)
    return (
        *known_categories,
        *sorted(new_categories, key=lambda category: (isinstance(category, str), category)),
    )


def find_candidate_features(tables: Sequence[pd.DataFrame], ignored_columns: Iterable[object]) -> list[str]:
    """Return the columns common to all `tables`, excluding id columns and `ignored_columns`."""
    first_table = tables[0]
    column_names = [str(column) for column in first_table.columns]
    excluded_columns = {
        str(name) for name in (*ignored_columns, first_table.attrs.get("id_column")) if name is not None
    }
    excluded_columns |= {
        name
        for j, name in enumerate(column_names)
        if (is_row_number_header(name) and first_table.iloc[:, j].is_unique)
        or (
            is_subject_id_header(name)
            and has_id_cardinality(first_table.iloc[:, j].nunique(), len(first_table))
        )
    }
    for table in tables[1:]:
        if not has_default_columns(table) and not has_default_columns(first_table):
            matches = find_matching_columns(column_names, table.columns)
            excluded_columns |= {
                name for name, column_indices in zip(column_names, matches, strict=True) if not column_indices
            }
    return [name for name in column_names if name not in excluded_columns]


def _match_features_by_position(
    schema: ModelSchema, tables: Sequence[pd.DataFrame], ignored_columns: Iterable[object]
) -> tuple[str, ...]:
    column_names = find_candidate_features(tables, ignored_columns)
    if len(column_names) != len(schema.features):
        raise TableError(
            f"The model has {len(schema.features)} unnamed features, so columns are matched by position, "
            f"but there are {len(column_names)} columns: {format_names(column_names)}. Pass only the feature "
            "columns, in training order, or specify features=[...] when loading the model."
        )
    return tuple(column_names)


def _match_vocabularies(
    features: Sequence[str], tables: Sequence[pd.DataFrame], input_schema: InputSchema
) -> dict[str, tuple[Any, ...]]:
    """Return, per text or labelled feature, the encoder vocabulary with the largest non-empty overlap."""
    categories_by_feature = {}
    for j, name in enumerate(features):
        text_values: set[Any] = set()
        for column in (table.iloc[:, j] for table in tables):
            text_values.update(
                column.unique() if is_text_column(column) else get_value_labels(column).values()
            )
        text_values -= MISSING_TOKENS
        categories = max(
            input_schema.vocabularies,
            key=lambda vocabulary: (len(text_values.intersection(vocabulary)), -len(vocabulary)),
        )
        if text_values.intersection(categories):
            categories_by_feature[name] = categories
    return categories_by_feature


def _infer_category_codes(
    columns: Sequence[pd.Series], model_code_count: int, input_schema: InputSchema
) -> tuple[int, ...]:
    """Return the codes 0, 1, ... as the categories of a feature without stored category names."""
    name = str(columns[0].name)
    if any(is_text_column(column) for column in columns):
        raise TableError(
            f"Column {name!r} contains text, but the model has no category names. {CATEGORIES_ADVICE}"
        )
    observed_codes = np.concatenate([to_numeric(column) for column in columns])
    observed_codes = observed_codes[
        (observed_codes >= 0)
        & (observed_codes <= MAX_CATEGORY_CODE)
        & (observed_codes != input_schema.missing_sentinel)
    ]
    # Labels such as 1, 2, 3 or 0, 10, 20 exceed the model's largest code and omit some codes.
    if (
        input_schema.has_ambiguous_codes
        and observed_codes.max(initial=0) >= max(model_code_count, len(np.unique(observed_codes)))
        and model_code_count
    ):
        raise TableError(
            f"Column {name!r} ranges from {observed_codes.min():g} to {observed_codes.max():g}, but the "
            f"model has no category names and uses codes up to {model_code_count - 1}, so these may be "
            f"labels and not codes. {CATEGORIES_ADVICE}"
        )
    return tuple(range(max(model_code_count, int(observed_codes.max(initial=0)) + 1)))


def _check_unknown_categories(
    columns: Sequence[pd.Series], categories: Sequence[Any], input_schema: InputSchema
) -> list[str]:
    """Return a note if `columns` contain values that are not in `categories`.

    Raise `TableError` if more than half of the non-missing values are unknown, which indicates a different
    encoding.
    """
    codes_by_column = [
        compute_category_codes(column, categories, input_schema.missing_sentinel) for column in columns
    ]
    unknown_count = sum(int((column_codes == UNKNOWN_CODE).sum()) for column_codes in codes_by_column)
    if 2 * unknown_count > sum((column_codes != MISSING_CODE).sum() for column_codes in codes_by_column):
        column, column_codes = next(
            pair for pair in zip(columns, codes_by_column, strict=True) if UNKNOWN_CODE in pair[1]
        )
        raise build_unknown_category_error(column, int(np.argmax(column_codes == UNKNOWN_CODE)), categories)
    note = (
        f"{unknown_count} cell(s) of {str(columns[0].name)!r} hold a level that the model never saw. "
        "They count as missing, as in the library that trained it."
    )
    return [note] if unknown_count else []
