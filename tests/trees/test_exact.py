from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

from shapward import ModelError
from shapward.trees.ensemble import Ensemble
from shapward.trees.shapley import explainer as explainer_module
from shapward.trees.shapley import tree_batches
from shapward.trees.shapley.explainer import ExactTreeExplainer
from tests.support.random_ensembles import make_random_ensemble, make_random_rows, predict_reference
from tests.trees.oracles import compute_coalition_values, compute_interaction_values, compute_shapley_values

KERNELS = ["tables", "deep", "mixed", "tree-path"]


def make_explainer(kernel_name, ensemble, players, background):
    players = np.asarray(players, np.int32)
    explainer = ExactTreeExplainer(
        ensemble, players, players.max() + 1, None if kernel_name == "tree-path" else background
    )
    with patch.object(
        tree_batches, "compute_max_table_slots", return_value={"deep": 0, "mixed": 3}.get(kernel_name, 18)
    ):
        assert explainer.block_rows > 0
    return explainer


def assert_matches_enumeration(kernel_name, ensemble, players, rows, background):
    explainer = make_explainer(kernel_name, ensemble, players, background)
    coalition_values = compute_coalition_values(
        ensemble, players, max(players) + 1, rows, None if kernel_name == "tree-path" else background
    )
    tolerances = {"rtol": 0, "atol": 1e-6 * np.ptp(coalition_values) + 1e-12}
    np.testing.assert_allclose(explainer.base_value, coalition_values[0, 0], rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(
        explainer.compute_values(rows), compute_shapley_values(coalition_values), **tolerances
    )
    values, half_interactions = explainer.compute_interactions(rows)
    np.testing.assert_array_equal(values, explainer.compute_values(rows))
    expected = np.triu(compute_interaction_values(coalition_values), 1)
    actual = np.zeros_like(expected)
    actual[:, *explainer.pairs.T] = half_interactions.T
    np.testing.assert_allclose(actual, expected, **tolerances)


def make_single_path_tree(n_features, seed=0):
    """Return a tree with one path that splits on all `n_features` features; each left child is a leaf."""
    rng, node_count = np.random.default_rng(seed), 2 * n_features + 1
    splits = np.arange(0, node_count - 1, 2)
    feature, right = np.full((2, node_count), -1, np.int32)
    feature[splits], right[splits] = rng.permutation(n_features), splits + 2
    cover = np.ones(node_count)
    cover[::2] = np.arange(n_features + 1, 0, -1)
    return Ensemble(
        base_margin=0.0,
        tree_offsets=np.array([0, node_count], np.int32),
        feature=feature,
        right=right,
        threshold=np.zeros(node_count),
        missing_left=np.zeros(node_count, bool),
        category_set=np.full(node_count, -1, np.int32),
        category_sets=np.zeros((0, 1), bool),
        value=np.where(feature < 0, rng.normal(size=node_count), 0),
        cover=cover,
    )


@pytest.mark.parametrize("kernel_name", KERNELS)
@pytest.mark.parametrize("seed", range(12))
def test_random_ensembles_match_enumeration(kernel_name, seed):
    rng = np.random.default_rng(seed)
    feature_options = {"n_features": int(rng.integers(3, 9)), "category_counts": {1: 5} if seed % 2 else None}
    ensemble = make_random_ensemble(seed, n_trees=4, depth=int(rng.integers(1, 8)), **feature_options)
    players = (
        np.arange(feature_options["n_features"])
        if seed % 3
        else rng.permutation(feature_options["n_features"]) // 2
    )
    rows = make_random_rows(seed, int(rng.integers(1, 40)), **feature_options)
    background = make_random_rows(seed + 100, int(rng.integers(1, 50)), **feature_options)
    assert_matches_enumeration(kernel_name, ensemble, players, rows, background)


@pytest.mark.parametrize("kernel_name", KERNELS)
def test_all_table_sizes_match_enumeration(kernel_name):
    rows = np.random.default_rng(0).normal(1, size=(30, 12))
    assert_matches_enumeration(kernel_name, make_single_path_tree(12), np.arange(12), rows[:10], rows[10:])


@pytest.mark.parametrize("kernel_name", ["tables", "deep"])
def test_multi_tile_background_equals_mean_over_background_subsets(kernel_name):
    rows = np.random.default_rng(0).normal(1, size=(2400, 12))
    expected = make_explainer(kernel_name, make_single_path_tree(12), range(12), rows).compute_values(
        rows[:20]
    )
    partial_values = [
        make_explainer(kernel_name, make_single_path_tree(12), range(12), background_subset).compute_values(
            rows[:20]
        )
        for background_subset in np.split(rows, 4)
    ]
    np.testing.assert_allclose(expected, np.mean(partial_values, axis=0), atol=2e-6)


@pytest.mark.parametrize("kernel_name", KERNELS)
def test_large_leaf_offset_preserves_accuracy(kernel_name):
    ensemble = make_random_ensemble(3)
    ensemble = ensemble._replace(value=ensemble.value + 1e7 * (ensemble.feature < 0))
    assert_matches_enumeration(
        kernel_name, ensemble, np.arange(5), make_random_rows(0, 20), make_random_rows(1, 30)
    )


@pytest.mark.parametrize("kernel_name", KERNELS)
def test_rounding_error_does_not_accumulate_over_many_trees(kernel_name):
    single_tree, copy_count = make_random_ensemble(1, n_trees=1, leaf_probability=0), 5000
    node_count = len(single_tree.feature)
    repeated_ensemble = single_tree._replace(
        tree_offsets=np.arange(copy_count + 1, dtype=np.int32) * node_count,
        right=(single_tree.right + node_count * np.arange(copy_count, dtype=np.int32)[:, None]).ravel(),
        **{
            name: np.tile(getattr(single_tree, name), copy_count)
            for name in ("feature", "threshold", "missing_left", "category_set", "value", "cover")
        },
    )
    rows, background = make_random_rows(0, 30), make_random_rows(1, 30)
    expected = compute_shapley_values(
        compute_coalition_values(
            single_tree, range(5), 5, rows, None if kernel_name == "tree-path" else background
        )
    )
    actual = (
        make_explainer(kernel_name, repeated_ensemble, range(5), background).compute_values(rows) / copy_count
    )
    assert np.abs(actual - expected).max() < 3e-6 * predict_reference(single_tree, rows).std()


def test_marginal_values_match_enumeration_on_100_player_path():
    ensemble, rng = make_single_path_tree(100), np.random.default_rng(0)
    row, background_row = np.ones((2, 1, 100))
    path = ensemble.feature[ensemble.feature >= 0]
    row[0, path[[40, 66, 98]]] = background_row[0, path[[33, 70, 71, 99]]] = -1
    # Only the players on which the two rows differ matter, so the others can be enumerated as one.
    differing_features = np.flatnonzero(row != background_row)
    players = np.full(100, len(differing_features))
    players[differing_features] = rng.permutation(len(differing_features))
    coalition_values = compute_coalition_values(
        ensemble, players, len(differing_features) + 1, row, background_row
    )
    explainer = ExactTreeExplainer(ensemble, np.arange(100), 100, background_row)
    values, half_interactions = explainer.compute_interactions(row)
    assert np.count_nonzero(values) > 3
    np.testing.assert_allclose(values, compute_shapley_values(coalition_values)[:, players], atol=1e-6)
    first_players, second_players = players[explainer.pairs.T]
    expected = compute_interaction_values(coalition_values)[:, first_players, second_players] * (
        first_players != second_players
    )
    np.testing.assert_allclose(half_interactions.T, expected, atol=1e-6)


@pytest.mark.parametrize("kernel_name", ["tables", "tree-path"])
def test_values_sum_to_prediction_on_150_player_path(kernel_name):
    ensemble = make_single_path_tree(150)
    rows = np.random.default_rng(0).normal(2.5, size=(100, 150))
    explainer = make_explainer(kernel_name, ensemble, range(150), rows[50:])
    reconstructed_margins = explainer.compute_values(rows).sum(axis=1) + explainer.base_value
    np.testing.assert_allclose(reconstructed_margins, predict_reference(ensemble, rows), atol=1e-5)


@pytest.mark.parametrize("kernel_name", KERNELS)
def test_unused_feature_has_exactly_zero_value(kernel_name):
    rows = make_random_rows(0, 40, n_features=6)
    values = make_explainer(kernel_name, make_random_ensemble(0), range(6), rows).compute_values(rows)
    assert values[:, :5].any() and not values[:, 5].any()


@pytest.mark.parametrize("kernel_name", KERNELS)
@pytest.mark.parametrize("n_trees", [0, 2])
def test_ensemble_without_splits_has_only_base_value(kernel_name, n_trees):
    ensemble, rows = make_random_ensemble(0, n_trees=n_trees, depth=0), make_random_rows(0, 3)
    explainer = make_explainer(kernel_name, ensemble, range(5), rows)
    values, half_interactions = explainer.compute_interactions(rows)
    assert explainer.base_value == pytest.approx(predict_reference(ensemble, rows)[0])
    assert not values.any() and half_interactions.shape == (0, 3)


def test_values_sum_to_prediction_with_zero_cover_branch():
    ensemble = make_single_path_tree(4)
    ensemble = ensemble._replace(cover=np.array([2.0, 1, 1, 1, 0, 0, 0, 0, 0]))
    rows = np.random.default_rng(0).normal(1, size=(30, 4))
    explainer = make_explainer("tree-path", ensemble, range(4), None)
    reconstructed_margins = explainer.compute_values(rows).sum(axis=1) + explainer.base_value
    np.testing.assert_allclose(reconstructed_margins, predict_reference(ensemble, rows), atol=2e-6)


@pytest.mark.parametrize("kernel_name", KERNELS)
def test_values_are_independent_of_row_blocks_and_threads(kernel_name):
    ensemble, rows = make_random_ensemble(5, n_trees=30, depth=6), make_random_rows(0, 2500)
    expected = make_explainer(kernel_name, ensemble, range(5), rows[:70]).compute_values(rows)
    explainer = make_explainer(kernel_name, ensemble, range(5), rows[:70])
    with ThreadPoolExecutor(3) as pool:
        partial_values = list(pool.map(explainer.compute_values, np.split(rows, [1, 18, 700])))
    np.testing.assert_array_equal(np.concatenate(partial_values), expected)


@pytest.mark.parametrize("kernel_name", KERNELS)
def test_small_uncached_tree_batches_match_enumeration(kernel_name, monkeypatch):
    monkeypatch.setattr(tree_batches, "TREE_BATCH_NODES", 40)
    monkeypatch.setattr(tree_batches, "LEAF_GROUP_ENTRIES", 100)
    monkeypatch.setattr(explainer_module, "MAX_CACHE_BYTES", 0)
    ensemble = make_random_ensemble(2, depth=6)
    assert_matches_enumeration(
        kernel_name, ensemble, np.arange(5), make_random_rows(0, 20), make_random_rows(1, 30)
    )


@pytest.mark.parametrize("kernel_name", KERNELS)
def test_partition_values_sum_to_ensemble_values(kernel_name, monkeypatch):
    monkeypatch.setattr(tree_batches, "TREE_BATCH_NODES", 40)
    monkeypatch.setattr(explainer_module, "PARTITION_SECONDS", 1e-5)
    rows = make_random_rows(0, 20)
    explainer = make_explainer(kernel_name, make_random_ensemble(2, n_trees=12, depth=6), range(5), rows)
    partitions = explainer.partition_by_trees()
    assert len(partitions) > 2
    np.testing.assert_allclose(
        sum(partition.compute_values(rows) for partition in partitions),
        explainer.compute_values(rows),
        atol=3e-6,
    )
    assert sum(partition.base_value for partition in partitions) == pytest.approx(explainer.base_value)


def test_tree_path_rejects_model_without_cover():
    ensemble = make_random_ensemble(0)
    with pytest.raises(ModelError, match="no training weights"):
        ExactTreeExplainer(ensemble._replace(cover=0 * ensemble.cover), np.arange(5), 5, None)
