"""The uncertainty of a dependence model's parameters, from a parametric bootstrap of its surrogate."""

from dataclasses import replace

import numpy as np

from shapward.array_types import FloatArray
from shapward.games.linear_surrogate import LinearSurrogate

REPLICATE_COUNT = 8
VARIANCE_INFLATION = 2.2
"""The bootstrap holds the marginal distributions and the donor rows fixed. This factor stands for their
uncertainty, and was calibrated on the populations of `benchmarks.accuracy.dependence_error`."""


class SurrogateBootstrap:
    """The change in the surrogate's Shapley values when the Gaussian is refitted to `n_rows` new rows.

    The part of the model that the surrogate misses is represented by random slopes of the same variance.
    """

    def __init__(self, surrogate: LinearSurrogate, n_rows: int, rng: np.random.Generator) -> None:
        self._surrogate, covariance = surrogate, surrogate.covariance
        n_entries, root = len(covariance), np.linalg.cholesky(covariance)
        # Adding n_entries degrees of freedom keeps the replicates invertible, as shrinkage does the estimate.
        freedoms = n_rows + n_entries
        self._operators, self._mean_errors = [], []
        for _ in range(REPLICATE_COUNT):
            bartlett_factor = np.tril(rng.normal(size=covariance.shape), -1)
            np.fill_diagonal(bartlett_factor, np.sqrt(rng.chisquare(freedoms - np.arange(n_entries))))
            replicate_root = root @ bartlett_factor / np.sqrt(freedoms)
            reference = replace(surrogate, slopes=surrogate.slopes + self._sample_residual_slopes(rng))
            replicate = replace(reference, covariance=replicate_root @ replicate_root.T)
            # Two independent estimates, each with the same permutations for the reference and the replicate.
            self._operators.append(
                [
                    [
                        game.estimate_operator(1, np.random.default_rng(seed))
                        for game in (reference, replicate)
                    ]
                    for seed in rng.integers(2**63, size=2)
                ]
            )
            self._mean_errors.append(root @ rng.normal(size=n_entries) / np.sqrt(n_rows))

    def estimate_variances(self, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the variances (n_rows, n_players, n_outputs) of the values, and their own variances."""
        scores, products = self._surrogate.compute_scores(rows), []
        for operator_pairs, mean_error in zip(self._operators, self._mean_errors, strict=True):
            first_change, second_change = (
                np.tensordot(scores, replicate - reference, 1) - np.tensordot(mean_error, replicate, 1)
                for reference, replicate in operator_pairs
            )
            products.append(VARIANCE_INFLATION * first_change * second_change)
        return np.mean(products, axis=0), np.var(products, axis=0, ddof=1) / REPLICATE_COUNT

    def _sample_residual_slopes(self, rng: np.random.Generator) -> FloatArray:
        magnitudes = np.abs(self._surrogate.slopes)
        slopes = rng.normal(size=magnitudes.shape) * (
            magnitudes + magnitudes.sum(axis=0) / max(len(magnitudes), 1)
        )
        variances = np.einsum("io,ij,jo->o", slopes, self._surrogate.covariance, slopes, optimize=True)
        return slopes * np.sqrt(
            self._surrogate.residual_variances / np.where(variances > 0, variances, np.inf)
        )
