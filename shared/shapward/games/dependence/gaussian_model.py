"""A multivariate Gaussian model of the dependence between the background's features.

Each *entry* of the Gaussian vector is a continuous feature's score, a discrete feature's contrast, or a
missingness indicator. If `is_numeric_complete` is true, all entries are scores of continuous features.
"""

import math

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.dependence.column_types import classify_columns
from shapward.games.dependence.covariance import (
    choose_shrinkage,
    find_correlated_directions,
    find_uncorrelated_blocks,
    fit_moments,
)
from shapward.games.dependence.normal_scores import CategoryScorer, NumericScorer
from shapward.games.samplers.coordinate_transforms import FeatureTransforms
from shapward.games.samplers.marginal import DonorTable

MAX_SAMPLE_ROWS = 1000


class GaussianDependenceModel:
    def __init__(
        self,
        background: FloatArray,
        categorical_mask: BoolArray,
        *,
        use_copula: bool = False,
        adapt_column_types: bool = False,
    ) -> None:
        missing_mask = np.isnan(background)
        column_types = classify_columns(background, categorical_mask, adapt_column_types=adapt_column_types)
        (
            self.varying_mask,
            self.continuous_mask,
            self.exact_match_mask,
            self.is_numeric_complete,
            uses_published_scores,
        ) = column_types
        discrete_indices = np.flatnonzero(self.varying_mask & ~self.continuous_mask)
        self.category_scorers = {int(j): CategoryScorer(background[:, j]) for j in discrete_indices}
        self._numeric_scorer = NumericScorer(
            continuous_values := background[:, self.continuous_mask], use_copula
        )

        continuous_indices = np.flatnonzero(self.continuous_mask).tolist()
        score_blocks = list(
            zip(continuous_indices, self._numeric_scorer(continuous_values).T[:, :, None], strict=True)
        )
        # Contrasts are copied, not drawn, so they must depend only on the category: missing maps to zero.
        score_blocks += [
            (j, np.nan_to_num(scores(background[:, j]))) for j, scores in self.category_scorers.items()
        ]
        self.n_scores = sum(score_block.shape[1] for _, score_block in score_blocks)
        for j in np.flatnonzero(self.varying_mask & missing_mask.any(0)):
            score_blocks.append(
                (int(j), (missing_mask[:, [j]] - missing_mask[:, j].mean()) / missing_mask[:, j].std(ddof=1))
            )
        block_widths = [score_block.shape[1] for _, score_block in score_blocks]
        scores = np.hstack(
            [np.empty((len(background), 0)), *(score_block for _, score_block in score_blocks)]
        )
        self.feature_of_entry = np.repeat(np.array([j for j, _ in score_blocks], int), block_widths)
        """The feature index of each entry: continuous scores, then contrasts, then missingness indicators."""
        self._fit_covariance(scores, np.repeat(np.arange(len(score_blocks)), block_widths))
        if use_copula and uses_published_scores:
            self._score_means = self._numeric_scorer.standardized_origin
        self.background_scores -= self._score_means

        self.sample_scores = self.compute_scores(background[:: math.ceil(len(background) / MAX_SAMPLE_ROWS)])
        """Scores of a subsample of the background, computed as for explained rows."""
        self.donor_table = DonorTable(background, categorical_mask)
        transforms = list(self.donor_table.transforms)
        for entry_index, feature_index in enumerate(continuous_indices):
            transforms[feature_index] = self._numeric_scorer.create_transform(
                entry_index, self._score_means[entry_index], match_marginal=not uses_published_scores
            )
        self.transforms = FeatureTransforms(transforms)

    def _fit_covariance(self, scores: FloatArray, block_ids: IntArray) -> None:
        # Spurious correlations give every column a nonzero value. They are retained for a complete numeric
        # table, as in the published approaches. Otherwise, non-significant blocks are treated as independent.
        is_score = np.arange(len(block_ids)) < self.n_scores
        uncorrelated_mask = np.zeros(len(block_ids), bool)
        if not self.is_numeric_complete:
            uncorrelated_mask = find_uncorrelated_blocks(np.nan_to_num(scores), block_ids, is_score)
            # If only discrete features are correlated, their strata define the distribution: retain them all.
            informative_mask = np.isin(
                np.arange(len(self.varying_mask)), self.feature_of_entry[is_score & ~uncorrelated_mask]
            )
            if (informative_mask & self.continuous_mask).any():
                self.exact_match_mask &= informative_mask
            uncorrelated_mask &= ~self.exact_match_mask[self.feature_of_entry]
            if self.category_scorers and not self.exact_match_mask.any():
                uncorrelated_mask |= self._rotate_contrasts(scores, block_ids)
        correlated_indices = np.flatnonzero(~uncorrelated_mask)
        self.shrinkage = choose_shrinkage(np.nan_to_num(scores[:, correlated_indices]))
        covariance, imputed_scores = np.eye(len(block_ids)), np.nan_to_num(scores)
        covariance[np.ix_(correlated_indices, correlated_indices)], imputed_scores[:, correlated_indices] = (
            fit_moments(scores[:, correlated_indices], self.shrinkage)
        )

        retained_mask = is_score | ~uncorrelated_mask
        self._score_means = imputed_scores[:, retained_mask].mean(0)
        self.covariance, self.feature_of_entry = (
            covariance[np.ix_(retained_mask, retained_mask)],
            self.feature_of_entry[retained_mask],
        )
        self.background_scores, self.correlated_mask = (
            imputed_scores[:, retained_mask],
            ~uncorrelated_mask[retained_mask],
        )
        self.informative_mask = np.zeros(len(self.varying_mask), bool)
        """Mask of the features whose value can change the draws of another feature."""
        self.informative_mask[self.feature_of_entry[(is_score & ~uncorrelated_mask)[retained_mask]]] = True
        self.informative_mask |= self.exact_match_mask

    def _rotate_contrasts(self, scores: FloatArray, block_ids: IntArray) -> BoolArray:
        """Rotate the contrasts in `scores` in place, correlated first. Return the mask of the remainder."""
        uncorrelated_mask = np.zeros(len(block_ids), bool)
        for entry_indices, rotation, direction_count in find_correlated_directions(
            np.nan_to_num(scores), block_ids
        ):
            self.category_scorers[self.feature_of_entry[entry_indices[0]]].rotate_contrasts(rotation)
            scores[:, entry_indices], uncorrelated_mask[entry_indices[direction_count:]] = (
                scores[:, entry_indices] @ rotation,
                True,
            )
        return uncorrelated_mask

    def compute_scores(self, rows: FloatArray) -> FloatArray:
        """Return the centred scores of `rows`, (n_rows, n_scores): NaN for missing or unseen values."""
        contrasts = (scorer(rows[:, j]) for j, scorer in self.category_scorers.items())
        return (
            np.hstack([self._numeric_scorer(rows[:, self.continuous_mask]), *contrasts])
            - self._score_means[: self.n_scores]
        )
