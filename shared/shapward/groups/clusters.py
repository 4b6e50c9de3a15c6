"""Feature groups from hierarchical clustering of the association matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from shapward.array_types import BoolArray, FloatArray
from shapward.errors import LimitError, OptionError, TableError, format_names
from shapward.groups.association import measure_association
from shapward.tables.in_memory import InMemoryTable, convert_to_dataframe

MAX_FEATURES = 5_000


class Clusters(NamedTuple):
    groups: dict[str, list[str]]
    """Columns by group name, largest group first. A group is named after its medoid or its only feature."""

    dendrogram: pd.DataFrame
    """One row per `node`: the features, then the merges of `left` and `right` by ascending `distance`."""

    @property
    def linkage(self) -> FloatArray:
        """The linkage matrix for `scipy.cluster.hierarchy`. Leaf labels are `dendrogram.feature.dropna()`."""
        return self.dendrogram[["left", "right", "distance", "size"]].dropna().to_numpy(np.float64)


def cluster_groups(table: InMemoryTable, n: int) -> Clusters:
    """Cluster all columns of `table` into `n` groups by pairwise association.

    The distance is one minus the strength of association (|Spearman's ρ| for numeric columns), and clusters
    are merged by Ward linkage. Text and categorical columns are treated as unordered categories. The result
    is invariant to units and to the order of rows, columns and categories.

    Parameters
    ----------
    table : DataFrame of shape (n_rows, n_features)
        The features to cluster.
    n : int
        The number of groups.

    Returns
    -------
    Clusters
        `groups` maps each group name to its columns. `dendrogram` has a row for each node.

    Examples
    --------
    >>> table = pd.DataFrame({"a": [1, 2, 3, 4], "b": [2, 4, 6, 8], "c": [2, 4, 1, 3]})
    >>> [sorted(columns) for columns in cluster_groups(table, 2).groups.values()]
    [['a', 'b'], ['c']]
    """
    table = convert_to_dataframe(table, "table")
    if table.empty:
        raise TableError("table must be a DataFrame with at least one row and one column.")
    column_names = table.columns.map(str)
    if column_names.has_duplicates:
        raise TableError(
            "table has duplicate column names: "
            f"{format_names(column_names[column_names.duplicated()].unique())}. Rename them."
        )
    categorical_mask = np.array([not pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes])
    rows = np.empty(table.shape)
    for j, (_, column) in enumerate(table.items()):
        encoded_column = (
            pd.Series(column.factorize()[0]).replace(-1, np.nan) if categorical_mask[j] else column
        )
        rows[:, j] = encoded_column.to_numpy(np.float64, na_value=np.nan)
    return cluster_features(list(column_names), rows, categorical_mask, n)


def cluster_features(
    features: Sequence[str], rows: FloatArray, categorical_mask: BoolArray, cluster_count: int
) -> Clusters:
    """Cluster `features` as `cluster_groups` does, given encoded `rows` of shape (n_rows, n_features)."""
    feature_count = len(features)
    if not isinstance(cluster_count, int | np.integer) or not 1 <= cluster_count <= feature_count:
        raise OptionError(
            f"The cluster count must be an integer from 1 to {feature_count} (there are {feature_count} "
            f"features), got {cluster_count!r}."
        )
    if feature_count > MAX_FEATURES:
        raise LimitError(
            f"Clustering supports at most {MAX_FEATURES:,} features, got {feature_count:,}. "
            "Pass groups as {name: [columns]} instead."
        )
    # Sorting by name and rounding make tie-breaking deterministic, for example between duplicate columns.
    sort_order = sorted(range(feature_count), key=features.__getitem__)
    sorted_names, rows = [features[j] for j in sort_order], rows[:, sort_order]
    distance_matrix = (1 - measure_association(rows, categorical_mask[sort_order])).round(9)
    # Constant columns have association 0 with all features, so each would otherwise form its own cluster.
    constant_mask = ~(np.fmin.reduce(rows) < np.fmax.reduce(rows))
    distance_matrix[np.ix_(constant_mask, constant_mask)] = 0
    linkage_matrix = (
        linkage(np.sqrt(squareform(distance_matrix, checks=False)), "ward")
        if feature_count > 1
        else np.empty((0, 4))
    )

    members_by_node = {j: [j] for j in range(feature_count)}
    for node, (left_child, right_child) in enumerate(
        linkage_matrix[: feature_count - cluster_count, :2].astype(int), start=feature_count
    ):
        members_by_node[node] = sorted(members_by_node.pop(left_child) + members_by_node.pop(right_child))
    groups = {}
    for cluster_number, cluster in enumerate(
        sorted(members_by_node.values(), key=lambda indices: (-len(indices), indices)), start=1
    ):
        medoid_name = sorted_names[cluster[distance_matrix[np.ix_(cluster, cluster)].sum(axis=0).argmin()]]
        groups[f"Cluster {cluster_number} ({medoid_name})" if len(cluster) > 1 else medoid_name] = [
            sorted_names[j] for j in cluster
        ]
    return Clusters(groups, _build_dendrogram(sorted_names, groups, linkage_matrix))


def _build_dendrogram(
    feature_names: list[str], groups: dict[str, list[str]], linkage_matrix: FloatArray
) -> pd.DataFrame:
    group_by_feature = {feature: name for name, features in groups.items() for feature in features}
    leaves = pd.DataFrame(
        {
            "feature": feature_names,
            "group": map(group_by_feature.get, feature_names),
            "distance": 0.0,
            "size": 1,
        }
    )
    nodes = pd.concat([leaves, pd.DataFrame(linkage_matrix, columns=["left", "right", "distance", "size"])])
    nodes.insert(0, "node", range(len(nodes)))
    return nodes.astype({"left": "Int64", "right": "Int64", "size": "int64"}).reset_index(drop=True)
