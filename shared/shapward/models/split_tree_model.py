"""The model of trees whose splits may depend on combinations of features."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.errors import LimitError
from shapward.models.base import Model, TreeModel
from shapward.trees.combinations.split_trees import SplitTrees
from shapward.trees.ensemble import Ensemble

if TYPE_CHECKING:
    from shapward.trees.combinations.tree_path import SplitTreePathExplainer
    from shapward.trees.predict import Predictor
    from shapward.trees.shapley.explainer import ExactTreeExplainer

_EXPANSION_LIMIT_MESSAGE = (
    "The model's feature combinations exceed the size limit for an exact expansion into ordinary splits."
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SplitTreeModel(Model):
    """Exact values use the trees. Sampling methods call `predict_margin`, as an expansion is much larger."""

    split_trees: SplitTrees

    def predict_margin(self, rows: FloatArray) -> FloatArray:
        margins, block_rows = np.empty((len(rows), self.n_outputs)), self.split_trees.block_rows // 4 + 1
        for start in range(0, len(rows), block_rows):
            outcomes = self.split_trees.evaluate_splits(rows[start : start + block_rows])
            outcome_rows = np.ascontiguousarray(outcomes.T).astype(np.float64)
            for i, predictor in enumerate(self._split_predictors):
                margins[start : start + block_rows, i] = predictor(outcome_rows)
        return margins

    @cached_property
    def _split_predictors(self) -> list["Predictor"]:
        from shapward.trees.predict import create_predictors  # Deferred because numba is slow to import.

        return create_predictors(self.split_trees.ensembles)

    @cached_property
    def expanded_ensembles(self) -> tuple[Ensemble, ...] | None:
        """The equivalent ensembles of single-feature splits, or None if they exceed a limit."""
        from shapward.trees.combinations.expansion import expand_combinations

        return expand_combinations(self.split_trees)


class ExpansionLimitError(LimitError):
    """Exact marginal values require `expanded_ensembles`, which exceed a limit."""


def describe_method(model: Model, method: str, output: str) -> list[str]:
    """Return notes on how `method` treats the feature combinations of `model`, if it has any."""
    if not isinstance(model, SplitTreeModel) or not model.split_trees.combinations:
        return []
    if method == "tree-path":
        return [
            "The model splits on combinations of features. As in CatBoost, a combination's tree-path value "
            "is divided equally among its categorical features, and its numeric and one-hot features get "
            "none. method='marginal' credits every feature exactly."
        ]
    is_margin = output == "margin" or model.link == "identity"
    if method == "marginal" and is_margin and model.expanded_ensembles is None:
        return [f"{_EXPANSION_LIMIT_MESSAGE} The model was called, and the values are estimates."]
    return []


def create_tree_explainers(
    model: TreeModel | SplitTreeModel,
    output_indices: Sequence[int],
    player_of_feature: IntArray,
    n_players: int,
    background: FloatArray | None,
) -> "Sequence[ExactTreeExplainer | SplitTreePathExplainer]":
    """Return an explainer per output: marginal for `background`, or tree-path if it is None."""
    from shapward.trees.shapley.explainer import ExactTreeExplainer

    n_outputs = len(output_indices)
    if isinstance(model, SplitTreeModel) and background is None and len(model.split_trees.feature):
        from shapward.trees.combinations.tree_path import SplitTreePathExplainer

        return [
            SplitTreePathExplainer(model.split_trees, i, player_of_feature, n_players, n_outputs)
            for i in output_indices
        ]
    ensembles = model.ensembles if isinstance(model, TreeModel) else model.expanded_ensembles
    if ensembles is None:
        raise ExpansionLimitError(
            f"{_EXPANSION_LIMIT_MESSAGE} Use method='tree-path', or train with max_ctr_complexity=1."
        )
    return [
        ExactTreeExplainer(ensembles[i], player_of_feature, n_players, background, n_outputs)
        for i in output_indices
    ]
