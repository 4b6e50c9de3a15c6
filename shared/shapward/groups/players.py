"""Resolve the `groups` option to the players of a game."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray, IntArray
from shapward.errors import OptionError, format_names
from shapward.groups.brain_regions import brain_groups
from shapward.models.schema.column_matching import find_matching_columns
from shapward.options.base import Groups


class Players(NamedTuple):
    names: tuple[str, ...]
    player_of_feature: IntArray  # int32 (n_features,): the player index of each feature
    dendrogram: pd.DataFrame | None = None  # set only if the groups come from clustering

    def get_members(self, features: Sequence[str]) -> dict[str, list[str]]:
        features_by_player: dict[str, list[str]] = {name: [] for name in self.names}
        for feature, player in zip(features, self.player_of_feature, strict=True):
            features_by_player[self.names[player]].append(feature)
        return features_by_player


def build_players(groups: dict[str, list[str]], features: Sequence[str]) -> Players:
    """Return one player per entry of `groups`, in order, then one per ungrouped item of `features`."""
    group_by_feature: dict[str, str] = {}
    feature_set = set(features)
    for name, columns in groups.items():
        if not columns:
            raise OptionError(f"groups[{name!r}] is empty. List at least one column.")
        column_matches = [
            [column] if column in feature_set else _find_matching_features(column, features)
            for column in columns
        ]
        if unknown_columns := [
            column for column, matches in zip(columns, column_matches, strict=True) if len(matches) != 1
        ]:
            raise OptionError(
                f"groups[{name!r}] contains columns that are not model features: "
                f"{format_names(unknown_columns)}."
            )
        for (column,) in column_matches:
            if group_by_feature.setdefault(column, name) != name:
                raise OptionError(
                    f"Groups overlap: {column!r} is in both {group_by_feature[column]!r} and {name!r}. "
                    "A feature can belong to one group only."
                )
    ungrouped_features = [feature for feature in features if feature not in group_by_feature]
    if conflicting_names := [feature for feature in ungrouped_features if feature in groups]:
        raise OptionError(
            f"Group names in groups conflict with ungrouped features: {format_names(conflicting_names)}. "
            "Rename the groups."
        )
    index_by_player = {name: i for i, name in enumerate([*groups, *ungrouped_features])}
    return Players(
        tuple(index_by_player),
        np.array([index_by_player[group_by_feature.get(feature, feature)] for feature in features], np.int32),
    )


def _find_matching_features(column: str, features: Sequence[str]) -> list[str]:
    """Return the `features` that match `column`, which may use the model's variant of the table's name."""
    return [features[j] for j in find_matching_columns([column], features)[0]]


def resolve_players(
    groups: Groups,
    features: Sequence[str],
    background: FloatArray,
    categorical_features: Collection[str] = (),
) -> Players:
    """Return the players for the `groups` option. An integer clusters the encoded `background`."""
    if isinstance(groups, int):
        from shapward.groups.clusters import cluster_features

        clusters = cluster_features(
            features, background, np.array([feature in categorical_features for feature in features]), groups
        )
        return build_players(clusters.groups, features)._replace(dendrogram=clusters.dendrogram)
    if isinstance(groups, str):
        if not (region_groups := brain_groups(features, groups)):
            raise OptionError(
                f"groups={groups!r} requires brain region features, but no model feature name matches one."
            )
        return build_players(region_groups, features)
    return build_players(groups or {}, features)
