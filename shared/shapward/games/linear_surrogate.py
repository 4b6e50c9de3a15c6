"""A linear surrogate of the model, whose Gaussian game has a closed form.

The surrogate is a control variate: its Shapley values require no predictions, so only the difference between
the two games is sampled. The estimate is unbiased for any surrogate; a better fit reduces the variance.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.dependence.gaussian_model import GaussianDependenceModel
from shapward.games.evaluators import MAX_BATCH_ELEMENTS, PredictionFunction
from shapward.games.samplers.base import SampleRequest
from shapward.games.samplers.gaussian import GaussianSampler, compute_cholesky_factor
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE

MAX_EXACT_ELEMENTS = 4e7


@dataclass(frozen=True, eq=False)
class LinearSurrogate:
    """The approximation `intercept + scores @ slopes` of the model, for centred Gaussian scores."""

    dependence: GaussianDependenceModel
    intercept: FloatArray  # (outputs,)
    slopes: FloatArray  # (entries, outputs)
    covariance: FloatArray  # (entries, entries)
    entry_indices: IntArray  # indices into the scores of `dependence`
    player_of_entry: IntArray  # (entries,)
    n_players: int
    residual_variances: FloatArray  # (outputs,): the mean squared difference from the model

    def compute_scores(self, rows: FloatArray) -> FloatArray:
        return np.nan_to_num(self.dependence.compute_scores(rows)[:, self.entry_indices])

    def compute_coefficients(self, coalition: BoolArray) -> FloatArray:
        """Return C (n_entries, n_outputs) such that the value of `coalition` is `intercept + scores @ C`."""
        known_indices, coefficients = (
            np.flatnonzero(coalition[self.player_of_entry]),
            np.zeros_like(self.slopes),
        )
        if len(known_indices):
            cross_covariance = self.covariance[known_indices] @ self.slopes
            coefficients[known_indices] = lapack.dpotrs(
                compute_cholesky_factor(self.covariance, known_indices), cross_covariance, lower=True
            )[0]
        return coefficients

    def is_enumerable(self) -> bool:
        entry_counts = np.sort(np.bincount(self.player_of_entry))[::-1]
        remaining_counts = np.cumsum(entry_counts[::-1])[::-1]
        element_counts = remaining_counts * (remaining_counts + self.n_players * self.slopes.shape[1])
        return (
            len(entry_counts) < 24
            and element_counts @ 2.0 ** np.arange(len(entry_counts)) <= MAX_EXACT_ELEMENTS
        )

    def compute_exact_operator(self) -> FloatArray:
        """Return the exact linear map (n_entries, n_players, n_outputs) from scores to Shapley values.

        The forward pass excludes or conditions on each player in sequence, using a Schur complement. A
        coalition's value is the sum of the increments on its path, and each increment is divided among the
        players processed so far, as for a tree leaf. The backward pass expresses those contributions as
        coefficients of the original scores. Players are sorted by decreasing entry count, so that the
        numerous matrices at large depths are small.
        """
        entry_counts = np.bincount(self.player_of_entry, minlength=self.n_players)
        player_order = np.argsort(-entry_counts, kind="stable")[: np.count_nonzero(entry_counts)]
        entry_order = np.argsort(
            np.argsort(np.argsort(-entry_counts, kind="stable"))[self.player_of_entry], kind="stable"
        )
        n_outputs, regression_blocks = self.slopes.shape[1], []
        schur_complements = np.c_[self.covariance[:, entry_order], self.covariance @ self.slopes][
            entry_order
        ][None]
        for entry_count in entry_counts[player_order]:
            regression_blocks.append(
                np.linalg.solve(
                    schur_complements[:, :entry_count, :entry_count],
                    schur_complements[:, :entry_count, entry_count:],
                )
            )
            trailing_block = schur_complements[:, entry_count:, entry_count:]
            schur_complements = np.concatenate(
                [
                    trailing_block,
                    trailing_block - schur_complements[:, entry_count:, :entry_count] @ regression_blocks[-1],
                ]
            )

        operator = np.zeros((len(schur_complements), 0, len(player_order) * n_outputs))
        for depth, regression_block in reversed(list(enumerate(regression_blocks))):
            excluded_operator, included_operator = np.split(operator, 2)
            player_operator = (
                regression_block[:, :, None, -n_outputs:]
                * _compute_unit_shapley_values(depth, len(player_order))[:, None, :, None]
            )
            player_operator = (
                player_operator.reshape(*regression_block.shape[:2], -1)
                - regression_block[:, :, :-n_outputs] @ included_operator
            )
            operator = np.concatenate([player_operator, excluded_operator + included_operator], axis=1)
        reordered_operator = np.zeros((len(entry_order), self.n_players, n_outputs))
        reordered_operator[np.ix_(entry_order, player_order)] = operator[0].reshape(
            len(entry_order), len(player_order), n_outputs
        )
        return reordered_operator

    def estimate_operator(self, n_pairs: int, rng: np.random.Generator) -> FloatArray:
        """Estimate the map of `compute_exact_operator` from `n_pairs` antithetic pairs of permutations.

        The Cholesky factor L in permutation order contains the conditional distribution for every prefix:
        the entries' marginal contributions are `(L.T @ slopes) * (inv(L) @ scores)`.
        """
        entry_count = len(self.player_of_entry)
        contributions = np.zeros((entry_count, self.slopes.shape[1], entry_count))
        for _ in range(n_pairs if entry_count else 0):
            forward_order = np.argsort(rng.random(self.n_players)[self.player_of_entry], kind="stable")
            for entry_order in (forward_order, forward_order[::-1]):
                cholesky_factor, inverse_order = (
                    compute_cholesky_factor(self.covariance, entry_order),
                    np.argsort(entry_order),
                )
                loadings = (cholesky_factor.T @ self.slopes[entry_order])[inverse_order]
                inverse_factor = lapack.dtrtri(cholesky_factor, lower=True, overwrite_c=True)[0]
                contributions += (
                    loadings[:, :, None] * inverse_factor.T[inverse_order].T[inverse_order][:, None]
                )
        membership_weights = (np.arange(self.n_players)[:, None] == self.player_of_entry) / (2 * n_pairs)
        return np.tensordot(membership_weights, contributions, 1).transpose(2, 0, 1)


def _compute_unit_shapley_values(depth: int, n_players: int) -> FloatArray:
    """Return the Shapley values (2**depth, n_players) of indicator games.

    Game i has value 1 if the coalition contains player `depth` and, of the earlier players, exactly those
    whose bits are set in i.
    """
    membership_bits = (np.arange(2**depth)[:, None] + 2**depth >> np.arange(depth + 1)) & 1
    member_counts = membership_bits.sum(1, keepdims=True)
    shapley_weights = np.array([1 / ((depth + 1) * math.comb(depth, k)) for k in range(depth + 1)] + [0])
    return np.pad(
        np.where(membership_bits, shapley_weights[member_counts - 1], -shapley_weights[member_counts]),
        ((0, 0), (0, n_players - depth - 1)),
    )


def sample_unconditional_rows(
    dependence: GaussianDependenceModel, rng: np.random.Generator
) -> Iterator[FloatArray]:
    """Return batches of rows sampled from `dependence` with no known features."""
    lane_ranges, n_features = _split_lane_ranges(dependence), len(dependence.varying_mask)
    placeholder_row, request = (
        np.full((1, n_features), np.nan),
        SampleRequest(np.zeros(n_features, bool), 0, lane_ranges[-1].stop),
    )
    (draws,) = GaussianSampler(dependence).draw_rows(placeholder_row, [request], rng)
    return (draws.materialize_rows(placeholder_row, lane_range) for lane_range in lane_ranges)


def sample_crossover_rows(
    dependence: GaussianDependenceModel, background: FloatArray, rng: np.random.Generator
) -> Iterator[FloatArray]:
    """Yield batches of rows that each mix two `background` rows, so that all values are observed ones."""
    for lane_range in _split_lane_ranges(dependence):
        base_rows, donor_rows = background[
            rng.integers(len(background), size=(2, len(lane_range) * DRAWS_PER_LANE))
        ]
        yield np.where(
            rng.random(base_rows.shape) < rng.random((len(base_rows), 1)) / 4, donor_rows, base_rows
        )


def _split_lane_ranges(dependence: GaussianDependenceModel) -> list[range]:
    lane_range, lanes_per_batch = (
        range(max(64, dependence.n_scores)),
        MAX_BATCH_ELEMENTS // (DRAWS_PER_LANE * len(dependence.varying_mask)),
    )
    return [
        lane_range[start_index : start_index + lanes_per_batch]
        for start_index in lane_range[::lanes_per_batch]
    ]


def fit_surrogate(
    dependence: GaussianDependenceModel,
    row_batches: Iterable[FloatArray],
    prediction_function: PredictionFunction,
    player_of_feature: IntArray,
) -> LinearSurrogate:
    """Fit the surrogate by least squares on `row_batches`, excluding features whose player is -1."""
    player_of_entry = player_of_feature[dependence.feature_of_entry[: dependence.n_scores]]
    entry_indices = np.flatnonzero(player_of_entry >= 0)
    gram_matrix, cross_products = (
        np.zeros((len(entry_indices) + 1,) * 2),
        np.zeros((len(entry_indices) + 1, len(prediction_function.output_indices))),
    )
    squared_sums = np.zeros(len(prediction_function.output_indices))
    for rows in row_batches:
        design_matrix = np.c_[
            np.nan_to_num(dependence.compute_scores(rows)[:, entry_indices]), np.ones(len(rows))
        ]
        gram_matrix += design_matrix.T @ design_matrix
        predictions = prediction_function(rows)
        cross_products += design_matrix.T @ predictions
        squared_sums += (predictions**2).sum(axis=0)
    coefficients = np.linalg.lstsq(gram_matrix, cross_products, rcond=1e-10)[0]
    covariance = dependence.covariance[np.ix_(entry_indices, entry_indices)]
    n_players = int(player_of_feature.max(initial=-1)) + 1
    return LinearSurrogate(
        dependence,
        coefficients[-1],
        coefficients[:-1],
        covariance,
        entry_indices,
        player_of_entry[entry_indices],
        n_players,
        (squared_sums - (coefficients * cross_products).sum(axis=0)).clip(0) / gram_matrix[-1, -1],
    )
