import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, svm
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from shapward import ModelError, load_model, shapley
from tests.models.cohorts import assert_close, make_cohort, make_target
from tests.models.test_sklearn import SMALL_ENSEMBLE_PARAMS, predict_with_sklearn


@pytest.mark.parametrize(
    ("target_type", "estimator", "task", "options"),
    [
        (
            "number",
            make_pipeline(StandardScaler(), ensemble.ExtraTreesRegressor(**SMALL_ENSEMBLE_PARAMS)),
            "regression",
            None,
        ),
        ("two outcomes", linear_model.Ridge(), "regression", None),
        ("binary", linear_model.LogisticRegression(), "binary", None),
        ("binary", svm.LinearSVC(), "unknown", None),
        ("three", MLPClassifier([4], tol=1, random_state=0), "multiclass", None),
        ("binary", MLPClassifier([4], tol=1, random_state=0), "binary", {"zipmap": False}),
    ],
)
def test_exported_estimator_matches_sklearn(target_type, estimator, task, options):
    table, outcome = make_cohort(with_missing=False)
    rows = table.to_numpy(np.float32)
    estimator.fit(rows, make_target(outcome, target_type))
    model = load_model(to_onnx(estimator, rows[:1], options=options).SerializeToString())
    assert model.task == task
    assert_close(model.predict(table), predict_with_sklearn(estimator, rows))


def test_reads_per_column_string_and_integer_inputs():
    table, outcome = make_cohort(with_missing=False, with_ward=True)
    table = table.astype({"ward": object}).assign(visits=np.arange(len(table)) % 4)
    column_transformer = make_column_transformer(
        (OneHotEncoder(), ["ward", "visits"]), remainder=StandardScaler()
    )
    pipeline = make_pipeline(column_transformer, linear_model.LogisticRegression()).fit(
        table, np.where(outcome > 0, "y", "n")
    )
    model = load_model(
        to_onnx(pipeline, table[:1].astype(dict.fromkeys(table.select_dtypes(float), np.float32)))
    )
    reformatted_table = table.assign(ward=table["ward"].str.upper()).iloc[:, ::-1]
    assert_close(model.predict(reformatted_table), predict_with_sklearn(pipeline, table))
    assert model.classes == ("n", "y")


def build_network(batch_size=None):
    weights = numpy_helper.from_array(np.arange(4, dtype=np.float32)[:, None], "w")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["z"]), helper.make_node("Sigmoid", ["z"], ["y"])]
    input_info, output_info = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch_size, n_columns])
        for name, n_columns in [("x", 4), ("y", 1)]
    )
    graph = helper.make_graph(nodes, "network", [input_info], [output_info], [weights])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize("batch_size", [None, 1, 7])
def test_supports_fixed_and_dynamic_batch_sizes(batch_size):
    table, _ = make_cohort(with_missing=False)
    model = load_model(build_network(batch_size))
    assert_close(model.predict(table), 1 / (1 + np.exp(-table.to_numpy() @ np.arange(4))))
    assert model.task == "binary"


def test_rejects_nan_prediction_from_missing_input():
    with pytest.raises(ModelError, match="missing"):
        load_model(build_network()).predict(make_cohort()[0])


def test_rejects_custom_operators_and_external_data():
    custom_operator_proto, external_data_proto = build_network(), build_network()
    custom_operator_proto.graph.node[1].domain = "com.example"
    onnx.external_data_helper.set_external_data(external_data_proto.graph.initializer[0], "weights.bin")
    with pytest.raises(ModelError, match="custom operator"):
        load_model(custom_operator_proto)
    with pytest.raises(ModelError, match="external files"):
        load_model(external_data_proto)


@pytest.mark.parametrize("steps", [[], [StandardScaler()]])
def test_rejects_tree_with_cycle(steps):
    table, outcome = make_cohort(with_missing=False)
    rows = table.to_numpy(np.float32)
    proto = to_onnx(
        make_pipeline(*steps, ensemble.RandomForestRegressor(**SMALL_ENSEMBLE_PARAMS)).fit(rows, outcome),
        rows[:1],
    )
    next(
        attribute
        for attribute in proto.graph.node[len(steps)].attribute
        if attribute.name == "nodes_truenodeids"
    ).ints[1] = 0
    with pytest.raises(ModelError, match="malformed"):
        load_model(proto)


@pytest.mark.parametrize("target_type", ["binary", "three"])
@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LogisticRegression(),
        ensemble.RandomForestClassifier(**SMALL_ENSEMBLE_PARAMS),
        MLPClassifier([4], tol=1, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_one_output_per_class_is_read_as_probabilities(estimator, target_type):
    table, outcome = make_cohort(with_missing=False)
    rows = table.to_numpy(np.float32)
    estimator.fit(rows, make_target(outcome, target_type))
    proto = to_onnx(estimator, rows[:1], options={"zipmap": "columns"})
    assert_close(load_model(proto).predict(table), predict_with_sklearn(estimator, rows))
    result = shapley(proto, table[:3], threads=1)
    assert result.value_units == "probability"
    assert not [note for note in result.notes if "ONNX Runtime" in note]


@pytest.mark.parametrize("target_type", ["binary", "three"])
@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (linear_model.SGDClassifier(random_state=0), None),
        (linear_model.RidgeClassifier(), None),
        (svm.SVC(), None),
        (linear_model.SGDClassifier(loss="log_loss", random_state=0), {"raw_scores": True}),
        (linear_model.LogisticRegression(), {"raw_scores": True}),
        (ensemble.GradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS), {"raw_scores": True}),
    ],
    ids=lambda case: str(case)[:20],
)
def test_decision_scores_are_not_probabilities(estimator, options, target_type):
    table, outcome = make_cohort(with_missing=False)
    rows = table.to_numpy(np.float32)
    estimator.fit(rows, make_target(outcome, target_type))
    model = load_model(to_onnx(estimator, rows[:1], options=options))
    assert_close(model.predict(table), estimator.decision_function(rows), 1e-4)
    result = shapley(model, table[:3], output="response", threads=1)
    assert result.value_units is None
    assert not [note for note in result.notes if "ONNX Runtime" in note]


def test_rejects_several_unrelated_outputs():
    proto = build_network()
    proto.graph.output.append(helper.make_tensor_value_info("z", TensorProto.FLOAT, [None, 1]))
    with pytest.raises(ModelError, match=r"several outputs.*extract_model"):
        load_model(proto)
