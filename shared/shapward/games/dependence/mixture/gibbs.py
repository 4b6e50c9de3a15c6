"""A Gibbs sampler for the posterior of a Gaussian mixture with a probability table per discrete feature.

The priors are hierarchical, so the data decide how complex the model is. A sparse Dirichlet prior on the
weights empties surplus components. The component covariances share an inverse Wishart prior whose scale and
strength are learned, and each feature's tables share a Dirichlet prior whose concentration is learned.
"""

import math

import numpy as np
from scipy.special import gammaln

from shapward.array_types import FloatArray, IntArray
from shapward.games.dependence.covariance import estimate_shrinkage
from shapward.games.dependence.mixture import gibbs_kernels
from shapward.games.dependence.mixture.category_shifts import CategoryShifts, sample_gaussians
from shapward.games.dependence.mixture.parameters import Mixture

MAX_UNREDUCED_SCORES = 32
REDUCED_FACTOR_COUNT = 16
"""With more than MAX_UNREDUCED_SCORES scores, components differ only in this many principal components."""

BASE_COMPONENT_COUNT = 32
MAX_COMPONENT_COUNT = 96
MIN_ROWS_PER_COMPONENT = 4

WEIGHT_CONCENTRATION = 0.5
MEAN_PRIOR_COMPONENTS = 2
"""The weight, in components, with which the covariance of their means is shrunk to the pooled one."""

HYPERPARAMETER_INTERVAL = 4
"""The Metropolis steps cost as much as the rest of a sweep, so they run once in this many sweeps."""

SHIFT_INTERVAL = 3

MIN_VARIANCE = 1e-4
"""Added to every variance, so that duplicated and derived columns leave covariances invertible."""

MAX_IMPUTATION_SWEEPS = 12
"""The initial imputation takes one sweep for each percent of missing scores, up to this."""


class GibbsChain:
    """A Markov chain over mixtures that conditions on a prefix of the rows, which `extend_rows` lengthens."""

    def __init__(
        self,
        scores: FloatArray,
        states: IntArray,
        state_offsets: IntArray,
        rounding_variances: FloatArray,
        row_count: int,
        rng: np.random.Generator,
    ) -> None:
        """Initialize the chain on the first `row_count` rows.

        `scores` (n_rows, n_scores) has NaN where undefined. `states` has one column per feature.
        """
        self._rng, self._row_count = rng, row_count
        self._scores, self._states = np.nan_to_num(scores).astype(np.float32, order="C"), states.copy()
        self._missing_indices = np.ascontiguousarray(np.argwhere(np.isnan(scores)))
        self._incomplete_columns, column_positions = np.unique(
            self._missing_indices[:, 1], return_inverse=True
        )
        self._missing_indices = np.c_[self._missing_indices, column_positions]
        self._noise_variances = rounding_variances + MIN_VARIANCE
        state_counts_by_feature = np.diff(state_offsets)
        self._first_states = state_offsets[:-1]
        self._feature_of_state = np.repeat(np.arange(states.shape[1]), state_counts_by_feature)
        self._state_frequencies = np.bincount(states.ravel(), minlength=state_offsets[-1]) / len(states)
        self._table_concentrations = np.full(states.shape[1], 5.0)
        self._prior_strength = 30.0

        self._fit_pooled_gaussian()
        self._shifts = CategoryShifts(
            self._scores[:row_count] @ self._basis, states[:row_count], state_offsets, self._factor_covariance
        )
        self._update_factors()
        unshifted_features = np.delete(np.arange(states.shape[1]), self._shifts.feature_indices)
        self._component_count = min(
            max(BASE_COMPONENT_COUNT, 2 * int(state_counts_by_feature[unshifted_features].max(initial=0))),
            MAX_COMPONENT_COUNT,
            max(row_count // MIN_ROWS_PER_COMPONENT, 1),
        )
        self.components = self._seed_components(states[:row_count, unshifted_features])
        moments, _ = self._accumulate_moments()
        self._means: FloatArray = moments[:, -1, :-1] / np.maximum(moments[:, -1, -1:], 1)
        self._prior_covariance = self._compute_scatter(moments).sum(axis=0) / row_count

    def run_sweeps(self, sweep_count: int) -> None:
        for sweep_index in range(sweep_count):
            moments, state_counts = self._accumulate_moments()
            row_counts, scatter = moments[:, -1, -1], self._compute_scatter(moments)
            if sweep_index % HYPERPARAMETER_INTERVAL == 0:
                self._sample_prior_strength(scatter[row_counts > 0], row_counts[row_counts > 0])
                self._sample_table_concentrations(state_counts[:, row_counts > 0], row_counts[row_counts > 0])
            self._weights = self._rng.dirichlet(row_counts + WEIGHT_CONCENTRATION) + 1e-12
            self._sample_precisions(scatter, row_counts)
            self._means = sample_gaussians(*self._compute_mean_posteriors(moments), self._rng)
            gammas = self._rng.gamma(self._add_pseudocounts(state_counts))
            self._state_probabilities = self._normalize_tables(gammas + 1e-12)
            if sweep_index % SHIFT_INTERVAL == 0:
                self._sample_shifts(self._rng)
            self._sample_rows()

    def extend_rows(self) -> None:
        """Extend the conditioning prefix to all rows for subsequent iterations."""
        self._row_count = len(self._scores)
        self._update_factors()
        self._sample_rows()

    def export_mixture(self) -> Mixture:
        """Return the posterior mean of the occupied components, given the rows' current assignments.

        Exporting the current draw would add variance that Shapley sampling must then average out.
        """
        self._sample_shifts(None)
        moments, state_counts = self._accumulate_moments()
        row_counts, is_occupied = moments[:, -1, -1], moments[:, -1, -1] > 0
        means = sample_gaussians(*self._compute_mean_posteriors(moments), None)
        prior_freedoms = self._prior_strength + means.shape[1] + 1
        scatter = prior_freedoms * self._prior_covariance + self._compute_scatter(moments)
        precisions = np.linalg.inv(scatter) * (prior_freedoms + row_counts)[:, None, None]
        mean, covariance = self._estimate_pooled_moments()
        loadings = np.linalg.solve(self._basis.T @ covariance @ self._basis, self._basis.T @ covariance).T
        residual_covariance = covariance - loadings @ self._basis.T @ covariance
        return Mixture(
            weights=row_counts[is_occupied] / self._row_count,
            means=means[is_occupied].T,
            precisions=precisions[is_occupied].transpose(1, 2, 0),
            state_probabilities=self._normalize_tables(self._add_pseudocounts(state_counts))[:, is_occupied],
            state_shifts=self._shifts.shifts.copy(),
            offsets=mean - loadings @ (mean @ self._basis),
            loadings=loadings,
            residual_covariance=residual_covariance + MIN_VARIANCE * np.eye(len(mean)),
        )

    def _fit_pooled_gaussian(self) -> None:
        """Impute the missing scores under a single Gaussian, and choose the basis of the factors."""
        n_rows, n_scores = self._scores.shape
        self._basis, self._residual_shrinkage = np.eye(n_scores), 0.0
        missing_fraction = len(self._missing_indices) / max(self._scores.size, 1)
        for _ in range(min(1 + math.ceil(100 * missing_fraction), MAX_IMPUTATION_SWEEPS)):
            if n_scores > MAX_UNREDUCED_SCORES:
                centred_scores = self._scores[: self._row_count] - self._scores[: self._row_count].mean(
                    axis=0
                )
                basis = np.linalg.eigh(centred_scores.T @ centred_scores)[1][:, -REDUCED_FACTOR_COUNT:]
                self._residual_shrinkage = estimate_shrinkage(
                    centred_scores - centred_scores @ basis @ basis.T
                )
                self._basis = basis.astype(float)
            mean, covariance = self._estimate_pooled_moments()
            precision = np.linalg.inv(covariance)
            self._impute_scores(
                np.zeros(n_rows, np.int64),
                precision[None, self._incomplete_columns].astype(np.float32, order="C"),
                precision @ mean,
                np.empty((1, n_scores, 0)),
                np.empty((n_rows, 0)),
            )

        # The density of the scores given the factors, which all components share.
        self._factor_covariance = self._basis.T @ covariance @ self._basis
        factor_precision = np.linalg.inv(self._factor_covariance)
        self._residual_precision = precision - self._basis @ factor_precision @ self._basis.T
        self._residual_linear_term = self._residual_precision @ mean
        self._factor_noise = (self._basis.T * self._noise_variances) @ self._basis

    def _estimate_pooled_moments(self) -> tuple[FloatArray, FloatArray]:
        """Return the mean and covariance of the scores, with the correlations outside the factors shrunk."""
        mean = self._scores[: self._row_count].mean(axis=0)
        centred_scores = self._scores[: self._row_count] - mean
        covariance = centred_scores.T @ centred_scores / self._row_count + np.diag(self._noise_variances)
        if self._residual_shrinkage:
            projection = np.eye(len(mean)) - self._basis @ self._basis.T
            residual_covariance = projection @ covariance @ projection
            # Independent noise has these variances before it is projected.
            variances = np.diag(residual_covariance) / np.maximum(np.diag(projection), 0.01)
            covariance += self._residual_shrinkage * (
                (projection * variances) @ projection - residual_covariance
            )
            eigenvalues, eigenvectors = np.linalg.eigh(covariance)
            covariance = (eigenvectors * np.maximum(eigenvalues, MIN_VARIANCE)) @ eigenvectors.T
        return mean.astype(float), covariance

    def _seed_components(self, states: IntArray) -> IntArray:
        """Assign each row to its nearest seed row. Seed rows are selected as in k-means++."""
        factors = self._factors
        components, distances = np.zeros(len(factors), np.int64), np.full(len(factors), 1e9)
        for component in range(self._component_count):
            seed_row = self._rng.choice(len(factors), p=(distances + 1e-9) / (distances + 1e-9).sum())
            seed_distances = ((factors - factors[seed_row]) ** 2).sum(axis=1)
            # A mismatch costs the information in the seed's state, so that rare categories stay together.
            seed_distances -= (
                (states != states[seed_row]) @ np.log(self._state_frequencies[states[seed_row]]) * 2
            )
            components[seed_distances < distances] = component
            distances = np.minimum(distances, seed_distances)
        return components

    def _update_factors(self) -> None:
        """Compute the current rows' factors less their category shifts, followed by a column of ones."""
        self._row_shifts = self._shifts.sum_shifts(self._states[: self._row_count])
        self._factors = np.ones((self._row_count, self._basis.shape[1] + 1), np.float32)
        self._factors[:, :-1] = (
            self._scores[: self._row_count] @ self._basis.astype(np.float32) - self._row_shifts
        )

    def _accumulate_moments(self) -> tuple[FloatArray, FloatArray]:
        factors = self._factors
        moments = np.zeros((self._component_count, factors.shape[1], factors.shape[1]))
        state_counts = np.zeros((len(self._feature_of_state), self._component_count))
        gibbs_kernels.accumulate_moments(factors, self._states, self.components, moments, state_counts)
        return moments, state_counts

    def _compute_scatter(self, moments: FloatArray) -> FloatArray:
        """Return each component's scatter matrix about its current mean, computed from `moments`."""
        row_counts, means = moments[:, -1:, -1:], self._means[:, :, None]
        cross_terms = means * moments[:, -1:, :-1]
        return (
            moments[:, :-1, :-1]
            - cross_terms
            - cross_terms.mT
            + row_counts * (means * means.mT + self._factor_noise)
        )

    def _sample_prior_strength(self, scatter: FloatArray, row_counts: FloatArray) -> None:
        """Update the prior strength by a Metropolis step, with the component precisions integrated out."""
        n_factors = scatter.shape[1]
        strengths = np.clip(self._prior_strength * np.exp([0, 0.6 * self._rng.normal()]), 1, 1000)
        prior_freedoms = strengths[:, None] + n_factors + 1
        prior_scatter = prior_freedoms[..., None, None] * self._prior_covariance

        def compute_log_normalizers(freedoms: FloatArray, scatter: FloatArray) -> FloatArray:
            log_gammas = gammaln((freedoms[..., None] - np.arange(n_factors)) / 2).sum(axis=-1)
            return log_gammas - freedoms / 2 * np.linalg.slogdet(scatter)[1]

        log_evidence = compute_log_normalizers(prior_freedoms + row_counts, prior_scatter + scatter)
        log_evidence -= compute_log_normalizers(prior_freedoms, prior_scatter)
        if (log_evidence[1] - log_evidence[0]).sum() > -self._rng.exponential():
            self._prior_strength = strengths[1]

    def _sample_precisions(self, scatter: FloatArray, row_counts: FloatArray) -> None:
        """Draw Wishart precisions by Bartlett's decomposition, and re-estimate the prior's scale."""
        diagonal = np.arange(scatter.shape[1])
        prior_freedoms = self._prior_strength + len(diagonal) + 1
        scatter_roots = np.linalg.cholesky(prior_freedoms * self._prior_covariance + scatter)
        bartlett_diagonals = np.sqrt(self._rng.chisquare(prior_freedoms + row_counts[:, None] - diagonal))
        bartlett_factors = np.triu(self._rng.normal(size=scatter.shape))
        bartlett_factors[:, diagonal, diagonal] = bartlett_diagonals
        self._whiteners = np.linalg.solve(scatter_roots.mT, bartlett_factors.mT).mT
        self._log_determinants = np.log(bartlett_diagonals / scatter_roots[:, diagonal, diagonal]).sum(axis=1)
        self._precisions = self._whiteners.mT @ self._whiteners
        self._prior_covariance = np.linalg.inv(self._precisions[row_counts > 0].mean(axis=0))

    def _compute_mean_posteriors(self, moments: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the posterior precision and linear term of each component's mean."""
        factor_sums, row_counts = moments[:, -1, :-1], moments[:, -1, -1]
        occupied_means = self._means[row_counts > 0]
        mean_scatter = occupied_means.T @ occupied_means + MEAN_PRIOR_COMPONENTS * self._factor_covariance
        prior_precision = np.linalg.inv(mean_scatter / (len(occupied_means) + MEAN_PRIOR_COMPONENTS))
        return (
            prior_precision + row_counts[:, None, None] * self._precisions,
            (self._precisions @ factor_sums[..., None])[..., 0],
        )

    def _sample_shifts(self, rng: np.random.Generator | None) -> None:
        """Redraw the category shifts, or set them to their conditional means if `rng` is None."""
        if self._shifts.feature_indices:
            residuals = self._factors[:, :-1] - self._means.take(self.components, axis=0)
            states = self._states[: self._row_count]
            self._shifts.sample_shifts(residuals, states, self.components, self._precisions, rng)
            self._update_factors()

    def _sample_table_concentrations(self, state_counts: FloatArray, row_counts: FloatArray) -> None:
        """Update each feature's concentration by a Metropolis step, with its tables integrated out."""
        concentrations = self._table_concentrations
        proposals = np.clip(concentrations * np.exp(self._rng.normal(size=len(concentrations))), 0.05, 1e4)
        candidates = np.array([concentrations, proposals])[..., None]
        pseudocounts = candidates[:, self._feature_of_state] * self._state_frequencies[:, None]
        log_evidence = np.add.reduceat(
            (gammaln(pseudocounts + state_counts) - gammaln(pseudocounts)).sum(axis=2),
            self._first_states,
            axis=1,
        ) + (gammaln(candidates) - gammaln(candidates + row_counts)).sum(axis=2)
        is_accepted = log_evidence[1] - log_evidence[0] > -self._rng.exponential(size=len(proposals))
        self._table_concentrations = np.where(is_accepted, proposals, concentrations)

    def _add_pseudocounts(self, state_counts: FloatArray) -> FloatArray:
        return (
            state_counts
            + (self._table_concentrations[self._feature_of_state] * self._state_frequencies)[:, None]
        )

    def _normalize_tables(self, tables: FloatArray) -> FloatArray:
        return tables / np.add.reduceat(tables, self._first_states)[self._feature_of_state]

    def _sample_rows(self) -> None:
        """Draw each row's component, then its missing scores."""
        affine_whiteners = np.concatenate(
            [self._whiteners, -self._whiteners @ self._means[..., None]], axis=2
        ).T
        whitener_matrix = affine_whiteners.reshape(len(affine_whiteners), -1).astype(np.float32, order="C")
        log_posteriors = gibbs_kernels.compute_log_posteriors(
            self._factors,
            whitener_matrix,
            self._states,
            (np.log(self._weights) + self._log_determinants).astype(np.float32),
            np.log(self._state_probabilities).astype(np.float32),
        )
        self.components = gibbs_kernels.sample_components(
            np.exp(log_posteriors), self._rng.random(self._row_count)
        )
        if len(self._missing_indices):
            projected_precisions = self._basis[self._incomplete_columns] @ self._precisions
            self._impute_scores(
                self.components,
                projected_precisions.astype(np.float32) @ self._basis.T.astype(np.float32)
                + self._residual_precision[self._incomplete_columns].astype(np.float32),
                self._residual_linear_term,
                projected_precisions,
                self._means.take(self.components, axis=0) + self._row_shifts,
            )
            self._update_factors()

    def _impute_scores(self, components: IntArray, *density_terms: FloatArray) -> None:
        """Redraw the missing scores of the first `len(components)` rows by `gibbs_kernels.impute_scores`."""
        missing_count = np.searchsorted(self._missing_indices[:, 0], len(components))
        noise = self._rng.normal(size=missing_count)
        gibbs_kernels.impute_scores(
            self._scores, self._missing_indices[:missing_count], noise, components, *density_terms
        )
