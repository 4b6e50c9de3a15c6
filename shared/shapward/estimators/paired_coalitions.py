"""Sampling design for pairs of complementary coalitions. The smaller coalition represents each pair."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray

MAX_ENUMERATED_PAIRS = 20_000
"""A coalition size with at most this many pairs is enumerated, shuffled and sampled without replacement."""

UNBOUNDED_POPULATION = 2**50
"""The population size assigned to all other coalition sizes, which are sampled with replacement."""

MAX_DESIGN_ELEMENTS = 5e7
"""Maximum of n_pairs * n_players in one regression, which bounds its memory use."""

MAX_PILOT_REPEATS = 32
"""Maximum number of pairs that are repeated before the second half of a coalition size is sampled."""

FULL_CORRECTION_REPEATS = 6
"""Number of pilot repeats from which the finite-population correction applies in full."""

MIN_VARIANCE_FRACTION = 0.7
"""A stage is truncated if its predicted variance is below this fraction of the target variance."""


class SampleSize(NamedTuple):
    """A prefix of a `PairDesign`: `round_count` rounds without their last `omitted_count` pairs."""

    round_count: int
    omitted_count: int = 0


class PairDesign:
    """An infinite sequence of pairs for each coalition size. A `SampleSize` sets each prefix length.

    In a stochastic game, a size's sequence is: half of its pairs, *pilot repeats* of the first few, the other
    half, and then repeats of all pairs in turn. The pilot repeats estimate the variance of the draws, which
    the finite-population correction must not reduce. After a whole round, either at most half of a size's
    pairs occur, or all occur equally often. A truncated round can end at any pair between those states.
    """

    def __init__(self, n_players: int, is_stochastic: bool, seed: int) -> None:
        self.n_players, self.is_stochastic, self._seed = n_players, is_stochastic, seed
        self.coalition_sizes = np.arange(1, n_players // 2 + 1)
        multiplicities = np.where(2 * self.coalition_sizes == n_players, 2, 1)
        pair_counts = [
            math.comb(n_players, coalition_size) // int(multiplicity)
            for coalition_size, multiplicity in zip(self.coalition_sizes, multiplicities, strict=True)
        ]
        self.population_sizes = np.array(
            [
                pair_count if pair_count <= MAX_ENUMERATED_PAIRS else UNBOUNDED_POPULATION
                for pair_count in pair_counts
            ],
            int,
        )
        self._pilot_counts = np.minimum(self.population_sizes // 2, MAX_PILOT_REPEATS) * is_stochastic
        size_products = self.coalition_sizes * (n_players - self.coalition_sizes)
        self.kernel_weights = 1 / (size_products * multiplicities)
        """Each size's total weight in the Shapley kernel (the paper's eq. 3)."""
        # The optimal allocation scales the kernel weight by sqrt(size * (n_players - size)).
        allocation_weights = self.kernel_weights * np.sqrt(size_products)
        self._pairs_per_round = max(n_players, 16) * allocation_weights / allocation_weights.sum()

    @property
    def initial_rounds(self) -> int:
        """The rounds needed for reliable standard errors, or to enumerate a small deterministic game."""
        if self.is_stochastic or self.n_players > 9:
            return 4
        return math.ceil((self.population_sizes / self._pairs_per_round).max())

    @property
    def max_rounds(self) -> int:
        return max(8, int(MAX_DESIGN_ELEMENTS / max(self.n_players, 16) ** 2))

    def extend_rounds(self, round_count: int, variance_ratio: float, max_rounds: int) -> int:
        """Return the smallest round count that divides the variance by `variance_ratio`, up to `max_rounds`.

        Return `round_count` if `max_rounds` allows no additional pairs. The variance has two components in
        unknown proportions: that of the pair selection, which is zero for a fully enumerated size, and that
        of the draws. The result suffices for the component that decreases faster, so it does not overshoot.
        """

        def compute_draw_variance(round_count: int) -> float:
            return (self._pairs_per_round**2 / self.count_pairs(round_count)).sum()

        def compute_selection_variance(round_count: int) -> float:
            size_variances = np.maximum(1 / self.count_pairs(round_count) - 1 / self.population_sizes, 0)
            return self._pairs_per_round**2 @ size_variances

        max_rounds = min(max_rounds, self.max_rounds)
        if compute_draw_variance(max_rounds) >= compute_draw_variance(round_count):
            return round_count
        max_draw_variance = max(
            compute_draw_variance(round_count) / variance_ratio, compute_draw_variance(max_rounds)
        )
        max_selection_variance = compute_selection_variance(round_count) / variance_ratio

        def is_sufficient(round_count: int) -> bool:
            return compute_draw_variance(round_count) <= max_draw_variance or (
                compute_selection_variance(round_count) < max_selection_variance
            )

        return bisect_left(range(max_rounds), True, lo=round_count, key=is_sufficient)

    def truncate_stage(
        self, start: SampleSize, end_round: int, size_variances: FloatArray, variance_ratio: float
    ) -> SampleSize:
        """Return `end_round` whole rounds, or a shorter prefix if they far exceed `variance_ratio`.

        The shorter prefix is the first that divides the variance by `variance_ratio`. `size_variances` are
        the `RegressionEstimate.size_variances` at `start`. A size without repeats has only a residual term,
        which enumeration removes, so the predicted variance is a lower bound.
        """
        start_counts = self.count_pairs(*start)
        start_factors = self._compute_variance_factors(start_counts)
        unit_variances = size_variances / np.where(start_factors > 0, start_factors, np.inf)
        target_variance = size_variances.sum() / variance_ratio

        def predict_variance(sample_size: SampleSize) -> float:
            return (unit_variances * self._compute_variance_factors(self.count_pairs(*sample_size))).sum()

        def find_prefix(pair_count: int) -> SampleSize:
            round_count = bisect_left(range(end_round), pair_count, key=lambda i: self.count_pairs(i).sum())
            return SampleSize(round_count, int(self.count_pairs(round_count).sum()) - pair_count)

        if predict_variance(SampleSize(end_round)) >= MIN_VARIANCE_FRACTION * target_variance:
            return SampleSize(end_round)
        return find_prefix(
            bisect_left(
                range(self.count_pairs(end_round).sum()),
                True,
                lo=int(start_counts.sum()),
                key=lambda pair_count: predict_variance(find_prefix(pair_count)) <= target_variance,
            )
        )

    def _compute_variance_factors(self, pair_counts: IntArray) -> FloatArray:
        """Return the factors (2, n_sizes) to which the residual term and the repeat term are proportional."""
        distinct_counts = self.count_distinct_pairs(pair_counts)
        corrections = self.compute_corrections(pair_counts)
        repeat_counts, remainders = np.divmod(pair_counts, distinct_counts)
        mean_inverse_repeats = (1 - remainders / distinct_counts / (repeat_counts + 1)) / repeat_counts
        return np.array([1 - corrections, corrections * mean_inverse_repeats]) / distinct_counts

    def count_distinct_pairs(self, pair_counts: IntArray) -> IntArray:
        return np.minimum(pair_counts - self._count_pilot_repeats(pair_counts), self.population_sizes)

    def compute_corrections(self, pair_counts: IntArray) -> FloatArray:
        """Return each size's finite-population correction: the fraction of selection variance to remove.

        It is the sampling fraction, scaled down below `FULL_CORRECTION_REPEATS` pilot repeats. Without
        repeats, the selection variance cannot be separated from the variance of the draws.
        """
        required_counts = np.minimum(self._pilot_counts, FULL_CORRECTION_REPEATS)
        missing_counts = np.maximum(required_counts - self._count_pilot_repeats(pair_counts), 0)
        pilot_fractions = 1 - missing_counts / np.maximum(required_counts, 1)
        return pilot_fractions * self.count_distinct_pairs(pair_counts) / self.population_sizes

    def _count_pilot_repeats(self, pair_counts: IntArray) -> IntArray:
        return np.clip(pair_counts - self.population_sizes // 2, 0, self._pilot_counts)

    def count_pairs(self, round_count: int, omitted_count: int = 0) -> IntArray:
        """Return each size's pair count in `round_count` rounds without their last `omitted_count` pairs."""
        if omitted_count:
            start_counts = self.count_pairs(round_count - 1)
            increments = self.count_pairs(round_count) - start_counts
            size_offsets = increments.cumsum() - increments
            return start_counts + np.clip(increments.sum() - omitted_count - size_offsets, 0, increments)
        requested_counts = np.ceil(round_count * self._pairs_per_round).astype(int)
        if not self.is_stochastic:
            return np.minimum(requested_counts, self.population_sizes)
        # A stochastic game needs at least two repeats of each pair to estimate the variance of the draws.
        repeat_counts = np.maximum(2, np.round(requested_counts / self.population_sizes).astype(int))
        return np.where(
            2 * requested_counts > self.population_sizes,
            repeat_counts * self.population_sizes,
            requested_counts,
        )

    def generate_pairs(
        self,
        start_round: int,
        end_round: int,
        part_index: int = 0,
        part_count: int = 1,
        start_omitted_count: int = 0,
        end_omitted_count: int = 0,
    ) -> BoolArray:
        """Return part `part_index` of `part_count` of the pairs added from `start_round` to `end_round`.

        The omitted counts truncate the two rounds, as in `SampleSize`.
        The result is a mask of shape (n_pairs, n_players). Repeats of a pair are adjacent.
        """
        start_counts, end_counts = (
            self.count_pairs(start_round, start_omitted_count),
            self.count_pairs(end_round, end_omitted_count),
        )
        size_offsets = np.cumsum([0, *(end_counts - start_counts)])
        part_start, part_end = (
            size_offsets[-1] * boundary_index // part_count for boundary_index in (part_index, part_index + 1)
        )
        pair_chunks = [np.empty((0, self.n_players), bool)]
        for i, size_offset in enumerate(size_offsets[:-1]):
            start_index, end_index = (
                max(part_start - size_offset, 0),
                min(part_end - size_offset, end_counts[i] - start_counts[i]),
            )
            if start_index >= end_index:
                continue
            rng = np.random.default_rng([self._seed, 1, i])
            if self.population_sizes[i] <= MAX_ENUMERATED_PAIRS:
                pair_indices = np.sort(self._get_pair_indices(i, start_counts[i], end_counts[i]))[
                    start_index:end_index
                ]
                player_indices = rng.permutation(np.array(list(self._enumerate_pairs(i))))[pair_indices]
            else:
                rng.bit_generator.advance(int(start_counts[i] + start_index) * self.n_players)  # type: ignore[attr-defined]
                player_indices = np.argsort(rng.random((end_index - start_index, self.n_players)))[
                    :, : self.coalition_sizes[i]
                ]
            pair_chunks.append(np.zeros((len(player_indices), self.n_players), bool))
            np.put_along_axis(pair_chunks[-1], player_indices, True, axis=1)
        return np.concatenate(pair_chunks)

    def _get_pair_indices(self, size_index: int, start_count: int, end_count: int) -> IntArray:
        """Return the elements `start_count` to `end_count` of a size's sequence, as indices of its pairs."""
        population_size, pilot_count = self.population_sizes[size_index], self._pilot_counts[size_index]
        pair_indices = np.arange(max(end_count, population_size + pilot_count)) % population_size
        pair_indices[: population_size + pilot_count] = np.insert(
            np.arange(population_size), population_size // 2, np.arange(pilot_count)
        )
        return pair_indices[start_count:end_count]

    def _enumerate_pairs(self, size_index: int) -> Iterator[tuple[int, ...]]:
        # For size n_players / 2, the combinations that contain player 0 come first and represent all pairs.
        return itertools.islice(
            itertools.combinations(range(self.n_players), self.coalition_sizes[size_index]),
            self.population_sizes[size_index],
        )
