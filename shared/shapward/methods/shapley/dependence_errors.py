"""The variance that conditional Shapley values inherit from fitting the dependence model to finite data."""

from collections.abc import Sequence

import numpy as np

from shapward.array_types import FloatArray
from shapward.estimators.kernel_regression import PairRegression
from shapward.estimators.paired_coalitions import PairDesign
from shapward.estimators.variance_smoothing import smooth_variances
from shapward.execution.computation import ShardOutput
from shapward.games.prediction_game import PredictionGame
from shapward.games.surrogate_bootstrap import SurrogateBootstrap


def estimate_dependence_variances(
    game: PredictionGame,
    design: PairDesign,
    row_blocks: Sequence[FloatArray],
    outputs_by_block: Sequence[Sequence[ShardOutput]],
    sampling_variances: FloatArray,
    seed: int,
) -> FloatArray:
    """Return variances with the shape of `sampling_variances`: (n_rows, n_active_players, n_outputs).

    They add the spread between the members of an ensemble, a bootstrap of the linear surrogate for the
    parameters that each member estimates by one value, and the variance of the base value.
    """
    n_players, predictions = sampling_variances.shape[1], game.background_predictions
    variances = np.zeros_like(sampling_variances)
    if n_players > 1 and game.member_count > 1:
        pairs = np.concatenate([output["pairs"] for output in outputs_by_block[0]])
        regression, block_variances = PairRegression(design, pairs), []
        for rows, outputs in zip(row_blocks, outputs_by_block, strict=True):
            differences, member_indices = (
                np.concatenate([output[name] for output in outputs]) for name in ("differences", "members")
            )
            member_variances = regression.estimate_member_variances(
                differences.reshape(len(pairs), -1).astype(float), member_indices, game.member_count
            )
            block_variances.append(np.reshape(member_variances, (2, n_players, len(rows), -1)).swapaxes(1, 2))
        variances = smooth_variances(*np.concatenate(block_variances, axis=1))
    if n_players > 1 and game.surrogate and game.dependence_fit:
        row_count = len(game.dependence_fit.factory.background)
        bootstrap = SurrogateBootstrap(game.surrogate, row_count, np.random.default_rng([seed, 6]))
        estimates = zip(*map(bootstrap.estimate_variances, row_blocks), strict=True)
        variances += smooth_variances(*map(np.concatenate, estimates))
    return variances + predictions.var(axis=0) / len(predictions) / max(n_players, 1) ** 2
