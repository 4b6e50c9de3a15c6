import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import stats

import shapward
from tests.statistics.cohorts import make_normal_table, make_product_tensor


def make_random_tensor(row_count, feature_count, seed=0):
    """Return a symmetric integer-valued interaction tensor with many ties and zeros."""
    asymmetric_tensor = (
        np.random.default_rng(seed).integers(-2, 3, (row_count, feature_count, feature_count)).astype(float)
    )
    return asymmetric_tensor + asymmetric_tensor.transpose(0, 2, 1)


def test_measures_match_scipy_with_ties_and_missing_values():
    data, tensor = make_normal_table(150, "abcd").round(1), make_random_tensor(150, 4)
    data.loc[::7, "b"] = np.nan
    graph = shapward.interaction_graph(data, tensor)
    assert len(graph.edges) == 12
    nodes = graph.nodes.assign(source=graph.nodes["feature"], target=graph.nodes["feature"])
    for row in pd.concat([graph.edges, nodes]).itertuples():
        k, j = data.columns.get_indexer([row.source, row.target])
        signed_values = tensor[:, j, k] * (1 if j == k else np.sign(tensor[:, j, j]))
        x = data[row.source].dropna()
        assert row.mean_abs == pytest.approx(np.abs(tensor[:, j, k]).mean())
        assert row.spearman == pytest.approx(stats.spearmanr(x, signed_values[x.index]).statistic, abs=1e-6)
        assert row.pearson == pytest.approx(stats.pearsonr(x, signed_values[x.index]).statistic, abs=1e-6)


def test_sa_heart_matches_the_reference(shared_directory):
    reference_directory = shared_directory / "reference" / "interaction-graph"
    data, booster = (
        pd.read_csv(reference_directory / "data.csv"),
        xgboost.Booster(model_file=reference_directory / "model.json"),
    )
    tensor = booster.predict(xgboost.DMatrix(data), pred_interactions=True)[:, :-1, :-1]
    for graph in shapward.interaction_graph(data, tensor), shapward.interactions(booster, data).graph():
        for name, key_columns in (("nodes", ["feature"]), ("edges", ["source", "target"])):
            expected = pd.read_csv(reference_directory / f"{name}.csv", index_col=key_columns)
            errors = (
                (getattr(graph, name).set_index(key_columns)[expected.columns] - expected)
                .abs()
                .max(skipna=False)
            )
            assert (errors <= [1e-3, 0.06, 1e-3]).all()


def test_additive_model_has_no_drawn_edges():
    data = make_normal_table(300)
    matrix = xgboost.DMatrix(data, np.sin(data).sum(axis=1))
    booster = xgboost.train({"max_depth": 1, "nthread": 1}, matrix, 60)
    tensor = booster.predict(matrix, pred_interactions=True)[:, :-1, :-1]
    for graph in shapward.interaction_graph(data, tensor), shapward.interactions(booster, data).graph():
        assert graph.redraw(top_percent=100).arrows.empty
        assert set(graph.pairs["type"]) == {"none"}


@pytest.mark.parametrize(
    ("main_effect_signs", "strength", "expected_type", "expected_direction", "expected_dominant"),
    [
        ((1, 1), 1, "synergy", "positive", None),
        ((-1, -1), -1, "synergy", "negative", None),
        ((1, 1), -1, "mutual attenuation", None, None),
        ((1, -1), 1, "dominance", None, "a"),
    ],
)
def test_classifies_pair_types(
    main_effect_signs, strength, expected_type, expected_direction, expected_dominant
):
    data = make_normal_table(300)
    tensor = make_product_tensor(data, strength)
    tensor[:, [0, 1], [0, 1]] *= main_effect_signs
    pair = shapward.interaction_graph(data, tensor).pairs.iloc[0]
    actual_values = [
        None if pd.isna(pair[name]) else pair[name] for name in ("type", "direction", "dominant")
    ]
    assert actual_values == [expected_type, expected_direction, expected_dominant]
    assert pair["clear"]


def test_opposite_correlation_signs_are_coloured_black():
    data = pd.DataFrame({"a": np.arange(50.0), "b": np.arange(50.0) % 7})
    tensor = make_product_tensor(data)
    tensor[-1, 0, 0] = -1e4
    nodes = shapward.interaction_graph(data, tensor).nodes
    assert list(nodes["colour"]) == ["black", "red"]
    assert list(nodes["warning"]) == [True, False]


def test_thresholds_filter_drawn_edges():
    graph = shapward.interaction_graph(make_normal_table(80, "abcde"), make_random_tensor(80, 5))
    full_graph = graph.redraw(top_percent=100)
    assert [
        len(redrawn_graph.arrows) for redrawn_graph in (graph, full_graph, graph.redraw(top_percent=0))
    ] == [4, 20, 0]
    assert graph.arrows["mean_abs"].min() >= graph.edges["mean_abs"][4:].max()
    assert len(full_graph.redraw(arrow_threshold=graph.pairs["mean_abs"][0]).arrows) == 2
    assert len(full_graph.redraw(node_threshold=graph.nodes["mean_abs"].nlargest(3).min()).arrows) == 6
    assert graph.edges["dashed"].all()
    assert not graph.redraw(weak_correlation=0).edges["dashed"].any()
    with pytest.raises(shapward.OptionError, match="top_percent"):
        graph.redraw(top_percent=101)


def test_binary_text_feature_has_high_category_and_unordered_has_no_sign():
    data = make_normal_table(90)
    tensor = make_product_tensor(data)
    data["a"] = np.where(data["a"] > 0, "Present", "Absent")
    data["c"] = ["x", "y", "z"] * 30
    graph = shapward.interaction_graph(data, tensor)
    assert graph.edges["level"][0] == graph.nodes["level"][0] == "Present"
    assert list(graph.nodes["colour"]) == ["red", "red", "grey"]


def test_exports_preserve_special_characters_in_names(tmp_path):
    data = make_normal_table(60, ["β-creatinine (mg/dL)", '<b> & "c"', "=1+1"]).assign(**{"=1+1": 1.0})
    graph = shapward.interaction_graph(data, make_product_tensor(data))
    graph.save(tmp_path)
    network = nx.read_graphml(tmp_path / "graph.graphml")
    assert network.is_directed()
    assert list(network) == list(data)
    assert network.edges[tuple(data)[:2]]["spearman"] == graph.edges["spearman"][0]
    assert network.edges[tuple(data)[:2]]["dashed"] is False
    stored_graph = json.loads((tmp_path / "graph.json").read_text(), parse_constant=pytest.fail)
    assert stored_graph["nodes"][2]["spearman"] is None
    assert pd.read_csv(tmp_path / "nodes.csv")["feature"][2] == "'=1+1"
    loaded_result = shapward.load_result(tmp_path)
    pd.testing.assert_frame_equal(loaded_result.edges, graph.edges)
    np.testing.assert_allclose(loaded_result.pair_values["0"], make_product_tensor(data)[:, 0, 1])


def test_file_and_result_inputs_produce_equal_graphs(tmp_path):
    data = make_normal_table(100)
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(data, data["a"] * data["b"]), 5)
    result = shapward.interactions(booster, data)
    np.save(tmp_path / "tensor.npy", result.dense())
    for graph in (
        shapward.interaction_graph(data, tmp_path / "tensor.npy"),
        shapward.interaction_graph(None, result),
    ):
        pd.testing.assert_frame_equal(graph.edges, result.graph().edges, atol=1e-6)


@pytest.mark.parametrize(
    ("tensor", "expected_message"),
    [
        (make_random_tensor(50, 4), "base value"),
        (make_random_tensor(49, 3), "50 rows, but `values` has 49"),
        (np.ones((50, 3)), "needs interaction values"),
        (np.arange(450.0).reshape(50, 3, 3) ** 0.1 % 0.01, "symmetric"),
        (np.full((50, 3, 3), np.nan), "missing or infinite"),
    ],
)
def test_rejects_invalid_tensor(tensor, expected_message):
    with pytest.raises(shapward.ShapwardError, match=expected_message):
        shapward.interaction_graph(make_normal_table(50), tensor)
