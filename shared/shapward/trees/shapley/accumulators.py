"""Accumulators for the values of one tile of rows: one per player, followed by one per pair of players."""

from typing import Any, NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.trees.jit import allocate_aligned_zeros, jit_inline
from shapward.trees.simd import LANES, convert_dtype, load, splat, store

FLUSH_INTERVAL = 64
"""Terms are summed in float32, for speed, and flushed to float64 after this many additions."""


class Accumulators(NamedTuple):
    float32_sums: FloatArray  # float32 (accumulators, tile width)
    float64_totals: FloatArray  # float64 (accumulators, tile width)
    term_counts: IntArray  # (accumulators,)
    pair_index: (
        IntArray  # int32 (players, players): accumulator index; empty if interactions are not requested
    )


def create_accumulators(n_accumulators: int, tile_width: int, pair_index: IntArray) -> Accumulators:
    float32_sums, float64_totals = (
        allocate_aligned_zeros((n_accumulators, tile_width), dtype) for dtype in (np.float32, np.float64)
    )
    return Accumulators(float32_sums, float64_totals, np.zeros(n_accumulators, np.int64), pair_index)


@jit_inline
def reserve_term(accumulators: Accumulators, accumulator_index: int) -> Any:
    """Count one more term for `accumulator_index`, flush it if due, and return the index as uint64."""
    unsigned_index = np.uint64(accumulator_index)
    float32_sums, float64_totals = (
        accumulators.float32_sums[unsigned_index],
        accumulators.float64_totals[unsigned_index],
    )
    accumulators.term_counts[unsigned_index] += 1
    if accumulators.term_counts[unsigned_index] % FLUSH_INTERVAL == 0:
        for offset in range(0, len(float32_sums), LANES):
            store(
                float64_totals,
                offset,
                load(float64_totals, offset) + convert_dtype(load(float32_sums, offset), np.float64),
            )
            store(float32_sums, offset, splat(np.float32(0)))
    return unsigned_index


@jit_inline
def add_terms(accumulator: FloatArray, offset: int, terms: object) -> None:
    store(accumulator, offset, load(accumulator, offset) + terms)
