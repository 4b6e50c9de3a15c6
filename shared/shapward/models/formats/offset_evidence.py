"""Detects from a booster's first trees that it was trained with `base_margin` or `init_score`."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

_MEAN_INTERCEPT_OBJECTIVES = (
    "binary:logistic",
    "count:poisson",
    "reg:gamma",
    "reg:logistic",
    "reg:squarederror",
    "reg:tweedie",
)
_HESSIAN_EXPONENTS = {"count:poisson": 1, "reg:gamma": -1, "reg:squarederror": 0}
"""Adding v to a row's margin multiplies its hessian by exp(exponent * v)."""
_COMPARED_TREE_COUNT = 6
_LIGHTGBM_OBJECTIVES = ("binary", "cross_entropy", "gamma", "multiclass", "poisson", "regression", "tweedie")


def has_xgboost_offset_evidence(document: Mapping[str, Any], trees: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the root of `trees[0]` has a gradient sum, which XGBoost 3's intercept makes zero.

    Row subsampling also gives it a gradient, but one that is small relative to the gain of the first split.
    """
    learner = document["learner"]
    parameters, objective = learner["learner_model_param"], learner["objective"]
    if (
        document["version"][0] < 3
        or objective["name"] not in _MEAN_INTERCEPT_OBJECTIVES
        or parameters.get("boost_from_average") != "1"
        or int(parameters.get("num_target", 1)) > 1
        or float(objective.get("reg_loss_param", {}).get("scale_pos_weight", 1)) != 1
        or float(parameters["base_score"].strip("[]")) == 0.5  # Not fitted, as with a custom objective.
        or not trees
        or not {"base_weights", "sum_hessian", "loss_changes"} <= trees[0].keys()
    ):
        return False
    root_gain = float(trees[0]["base_weights"][0]) ** 2 * float(trees[0]["sum_hessian"][0])
    split_gain = float(trees[0]["loss_changes"][0])
    uses_all_rows = _uses_all_rows(trees[:_COMPARED_TREE_COUNT], _HESSIAN_EXPONENTS.get(objective["name"]))
    return split_gain > 0 and root_gain > (1e-4 if uses_all_rows else 2) * split_gain


def _uses_all_rows(trees: Sequence[Mapping[str, Any]], hessian_exponent: int | None) -> bool:
    """Return whether each root's hessian follows from the previous tree's leaves, unlike in a subsample."""
    if hessian_exponent is None or len(trees) < _COMPARED_TREE_COUNT:
        return False
    for tree, next_tree in pairwise(trees):
        leaf_mask = np.asarray(tree["left_children"]) == -1
        hessians, values = (
            np.asarray(tree[key], float)[leaf_mask] for key in ("sum_hessian", "split_conditions")
        )
        if not np.isclose(hessians @ np.exp(hessian_exponent * values), next_tree["sum_hessian"][0], 1e-5):
            return False
    return True


def has_lightgbm_offset_evidence(objective: str, trees: Sequence[Mapping[str, str]], footer: str) -> bool:
    """Return whether the first tree lacks the intercept, which LightGBM adds unless there is an `init_score`.

    Adding it sets the tree's `shrinkage` to 1. An intercept of exactly zero is not added either.
    """
    if (
        objective not in _LIGHTGBM_OBJECTIVES
        or "[boost_from_average: 1]" not in footer
        or not re.search(r"\[boosting: (gbdt|goss)\]", footer)
        or not trees
        or float(trees[0].get("shrinkage", 1)) == 1
        or not all(trees[0].get(f"internal_{key}") for key in ("value", "weight", "count"))
    ):
        return False
    value, weight, count = (
        float(trees[0][f"internal_{key}"].split()[0]) for key in ("value", "weight", "count")
    )
    # At a margin of zero, each row's logistic hessian has its maximum, 1/4.
    is_balanced = objective in ("binary", "cross_entropy") and weight > 0.2495 * count
    return abs(value) > 1e-6 and not is_balanced
