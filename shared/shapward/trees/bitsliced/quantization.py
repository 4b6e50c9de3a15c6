"""Compute the mask of one feature's draws that are less than a threshold, for 16 lanes at once.

Draws are quantized to 16-bit codes. The *comparison table* has, for each hexadecimal digit of the codes, the
masks "digit < 0" to "digit < 16". A threshold then costs seven loads, independent of the number of draws.
"""

import numba
import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.trees import simd
from shapward.trees.bitsliced.compiler import ALL_DRAWS_MASK, DRAWS_PER_LANE, MISSING_CODE, ZERO_CODE
from shapward.trees.jit import jit_inline
from shapward.trees.simd import LANES

_DRAWS_PER_BLOCK, _MASKS_PER_DIGIT = LANES * DRAWS_PER_LANE, 17

WORK_BUFFER_WORDS, TABLE_WORDS = _DRAWS_PER_BLOCK, 4 * _MASKS_PER_DIGIT * LANES
"""Sizes in 32-bit words of the buffer for codes and bit planes, and of one comparison table."""


@numba.njit(nogil=True, cache=True)
def build_comparison_table(
    centres: FloatArray,
    draw_pool: FloatArray,
    pool_indices: IntArray,
    lane_rows: IntArray,
    block: int,
    unknown_index: int,
    scale: float,
    work_buffer: IntArray,
    table: IntArray,
) -> None:
    """Fill `table` for feature `unknown_index` and the lanes of `block`. See `run_program`."""
    codes, bit_planes = (
        work_buffer[: WORK_BUFFER_WORDS // 2].view(np.uint8),
        work_buffer[WORK_BUFFER_WORDS // 2 :],
    )
    bit_planes_uint64 = bit_planes.view(np.uint64)
    for lane in range(LANES):
        pool_offset = (
            pool_indices[min(block * LANES + lane, len(pool_indices) - 1)] * draw_pool.shape[1]
            + unknown_index
        ) * DRAWS_PER_LANE
        _quantize_draws(
            centres[lane_rows[lane], unknown_index],
            draw_pool,
            pool_offset,
            scale,
            codes,
            lane * DRAWS_PER_LANE,
        )
    for byte in range(2):
        for segment_index in range(8):
            for bit in range(8):
                plane = simd.extract_bit_plane(codes, byte * _DRAWS_PER_BLOCK + 64 * segment_index, 1 << bit)
                bit_planes_uint64[np.uint64((8 * byte + bit) * 8 + segment_index)] = plane
    full_mask = simd.splat(np.uint32(ALL_DRAWS_MASK))
    for digit in range(4):
        offset = digit * _MASKS_PER_DIGIT * LANES
        simd.store(table, offset, simd.splat(np.uint32(0)))
        simd.store(table, offset + LANES, full_mask)
        for bit in range(4):
            bit_clear_mask = full_mask ^ simd.load(bit_planes, (4 * digit + bit) * LANES)
            for digit_bound in range(1, (1 << bit) + 1):
                lower_bits_mask = simd.load(table, offset + digit_bound * LANES)
                simd.store(table, offset + digit_bound * LANES, bit_clear_mask & lower_bits_mask)
                simd.store(
                    table, offset + (digit_bound + (1 << bit)) * LANES, bit_clear_mask | lower_bits_mask
                )


@jit_inline
def _quantize_draws(
    centre: float, draw_pool: FloatArray, pool_offset: int, scale: float, codes: IntArray, offset: int
) -> None:
    """Write one lane's low code bytes to `codes` at `offset`, and its high bytes one block later."""
    min_code, max_code = simd.splat(np.float32(1)), simd.splat(np.float32(MISSING_CODE - 1))
    for draw_offset in range(0, DRAWS_PER_LANE, LANES):
        x = (simd.load(draw_pool, pool_offset + draw_offset) + simd.splat(centre)) * simd.splat(scale)
        x += simd.splat(np.float32(ZERO_CODE))
        x = simd.select(x < min_code, min_code, simd.select(max_code < x, max_code, x))
        integer_codes = simd.convert_dtype(
            simd.select(x == x, x, simd.splat(np.float32(MISSING_CODE))), np.int32
        )
        simd.store(codes, offset + draw_offset, simd.convert_dtype(integer_codes, np.uint8))
        simd.store(
            codes,
            _DRAWS_PER_BLOCK + offset + draw_offset,
            simd.convert_dtype(integer_codes >> simd.splat(np.int32(8)), np.uint8),
        )


@jit_inline
def compute_less_than_mask(tables: IntArray, table_offset: int, code: int) -> IntArray:
    """Return the mask of draws whose code is less than `code`, using the table at `table_offset`."""
    less_than_mask = simd.load(tables, table_offset + (code & 15) * LANES)
    for digit in range(1, 4):
        offset = table_offset + (digit * _MASKS_PER_DIGIT + (code >> 4 * digit & 15)) * LANES
        less_than_mask = simd.load(tables, offset) | simd.load(tables, offset + LANES) & less_than_mask
    return less_than_mask


@numba.njit(nogil=True, cache=True)
def write_row_ranks(
    columns: FloatArray, bin_edges: FloatArray, edge_offsets: IntArray, draw_pool: FloatArray
) -> None:
    """Write `columns` (features, rows) as the draws of `draw_pool` (lanes, features, draws).

    A value is replaced by its index in its feature's sorted `bin_edges`, if the feature has any.
    The last row is repeated as padding.
    """
    values, n_features = np.empty(LANES), len(columns)
    for j in range(n_features):
        feature_edges = bin_edges[edge_offsets[j] : edge_offsets[j + 1]]
        for row_start in range(0, len(draw_pool) * DRAWS_PER_LANE, LANES):
            for i in range(LANES):
                values[i] = columns[j, min(row_start + i, columns.shape[1] - 1)]
            x = simd.load(values, 0)
            coordinates = simd.select(
                x == x, simd.convert_dtype(search_sorted(feature_edges, x), np.float64), x
            )
            offset = (
                row_start // DRAWS_PER_LANE * n_features + j
            ) * DRAWS_PER_LANE + row_start % DRAWS_PER_LANE
            simd.store(
                draw_pool, offset, simd.convert_dtype(coordinates if len(feature_edges) else x, np.float32)
            )


@jit_inline
def search_sorted(sorted_values: FloatArray, values: FloatArray) -> IntArray:
    """Return, for each of 16 `values`, the last index with `sorted_values[index] <= value`, or 0."""
    lower_index, range_length = simd.splat(np.uint32(0)), len(sorted_values)
    while range_length > 1:
        middle_index = lower_index + simd.splat(np.uint32(range_length // 2))
        lower_index = simd.select(
            simd.gather(sorted_values, middle_index) <= values, middle_index, lower_index
        )
        range_length -= range_length // 2
    return lower_index
