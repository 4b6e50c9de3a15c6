"""Compile trees for bit-sliced evaluation of 32 draws at once, one draw per bit of a word.

Each distinct split condition has a *slot*, whose mask has a bit set for each draw that goes left. A split is
the AND of its node's mask and its slot's mask. A node's value is defined as that of its right-most leaf, so
only left branches change the prediction, each by the split's *gain*. A mean over draws requires only a
population count. A nonlinear link requires the margin of each draw, which is looked up by leaf index.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.ensemble import Ensemble
from shapward.trees.simd import LANES

DRAWS_PER_LANE = 32

CHUNK_NODES = 512
"""Nodes per chunk of trees: large enough to hide instruction latency, small enough for the L1 cache."""

ZERO_CODE, MISSING_CODE = 2**15, 2**16 - 1
"""The 16-bit codes of a draw equal to zero and of a missing draw, which is less than no threshold."""

ALL_DRAWS_MASK = 0xFFFFFFFF


class SplitConditions(NamedTuple):
    feature_offsets: (
        IntArray  # (2 * features + 1,): offsets of each feature's numeric, then categorical, conditions
    )
    threshold: FloatArray
    missing_left_mask: IntArray  # uint32: all bits set if missing values go left, otherwise 0
    member_offsets: IntArray  # (slots + 1,): offsets into `category_members` of the categories that go left
    category_members: (
        IntArray  # uint32: 16 * index of a *nibble* (4 consecutive categories) + its 4-bit membership mask
    )
    n_nibbles: IntArray  # (features,): nibbles up to the last one with a category that goes left in any split


class Program(NamedTuple):
    """Splits in execution order, divided into chunks of trees.

    Within a chunk, inner split i writes its children's masks to entries 2i + 2 and 2i + 3 of a scratch array
    whose entry 0 is the full mask and entry 1 the empty mask. Splits with two leaf children come last; a mean
    requires only their population count. For per-draw margins, leaves form *groups* of 15, indexed from 1.
    """

    chunks: IntArray  # (chunks, 6): first split, first above two leaves, end, first group, end, output
    slot: IntArray  # uint32 (splits,)
    input_index: IntArray  # uint32 (splits,): index of the split's input mask in the scratch array
    gain: FloatArray  # float32 (splits,)
    leaf_input_index: IntArray  # uint32 (groups, 16)
    leaf_gain: FloatArray  # float32 (groups, 16): leaf value minus that of the tree's right-most leaf


class QuantizedThresholds(NamedTuple):
    """Split thresholds quantized to 16-bit codes, in a sampler's coordinates."""

    codes: IntArray  # uint16 (conditions,)
    scale: FloatArray  # float32 (features,): a draw's code is ZERO_CODE + floor(coordinate * scale)


def compute_rightmost_margin(ensemble: Ensemble) -> float:
    """Return the margin of a draw that reaches the right-most leaf of every tree in `ensemble`."""
    return ensemble.base_margin + ensemble.value[ensemble.tree_offsets[1:] - 1].sum()


def compile_trees(ensembles: Sequence[Ensemble], n_features: int) -> tuple[SplitConditions, Program]:
    conditions, programs, chunk_offsets = [], [], np.zeros(6, int)
    category_count = max(ensemble.category_sets.shape[1] for ensemble in ensembles)
    for output, ensemble in enumerate(ensembles):
        splits, program = _schedule_splits(ensemble)
        chunk_offsets[5] = output
        programs.append(program._replace(chunks=program.chunks + chunk_offsets))
        chunk_offsets += np.repeat([len(splits), len(program.leaf_gain), 0], [3, 2, 1])
        category_set = ensemble.category_set[splits]
        category_sets = ensemble.category_sets[category_set[category_set >= 0]]
        split_fields = ensemble.feature[splits], ensemble.threshold[splits], ensemble.missing_left[splits]
        conditions.append(
            (
                *split_fields,
                category_set >= 0,
                np.pad(category_sets, ((0, 0), (0, category_count - category_sets.shape[1]))),
            )
        )
    unique_conditions, split_slots = _deduplicate_conditions(
        n_features, *map(np.concatenate, zip(*conditions, strict=True))
    )
    return unique_conditions, Program(*map(np.concatenate, zip(*programs, strict=True)))._replace(
        slot=split_slots
    )


def _deduplicate_conditions(
    n_features: int,
    feature: IntArray,
    threshold: FloatArray,
    missing_left: BoolArray,
    is_categorical: BoolArray,
    category_sets: BoolArray,
) -> tuple[SplitConditions, IntArray]:
    """Return the distinct conditions and each split's slot.

    `category_sets` has one row per categorical split.
    """
    packed_sets = np.packbits(category_sets, axis=1, bitorder="little")
    nibbles = np.dstack([packed_sets & 15, packed_sets >> 4]).reshape(
        len(category_sets), 2 * packed_sets.shape[1]
    )
    set_keys = packed_sets.view(f"V{packed_sets.shape[1]}").ravel()
    _, first_index, unique_index = np.unique(set_keys, return_index=True, return_inverse=True)
    category_set, member_counts = np.full(len(feature), -1), np.zeros(len(feature), int)
    category_set[is_categorical], member_counts[is_categorical] = (
        first_index[unique_index],
        np.count_nonzero(nibbles, axis=1),
    )
    # Sort sets by size, so that the branch predictor can predict the length of the loop over their members.
    group_key = 2 * feature + is_categorical
    sort_keys: list[np.ndarray] = [
        missing_left,
        np.where(is_categorical, 0, threshold),
        category_set,
        member_counts,
        group_key,
    ]
    sort_order = np.lexsort(sort_keys)
    is_new_condition = np.ones(len(sort_order), bool)
    is_new_condition[1:] = np.any([key[sort_order[1:]] != key[sort_order[:-1]] for key in sort_keys], axis=0)
    split_slots = np.empty(len(sort_order), np.uint32)
    split_slots[sort_order] = np.cumsum(is_new_condition) - 1
    missing_left, threshold, category_set, member_counts, group_key = (
        key[sort_order[is_new_condition]] for key in sort_keys
    )
    nibbles, n_nibbles = nibbles[category_set[category_set >= 0]], np.zeros(n_features, int)
    category_members = 16 * np.nonzero(nibbles)[1] + nibbles[nibbles > 0]
    np.maximum.at(n_nibbles, np.repeat(group_key // 2, member_counts), category_members // 16 + 1)
    feature_offsets = np.searchsorted(group_key, np.arange(2 * n_features + 1))
    missing_left_mask, member_offsets = (
        missing_left * np.uint32(ALL_DRAWS_MASK),
        np.append(0, np.cumsum(member_counts)),
    )
    return SplitConditions(
        feature_offsets,
        threshold,
        missing_left_mask,
        member_offsets,
        category_members.astype(np.uint32),
        n_nibbles,
    ), split_slots


def sort_splits_by_depth(ensemble: Ensemble) -> tuple[IntArray, FloatArray]:
    """Return the splits of `ensemble` in breadth-first order, and each node's right-most leaf value."""
    is_split, right_child, roots = ensemble.feature >= 0, ensemble.right, ensemble.tree_offsets[:-1]
    splits_by_depth = [roots[is_split[roots]]]
    while len(splits_by_depth[-1]):
        children = np.stack([splits_by_depth[-1] + 1, right_child[splits_by_depth[-1]]], axis=1).ravel()
        splits_by_depth.append(children[is_split[children]])
    rightmost_values = ensemble.value.copy()
    for depth_splits in reversed(splits_by_depth):
        rightmost_values[depth_splits] = rightmost_values[right_child[depth_splits]]
    return np.concatenate(splits_by_depth), rightmost_values


def _schedule_splits(ensemble: Ensemble) -> tuple[IntArray, Program]:
    """Return the splits of `ensemble` in execution order, and their program with an empty `slot` array."""
    is_split, right_child, roots = ensemble.feature >= 0, ensemble.right, ensemble.tree_offsets[:-1]
    (splits, rightmost_values), node_tree = (
        sort_splits_by_depth(ensemble),
        np.repeat(np.arange(len(roots)), np.diff(ensemble.tree_offsets)),
    )
    tree_chunk = roots // CHUNK_NODES
    phase = 2 * tree_chunk[node_tree[splits]] + ~(is_split[splits + 1] | is_split[right_child[splits]])
    sort_order = np.argsort(phase, kind="stable")
    splits, phase = splits[sort_order], phase[sort_order]
    index_in_chunk = np.arange(len(splits)) - np.searchsorted(phase, phase & ~1)
    input_index = np.zeros(len(is_split), np.uint32)
    input_index[splits + 1], input_index[right_child[splits]] = 2 * index_in_chunk + 2, 2 * index_in_chunk + 3
    gain = (rightmost_values[splits + 1] - rightmost_values[splits]).astype(np.float32)

    leaves = np.flatnonzero(~is_split[:-1] & (node_tree[:-1] == node_tree[1:]))
    leaf_tree = node_tree[leaves]
    index_in_group = (np.arange(len(leaves)) - np.searchsorted(leaf_tree, leaf_tree)) % (LANES - 1) + 1
    leaf_indices, shape = (
        (np.cumsum(index_in_group == 1) - 1, index_in_group),
        (np.count_nonzero(index_in_group == 1), LANES),
    )
    leaf_input_index, leaf_gain = np.ones(shape, np.uint32), np.zeros(shape, np.float32)
    leaf_input_index[leaf_indices], leaf_gain[leaf_indices] = (
        input_index[leaves],
        rightmost_values[leaves] - rightmost_values[roots[leaf_tree]],
    )

    chunk_ids = np.unique(phase // 2)[:, None]
    chunk_bounds = (
        np.searchsorted(phase, 2 * chunk_ids + np.arange(3)),
        np.searchsorted(tree_chunk[leaf_tree[index_in_group == 1]], chunk_ids + np.arange(2)),
    )
    chunks = np.hstack([*chunk_bounds, np.zeros_like(chunk_ids)])
    return splits, Program(chunks, input_index[:0], input_index[splits], gain, leaf_input_index, leaf_gain)


def quantize_thresholds(
    feature: IntArray, coordinates: FloatArray, is_categorical: BoolArray
) -> QuantizedThresholds:
    """Quantize thresholds to 16 bits. `coordinates` contains them in a sampler's coordinate system.

    Scales are powers of two, so integer coordinates such as ranks and category codes compare exactly.
    The error for continuous coordinates is at most 1/16,000 of the feature's largest absolute threshold.
    """
    max_abs_coordinate = np.ones(len(is_categorical))
    np.maximum.at(max_abs_coordinate, feature, np.abs(np.nan_to_num(coordinates, posinf=0, neginf=0)))
    scale = np.where(is_categorical, 1, 2 ** np.floor(np.log2((ZERO_CODE - 2) / max_abs_coordinate)))
    codes = np.clip(ZERO_CODE + np.ceil(coordinates * scale[feature]), 1, MISSING_CODE)
    return QuantizedThresholds(codes.astype(np.uint16), scale.astype(np.float32))
