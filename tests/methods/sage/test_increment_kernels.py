"""Compare the SAGE kernels with reference tree traversal on materialized hybrid rows."""

import numpy as np
import pytest
from scipy.special import softmax

from shapward.trees.jit import round_up_to_multiple
from shapward.trees.sage.increments import MarginIncrements
from shapward.trees.sage.response_means import compute_mean_responses
from tests.support.random_ensembles import make_random_ensemble, make_random_rows, predict_reference


@pytest.mark.parametrize("seed", range(12))
def test_increments_match_hybrid_row_predictions(seed):
    category_counts = {1: 4} if seed % 2 else None
    ensemble = make_random_ensemble(
        seed, n_trees=3, depth=2 + seed, category_counts=category_counts, leaf_probability=0.3
    )
    n_rows, n_background = [(37, 9), (3, 530), (300, 2)][seed % 3]
    rows, background = (
        make_random_rows(seed, n_rows, category_counts=category_counts),
        make_random_rows(seed + 99, n_background, category_counts=category_counts),
    )
    player_of_feature = np.array([0, 1, 2, 3, 4] if seed < 6 else [0, 1, 0, 2, 1])
    permutation = np.random.default_rng(seed).permutation(player_of_feature.max() + 1)
    increments, background_margins = (
        MarginIncrements(ensemble, player_of_feature),
        predict_reference(ensemble, background),
    )
    encoded_inputs = increments.encode_rows(rows), increments.encode_rows(background)

    mean_margins = background_margins.mean() + increments.compute_mean_increments(
        *encoded_inputs, permutation
    ).cumsum(axis=0)
    margins = np.zeros((n_rows, round_up_to_multiple(n_background, 16)), np.float32)
    margins[:, :n_background] = background_margins
    update_margins = increments.make_margin_updater(*encoded_inputs, permutation, margins)
    for position, player in enumerate(permutation):
        update_margins(player)
        hybrid_rows = np.where(
            np.isin(player_of_feature, permutation[: position + 1]), rows[:, None], background
        )
        expected = predict_reference(ensemble, hybrid_rows.reshape(-1, 5)).reshape(n_rows, n_background)
        np.testing.assert_allclose(margins[:, :n_background], expected, atol=2e-5)
        np.testing.assert_allclose(mean_margins[position], expected.mean(axis=1), atol=2e-5)


@pytest.mark.parametrize(("n_outputs", "is_count"), [(1, True), (1, False), (3, False)])
def test_mean_responses_are_accurate_for_extreme_margins(n_outputs, is_count):
    rng = np.random.default_rng(0)
    margins = (rng.uniform(-17, 17, (n_outputs, 50, 1)) + rng.normal(size=(n_outputs, 50, 32))).astype("f4")
    observed_classes, weights = rng.integers(max(n_outputs, 2), size=50), rng.random(32).astype("f4")
    responses, mean_margins = np.empty(50), np.empty((50, n_outputs))

    compute_mean_responses(
        margins, weights, observed_classes, is_count, np.float32(0.9), responses, mean_margins
    )

    scaled_margins = 0.9 * margins.astype(float)
    class_probabilities = softmax(
        scaled_margins if n_outputs > 1 else np.concatenate([0 * scaled_margins, scaled_margins]), axis=0
    )
    expected = np.exp(scaled_margins[0]) if is_count else class_probabilities[observed_classes, np.arange(50)]
    np.testing.assert_allclose(responses, expected @ weights, rtol=2e-5)
    np.testing.assert_allclose(mean_margins, (margins @ weights).T, atol=1e-3)
