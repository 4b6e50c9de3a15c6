"""Sample size and shard count of the next sampling stage."""

import math

TARGET_ERROR_RATIO = 0.92
"""Target ratio of error to tolerance. It is below 1 because an underestimated error costs an extra stage."""

MAX_GROWTH_FACTOR = 24
TARGET_SHARD_SECONDS = 1.5


def compute_growth_factor(error_ratio: float) -> float:
    """Return the next stage's sample size multiplier, where `error_ratio` is error / tolerance."""
    return min(max((error_ratio / TARGET_ERROR_RATIO) ** 2, 1.15), MAX_GROWTH_FACTOR)


def compute_next_rounds(round_count: int, error_ratio: float, max_rounds: int) -> int:
    return min(math.ceil(round_count * compute_growth_factor(error_ratio)), max_rounds)


def count_shards(estimated_seconds: float, n_blocks: int = 1) -> int:
    """Return the shard count per block: even, unless `estimated_seconds` < 0.2 or `n_blocks` > 4."""
    if estimated_seconds < 0.2 or n_blocks > 4:
        return math.ceil(estimated_seconds / TARGET_SHARD_SECONDS)
    return 2 * math.ceil(estimated_seconds / (2 * TARGET_SHARD_SECONDS))
