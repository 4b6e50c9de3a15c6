import numpy as np
import pandas as pd
import pytest
import xgboost

import shapward
from shapward.execution import runner
from shapward.methods.interactions import api as interactions_api
from shapward.models.base import LinearModel
from shapward.registry import METHODS
from shapward.results import interaction_store
from shapward.trees.shapley import explainer
from tests.support.random_ensembles import make_random_ensemble, make_random_rows, make_tree_model
from tests.trees.oracles import compute_coalition_values, compute_interaction_values, compute_shapley_values

FEATURE_NAMES = [f"x{j}" for j in range(5)]
ENSEMBLE = make_random_ensemble(0, n_trees=8)
MODEL = make_tree_model(ENSEMBLE)
DATA = pd.DataFrame(make_random_rows(0, 100), columns=FEATURE_NAMES)
BACKGROUND = pd.DataFrame(make_random_rows(1, 30), columns=FEATURE_NAMES)


@pytest.fixture
def small_memory_limits(monkeypatch):
    """Lower the memory limits to force four row blocks and four chunks of pairs, all spilled to disk."""
    monkeypatch.setattr(explainer, "BLOCK_BYTES", 1)
    monkeypatch.setattr(interaction_store, "MAX_CHUNK_BYTES", 3 * 4 * len(DATA))
    monkeypatch.setattr(runner, "MAX_IN_MEMORY_BYTES", 0)


@pytest.mark.parametrize("background", [None, BACKGROUND])
@pytest.mark.parametrize(
    ("groups", "players"), [(None, [0, 1, 2, 3, 4]), ({"g": ["x1", "x3"]}, [1, 0, 2, 0, 3])]
)
def test_interaction_tensor_matches_enumeration(background, groups, players, small_memory_limits):
    result = shapward.interactions(MODEL, DATA, background=background, groups=groups)
    background_rows = None if background is None else background.to_numpy()
    coalition_values = compute_coalition_values(
        ENSEMBLE, players, max(players) + 1, DATA.to_numpy(), background_rows
    )
    expected = compute_interaction_values(coalition_values)
    np.testing.assert_allclose(result.dense(), expected, atol=2e-6)
    np.testing.assert_allclose(result.values, compute_shapley_values(coalition_values), atol=2e-6)
    np.testing.assert_allclose(result.strength, np.abs(expected).mean(axis=0), atol=2e-6)
    assert result.base_value == pytest.approx(coalition_values[0, 0])
    assert result.options.method == ("tree-path" if background is None else "marginal")


@pytest.mark.parametrize("objective", ["reg:squarederror", "multi:softprob"])
def test_tree_path_matches_xgboost(objective):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 7)).round(1)).add_prefix("f")
    y = (table.f0 * table.f1 > 0).astype(int) + (table.f2 + rng.normal(size=600) > 0)
    table = table.mask(rng.random(table.shape) < 0.1)
    table["site"] = pd.Categorical(np.array(list("abcdef"))[(y + rng.integers(4, size=600))])
    matrix = xgboost.DMatrix(table, y, enable_categorical=True)
    class_parameters = {"num_class": 3} if objective == "multi:softprob" else {}
    booster = xgboost.train(
        {"objective": objective, "max_depth": 7, "nthread": 1, **class_parameters}, matrix, 15
    )
    expected = booster.predict(matrix.slice(range(60)), pred_interactions=True, strict_shape=True)[:, -1]
    result = shapward.interactions(booster, table[:60], output_index=2 if class_parameters else None)
    np.testing.assert_allclose(result.dense(), expected[:, :-1, :-1], atol=3e-6)
    assert result.base_value == pytest.approx(expected[0, -1, -1], abs=3e-6)


def test_graph_matches_reference_files(shared_directory):
    reference_directory = shared_directory / "reference" / "interaction-graph"
    graph = shapward.interactions(
        reference_directory / "model.json", reference_directory / "data.csv"
    ).graph()
    for name, keys in {"nodes": ["feature"], "edges": ["source", "target"]}.items():
        expected = pd.read_csv(reference_directory / f"{name}.csv").set_index(keys)
        actual = getattr(graph, name).set_index(keys).loc[expected.index]
        for column, tolerance in {"mean_abs": 1e-3, "pearson": 1e-3, "spearman": 0.06}.items():
            np.testing.assert_allclose(actual[column], expected[column], atol=tolerance)


def test_selects_pairs_and_rows(small_memory_limits):
    result = shapward.interactions(make_tree_model(ENSEMBLE, n_features=6), DATA.assign(x5=1.0))
    dense_interactions = result.dense()
    for j, k in [(0, 1), (4, 2), (3, 3), (5, 0)]:
        np.testing.assert_array_equal(result.pair(f"x{j}", f"x{k}"), dense_interactions[:, j, k])
    np.testing.assert_array_equal(result.dense([70, 3]), dense_interactions[[70, 3]])
    assert len(result.ranking) == 10 and result.ranking["mean_abs"].is_monotonic_decreasing
    with pytest.raises(shapward.OptionError, match="no player 'age'"):
        result.pair("age", "x0")


def test_result_is_independent_of_blocks_and_threads(request):
    single_block_result = shapward.interactions(MODEL, DATA, threads=1)
    request.getfixturevalue("small_memory_limits")
    multi_block_result = shapward.interactions(MODEL, DATA, threads=3)
    assert (
        len(single_block_result.pair_values.blocks) == 1 and len(multi_block_result.pair_values.blocks) == 4
    )
    np.testing.assert_array_equal(multi_block_result.dense(), single_block_result.dense())
    pd.testing.assert_frame_equal(multi_block_result.graph().edges, single_block_result.graph().edges)


@pytest.mark.parametrize("groups", [None, 3])
def test_result_round_trips_and_overwrites_source_directory(groups, tmp_path, small_memory_limits):
    data = DATA.assign(patient=[f"p{i}" for i in range(len(DATA))])
    result = shapward.interactions(MODEL, data, id_column="patient", groups=groups, top_percent=70)
    result.save(tmp_path)
    shapward.load_result(tmp_path).save(tmp_path)
    loaded_result = shapward.load_result(tmp_path)
    np.testing.assert_array_equal(loaded_result.dense(), result.dense())
    for name in ("values", "main_effects", "strength", "features"):
        pd.testing.assert_frame_equal(getattr(loaded_result, name), getattr(result, name))
    pd.testing.assert_frame_equal(loaded_result.graph().edges, result.graph().edges)
    assert loaded_result.summary() == result.summary() and (loaded_result.dendrogram is None) == (
        groups is None
    )
    assert list(pd.read_csv(tmp_path / "values.csv")["patient"]) == list(data["patient"])


def test_graph_thresholds_default_to_options():
    result = shapward.interactions(MODEL, DATA, top_percent=50)
    assert [len(result.graph(**overrides).arrows) for overrides in ({"top_percent": 100}, {})] == [20, 10]


def test_group_named_after_column_has_no_correlation():
    nodes = shapward.interactions(MODEL, DATA, groups={"x0": ["x0", "x1"]}).graph().nodes
    assert list(nodes["spearman"].isna()) == [True, False, False, False]


def test_stumps_have_only_main_effects(tmp_path):
    shapward.interactions(make_tree_model(make_random_ensemble(0, depth=1)), DATA).save(tmp_path)
    result = shapward.load_result(tmp_path)
    assert result.ranking.empty and result.graph().arrows.empty
    pd.testing.assert_frame_equal(result.main_effects, result.values)


def test_registry_entry_prepares_equivalent_computation():
    entry = METHODS["interactions"]
    computation = entry.prepare_computation(entry.options(), model=MODEL, data=DATA, background=None)
    expected = shapward.interactions(MODEL, DATA).dense()
    np.testing.assert_array_equal(runner.run_computation(computation, 1, None).dense(), expected)


LINEAR_MODEL = LinearModel(
    features=tuple(FEATURE_NAMES),
    objective="test",
    task="regression",
    slopes=np.ones((5, 1)),
    intercepts=np.zeros(1),
)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LINEAR_MODEL, {}, "only main effects"),
        (lambda rows: np.ones(len(rows)), {}, "need a tree model"),
        (make_tree_model(ENSEMBLE, ENSEMBLE), {}, "Set output_index"),
        (MODEL, {"output_index": 1}, "has 1 output"),
        (make_tree_model(ENSEMBLE, task="binary", link="logit"), {"output": "response"}, "output='margin'"),
        (MODEL, {"method": "tree-path", "background": BACKGROUND}, "uses no background"),
        (MODEL, {"group": 2}, "group"),
    ],
)
def test_error_messages_state_cause(model, options, message):
    with pytest.raises(shapward.ShapwardError, match=message):
        shapward.interactions(model, DATA.fillna(0), **options)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MAX_PLAYERS", 4, "4 players"), ("MAX_STORED_VALUES", 990, "99 rows at most")],
)
def test_size_limits_are_checked_before_computation(limit, value, message, monkeypatch):
    monkeypatch.setattr(interactions_api, limit, value)
    with pytest.raises(shapward.LimitError, match=message):
        interactions_api.prepare_computation(METHODS["interactions"].options(), MODEL, DATA)
