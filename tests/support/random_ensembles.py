"""Seeded random ensembles, rows with boundary values, and a reference predictor for kernel tests."""

import numpy as np

from shapward.models.base import TreeModel
from shapward.trees.ensemble import Ensemble

THRESHOLD_GRID = np.arange(-4, 5) / 2
"""The values from which all thresholds and half of the feature values are sampled."""


def make_random_ensemble(
    seed, *, n_features=5, n_trees=6, depth=4, category_counts=None, leaf_probability=0.2
):
    """Return trees of at most `depth`. Features repeat along paths, so some leaves are unreachable.

    `category_counts` maps a categorical feature's index to its number of categories. A node becomes a leaf
    with `leaf_probability`, so some trees are a single leaf. Covers are positive and sum to the parent's.
    """
    rng = np.random.default_rng(seed)
    category_counts = category_counts or {}
    # Omit one code, so that the last category is outside the table.
    table_width = max(max(category_counts.values(), default=0) - 1, 1)
    nodes, category_sets, tree_offsets = [], [], [0]

    def build_subtree(remaining_depth):
        node = {"feature": -1, "right": -1, "threshold": 0.0, "missing_left": False, "category_set": -1}
        nodes.append(node)
        if remaining_depth == 0 or rng.random() < leaf_probability:
            node.update(value=rng.normal(), cover=float(rng.integers(1, 20)))
            return node["cover"]
        node.update(feature=int(rng.integers(n_features)), missing_left=rng.random() < 0.5, value=0.0)
        if node["feature"] in category_counts:
            node["category_set"] = len(category_sets)
            category_sets.append(rng.random(table_width) < 0.5)
        else:
            node["threshold"] = rng.choice(THRESHOLD_GRID)
        left_cover = build_subtree(remaining_depth - 1)
        node["right"] = len(nodes)
        node["cover"] = left_cover + build_subtree(remaining_depth - 1)
        return node["cover"]

    for _ in range(n_trees):
        build_subtree(depth)
        tree_offsets.append(len(nodes))
    dtypes = {"feature": np.int32, "right": np.int32, "category_set": np.int32, "missing_left": bool}
    dtypes |= dict.fromkeys(["threshold", "value", "cover"], np.float64)
    return Ensemble(
        base_margin=float(rng.normal()),
        tree_offsets=np.array(tree_offsets, np.int32),
        category_sets=np.array(category_sets, bool).reshape(len(category_sets), table_width),
        **{name: np.array([node[name] for node in nodes], dtype) for name, dtype in dtypes.items()},
    )


def make_random_rows(seed, n_rows, *, n_features=5, category_counts=None, missing_fraction=0.15):
    """Return encoded rows: half of the values are on the threshold grid, and `missing_fraction` are NaN."""
    rng = np.random.default_rng([seed, 1])
    shape = (n_rows, n_features)
    rows = np.where(rng.random(shape) < 0.5, rng.choice(THRESHOLD_GRID, shape), rng.normal(size=shape))
    for feature, category_count in (category_counts or {}).items():
        rows[:, feature] = rng.integers(category_count, size=n_rows)
    rows[rng.random(shape) < missing_fraction] = np.nan
    return rows


def make_tree_model(*ensembles, n_features=5, category_counts=None, task="regression", link="identity"):
    """Return a model with one output per ensemble, on features x0, x1 ... with integer categories."""
    return TreeModel(
        features=tuple(f"x{j}" for j in range(n_features)),
        objective="test",
        task=task,
        link=link,
        n_outputs=len(ensembles),
        categories={
            f"x{j}": tuple(range(category_count)) for j, category_count in (category_counts or {}).items()
        },
        ensembles=ensembles,
    )


def is_routed_left(ensemble, node, value):
    if np.isnan(value):
        return bool(ensemble.missing_left[node])
    if ensemble.category_set[node] >= 0:
        category_set = ensemble.category_sets[ensemble.category_set[node]]
        return bool(0 <= value < len(category_set) and category_set[int(value)])
    return bool(value < ensemble.threshold[node])


def predict_reference(ensemble, rows):
    """Return the margins of `rows`, with shape (rows,), by scalar traversal of `ensemble`."""
    margins = np.full(len(rows), ensemble.base_margin)
    for i, row in enumerate(rows):
        for node in ensemble.tree_offsets[:-1]:
            while (feature := ensemble.feature[node]) >= 0:
                node = node + 1 if is_routed_left(ensemble, node, row[feature]) else ensemble.right[node]
            margins[i] += ensemble.value[node]
    return margins
