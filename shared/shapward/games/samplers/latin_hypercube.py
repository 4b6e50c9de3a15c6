"""Standard normal noise with variance reduction by antithetic Latin hypercube sampling."""

import numba
import numpy as np
from scipy.special import ndtri

from shapward.array_types import FloatArray, IntArray
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE

_PAIR_COUNT, _QUANTILES_PER_STRATUM = DRAWS_PER_LANE // 2, 2048
_MAGNITUDES = -ndtri(
    (np.arange(_PAIR_COUNT * _QUANTILES_PER_STRATUM) + 0.5) / (DRAWS_PER_LANE * _QUANTILES_PER_STRATUM)
)
_MAGNITUDES = (_MAGNITUDES / np.sqrt((_MAGNITUDES**2).mean())).astype(np.float32)


def sample_latin_hypercube(n_sets: int, dimension_count: int, rng: np.random.Generator) -> FloatArray:
    """Return float32 normal noise (n_sets, dimension_count, n_draws), discretized to 65,536 quantiles.

    Each draw has independent coordinates. The second half of the draws negates the first, which cancels all
    odd effects. Each coordinate has one draw in each of 32 strata, which cancels most of its main effect.
    """
    noise = np.empty((n_sets * dimension_count, DRAWS_PER_LANE), np.float32)
    _fill_stratified_noise(rng.bit_generator.random_raw(noise.size // 4).view(np.uint32), _MAGNITUDES, noise)
    return noise.reshape(n_sets, dimension_count, DRAWS_PER_LANE)


@numba.njit(nogil=True, cache=True)
def _fill_stratified_noise(random_words: IntArray, magnitudes: FloatArray, noise: FloatArray) -> None:
    """Fill `noise` from `random_words`: bit 0 is the sign, bits 1-11 the quantile, bits 12-31 the shuffle."""
    for i in range(len(noise)):
        for j in range(_PAIR_COUNT):
            random_word = np.int64(random_words[np.uint64(i * _PAIR_COUNT + j)])
            swap_index = np.uint64((random_word >> 12) * (j + 1) >> 20)
            noise[i, j] = noise[i, swap_index]
            noise[i, swap_index] = magnitudes[
                np.uint64(j * _QUANTILES_PER_STRATUM + (random_word >> 1) % _QUANTILES_PER_STRATUM)
            ] * np.float32(1 - 2 * (random_word & 1))
        for j in range(_PAIR_COUNT):
            noise[i, _PAIR_COUNT + j] = -noise[i, j]
