"""The matrix workloads: the paper's, and others that the kernels were not tuned for. Models are cached."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, Self

import joblib
import numpy as np
import pandas as pd

import shapward
from benchmarks.workloads import CACHE_DIRECTORY, build_paper_workload

WorkloadSize = Literal["small", "large"]
OUTCOME_COLUMN = "outcome"

cache_on_disk = joblib.Memory(CACHE_DIRECTORY / f"matrix-{platform.python_version()}", verbose=0).cache
"""Decorator that caches a function's results on disk, keyed by its arguments and source code."""


class WorkloadShape(NamedTuple):
    feature_count: int
    tree_count: int
    train_row_count: int
    background_row_count: int
    explained_row_count: int
    test_row_count: int


SHAPES = {
    "small": WorkloadShape(10, 100, 1_000, 100, 300, 300),
    "large": WorkloadShape(40, 300, 10_000, 1_000, 2_500, 39_630),
}


@dataclass(frozen=True, eq=False)
class MatrixWorkload:
    """A model and its data at one size. The tables contain only feature columns."""

    name: str
    size: WorkloadSize
    native_model: Any  # the library's single-threaded model object; for ONNX, the model before conversion
    filename: str
    model_bytes: bytes  # content of the model file
    train: pd.DataFrame
    background: pd.DataFrame
    explained_rows: pd.DataFrame  # the first test rows
    test: pd.DataFrame
    outcome: pd.Series  # of the test rows
    groups: dict[str, list[str]]

    @property
    def labelled_table(self) -> pd.DataFrame:
        """The test rows, with their outcome in the column `OUTCOME_COLUMN`."""
        return pd.concat([self.test, self.outcome.rename(OUTCOME_COLUMN)], axis=1)

    def subsample_tenth_of_rows(self) -> Self:
        explained_row_count, test_row_count = len(self.explained_rows) // 10, len(self.test) // 10
        return replace(
            self,
            explained_rows=self.explained_rows[:explained_row_count],
            test=self.test[:test_row_count],
            outcome=self.outcome[:test_row_count],
        )


@cache
def build_workload(workload_name: str, size: WorkloadSize) -> MatrixWorkload:
    if (workload_name, size) == ("paper", "large"):
        return _build_large_paper_workload()
    shape, (simulate_data, train_model) = SHAPES[size], WORKLOADS[workload_name]
    table, outcome = simulate_data(
        shape.train_row_count + shape.test_row_count, shape.feature_count, np.random.default_rng(0)
    )
    train, test = table[: shape.train_row_count], table[shape.train_row_count :].reset_index(drop=True)
    native_model, filename, model_bytes = train_model(
        train, outcome[: shape.train_row_count], shape.tree_count
    )
    groups = {
        f"group{i}": list(feature_names) for i, feature_names in enumerate(np.array_split(list(table), 10))
    }
    background, explained_rows = train[: shape.background_row_count], test[: shape.explained_row_count]
    test_outcome = pd.Series(outcome[shape.train_row_count :])
    return MatrixWorkload(
        workload_name,
        size,
        native_model,
        filename,
        model_bytes,
        train,
        background,
        explained_rows,
        test,
        test_outcome,
        groups,
    )


def _build_large_paper_workload() -> MatrixWorkload:
    paper_workload, shape = build_paper_workload(), SHAPES["large"]
    cohort = shapward.simulate_cohort(shape.test_row_count, seed=1)
    test = cohort[paper_workload.train.columns]
    model_fields = paper_workload.booster, "model.json", paper_workload.model_path.read_bytes()
    tables = paper_workload.train, paper_workload.background, test[: shape.explained_row_count], test
    return MatrixWorkload("paper", "large", *model_fields, *tables, cohort["age"], paper_workload.groups)


SimulatedData = tuple[pd.DataFrame, np.ndarray]
FittedModel = tuple[Any, str, bytes]


def _simulate_numeric(row_count: int, feature_count: int, rng: np.random.Generator) -> SimulatedData:
    """Simulate correlated features (a third skewed) with linear and nonlinear effects of decreasing size."""
    loadings = rng.normal(0, 0.5, (4, feature_count))
    latent_values = rng.normal(size=(row_count, 4)) @ loadings + rng.normal(size=(row_count, feature_count))
    latent_values /= latent_values.std(axis=0)
    effects = np.choose(
        np.arange(feature_count) % 4,
        [latent_values, np.tanh(2 * latent_values), np.abs(latent_values), np.sin(1.5 * latent_values)],
    )
    signal = (
        effects @ (rng.choice([-1, 1], feature_count) / np.sqrt(1 + np.arange(feature_count)))
        + latent_values[:, 0] * latent_values[:, 1] / 2
    )
    latent_values[:, 2::3] = np.exp(latent_values[:, 2::3] / 2)
    return pd.DataFrame(latent_values.round(4)).add_prefix("x"), (signal + rng.normal(size=row_count)).round(
        4
    )


def _simulate_binary(row_count: int, feature_count: int, rng: np.random.Generator) -> SimulatedData:
    table, outcome = _simulate_numeric(row_count, feature_count, rng)
    return table, (outcome > np.quantile(outcome, 0.7)).astype(int)


def _simulate_multiclass(row_count: int, feature_count: int, rng: np.random.Generator) -> SimulatedData:
    table, outcome = _simulate_numeric(row_count, feature_count, rng)
    return table, np.digitize(outcome, np.quantile(outcome, [0.4, 0.7, 0.9]))


def _simulate_categorical(row_count: int, feature_count: int, rng: np.random.Generator) -> SimulatedData:
    table, outcome = _simulate_numeric(row_count, feature_count, rng)
    for i, name in enumerate(table.columns[::3]):
        category_count = (3, 8, 30)[i % 3]
        codes = rng.permutation(category_count)[
            pd.qcut(table[name].rank(method="first"), category_count, labels=False)
        ]
        table[name] = pd.Categorical.from_codes(codes, [f"level {code:02}" for code in range(category_count)])
    return table, outcome


def _simulate_missing(row_count: int, feature_count: int, rng: np.random.Generator) -> SimulatedData:
    """Simulate missing values, with probability 0.2 where the outcome exceeds its median and else 0.1."""
    table, outcome = _simulate_numeric(row_count, feature_count, rng)
    missing_probability = np.where(outcome > np.median(outcome), 0.2, 0.1)
    return table.mask(rng.random(table.shape) < missing_probability[:, None]), outcome


def _simulate_interactions(row_count: int, feature_count: int, rng: np.random.Generator) -> SimulatedData:
    """Simulate an outcome that consists of feature products, with almost no main effects."""
    table, _ = _simulate_numeric(row_count, feature_count, rng)
    latent_values = np.tanh(2 * (table - table.median()).to_numpy())
    signal = (latent_values[:, 0:8:2] * latent_values[:, 1:8:2]).sum(axis=1) + 2 * latent_values[
        :, 0
    ] * latent_values[:, 8] * latent_values[:, 9]
    return table, (signal + rng.normal(0, 0.3, row_count)).round(4)


def _simulate_paper_cohort(row_count: int, feature_count: int, _: np.random.Generator) -> SimulatedData:
    cohort = shapward.simulate_cohort(row_count)
    return cohort.iloc[:, 5 :: 180 // feature_count], cohort["age"].to_numpy()


def _build_xgboost_trainer(**parameters: Any) -> Callable[[pd.DataFrame, np.ndarray, int], FittedModel]:
    return lambda table, outcome, tree_count: _train_xgboost(table, outcome, tree_count, parameters)


@cache_on_disk
def _train_xgboost(
    table: pd.DataFrame, outcome: np.ndarray, tree_count: int, parameters: dict[str, Any]
) -> FittedModel:
    import xgboost

    training_matrix = xgboost.DMatrix(table, outcome, enable_categorical=True)
    booster = xgboost.train(
        {"eta": 0.05, "subsample": 0.8, "nthread": 1, **parameters}, training_matrix, tree_count
    )
    return booster, "model.json", bytes(booster.save_raw("json"))


@cache_on_disk
def _train_lightgbm(table: pd.DataFrame, outcome: np.ndarray, tree_count: int) -> FittedModel:
    import lightgbm

    parameters = {"num_leaves": 127, "min_data_in_leaf": 10, "eta": 0.05, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(table, outcome), tree_count)
    return booster, "model.txt", booster.model_to_string().encode()


@cache_on_disk
def _train_random_forest(table: pd.DataFrame, outcome: np.ndarray, tree_count: int) -> FittedModel:
    import skops.io
    from sklearn.ensemble import RandomForestRegressor

    forest = RandomForestRegressor(tree_count // 3, max_features=1 / 3, max_samples=0.5, random_state=0)
    return forest.fit(table, outcome), "model.skops", skops.io.dumps(forest)


@cache_on_disk
def _train_onnx_network(table: pd.DataFrame, outcome: np.ndarray, _: int) -> FittedModel:
    from onnx import numpy_helper, parser
    from sklearn.neural_network import MLPRegressor

    network = MLPRegressor(hidden_layer_sizes=(64, 32), early_stopping=True, max_iter=500, random_state=0)
    network.fit(table.to_numpy("float32"), outcome)
    # Build the graph directly, because skl2onnx fails to import with the latest scikit-learn.
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        network (float[N, {table.shape[1]}] x) => (float[N, 1] y) {{
            a = Gemm(x, w0, b0)  b = Relu(a)  c = Gemm(b, w1, b1)  d = Relu(c)  y = Gemm(d, w2, b2)
        }}""")
    for name_prefix, layers in (("w", network.coefs_), ("b", network.intercepts_)):
        for i, layer in enumerate(layers):
            model.graph.initializer.append(numpy_helper.from_array(layer, f"{name_prefix}{i}"))
    return network, "model.onnx", model.SerializeToString()


@cache_on_disk
def _train_onnx_trees(table: pd.DataFrame, outcome: np.ndarray, tree_count: int) -> FittedModel:
    """Train gradient boosting, and export it as an ONNX TreeEnsembleRegressor in skl2onnx's layout."""
    from onnx import helper, parser
    from sklearn.ensemble import GradientBoostingRegressor

    regressor = GradientBoostingRegressor(
        n_estimators=tree_count, max_depth=6, max_features=0.2, random_state=0
    )
    tree_structures = [stage.tree_ for stage in regressor.fit(table, outcome).estimators_[:, 0]]
    attribute_names = ("feature", "threshold", "children_left", "children_right", "value")
    feature_indices, thresholds, left_children, right_children, node_values = (
        np.concatenate([getattr(structure, attribute_name) for structure in tree_structures])
        for attribute_name in attribute_names
    )
    tree_ids, node_ids = np.concatenate(
        [
            [(tree_id, node_id) for node_id in range(structure.node_count)]
            for tree_id, structure in enumerate(tree_structures)
        ]
    ).T
    leaf_mask, float32_thresholds = left_children < 0, thresholds.astype("float32")
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["ai.onnx.ml": 1]>
        trees (float[N, {table.shape[1]}] x) => (float[N, 1] y) {{
            y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1> (x)
        }}""")
    attributes = {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": node_ids,
        "nodes_featureids": feature_indices.clip(0),
        "nodes_modes": np.where(leaf_mask, "LEAF", "BRANCH_LEQ"),
        "nodes_values": np.where(
            float32_thresholds > thresholds,
            np.nextafter(float32_thresholds, np.float32(-np.inf)),
            float32_thresholds,
        ),
        "nodes_truenodeids": left_children.clip(0),
        "nodes_falsenodeids": right_children.clip(0),
        "target_treeids": tree_ids[leaf_mask],
        "target_nodeids": node_ids[leaf_mask],
        "target_ids": 0 * node_ids[leaf_mask],
        "target_weights": regressor.learning_rate * node_values.ravel()[leaf_mask],
        "base_values": regressor.init_.constant_.ravel(),
    }
    model.graph.node[0].attribute.extend(
        helper.make_attribute(name, array.tolist()) for name, array in attributes.items()
    )
    return regressor, "model.onnx", model.SerializeToString()


WORKLOADS = {
    "classifier": (_simulate_binary, _build_xgboost_trainer(objective="binary:logistic", max_depth=6)),
    "multiclass": (
        _simulate_multiclass,
        _build_xgboost_trainer(objective="multi:softprob", num_class=4, max_depth=4),
    ),
    "forest": (_simulate_numeric, _train_random_forest),
    "leafwise": (_simulate_numeric, _train_lightgbm),
    "categories": (_simulate_categorical, _build_xgboost_trainer(max_depth=6)),
    "missing": (_simulate_missing, _build_xgboost_trainer(max_depth=6)),
    "products": (_simulate_interactions, _build_xgboost_trainer(max_depth=8)),
    "onnx": (_simulate_numeric, _train_onnx_network),
    "onnx-trees": (_simulate_numeric, _train_onnx_trees),
    "paper": (_simulate_paper_cohort, _build_xgboost_trainer(max_depth=5)),
}
