"""Trees that share one list of splits, in which a split may depend on a combination of features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.ensemble import Ensemble

SPLIT_THRESHOLD = 0.5
"""The threshold of every node of `SplitTrees.ensembles`, whose input columns are 0 (left) or 1 (right)."""
BLOCK_OUTCOMES = 1 << 24
"""Maximum number of split outcomes (splits times rows) that are evaluated at once."""


class Combination(NamedTuple):
    """Splits that are functions of the same categorical features and single-feature splits."""

    split_indices: IntArray
    categorical_features: tuple[int, ...]
    input_splits: tuple[int, ...]
    evaluate: Callable[[Sequence[IntArray]], BoolArray]
    """Maps the features' codes, then the outcomes of `input_splits`, to outcomes (splits, *shape).

    The input arrays broadcast to `shape`.
    """


@dataclass(frozen=True, eq=False)
class SplitTrees:
    """One ensemble per output, whose `feature` is a split index. All ensembles have the same nodes.

    The split arrays have the same meaning as in `Ensemble`. All numeric splits on one feature have the same
    `missing_left`, and a categorical feature is never missing.
    """

    ensembles: tuple[Ensemble, ...]
    feature: IntArray  # (splits,): -1 for a split of a combination
    threshold: FloatArray  # (splits,)
    missing_left: BoolArray  # (splits,)
    category_set: IntArray  # (splits,)
    category_sets: BoolArray  # (sets, codes)
    category_counts: IntArray  # (features,): 0 for a numeric feature
    combinations: tuple[Combination, ...]

    @property
    def block_rows(self) -> int:
        """The maximum number of rows for one call of `evaluate_splits`."""
        return max(BLOCK_OUTCOMES // max(len(self.feature), 1), 1)

    @cached_property
    def credited_features(self) -> list[list[int]]:
        """The features that tree-path values credit: for a combination, only its `categorical_features`."""
        features = [[feature] for feature in self.feature.tolist()]
        for combination in self.combinations:
            for split_index in combination.split_indices:
                features[split_index] = list(combination.categorical_features)
        return features

    @cached_property
    def _splits_by_feature(self) -> dict[int, IntArray]:
        return {j: np.flatnonzero(self.feature == j) for j in np.unique(self.feature).tolist() if j >= 0}

    def evaluate_splits(self, rows: FloatArray) -> BoolArray:
        """Return whether each of the encoded `rows` goes right at each split, with shape (splits, rows)."""
        outcomes = np.empty((len(self.feature), len(rows)), bool)
        codes = {j: rows[:, j].astype(np.intp) for j in np.flatnonzero(self.category_counts).tolist()}
        for j, split_indices in self._splits_by_feature.items():
            if j in codes:
                outcomes[split_indices] = ~self.category_sets[self.category_set[split_indices]][:, codes[j]]
            else:
                missing_value = -np.inf if self.missing_left[split_indices[0]] else np.inf
                column = np.where(np.isnan(rows[:, j]), missing_value, rows[:, j])
                outcomes[split_indices] = column >= self.threshold[split_indices, None]
        for combination in self.combinations:
            outcomes[combination.split_indices] = combination.evaluate(
                [codes[j] for j in combination.categorical_features]
                + [outcomes[split_index].view(np.uint8) for split_index in combination.input_splits]
            )
        return outcomes

    def substitute_splits(self) -> tuple[Ensemble, ...]:
        """Return the equivalent ensembles on features, with covers. Requires empty `combinations`."""
        node_splits = self.ensembles[0].feature  # -1 at a leaf, which selects the appended element.
        template = self.ensembles[0]._replace(
            feature=np.append(self.feature, -1).astype(np.int32)[node_splits],
            threshold=np.append(self.threshold, 0.0)[node_splits],
            missing_left=np.append(self.missing_left, False)[node_splits],
            category_set=np.append(self.category_set, -1).astype(np.int32)[node_splits],
            category_sets=self.category_sets,
        )
        return tuple(
            template._replace(base_margin=ensemble.base_margin, value=ensemble.value)
            for ensemble in self.ensembles
        )
