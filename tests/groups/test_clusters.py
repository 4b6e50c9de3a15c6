import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import fcluster
from scipy.stats import rankdata
from scipy.stats.contingency import association

from shapward import OptionError, TableError, cluster_groups
from shapward.groups.association import measure_association
from shapward.groups.players import resolve_players


@pytest.fixture
def table():
    """Return a table with three clusters of columns. The first letter of a name identifies its cluster."""
    rng = np.random.default_rng(0)
    factor_a, factor_b, factor_c = rng.normal(size=(3, 600))

    def add_noise(latent_factor):
        return latent_factor + 0.5 * rng.normal(size=600)

    return pd.DataFrame(
        {
            "a1": add_noise(factor_a),
            "a2": -np.exp(add_noise(factor_a)),
            "a3": np.array(["low", "zzz", "high"])[np.digitize(add_noise(factor_a), [-0.5, 0.5])],
            "b1": np.where(rng.random(600) < 0.3, np.nan, add_noise(factor_b)),
            "b2": pd.array(add_noise(factor_b) > 0, "boolean"),
            "c1": (factor_c := add_noise(factor_c)),
            "c2": factor_c,
            "c3": pd.Series(np.where(add_noise(factor_c) > 0, "yes", "no")).mask(rng.random(600) < 0.2),
        }
    )


def sort_groups(groups):
    return sorted(groups.values())


def test_recovers_clusters_with_missing_negated_and_categorical_columns(table):
    assert sort_groups(cluster_groups(table, 3).groups) == [
        ["a1", "a2", "a3"],
        ["b1", "b2"],
        ["c1", "c2", "c3"],
    ]


def test_is_invariant_to_order_and_scale(table):
    transformed_table = table.assign(a1=table.a1 * 1e9 + 5, c2=table.c2 * -1e-9).iloc[::-1, ::-1]
    expected, actual = cluster_groups(table, 4), cluster_groups(transformed_table, 4)
    assert expected.groups == actual.groups
    pd.testing.assert_frame_equal(expected.dendrogram, actual.dendrogram)


def test_constant_and_empty_columns_share_one_cluster(table):
    groups = cluster_groups(table.assign(z1=0, z2=np.nan, z3="same"), 4).groups
    assert sort_groups(groups) == [*sort_groups(cluster_groups(table, 3).groups), ["z1", "z2", "z3"]]


@pytest.mark.parametrize("cluster_count", range(1, 9))
def test_groups_match_scipy_flat_clusters(table, cluster_count):
    clusters = cluster_groups(table.assign(c2=table.c2.round()), cluster_count)
    leaves = clusters.dendrogram.dropna(subset="feature")
    flat_clusters = leaves.feature.groupby(fcluster(clusters.linkage, cluster_count, "maxclust")).agg(list)
    assert len(clusters.groups) == cluster_count
    assert sorted(flat_clusters) == sort_groups(clusters.groups)
    assert leaves.groupby("group").feature.agg(list).to_dict() == clusters.groups


def test_association_matches_scipy():
    rng = np.random.default_rng(1)
    latent_factor = rng.normal(size=5000)
    x, y, u, v = latent_factor + rng.normal(size=(4, 5000))
    u, v = np.digitize(u, [-1, 0, 1]), np.digitize(v, [-1, 1])
    association_matrix = measure_association(
        np.column_stack([x, -y, u, v, np.arange(5000)]), np.arange(5) >= 2
    )
    ranks = pd.Series(rankdata(x))
    assert association_matrix[0, 1] == pytest.approx(np.corrcoef(ranks, rankdata(y))[0, 1])
    assert association_matrix[0, 2] == pytest.approx(
        ranks.groupby(u).transform("mean").std() / ranks.std(), abs=0.002
    )
    assert association_matrix[2, 3] == pytest.approx(association(pd.crosstab(u, v)), abs=0.002)
    assert association_matrix[4, :4] == pytest.approx(0, abs=1e-6)


def test_players_include_dendrogram(table):
    numeric_table = table[["c2", "a1", "c1", "a2"]]
    players = resolve_players(2, list(numeric_table), numeric_table.to_numpy())
    assert sort_groups(players.get_members(list(numeric_table))) == [["a1", "a2"], ["c2", "c1"]]
    assert len(players.dendrogram) == 7


def test_clusters_single_column(table):
    assert cluster_groups(table[["a3"]], 1).groups == {"a3": ["a3"]}


def test_rejects_invalid_arguments(table):
    with pytest.raises(OptionError, match="8 features"):
        cluster_groups(table, 9)
    with pytest.raises(TableError, match="duplicate column names: 'a1'"):
        cluster_groups(table[["a1", "a1"]], 1)
    with pytest.raises(OptionError, match="brain region"):
        resolve_players("brain-16", ["a1"], np.zeros((3, 1)))
