"""Grouped, stratified assignment of rows to partitions or folds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from shapward.array_types import IntArray
from shapward.errors import TableError, format_names
from shapward.models.schema.column_matching import normalize_for_matching

TRAINING, VALIDATION, TEST = range(3)
PARTITION_NAMES = ("training", "validation", "test")
HOLDOUT_FRACTIONS = (0.8, 0.1, 0.1)

_PARTITIONS_BY_NAME = {
    **dict.fromkeys(("train", "training"), TRAINING),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_MAX_UNSTRATIFIED_UNITS = 50
"""Up to this number of multi-row units, only partition sizes are balanced and strata are ignored."""


def assign_partitions(
    split_units: IntArray, strata: IntArray, fractions: Sequence[float], rng: np.random.Generator
) -> IntArray:
    """Return the partition index of each row, with partition sizes proportional to `fractions`.

    Within each stratum, the units of `split_units` are assigned in decreasing size to the partition that is
    smallest relative to its fraction.
    """
    _, first_rows, unit_indices, unit_sizes = np.unique(
        split_units, return_index=True, return_inverse=True, return_counts=True
    )
    unit_strata = strata[first_rows] * (len(unit_sizes) > _MAX_UNSTRATIFIED_UNITS or unit_sizes.max() == 1)
    unit_order = np.lexsort((rng.permutation(len(unit_sizes)), -unit_sizes, unit_strata))
    partitions, partition_sizes, unit_partitions = (
        range(len(fractions)),
        [0] * len(fractions),
        np.empty(len(unit_sizes), int),
    )
    for position, (unit_index, unit_size) in enumerate(
        zip(unit_order.tolist(), unit_sizes[unit_order].tolist(), strict=True)
    ):
        # Units are sorted by stratum and sizes stay proportional throughout, which stratifies the split.
        empty_partitions = [partition for partition in partitions if not partition_sizes[partition]]
        candidate_partitions = (
            empty_partitions if len(empty_partitions) >= len(unit_order) - position else partitions
        )
        unit_partitions[unit_index] = partition = min(
            candidate_partitions,
            key=lambda partition: (partition_sizes[partition] + unit_size / 2) / fractions[partition],
        )
        partition_sizes[partition] += unit_size
    return unit_partitions[unit_indices]


def parse_split_column(column: pd.Series) -> IntArray:
    """Return the partition index for each partition name in `column`."""
    partitions = np.array([_PARTITIONS_BY_NAME.get(normalize_for_matching(value), -1) for value in column])
    if (partitions < 0).any() or len(set(partitions)) < len(PARTITION_NAMES):
        raise TableError(
            f"split_column={str(column.name)!r} must contain training, validation or test in every row, "
            f"and each of them at least once, got {format_names(column.unique())}."
        )
    return partitions
