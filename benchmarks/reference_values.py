"""Reference Shapley values, computed without the library's regression estimator or surrogate.

Each `compute_*_reference` function returns two independent replicates, shape (2, n_rows, n_players).
Their mean is the reference, and their difference estimates its error.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy.linalg import solve_triangular

from benchmarks.harness import compute_relative_error
from shapward.execution.runner import run_computation
from shapward.games.evaluators import PredictionFunction, choose_evaluator
from shapward.games.prediction_game import PredictionGame
from shapward.games.samplers.base import DrawBatch
from shapward.games.samplers.coordinate_transforms import FeatureTransforms, LinearTransform
from shapward.methods.model_inputs import ModelInputs
from shapward.methods.shapley.options import ShapleyOptions

GAUSSIAN_OPTIONS = {"method": "conditional", "approach": "gaussian"}
REFERENCE_ROW_COUNT = 16
MODEL_PERMUTATION_COUNT, LINEAR_PERMUTATION_COUNT = 600, 30_000

PredictFunction = Callable[[np.ndarray], np.ndarray]


def estimate_true_error(values: np.ndarray, replicates: np.ndarray) -> float:
    """Return the relative error of the first rows of `values`, corrected for the error of `replicates`."""
    replicates = replicates[:, : len(values)]
    reference_values = replicates.mean(0)
    squared_error = (
        compute_relative_error(values[: len(reference_values)], reference_values) ** 2
        - compute_relative_error(replicates[0], reference_values) ** 2
    )
    return math.sqrt(max(squared_error, 0))


def compute_enumeration_reference(
    model_inputs: ModelInputs, approach: str = "gaussian", sample_budget: int = 5000
) -> np.ndarray:
    """Apply the Shapley formula to all coalitions, with the library's sampler for `approach`."""
    options = ShapleyOptions.parse(GAUSSIAN_OPTIONS | {"approach": approach})
    game = PredictionGame(
        PredictionFunction(model_inputs.model, [0], False),
        model_inputs.background,
        model_inputs.players.player_of_feature,
        options,
    )
    game.dependence_fit = run_computation(game.create_fit_computation(), 1, None)
    rng, values = (
        np.random.default_rng(1),
        np.zeros((2, len(model_inputs.rows), len(model_inputs.players.names))),
    )
    values[..., game.active_players] = _apply_shapley_formula(
        lambda coalitions: game.evaluate_coalitions(coalitions, model_inputs.rows, rng)[:, :, 0],
        len(game.active_players),
        sample_budget,
    )
    return values


def compute_gaussian_reference(
    model_inputs: ModelInputs, predict_function: PredictFunction, sample_budget: int
) -> np.ndarray:
    """Apply the Shapley formula to all coalitions, with NumPy's Gaussian draws and `predict_function`."""
    rows, background, rng = model_inputs.rows, model_inputs.background, np.random.default_rng(1)
    mean, covariance = background.mean(0), np.cov(background.T)

    def estimate_coalition_value(coalition: np.ndarray, repeat_count: int) -> np.ndarray:
        known_mask = coalition[model_inputs.players.player_of_feature]
        if known_mask.all() or not known_mask.any():
            return np.zeros((repeat_count, len(rows))) + (
                predict_function(rows) if known_mask.all() else predict_function(background).mean()
            )
        slopes = np.linalg.solve(
            covariance[known_mask][:, known_mask], covariance[known_mask][:, ~known_mask]
        )
        cholesky_factor = np.linalg.cholesky(
            covariance[~known_mask][:, ~known_mask] - covariance[~known_mask][:, known_mask] @ slopes
        )
        noise = rng.normal(size=(16, repeat_count, len(rows), len(cholesky_factor))) @ cholesky_factor.T
        draws = np.tile(rows, (32, repeat_count, 1, 1))
        draws[..., ~known_mask] = (
            mean[~known_mask] + (rows - mean)[:, known_mask] @ slopes + np.concatenate([noise, -noise])
        )
        return predict_function(draws.reshape(-1, len(known_mask))).reshape(32, repeat_count, -1).mean(0)

    def evaluate_coalitions(coalitions: np.ndarray) -> np.ndarray:
        coalition_blocks = np.split(coalitions, np.flatnonzero(np.diff(coalitions, axis=0).any(1)) + 1)
        return np.concatenate([estimate_coalition_value(block[0], len(block)) for block in coalition_blocks])

    return _apply_shapley_formula(evaluate_coalitions, len(model_inputs.players.names), sample_budget)


def _apply_shapley_formula(
    evaluate_coalitions: Callable[[np.ndarray], np.ndarray], n_players: int, sample_budget: int
) -> np.ndarray:
    """Return two replicates of the weighted sum over all coalitions, shape (2, n_rows, n_players).

    `evaluate_coalitions` maps masks (n_coalitions, n_players) to estimates (n_coalitions, n_rows). Each
    coalition is repeated in proportion to `sample_budget` times its mean absolute coefficient.
    """
    membership = (np.arange(2**n_players)[:, None] >> np.arange(n_players) & 1).astype(bool)
    coalition_sizes = membership.sum(1)
    shapley_weights = np.array(
        [1 / (n_players * math.comb(n_players - 1, size)) for size in range(n_players)] + [0]
    )
    coefficients = np.where(
        membership, shapley_weights[coalition_sizes - 1, None], -shapley_weights[coalition_sizes, None]
    )
    repeat_counts = 2 * np.ceil(sample_budget * np.abs(coefficients).mean(1)).astype(int)
    coalition_indices = np.repeat(np.arange(2**n_players), repeat_counts)
    scaled_values = (
        evaluate_coalitions(membership[coalition_indices]) * 2 / repeat_counts[coalition_indices, None]
    )
    return np.array(
        [
            scaled_values[replicate_index::2].T @ coefficients[coalition_indices[replicate_index::2]]
            for replicate_index in range(2)
        ]
    )


def compute_background_reference(
    rows: np.ndarray, background: np.ndarray, predict_function: PredictFunction
) -> np.ndarray:
    """Estimate marginal values of `rows` from antithetic feature permutations for each `background` row."""
    start_rows, rng = np.tile(background, (2000 // len(background), 1)), np.random.default_rng(1)
    n_features, values = rows.shape[1], np.zeros((2, *rows.shape))
    for replicate_index, i in np.ndindex(2, len(rows)):
        forward_ranks = rng.random(start_rows.shape).argsort(1)
        for ranks in (forward_ranks, n_features - 1 - forward_ranks):
            hybrid_rows = np.where(ranks < np.arange(n_features + 1)[:, None, None], rows[i], start_rows)
            increments = np.diff(
                predict_function(hybrid_rows.reshape(-1, n_features)).reshape(n_features + 1, -1).T
            )
            values[replicate_index, i] += np.take_along_axis(increments, ranks, 1).mean(0) / 2
    return values


def compute_permutation_reference(model_inputs: ModelInputs) -> np.ndarray:
    """Estimate conditional Gaussian values from antithetic feature permutations.

    With the Cholesky factor in permutation order, a row is a sum of innovations. Conditioning on a feature
    replaces one sampled innovation with the observed one. A linear fit is the control variate; it is cheap
    to evaluate, so it uses many more permutations than the model.
    """
    background, rng = model_inputs.background, np.random.default_rng(1)
    mean, standard_deviation, correlation = (
        background.mean(0),
        background.std(0, ddof=1),
        np.corrcoef(background.T),
    )
    rows, prediction_function, n_features = (
        (model_inputs.rows - mean) / standard_deviation,
        PredictionFunction(model_inputs.model, [0], False),
        len(mean),
    )
    sample = rng.multivariate_normal(np.zeros(n_features), correlation, 20_000)
    predictions = prediction_function(mean + standard_deviation * sample)[:, 0]
    slopes = np.linalg.lstsq(sample, predictions - predictions.mean())[0]
    evaluator, transforms = (
        choose_evaluator(prediction_function, np.zeros(n_features, bool)),
        FeatureTransforms(map(LinearTransform, mean, standard_deviation)),
    )

    def generate_prefix_draws(
        ranks: np.ndarray, cholesky_factor: np.ndarray, innovations: np.ndarray
    ) -> Iterator[DrawBatch]:
        sampled_innovations = rng.normal(size=(n_features, 16))
        for k in range(n_features + 1):
            loadings = cholesky_factor[ranks[ranks >= k]]
            conditional_mean, noise = (
                innovations[:, :k] @ loadings[:, :k].T,
                loadings[:, k:] @ np.c_[sampled_innovations, -sampled_innovations][k:],
            )
            yield DrawBatch(
                ranks < k,
                transforms,
                conditional_mean.astype("f4"),
                noise[None].astype("f4"),
                np.zeros(len(rows), int),
            )

    values = np.zeros((2, len(rows), n_features))
    for iteration in range(LINEAR_PERMUTATION_COUNT):
        permutation = rng.permutation(n_features)
        for feature_order in (permutation, permutation[::-1]):
            cholesky_factor, ranks = (
                np.linalg.cholesky(correlation[feature_order][:, feature_order]),
                np.argsort(feature_order),
            )
            innovations = solve_triangular(cholesky_factor, rows[:, feature_order].T, lower=True).T
            linear_increments = innovations * (slopes[feature_order] @ cholesky_factor)
            values[iteration % 2] += linear_increments[:, ranks] / LINEAR_PERMUTATION_COUNT
            if iteration < MODEL_PERMUTATION_COUNT:
                coalition_values = np.hstack(
                    list(
                        evaluator.compute_means(
                            model_inputs.rows, generate_prefix_draws(ranks, cholesky_factor, innovations)
                        )
                    )
                )
                values[iteration % 2] += (np.diff(coalition_values) - linear_increments)[
                    :, ranks
                ] / MODEL_PERMUTATION_COUNT
    # The empty coalition's value is the background mean, not the Gaussian mean. Split the difference evenly.
    totals = prediction_function(model_inputs.rows) - prediction_function(background).mean()
    return values + (totals - values.sum(2, keepdims=True)) / n_features
