"""Marginal sampling: copy unknown features from background rows, unconditionally (the paper's eq. 5)."""

from collections.abc import Iterable, Iterator

import numpy as np

from shapward.array_types import BoolArray, FloatArray
from shapward.games.evaluators import MAX_BATCH_ELEMENTS, PredictionFunction
from shapward.games.samplers.base import DrawBatch, SampleRequest, assign_streams, copy_rows
from shapward.games.samplers.coordinate_transforms import FeatureTransforms, create_observed_transform
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE

BIN_COUNT = 8
MAX_SORTED_ROWS = 2048


class DonorTable:
    """The background in sampler coordinates, with the coordinate transform of each feature."""

    def __init__(self, background: FloatArray, categorical_mask: BoolArray) -> None:
        transforms = [
            create_observed_transform(*column_and_type)
            for column_and_type in zip(background.T, categorical_mask, strict=True)
        ]
        self.transforms = FeatureTransforms(transforms)
        self.coordinates = np.empty(background.shape, np.float32)
        for j, transform in enumerate(transforms):
            self.coordinates[:, j] = transform.to_coordinates(background[:, j])


class FullBackgroundSampler:
    """Deterministic sampler that returns every background row exactly once."""

    def __init__(self, background: FloatArray, categorical_mask: BoolArray) -> None:
        self._donor_table = DonorTable(background, categorical_mask)

    def draw_rows(
        self, rows: FloatArray, requests: Iterable[SampleRequest], rng: np.random.Generator
    ) -> Iterator[DrawBatch]:
        transforms, table = self._donor_table.transforms, self._donor_table.coordinates
        for known_mask, _, repeat_count, _ in requests:
            set_of_lane = np.zeros(repeat_count * len(rows), np.int64)
            yield copy_rows(
                known_mask, transforms, table, np.arange(len(table))[None], len(rows), set_of_lane
            )


class StratifiedBackgroundSampler:
    """Sampler of background rows that uses additive `effects` for stratification and as a control variate."""

    def __init__(self, background: FloatArray, categorical_mask: BoolArray, effects: FloatArray) -> None:
        self._donor_table, self._additive_effects = (
            DonorTable(background, categorical_mask),
            effects.transpose(2, 0, 1).copy(),
        )

    def draw_rows(
        self, rows: FloatArray, requests: Iterable[SampleRequest], rng: np.random.Generator
    ) -> Iterator[DrawBatch]:
        transforms, table = self._donor_table.transforms, self._donor_table.coordinates
        for known_mask, _, repeat_count, _ in requests:
            n_sets, set_of_lane = assign_streams(len(rows), repeat_count)
            candidate_rows, effects = np.arange(len(table)), self._additive_effects
            if len(candidate_rows) > MAX_SORTED_ROWS:
                candidate_rows = rng.integers(len(table), size=MAX_SORTED_ROWS)
                effects = effects[:, candidate_rows]
            effects = effects @ (~known_mask).astype(np.float32)
            sample_positions = (np.arange(DRAWS_PER_LANE) + rng.random((n_sets, DRAWS_PER_LANE))) * (
                len(candidate_rows) / DRAWS_PER_LANE
            )
            selected_indices = effects[0].argsort().take(sample_positions.astype(int), mode="clip")
            control_variate = (
                effects[:, selected_indices].sum(2, dtype=np.float64).T[set_of_lane] / DRAWS_PER_LANE
            )
            yield copy_rows(
                known_mask,
                transforms,
                table,
                candidate_rows[selected_indices],
                len(rows),
                set_of_lane,
                control_variate,
            )


def fit_additive_effects(
    background: FloatArray,
    categorical_mask: BoolArray,
    prediction_function: PredictionFunction,
    rng: np.random.Generator,
) -> FloatArray:
    """Fit an additive approximation of `prediction_function` on independently resampled columns.

    Return effects of shape (n_background, n_features, n_outputs), each with mean zero over `background`.
    """
    n_rows, n_features = background.shape
    donor_indices = rng.integers(n_rows, size=(n_features, min(max(2000, 100 * n_features), 30_000)))
    index_chunks = np.array_split(donor_indices, 1 + donor_indices.size // MAX_BATCH_ELEMENTS, axis=1)
    residual = np.concatenate(
        [
            prediction_function(np.take_along_axis(background.T, index_chunk, 1).T)
            for index_chunk in index_chunks
        ]
    )
    residual -= residual.mean(0)
    effects = np.zeros((n_rows, n_features, residual.shape[1]), np.float32)
    for _ in range(3):
        for j, row_indices in enumerate(donor_indices):
            basis = _build_basis(background[:, j], categorical_mask[j])
            design_matrix = basis[row_indices]
            effect_update = (
                basis
                @ np.linalg.lstsq(design_matrix.T @ design_matrix, design_matrix.T @ residual, rcond=1e-8)[0]
            )
            residual -= effect_update[row_indices]
            effects[:, j] += effect_update - effect_update.mean(0)
    return effects


def _build_basis(column: FloatArray, is_categorical: bool) -> FloatArray:
    """Return a basis for `column`: a missingness indicator, and category indicators or steps and a slope."""
    missing_mask = np.isnan(column)
    if missing_mask.all():
        return missing_mask[:, None].astype(float)
    observed_values = column[~missing_mask]
    if is_categorical:
        categories, category_counts = np.unique(observed_values, return_counts=True)
        return np.c_[
            np.ones(len(column)),
            missing_mask,
            column[:, None] == categories[np.argsort(-category_counts)[: 4 * BIN_COUNT]],
        ]
    bin_edges = np.quantile(observed_values, np.arange(BIN_COUNT) / BIN_COUNT, method="lower")
    linear_term = np.nan_to_num(column - observed_values.mean()) / (observed_values.std() or 1)
    return np.c_[linear_term, missing_mask, column[:, None] >= bin_edges]
