import numpy as np
import pytest

from shapward import LimitError, ModelError
from shapward.models.formats.thresholds import (
    convert_float32_le_threshold,
    convert_float32_lt_threshold,
    convert_le_threshold,
)
from shapward.trees.ensemble import MAX_DEPTH, RawNodes, build_ensembles
from shapward.trees.predict import Predictor
from tests.support.random_ensembles import make_random_ensemble, make_random_rows, predict_reference


@pytest.mark.parametrize("seed", range(24))
def test_predictor_matches_reference_traversal(seed):
    category_counts = {1: 4, 3: 7} if seed % 2 else None
    ensemble = make_random_ensemble(seed, depth=seed // 2, category_counts=category_counts)
    ensemble.threshold[::11], ensemble.threshold[::13] = np.inf, -np.inf
    rows = make_random_rows(seed, 70, category_counts=category_counts)
    np.testing.assert_array_equal(Predictor(ensemble)(rows), predict_reference(ensemble, rows))


def test_rejects_rows_with_too_few_columns():
    with pytest.raises(ValueError, match="rows must be 2-D with at least 5 columns"):
        Predictor(make_random_ensemble(0))(np.zeros((3, 2)))


@pytest.mark.parametrize("seed", range(8))
def test_shuffled_nodes_are_sorted_into_preorder(seed):
    ensemble = make_random_ensemble(seed, depth=6, category_counts={2: 5})
    node_counts = np.diff(ensemble.tree_offsets)
    root_indices = np.repeat(ensemble.tree_offsets[:-1], node_counts)
    index = np.arange(len(root_indices))
    permutation = np.lexsort(
        (np.random.default_rng(seed).random(len(root_indices)) * (index != root_indices), root_indices)
    )
    local_indices = np.argsort(permutation) - root_indices
    left_children, right_children = (
        np.where(ensemble.feature < 0, -1, child)[permutation]
        for child in (np.roll(local_indices, -1), local_indices[ensemble.right])
    )
    field_names = ("feature", "threshold", "missing_left", "value", "cover", "category_set")
    nodes = RawNodes(
        node_counts,
        left_children,
        right_children,
        *(getattr(ensemble, name)[permutation] for name in field_names),
        ensemble.category_sets,
    )
    for actual, expected in zip(
        build_ensembles(nodes, np.array([ensemble.base_margin]), 5)[0], ensemble, strict=True
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)


def build_single_tree(left_children, right_children, **field_overrides):
    zeros = np.zeros(len(left_children))
    nodes = RawNodes(
        np.array([len(left_children)]),
        np.array(left_children),
        np.array(right_children),
        zeros.astype(int),
        *[zeros] * 4,
    )
    return build_ensembles(
        nodes._replace(
            **{field_name: np.array(field_values) for field_name, field_values in field_overrides.items()}
        ),
        np.zeros(1),
        2,
    )[0]


@pytest.mark.parametrize(
    ("left_children", "right_children", "field_overrides"),
    [
        ([1, 0, -1], [2, 2, -1], {}),
        ([1, 1, -1, -1], [2, 3, -1, -1], {}),
        ([1, -1, -1], [1, -1, -1], {}),
        ([1, -1, -1], [3, -1, -1], {}),
        ([1, -1, -1], [-1, -1, -1], {}),
        ([1, -1, -1], [2, -1, -1], {"feature": [2, 0, 0]}),
        ([1, -1, -1], [2, -1, -1], {"feature": [-1, 0, 0]}),
        ([1, -1, -1], [2, -1, -1], {"threshold": [np.nan, 0, 0]}),
        ([1, -1, -1], [2, -1, -1], {"value": [0, np.inf, 0]}),
        ([1, -1, -1], [2, -1, -1], {"cover": [0, np.nan, 0]}),
        ([1, -1, -1], [2, -1, -1], {"category_set": [0, -1, -1]}),
        ([1, -1, -1], [2, -1, -1], {"tree_sizes": [2**62]}),
        ([1, -1, -1], [2, -1, -1], {"cover": [1.0]}),
    ],
)
def test_rejects_malformed_tree(left_children, right_children, field_overrides):
    with pytest.raises(ModelError, match="malformed"):
        build_single_tree(left_children, right_children, **field_overrides)


def test_rejects_tree_above_max_depth():
    def build_degenerate_tree(depth):
        index = np.arange(2 * depth + 1)
        split_mask = (index % 2 == 0) & (index < 2 * depth)
        return build_single_tree(np.where(split_mask, index + 1, -1), index + 2, value=index)

    assert Predictor(build_degenerate_tree(MAX_DEPTH))(np.ones((1, 2))) == 2 * MAX_DEPTH
    with pytest.raises(LimitError, match="deeper"):
        build_degenerate_tree(MAX_DEPTH + 1)


def test_converted_threshold_is_smallest_value_routed_right():
    rng = np.random.default_rng(0)
    max_float32 = float(np.finfo(np.float32).max)
    float64_thresholds = np.concatenate(
        [rng.normal(size=500) * 10.0 ** rng.integers(-46, 37, 500), [0, 1, -2, max_float32, -max_float32]]
    )
    float32_thresholds = float64_thresholds.astype(np.float32)
    for thresholds, convert_threshold, is_routed_left in [
        (float64_thresholds, convert_le_threshold, lambda value, threshold: value <= threshold),
        (
            float32_thresholds,
            convert_float32_lt_threshold,
            lambda value, threshold: value.astype(np.float32) < threshold,
        ),
        (
            float64_thresholds,
            convert_float32_le_threshold,
            lambda value, threshold: value.astype(np.float32) <= threshold,
        ),
        (
            float32_thresholds.astype(float),
            convert_float32_le_threshold,
            lambda value, threshold: value.astype(np.float32) <= threshold,
        ),
    ]:
        converted_thresholds = convert_threshold(thresholds)
        with np.errstate(over="ignore"):
            assert not is_routed_left(converted_thresholds, thresholds).any()
            assert is_routed_left(np.nextafter(converted_thresholds, -np.inf), thresholds).all()
