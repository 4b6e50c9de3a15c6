"""Evaluate compiled trees on 16 lanes of 32 draws at a time. `compiler` defines the terms."""

import numba
import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees import simd
from shapward.trees.bitsliced.compiler import (
    ALL_DRAWS_MASK,
    DRAWS_PER_LANE,
    MISSING_CODE,
    ZERO_CODE,
    Program,
    QuantizedThresholds,
    SplitConditions,
)
from shapward.trees.bitsliced.quantization import (
    TABLE_WORDS,
    WORK_BUFFER_WORDS,
    build_comparison_table,
    compute_less_than_mask,
)
from shapward.trees.jit import allocate_aligned_zeros, jit_inline
from shapward.trees.simd import LANES


def allocate_scratch(conditions: SplitConditions, program: Program) -> IntArray:
    max_chunk_splits = np.max(program.chunks[:, 2] - program.chunks[:, 0], initial=0)
    vector_count = len(conditions.threshold) + max(6 * max_chunk_splits + 2, 16 * conditions.n_nibbles.max())
    return allocate_aligned_zeros((WORK_BUFFER_WORDS + TABLE_WORDS + LANES * vector_count,), np.uint32)


@numba.njit(nogil=True, cache=True)
def run_program(
    conditions: SplitConditions,
    program: Program,
    scratch: IntArray,
    thresholds: QuantizedThresholds,
    known_mask: BoolArray,
    rows: FloatArray,
    centres: FloatArray,
    draw_pool: FloatArray,
    pool_indices: IntArray,
    out: FloatArray,
) -> None:
    """Add each lane's mean gain, or each draw's gain, to `out` of shape (outputs, blocks, 1 or 32, 16).

    Lane i reads its known features from `rows[i % len(rows)]`. Its draws of the u-th unknown feature are
    `centres[i % len(rows), u] + draw_pool[pool_indices[i], u, :]`, in the coordinates of `thresholds`.
    NaN denotes a missing value.
    """
    lane_rows, values = np.empty(LANES, np.int64), np.empty(LANES)
    masks_end = WORK_BUFFER_WORDS + TABLE_WORDS + len(conditions.missing_left_mask) * LANES
    feature_offsets, threshold, missing_left_mask, member_offsets, category_members, n_nibbles = conditions
    work_buffer, comparison_table = (
        scratch[:WORK_BUFFER_WORDS],
        scratch[WORK_BUFFER_WORDS : WORK_BUFFER_WORDS + TABLE_WORDS],
    )
    masks, shared_buffer = scratch[WORK_BUFFER_WORDS + TABLE_WORDS : masks_end], scratch[masks_end:]
    full_mask, empty_mask = simd.splat(np.uint32(ALL_DRAWS_MASK)), simd.splat(np.uint32(0))
    for block in range(out.shape[1]):
        for lane in range(LANES):
            lane_rows[lane] = (block * LANES + lane) % len(rows)
        unknown_index = -1
        for feature in range(len(known_mask)):
            unknown_index += not known_mask[feature]
            start, categorical_start, end = (
                feature_offsets[2 * feature],
                feature_offsets[2 * feature + 1],
                feature_offsets[2 * feature + 2],
            )
            if start == end:
                continue
            if known_mask[feature]:
                # Compare known values in float64, without quantization: they often equal a threshold.
                for lane in range(LANES):
                    values[lane] = rows[lane_rows[lane], feature]
                x = simd.load(values, 0)
                missing_mask = simd.select(x == x, empty_mask, full_mask)
                for slot in range(np.uint64(start), np.uint64(categorical_start)):
                    left_mask = simd.select(
                        x < simd.splat(threshold[slot]),
                        full_mask,
                        missing_mask & simd.splat(missing_left_mask[slot]),
                    )
                    simd.store(masks, slot * LANES, left_mask)
                for category in range(4 * n_nibbles[feature]):
                    is_category = (simd.splat(float(category)) <= x) & (x < simd.splat(category + 1.0))
                    _add_category_mask(
                        shared_buffer, category, simd.select(is_category, full_mask, empty_mask)
                    )
            else:
                build_comparison_table(
                    centres,
                    draw_pool,
                    pool_indices,
                    lane_rows,
                    block,
                    unknown_index,
                    thresholds.scale[feature],
                    work_buffer,
                    comparison_table,
                )
                missing_mask = full_mask ^ compute_less_than_mask(comparison_table, 0, MISSING_CODE)
                for slot in range(np.uint64(start), np.uint64(categorical_start)):
                    left_mask = compute_less_than_mask(
                        comparison_table, 0, thresholds.codes[slot]
                    ) | missing_mask & simd.splat(missing_left_mask[slot])
                    simd.store(masks, slot * LANES, left_mask)
                lower_mask = compute_less_than_mask(comparison_table, 0, ZERO_CODE)
                for category in range(4 * n_nibbles[feature]):
                    upper_mask = compute_less_than_mask(comparison_table, 0, ZERO_CODE + category + 1)
                    _add_category_mask(shared_buffer, category, upper_mask ^ lower_mask)
                    lower_mask = upper_mask
            for slot in range(np.uint64(categorical_start), np.uint64(end)):
                left_mask = missing_mask & simd.splat(missing_left_mask[slot])
                for i in range(member_offsets[slot], member_offsets[slot + np.uint64(1)]):
                    left_mask |= simd.load(shared_buffer, category_members[np.uint64(i)] * LANES)
                simd.store(masks, slot * LANES, left_mask)
        simd.store(shared_buffer, 0, full_mask)
        simd.store(shared_buffer, LANES, empty_mask)
        if out.shape[2] == 1:
            _add_mean_gains(program, masks, shared_buffer, block, out)
        else:
            _add_per_draw_gains(program, masks, shared_buffer, block, out)


@jit_inline
def _add_category_mask(subset_masks: IntArray, category: int, category_mask: IntArray) -> None:
    """Extend `subset_masks` with each subset of a nibble whose highest member is `category`.

    The subsets of the nibble's lower categories must already be filled.
    """
    nibble_start, bit = 16 * (category // 4), 1 << category % 4
    simd.store(subset_masks, (nibble_start + bit) * LANES, category_mask)
    for subset_index in range(nibble_start + 1, nibble_start + bit):
        simd.store(
            subset_masks,
            (subset_index + bit) * LANES,
            simd.load(subset_masks, subset_index * LANES) | category_mask,
        )


@jit_inline
def _apply_split(
    node_masks: IntArray, input_index: int, masks: IntArray, slot: int, index_in_chunk: int
) -> IntArray:
    node_mask = simd.load(node_masks, input_index * LANES)
    left_mask = node_mask & simd.load(masks, slot * LANES)
    simd.store(node_masks, (2 * index_in_chunk + 2) * LANES, left_mask)
    simd.store(node_masks, (2 * index_in_chunk + 3) * LANES, node_mask ^ left_mask)
    return left_mask


@jit_inline
def add_weighted_popcount(left_mask: IntArray, gain: float, gain_sum: FloatArray) -> FloatArray:
    draw_count = simd.convert_dtype(simd.convert_dtype(simd.popcount(left_mask), np.int32), np.float32)
    return simd.multiply_add(draw_count, simd.splat(gain), gain_sum)


@numba.njit(nogil=True, cache=True)
def _add_mean_gains(
    program: Program, masks: IntArray, node_masks: IntArray, block: int, out: FloatArray
) -> None:
    chunks, slot, input_index, gain, _, _ = program
    for chunk in range(len(chunks)):
        start, inner_end, end = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        # Rotate three accumulators, so that consecutive additions have no data dependency.
        sum_0 = sum_1 = sum_2 = simd.splat(np.float32(0))
        for index_in_chunk in range(inner_end - start):
            i = np.uint64(start + index_in_chunk)
            sum_0, sum_1, sum_2 = (
                sum_1,
                sum_2,
                add_weighted_popcount(
                    _apply_split(node_masks, input_index[i], masks, slot[i], index_in_chunk), gain[i], sum_0
                ),
            )
        for split in range(inner_end, end):
            i = np.uint64(split)
            left_mask = simd.load(node_masks, input_index[i] * LANES) & simd.load(masks, slot[i] * LANES)
            sum_0, sum_1, sum_2 = sum_1, sum_2, add_weighted_popcount(left_mask, gain[i], sum_0)
        offset = (chunks[chunk, 5] * out.shape[1] + block) * LANES
        accumulate_vector(out, offset, (sum_0 + sum_1 + sum_2) * simd.splat(np.float32(1 / DRAWS_PER_LANE)))


@numba.njit(nogil=True, cache=True)
def _add_per_draw_gains(
    program: Program, masks: IntArray, node_masks: IntArray, block: int, out: FloatArray
) -> None:
    """Add each draw's gain to `out`, using a 4-bit leaf index per draw and group (0 if no leaf matches)."""
    chunks, slot, input_index, _, leaf_input_index, leaf_gain = program
    nibble_shift = simd.splat(np.uint32(4))
    for chunk in range(len(chunks)):
        start, end, first_group = chunks[chunk, 0], chunks[chunk, 2], chunks[chunk, 3]
        for index_in_chunk in range(end - start):
            i = np.uint64(start + index_in_chunk)
            _apply_split(node_masks, input_index[i], masks, slot[i], index_in_chunk)
        leaf_indices_offset, n_groups = (2 * (end - start) + 2) * LANES, chunks[chunk, 4] - first_group
        for group in range(n_groups):
            _encode_leaf_indices(
                node_masks,
                leaf_input_index,
                (first_group + group) * LANES,
                leaf_indices_offset + 4 * group * LANES,
            )
        for word in range(4):
            sum_0 = sum_1 = sum_2 = sum_3 = sum_4 = sum_5 = sum_6 = sum_7 = simd.splat(np.float32(0))
            for group in range(n_groups):
                gains = simd.load(leaf_gain, (first_group + group) * LANES)
                leaf_indices = simd.load(node_masks, leaf_indices_offset + (4 * group + word) * LANES)
                sum_0, sum_1 = (
                    sum_0 + simd.permute_lanes(gains, leaf_indices),
                    sum_1 + simd.permute_lanes(gains, leaf_indices >> nibble_shift),
                )
                leaf_indices >>= nibble_shift + nibble_shift
                sum_2, sum_3 = (
                    sum_2 + simd.permute_lanes(gains, leaf_indices),
                    sum_3 + simd.permute_lanes(gains, leaf_indices >> nibble_shift),
                )
                leaf_indices >>= nibble_shift + nibble_shift
                sum_4, sum_5 = (
                    sum_4 + simd.permute_lanes(gains, leaf_indices),
                    sum_5 + simd.permute_lanes(gains, leaf_indices >> nibble_shift),
                )
                leaf_indices >>= nibble_shift + nibble_shift
                sum_6, sum_7 = (
                    sum_6 + simd.permute_lanes(gains, leaf_indices),
                    sum_7 + simd.permute_lanes(gains, leaf_indices >> nibble_shift),
                )
            offset = (chunks[chunk, 5] * out.shape[1] + block) * DRAWS_PER_LANE * LANES + word * LANES
            for gain_sum in (sum_0, sum_1, sum_2, sum_3, sum_4, sum_5, sum_6, sum_7):
                accumulate_vector(out, offset, gain_sum)
                offset += 4 * LANES


@jit_inline
def _encode_leaf_indices(
    node_masks: IntArray, leaf_input_index: IntArray, group_start: int, offset: int
) -> None:
    """Write four vectors to `node_masks` at `offset`. Each word contains the leaf indices of eight draws."""
    word_0 = word_1 = word_2 = word_3 = empty_mask = simd.splat(np.uint32(0))
    for leaf_index in range(1, LANES):
        node_mask = simd.load(node_masks, leaf_input_index.flat[np.uint64(group_start + leaf_index)] * LANES)
        word_0, word_1 = (
            word_0 | (node_mask if leaf_index & 1 else empty_mask),
            word_1 | (node_mask if leaf_index & 2 else empty_mask),
        )
        word_2, word_3 = (
            word_2 | (node_mask if leaf_index & 4 else empty_mask),
            word_3 | (node_mask if leaf_index & 8 else empty_mask),
        )
    (word_0, word_1), (word_2, word_3) = (
        _swap_bits(word_0, word_1, 1, 0x55555555),
        _swap_bits(word_2, word_3, 1, 0x55555555),
    )
    (word_0, word_2), (word_1, word_3) = (
        _swap_bits(word_0, word_2, 2, 0x33333333),
        _swap_bits(word_1, word_3, 2, 0x33333333),
    )
    for word in (word_0, word_1, word_2, word_3):
        simd.store(node_masks, offset, word)
        offset += LANES


@jit_inline
def _swap_bits(
    first_word: IntArray, second_word: IntArray, shift: int, mask: int
) -> tuple[IntArray, IntArray]:
    """Swap the `mask` bits of `second_word` with those of `first_word >> shift`: a bit transpose step."""
    shift_vector = simd.splat(np.uint32(shift))
    differing_bits = (first_word >> shift_vector ^ second_word) & simd.splat(np.uint32(mask))
    return first_word ^ differing_bits << shift_vector, second_word ^ differing_bits


@jit_inline
def accumulate_vector(out: FloatArray, offset: int, increment: FloatArray) -> None:
    simd.store(out, offset, simd.load(out, offset) + simd.convert_dtype(increment, np.float64))
