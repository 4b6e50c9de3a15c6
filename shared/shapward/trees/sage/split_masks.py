"""Build, for each split condition of an ensemble, the bitset of rows that go left."""

from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.ensemble import Ensemble
from shapward.trees.jit import allocate_aligned_zeros, jit_kernel, round_up_to_multiple
from shapward.trees.simd import LANES

WORD_BITS = 32
VECTOR_BITS = LANES * WORD_BITS


class SplitMasks(NamedTuple):
    """Row bitsets of all splits. Conditions with the same partition share a mask, which bounds memory."""

    bits: IntArray  # uint32 (masks, words padded to a multiple of LANES): mask 0 contains every row
    mask_of_split: IntArray  # int32 (splits,)
    n_rows: int


class SplitMaskBuilder:
    """Builds masks for the distinct split conditions of an ensemble, sorted by feature and threshold."""

    def __init__(self, ensemble: Ensemble) -> None:
        is_split = ensemble.feature >= 0
        sort_keys = [
            array[is_split]
            for array in (ensemble.threshold, ensemble.category_set, ensemble.missing_left, ensemble.feature)
        ]
        sort_order = np.lexsort(sort_keys)
        is_new_condition = np.zeros(len(sort_order), bool)
        is_new_condition[:1] = True
        for key in sort_keys:
            is_new_condition[1:] |= key[sort_order[1:]] != key[sort_order[:-1]]
        self._condition_of_split = np.empty(len(sort_order), np.int32)
        self._condition_of_split[sort_order] = np.cumsum(is_new_condition) - 1
        self._conditions = tuple(key[sort_order[is_new_condition]] for key in sort_keys)
        self._category_sets = ensemble.category_sets

    def build_masks(self, rows: FloatArray) -> SplitMasks:
        """Return the split masks for encoded `rows` of shape (rows, features)."""
        columns = np.array(rows.T, np.float64, order="C")
        category_set = self._conditions[1]
        n_numeric = int((category_set < 0).sum())
        max_masks = 1 + min(n_numeric, 2 * (columns.size + len(columns))) + len(category_set) - n_numeric
        bits = allocate_aligned_zeros(
            (max_masks, round_up_to_multiple(len(rows), VECTOR_BITS) // WORD_BITS), np.uint32
        )
        mask_of_condition = np.empty(len(category_set), np.int32)
        _fill_masks(
            *self._conditions,
            self._category_sets,
            columns,
            np.argsort(columns, axis=1),
            bits,
            mask_of_condition,
        )
        return SplitMasks(bits, mask_of_condition[self._condition_of_split], len(rows))


@jit_kernel
def _fill_masks(
    threshold: FloatArray,
    category_set: IntArray,
    missing_left: BoolArray,
    feature: IntArray,
    category_sets: BoolArray,
    columns: FloatArray,
    sort_order: IntArray,
    bits: IntArray,
    mask_of_condition: IntArray,
) -> None:
    """Fill `bits` and `mask_of_condition`. Each numeric mask extends that of the preceding threshold."""
    n_rows = columns.shape[1]
    for row in range(n_rows):
        bits[0, row >> 5] |= 1 << (row & 31)
    mask_index = n_below = 0
    for condition_index in range(len(feature)):
        feature_index, set_index = feature[condition_index], category_set[condition_index]
        continues_previous = (
            condition_index > 0
            and feature[condition_index - 1] == feature_index
            and missing_left[condition_index - 1] == missing_left[condition_index]
        )
        if not continues_previous or set_index >= 0:
            mask_index, n_below = mask_index + 1, 0
            for row in range(n_rows):
                x = columns[feature_index, row]
                if x != x:
                    goes_left = missing_left[condition_index]
                else:
                    goes_left = (
                        set_index >= 0
                        and 0 <= x < category_sets.shape[1]
                        and category_sets[set_index, int(x)]
                    )
                bits[mask_index, row >> 5] |= int(goes_left) << (row & 31)
        elif (
            n_below < n_rows
            and columns[feature_index, sort_order[feature_index, n_below]] < threshold[condition_index]
        ):
            mask_index += 1
            for word in range(bits.shape[1]):
                bits[mask_index, word] = bits[mask_index - 1, word]
        while (
            set_index < 0
            and n_below < n_rows
            and columns[feature_index, sort_order[feature_index, n_below]] < threshold[condition_index]
        ):
            row = sort_order[feature_index, n_below]
            bits[mask_index, row >> 5] |= 1 << (row & 31)
            n_below += 1
        mask_of_condition[condition_index] = mask_index
