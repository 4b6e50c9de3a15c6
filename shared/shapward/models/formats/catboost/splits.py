"""Reads the splits of a CatBoost JSON document, and evaluates them for given categories.

CatBoost numbers its splits: the borders of numeric features, then one-hot values, then the borders of CTRs.
A CTR is a statistic of the training rows that share a category, or a combination of categories and splits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import LimitError, ModelError
from shapward.models.formats.catboost.hashing import hash_combination
from shapward.models.formats.thresholds import convert_float32_le_threshold
from shapward.trees.combinations.split_trees import Combination, SplitTrees
from shapward.trees.ensemble import MAX_CATEGORY_TABLE_SIZE, Ensemble, require_valid_model

MAX_COMBINATION_INPUTS = 32


class CtrTable(NamedTuple):
    """The splits on the CTRs of one type and one combination of inputs."""

    split_indices: IntArray
    categorical_features: tuple[int, ...]
    input_splits: tuple[int, ...]
    keys: pd.Index  # The hashes of the input combinations that occurred in training.
    outcomes: BoolArray  # (splits, keys + 1): the last column is for any other combination.

    @property
    def is_combination(self) -> bool:
        return len(self.categorical_features) != 1 or bool(self.input_splits)

    def evaluate(self, category_hashes: Mapping[int, IntArray], inputs: Sequence[IntArray]) -> BoolArray:
        """Implement `Combination.evaluate`. `category_hashes` has each feature's hashes in code order."""
        hashes = [
            category_hashes[j][codes] for j, codes in zip(self.categorical_features, inputs, strict=False)
        ]
        keys = hash_combination([*hashes, *inputs[len(hashes) :]])
        return self.outcomes.take(self.keys.get_indexer(keys.ravel()).reshape(keys.shape), axis=1)


@dataclass(frozen=True, eq=False)
class CatBoostSplits:
    n_features: int
    categorical_features: tuple[int, ...]
    feature: IntArray  # (splits,): -1 for a split of a combination
    threshold: FloatArray
    missing_left: BoolArray
    one_hot_splits: Mapping[tuple[int, int], int]
    """The split index of each (feature, category hash)."""
    ctr_tables: tuple[CtrTable, ...]

    def get_ctr_tables(self, feature: int) -> list[CtrTable]:
        """Return the tables of `feature` alone. Their keys cover all its training categories."""
        return [
            table
            for table in self.ctr_tables
            if table.categorical_features == (feature,) and not table.input_splits
        ]

    def find_stored_hashes(self, feature: int, hashes: IntArray) -> BoolArray:
        """Return a mask of the category `hashes` that the model stores for `feature`."""
        is_stored = np.array([(feature, value) in self.one_hot_splits for value in hashes.tolist()], bool)
        for table in self.get_ctr_tables(feature):
            is_stored |= table.keys.get_indexer(hash_combination([hashes])) >= 0
        return is_stored

    def build_trees(
        self, ensembles: tuple[Ensemble, ...], category_hashes: Mapping[int, IntArray]
    ) -> SplitTrees:
        """Return `ensembles` with these splits, for the categories whose hashes are `category_hashes`."""
        category_counts = np.zeros(self.n_features, np.int64)
        category_counts[list(category_hashes)] = [len(hashes) for hashes in category_hashes.values()]
        is_categorical = np.isin(self.feature, self.categorical_features)
        category_set = np.where(is_categorical, np.cumsum(is_categorical) - 1, -1)
        set_count, code_count = int(is_categorical.sum()), int(category_counts.max(initial=1))
        if set_count * code_count > MAX_CATEGORY_TABLE_SIZE:
            raise LimitError(
                f"The model has {set_count:,} categorical splits and a column has {code_count:,} categories; "
                f"their product must not exceed {MAX_CATEGORY_TABLE_SIZE:,}. Pass fewer rows at a time."
            )
        category_sets = np.zeros((set_count, code_count), bool)
        for (j, value), split_index in self.one_hot_splits.items():
            category_sets[category_set[split_index], : category_counts[j]] = category_hashes[j] != value
        combinations = []
        for table in self.ctr_tables:
            evaluate = partial(table.evaluate, category_hashes)
            if table.is_combination:
                combinations.append(
                    Combination(table.split_indices, table.categorical_features, table.input_splits, evaluate)
                )
            else:
                codes = np.arange(category_counts[table.categorical_features[0]])
                category_sets[category_set[table.split_indices], : len(codes)] = ~evaluate([codes])
        return SplitTrees(
            ensembles, self.feature, self.threshold, self.missing_left, category_set, category_sets,
            category_counts, tuple(combinations),
        )  # fmt: skip


def read_splits(document: dict[str, Any], n_features: int) -> CatBoostSplits:
    features_info = document["features_info"]
    split_features: list[int] = []
    borders: list[float] = []
    missing_left: list[bool] = []
    split_by_border = {}
    for feature in features_info.get("float_features", ()):
        is_missing_right = feature["has_nans"] and feature["nan_value_treatment"] == "AsTrue"
        for border in feature.get("borders") or ():
            split_by_border[feature["feature_index"], border] = len(split_features)
            split_features.append(feature["flat_feature_index"])
            borders.append(border)
            missing_left.append(not is_missing_right)

    flat_indices, one_hot_splits = {}, {}
    for feature in features_info.get("categorical_features", ()):
        flat_indices[feature["feature_index"]] = feature["flat_feature_index"]
        for value in feature.get("values") or ():
            one_hot_splits[feature["flat_feature_index"], value] = len(split_features)
            split_features.append(feature["flat_feature_index"])

    ctrs_by_identifier: dict[str, list[tuple[int, dict[str, Any]]]] = {}
    for ctr in features_info.get("ctrs", ()):
        ctrs_by_identifier.setdefault(ctr["identifier"], []).append((len(split_features), ctr))
        split_features += [-1] * len(ctr["borders"])
    feature_array, tables = np.array(split_features, np.int32), []
    for identifier, ctrs in ctrs_by_identifier.items():
        categorical_features, input_splits = [], []
        for element in ctrs[0][1]["elements"]:
            if element["combination_element"] == "float_feature":
                input_splits.append(split_by_border[element["float_feature_index"], element["border"]])
            elif element["combination_element"] == "cat_feature_value":
                categorical_features.append(flat_indices[element["cat_feature_index"]])
            else:
                input_splits.append(
                    one_hot_splits[flat_indices[element["cat_feature_index"]], element["value"]]
                )
        require_valid_model(
            categorical_features and len(categorical_features) + len(input_splits) <= MAX_COMBINATION_INPUTS,
            f"a CTR must have a categorical feature, and at most {MAX_COMBINATION_INPUTS} elements",
        )
        table = CtrTable(
            np.array([start + i for start, ctr in ctrs for i in range(len(ctr["borders"]))], np.int64),
            tuple(categorical_features),
            tuple(input_splits),
            *_read_ctr_outcomes([ctr for _, ctr in ctrs], document["ctr_data"][identifier]),
        )
        if not table.is_combination:
            feature_array[table.split_indices] = categorical_features[0]
        tables.append(table)

    threshold = convert_float32_le_threshold(np.array(borders, np.float32).astype(np.float64))
    require_valid_model(np.isfinite(threshold).all(), "a border is not finite")
    padding = (0, len(feature_array) - len(borders))
    return CatBoostSplits(
        n_features=n_features,
        categorical_features=tuple(flat_indices.values()),
        feature=feature_array,
        threshold=np.pad(threshold, padding),
        missing_left=np.pad(np.array(missing_left, bool), padding),
        one_hot_splits=one_hot_splits,
        ctr_tables=tuple(tables),
    )


def _read_ctr_outcomes(ctrs: list[dict[str, Any]], ctr_data: dict[str, Any]) -> tuple[pd.Index, BoolArray]:
    """Return the keys of `ctr_data`, and whether each of `ctrs` exceeds each of its borders for each key."""
    entries, stride = ctr_data["hash_map"], ctr_data["hash_stride"]
    require_valid_model(
        1 < stride <= len(entries) and len(entries) % stride == 0, "hash_stride does not divide hash_map"
    )
    keys = pd.Index(np.fromiter(map(int, entries[::stride]), np.uint64))
    require_valid_model(keys.is_unique, "hash_map has a duplicate key")
    counts = np.array([[*entries[column::stride], 0] for column in range(1, stride)], np.float64)
    outcomes = []
    for ctr in ctrs:
        ctr_type, target_index = ctr["ctr_type"], ctr["target_border_idx"]
        if ctr_type == "Borders":
            numerator, denominator = counts[target_index + 1 :].sum(axis=0), counts.sum(axis=0)
        elif ctr_type == "Buckets":
            numerator, denominator = counts[target_index], counts.sum(axis=0)
        elif ctr_type in ("Counter", "FeatureFreq"):
            numerator, denominator = counts[0], np.array(ctr_data["counter_denominator"])
        elif ctr_type in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
            numerator, denominator = counts
        else:
            raise ModelError(f"CatBoost's CTR type {str(ctr_type)[:80]!r} is not supported.")
        prior_numerator, prior_denominator, shift, scale = np.array(
            [ctr[key] for key in ("prior_numerator", "prior_denomerator", "shift", "scale")], np.float32
        )
        ratio = (numerator.astype(np.float32) + prior_numerator) / (
            denominator.astype(np.float32) + prior_denominator
        )
        outcomes.append((ratio + shift) * scale > np.array(ctr["borders"], np.float32)[:, None])
    return keys, np.vstack(outcomes)
