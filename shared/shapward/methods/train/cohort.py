"""Preparation of a table for training: outcome parsing, row splitting and feature selection."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress
from typing import Any, Literal

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray, IntArray
from shapward.errors import OptionError, TableError, format_names
from shapward.groups.brain_regions import brain_groups, find_unassigned_regional_columns
from shapward.methods.train import feature_screening, splits
from shapward.methods.train.options import TrainOptions
from shapward.methods.train.text_columns import is_nested_column, normalize_text_columns, reject_serial_dates
from shapward.methods.value_inputs.alignment import detect_row_ids
from shapward.models.schema.column_matching import find_matching_columns
from shapward.models.schema.conventions import convert_quantities
from shapward.models.schema.encoding import MISSING_CODE, compute_category_codes, encode_table, to_numeric
from shapward.models.training_metadata import TRAINED_INPUT_SCHEMA
from shapward.outcomes.base import Outcome, TrainableOutcomeType
from shapward.outcomes.parsing import get_outcome_column, read_outcome
from shapward.statistics.features import MIN_CATEGORY_ROWS
from shapward.tables import get_row_ids, validate_missing_codes
from shapward.tables.missing_codes import get_declared_codes
from shapward.tables.quantities import QuantityFormat
from shapward.tables.subject_ids import factorize_column, identify_subjects

MIN_COHORT_ROWS = 40
MIN_HOLDOUT_SUBJECTS = 2000
"""With fewer subjects, a 10% test partition is too small for evaluation, so split="auto" uses k-fold."""
_MAX_BLOCK_ELEMENTS = 2_000_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Cohort:
    """The rows with a non-missing outcome. All row indices in a study refer to these rows."""

    source_table: pd.DataFrame
    """All input columns, indexed by row id."""
    input_row_count: int
    outcome: Outcome
    classes: tuple[Any, Any] | None = None
    subject_indices: IntArray
    subject_columns: list[str]
    split_units: IntArray
    """The unit index of each row. All rows of a unit are assigned to the same partition."""
    strata: IntArray
    design: Literal["holdout", "k-fold", "given"]
    partitions: IntArray
    """The fold index of each row, or its index in `splits.PARTITION_NAMES`."""
    features: list[str]
    categories: dict[str, list[Any]]
    confounders: list[str]
    excluded_columns: dict[str, str]
    seed: int
    missing_codes: dict[str, list[str]] = field(default_factory=dict)
    quantity_formats: dict[str, QuantityFormat] = field(default_factory=dict)
    spellings: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def y(self) -> FloatArray:
        return self.outcome.values

    @property
    def outcome_type(self) -> TrainableOutcomeType:
        return self.outcome.trainable_type

    @cached_property
    def fitting_rows(self) -> IntArray:
        """The row indices available for fitting: the training partition (holdout), otherwise all rows."""
        return (
            self.get_partition_rows(splits.TRAINING) if self.design == "holdout" else np.arange(len(self.y))
        )

    @cached_property
    def evaluation_rows(self) -> IntArray:
        """The row indices that are predicted as unseen: the test partition (holdout), otherwise all rows."""
        return self.get_partition_rows(splits.TEST) if self.design == "holdout" else np.arange(len(self.y))

    @cached_property
    def unseen_confounder_counts(self) -> dict[str, int]:
        """By confounder, the nonzero count of evaluated rows with a category that training lacks."""
        row_counts = {}
        for name in filter(self.categories.__contains__, self.confounders):
            codes = pd.factorize(self.source_table[name])[0]
            if self.design == "holdout":
                unseen_mask = ~np.isin(codes, codes[self.fitting_rows])
            else:
                unseen_mask = pd.Series(self.partitions).groupby(codes).transform("nunique").to_numpy() == 1
            if row_count := int((unseen_mask & (codes >= 0))[self.evaluation_rows].sum()):
                row_counts[name] = row_count
        return row_counts

    @cached_property
    def table(self) -> pd.DataFrame:
        """The model's input columns, marked as validated so that row subsets skip missing-code detection."""
        table = self.source_table[[*self.features, *self.confounders]]
        table.attrs = {
            "settled": list(table),
            "value_labels": self.source_table.attrs.get("value_labels", {}),
        }
        return table

    @cached_property
    def feature_columns(self) -> list[FloatArray]:
        """One numeric array per feature. Float columns are views of `table`, which avoids a second copy."""
        table_without_attrs = pd.DataFrame(
            self.table, copy=False
        )  # Drop attrs: each column access would copy them.
        return [
            feature_screening.encode_column(self.table[name], self.categories[name])
            if name in self.categories
            else to_numeric(table_without_attrs[name])
            for name in self.features
        ]

    def get_encoded_rows(self, rows: IntArray) -> FloatArray:
        """Return the encoded features of `rows`, shape (n_rows, n_features)."""
        return np.array([column[rows] for column in self.feature_columns]).T

    def split_into_blocks(self, rows: IntArray) -> list[IntArray]:
        """Split `rows` into blocks of at most about `_MAX_BLOCK_ELEMENTS` feature values."""
        return np.array_split(rows, len(rows) * len(self.features) // _MAX_BLOCK_ELEMENTS + 1)

    def get_partition_rows(self, *partitions: int) -> IntArray:
        return np.flatnonzero(np.isin(self.partitions, partitions))

    def select_unseen_subject_rows(self, rows: IntArray) -> IntArray:
        """Return the subset of `rows` whose subjects have no row outside `rows`."""
        return rows[~np.isin(self.subject_indices[rows], np.delete(self.subject_indices, rows))]

    def sample_rows(self, rows: IntArray, max_rows: int) -> IntArray:
        """Return at most `max_rows` of `rows`, sorted, with one row per subject for independent tests."""
        shuffled_rows = np.random.default_rng([self.seed, 1]).permutation(rows)
        first_occurrences = np.sort(np.unique(self.subject_indices[shuffled_rows], return_index=True)[1])
        return np.sort(shuffled_rows[first_occurrences[:max_rows]])


def build_cohort(options: TrainOptions, data: pd.DataFrame) -> Cohort:
    column = get_outcome_column(data, options.outcome)
    outcome = read_outcome(column, positive=options.positive)
    source_table, id_column, outcome = select_rows_with_outcome(data, options.id_column, outcome)
    roles = dict.fromkeys(
        resolve_column_names(options.confounders, source_table, "confounders"), "a confounder"
    )
    confounders = list(roles)
    for option_name in ("split_by", "split_column"):
        roles |= dict.fromkeys(
            resolve_column_names([getattr(options, option_name)], source_table, option_name),
            "splits the rows",
        )
    if options.subject_column is not None and options.subject_column in source_table:
        roles[options.subject_column] = feature_screening.ID_REASON
    if outcome.name in roles:
        raise OptionError(
            f"outcome={outcome.name!r} cannot also be passed as confounders, subject_column, split_by "
            "or split_column."
        )
    for name in source_table.columns[[dtype.kind == "O" for dtype in source_table.dtypes]]:
        if is_nested_column(source_table[name]):
            if name in roles or name == id_column:
                raise TableError(f"Column {name!r} must hold single values, got lists or other containers.")
            roles[name] = "lists or other containers"
            source_table = source_table.assign(**{name: source_table[name].map(str)})  # rows must be hashable
    roles = dict.fromkeys(resolve_column_names(options.exclude, source_table, "exclude"), "excluded") | roles
    roles |= {outcome.name: "the outcome"} | (
        {} if id_column is None else {id_column: feature_screening.ID_REASON}
    )
    split_by_columns = resolve_column_names([options.split_by], source_table, "split_by")
    source_table, quantity_formats, spellings = normalize_text_columns(
        source_table,
        {*confounders, *(_get_candidate_columns(options, source_table)[0] - roles.keys())},
        split_by_columns,
    )

    subject_indices, subject_columns = identify_subjects(
        source_table, id_column, options.subject_column, *split_by_columns
    )
    split_units, strata = (
        _get_split_units(options, source_table, subject_indices),
        _compute_strata(options, source_table, outcome),
    )
    design, partitions = _split_rows(options, source_table, subject_indices, split_units, strata)
    fitting_rows = (
        np.flatnonzero(partitions == splits.TRAINING) if design == "holdout" else np.arange(len(partitions))
    )
    if np.ptp(outcome.values[fitting_rows]) == 0:
        raise TableError(f"outcome={outcome.name!r} is constant in the training rows. Use a different split.")
    excluded_columns, categories = _select_features(options, source_table, fitting_rows, outcome, roles)
    features = [name for name in source_table if name not in excluded_columns]
    if not features:
        reasons = [
            f"{name} is {reason}"
            for name, reason in excluded_columns.items()
            if reason in (feature_screening.ID_REASON, feature_screening.OUTCOME_DUPLICATE_REASON)
        ]
        raise TableError(f"`data` has no feature column after exclusions. {'; '.join(reasons[:8])}")
    validate_missing_codes(source_table, [*features, *confounders])
    for name in confounders:
        if reason := feature_screening.get_unsupported_reason(source_table[name].iloc[fitting_rows]):
            raise TableError(
                f"confounders column {name!r} is {reason}. It must be numeric or have few categories."
            )
        if (
            column_categories := feature_screening.find_confounder_categories(
                source_table[name].iloc[fitting_rows]
            )
        ) is not None:
            categories[name] = column_categories
    model_columns = {*features, *confounders}
    cohort = Cohort(
        source_table=source_table,
        input_row_count=len(data),
        outcome=outcome,
        classes=outcome.trainable_type.get_class_labels(source_table[outcome.name], outcome.values),
        subject_indices=subject_indices,
        subject_columns=subject_columns,
        split_units=split_units,
        strata=strata,
        design=design,
        partitions=partitions,
        features=features,
        categories=categories,
        confounders=confounders,
        excluded_columns=excluded_columns,
        seed=options.seed,
        missing_codes={
            name: codes for name, codes in get_declared_codes(data).items() if name in model_columns
        },
        spellings={name: variants for name, variants in spellings.items() if name in model_columns},
        quantity_formats={name: value for name, value in quantity_formats.items() if name in model_columns},
    )
    unseen_row_count = max(cohort.unseen_confounder_counts.values(), default=0)
    if (options.split_by or options.split_column) and unseen_row_count > len(cohort.evaluation_rows) / 2:
        raise OptionError(
            f"Most evaluated rows have a category of the confounders "
            f"{format_names(cohort.unseen_confounder_counts)} that their training rows lack, so they cannot "
            "be adjusted like the training rows. Remove these columns from `confounders`, or use a split "
            "that does not separate their categories (split_by or split_column)."
        )
    _validate_numeric_values(
        convert_quantities(data.rename(columns=str), cohort.quantity_formats),
        [*features, *confounders],
        categories,
    )
    return cohort


def _validate_numeric_values(
    table: pd.DataFrame, column_names: list[str], categories: dict[str, list[Any]]
) -> None:
    """Raise TableError for non-numeric text, infinite values or float32 overflow in `column_names`.

    `table` must have all input rows, so that the row numbers in error messages match the input.
    """
    batch_size, overflow_columns = max(_MAX_BLOCK_ELEMENTS // len(table), 1), list[str]()
    for batch_names in (
        column_names[start_index : start_index + batch_size]
        for start_index in range(0, len(column_names), batch_size)
    ):
        magnitudes = np.abs(encode_table(table, batch_names, categories, TRAINED_INPUT_SCHEMA))
        overflow_columns += compress(batch_names, np.fmax.reduce(magnitudes) > np.finfo(np.float32).max)
    if overflow_columns:
        raise TableError(
            f"Columns {format_names(overflow_columns)} exceed the float32 range (about 3e38). Rescale them."
        )


def select_rows_with_outcome(
    data: pd.DataFrame, id_column: str | None, outcome: Outcome
) -> tuple[pd.DataFrame, str | None, Outcome]:
    """Return the rows of `data` with a known `outcome` (indexed by id), the id column and their outcome."""
    known_rows, y = outcome.observed_indices, outcome.values[outcome.observed_indices]
    if len(known_rows) < MIN_COHORT_ROWS:
        raise TableError(
            f"outcome={outcome.name!r} requires at least {MIN_COHORT_ROWS} non-missing values, got "
            f"{len(known_rows)}."
        )
    if len(y) - np.unique(y, return_counts=True)[1].max() < MIN_CATEGORY_ROWS:
        raise TableError(
            f"outcome={outcome.name!r} is nearly constant: at least {MIN_CATEGORY_ROWS} rows must differ "
            "from its most frequent value."
        )
    table = data.rename(columns=str)
    detect_row_ids(table)  # Raises an error for duplicate column names.
    ids = get_row_ids(table, id_column, exclude=[outcome.name])
    source_table = table.set_axis(ids).iloc[known_rows]
    id_column_name = str(ids.name) if ids.name in table else None
    return source_table, id_column_name, replace(outcome, values=y)


def resolve_column_names(names: Iterable[str | None], table: pd.DataFrame, option_name: str) -> list[str]:
    """Return the exact column name in `table` for each of `names`. Errors refer to `option_name`."""
    requested_names = list(dict.fromkeys(name for name in names if name is not None))
    matches = find_matching_columns(requested_names, table.columns)
    if unresolved_names := [
        name for name, positions in zip(requested_names, matches, strict=True) if len(positions) != 1
    ]:
        raise OptionError(
            f"{option_name} contains {format_names(unresolved_names)}, which must each match exactly one "
            f"column. Available columns: {format_names(table.columns)}."
        )
    return [table.columns[position] for (position,) in matches]


def _get_split_units(
    options: TrainOptions, source_table: pd.DataFrame, subject_indices: IntArray
) -> IntArray:
    if options.split_by is None:
        return subject_indices
    column = source_table[resolve_column_names([options.split_by], source_table, "split_by")[0]]
    if missing_count := int((compute_category_codes(column, (), None) == MISSING_CODE).sum()):
        raise TableError(f"split_by={options.split_by!r} must have no missing values, got {missing_count:,}.")
    return factorize_column(column)


def _compute_strata(options: TrainOptions, source_table: pd.DataFrame, outcome: Outcome) -> IntArray:
    strata = outcome.trainable_type.get_strata(outcome.values)
    for name in resolve_column_names([options.stratify], source_table, "stratify"):
        # Sorted codes distribute the range of a numeric column evenly over the partitions.
        codes = pd.factorize(source_table[name], sort=True, use_na_sentinel=False)[0]
        strata = strata * len(source_table) + codes
    return strata


def _split_rows(
    options: TrainOptions,
    source_table: pd.DataFrame,
    subject_indices: IntArray,
    split_units: IntArray,
    strata: IntArray,
) -> tuple[Literal["holdout", "k-fold"], IntArray]:
    for name in resolve_column_names([options.split_column], source_table, "split_column"):
        return "holdout", splits.parse_split_column(source_table[name])
    if (unit_count := len(np.unique(split_units))) < 3:
        unit_description = f"categories of split_by={options.split_by!r}" if options.split_by else "subjects"
        raise TableError(
            f"The training, validation and test split requires at least 3 {unit_description}, got "
            f"{unit_count}."
        )
    rng = np.random.default_rng([options.seed, 0])
    if options.split == "holdout" or (
        options.split == "auto" and subject_indices.max() + 1 >= MIN_HOLDOUT_SUBJECTS
    ):
        return "holdout", splits.assign_partitions(split_units, strata, splits.HOLDOUT_FRACTIONS, rng)
    return "k-fold", splits.assign_partitions(split_units, strata, [1] * min(options.folds, unit_count), rng)


def _get_candidate_columns(options: TrainOptions, source_table: pd.DataFrame) -> tuple[set[str], str]:
    """Return the columns that `options` allows as features, and the exclusion reason of the others."""
    candidate_columns, default_reason = set(source_table), ""
    brain_columns = set(chain(*brain_groups(source_table.columns).values()))
    if options.features is not None:
        candidate_columns, default_reason = (
            set(resolve_column_names(options.features, source_table, "features")),
            "not among `features`",
        )
    elif isinstance(options.groups, str):
        candidate_columns, default_reason = brain_columns, "not a measure of a brain region"
        if not candidate_columns:
            raise OptionError(
                f"groups={options.groups!r} requires columns with brain region names, but `data` has none."
            )
    elif isinstance(options.groups, dict):
        grouped_columns = set(resolve_column_names(chain(*options.groups.values()), source_table, "groups"))
        if grouped_columns and grouped_columns <= brain_columns:
            candidate_columns, default_reason = grouped_columns, "in none of the brain groups"
    return candidate_columns, default_reason


def _validate_brain_coverage(
    source_table: pd.DataFrame, candidate_columns: set[str], roles: dict[str, str]
) -> None:
    """Raise OptionError if brain groups select `candidate_columns` and omit regional measures."""
    if candidate_columns != set(chain(*brain_groups(source_table.columns).values())):
        return
    if omitted_columns := [
        name for name in find_unassigned_regional_columns(source_table.columns) if name not in roles
    ]:
        raise OptionError(
            f"The brain groups would drop {len(omitted_columns):,} column(s) named like regional measures, "
            f"whose regions are unknown: {format_names(omitted_columns)}. Assign them in "
            "groups={name: [columns]}, list the columns to use in `features`, or list these in `exclude`."
        )


def _select_features(
    options: TrainOptions,
    source_table: pd.DataFrame,
    fitting_rows: IntArray,
    outcome: Outcome,
    roles: dict[str, str],
) -> tuple[dict[str, str], dict[str, list[Any]]]:
    """Return the reason for each excluded column, and the categories of each categorical feature."""
    candidate_columns, default_reason = _get_candidate_columns(options, source_table)
    if options.features is None:
        _validate_brain_coverage(source_table, candidate_columns, roles)
    # Drop attrs and the index: each column access would copy them.
    table_without_attrs = pd.DataFrame(source_table, copy=False).reset_index(drop=True)
    ids = source_table.index[fitting_rows]
    similarity = feature_screening.OutcomeSimilarity(outcome.values[fitting_rows], outcome.type)
    excluded_columns, categories = {}, {}
    for name in source_table:
        column = table_without_attrs[name].iloc[fitting_rows]
        reason = roles.get(name) or (
            feature_screening.ID_REASON if feature_screening.is_id_column(name, column, ids) else None
        )
        reason = reason or (
            feature_screening.get_unsupported_reason(column) if name in candidate_columns else default_reason
        )
        if reason is None:
            if options.features is None:
                reject_serial_dates(column)
            column_categories = feature_screening.find_categories(column)
            encoded_values = feature_screening.encode_column(source_table[name], column_categories)[
                fitting_rows
            ]
            if similarity.is_outcome_duplicate(encoded_values, column_categories is not None):
                reason = feature_screening.OUTCOME_DUPLICATE_REASON
            elif column_categories is not None:
                categories[name] = column_categories
        if reason:
            excluded_columns[name] = reason
    return excluded_columns, categories
