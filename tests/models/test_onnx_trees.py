"""Tests the conversion of tree-only ONNX graphs to `TreeModel`, with onnxruntime as the oracle."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from skl2onnx import to_onnx
from sklearn import ensemble

import shapward
from shapward.models.base import TreeModel
from tests.models.cohorts import assert_close, make_cohort, make_target, make_threshold_rows, predict_response
from tests.models.test_sklearn import SMALL_ENSEMBLE_PARAMS

BRANCH_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GT", "BRANCH_GTE"]


def predict_with_onnxruntime(proto, table):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    inputs = session.get_inputs()
    input_values = table.to_numpy(np.float32 if inputs[0].type == "tensor(float)" else np.float64)
    input_feed = {
        input_spec.name: input_array
        for input_spec, input_array in zip(inputs, np.hsplit(input_values, len(inputs)), strict=True)
    }
    output = session.run(None, input_feed)[-1]
    if len(session.get_outputs()) == 1:
        return output.squeeze()
    probabilities = np.array([list(row.values()) for row in output]) if isinstance(output, list) else output
    return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities


def assert_matches_onnxruntime(proto, table):
    model = shapward.load_model(proto)
    rows = make_threshold_rows(model, table) if isinstance(model, TreeModel) else table
    assert_close(predict_response(model, rows), predict_with_onnxruntime(proto, rows))
    return model


@pytest.mark.parametrize(
    ("target_type", "estimator", "link"),
    [
        ("number", ensemble.RandomForestRegressor(**SMALL_ENSEMBLE_PARAMS), "identity"),
        ("number", ensemble.GradientBoostingRegressor(**SMALL_ENSEMBLE_PARAMS), "identity"),
        ("two outcomes", ensemble.ExtraTreesRegressor(**SMALL_ENSEMBLE_PARAMS), "identity"),
        ("binary", ensemble.RandomForestClassifier(**SMALL_ENSEMBLE_PARAMS), "identity"),
        ("three", ensemble.RandomForestClassifier(**SMALL_ENSEMBLE_PARAMS), "identity"),
        ("binary", ensemble.GradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS), "logit"),
        ("three", ensemble.GradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS), "softmax"),
    ],
)
def test_exported_trees_match_onnxruntime_and_sklearn(target_type, estimator, link):
    table, outcome = make_cohort(with_missing=False)
    estimator.fit(table.to_numpy(), make_target(outcome, target_type))
    model = assert_matches_onnxruntime(to_onnx(estimator, table[:1].to_numpy(np.float32)), make_cohort()[0])
    assert isinstance(model, TreeModel)
    assert model.link == link
    float32_table = table.astype(np.float32)
    actual, expected = (
        shapward.shapley(model_source, float32_table[:20], background=float32_table)
        for model_source in (model, estimator)
    )
    assert_close(actual.values.to_numpy(), expected.values.to_numpy())
    assert not actual.errors.to_numpy().any()


def build_tree_proto(
    modes=BRANCH_MODES,
    element_type=TensorProto.FLOAT,
    input_operators=(),
    output_operators=(),
    classes=None,
    **attribute_overrides,
):
    """Build an ONNX model of eight complete trees of depth two, with node ids in descending order."""
    rng, leaf_mask = np.random.default_rng(0), np.tile(np.arange(7) > 2, 8)
    tree_ids, node_ids = np.repeat(np.arange(8), 7), np.tile(6 - np.arange(7), 8)
    attribute_prefix = "class" if classes else "target"
    attributes = {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": node_ids,
        "nodes_featureids": rng.integers(4, size=56) * ~leaf_mask,
        "nodes_modes": np.where(leaf_mask, "LEAF", rng.choice(modes, 56)),
        "nodes_values": rng.normal(size=56).round(1),
        "nodes_truenodeids": (2 * node_ids - 8) * ~leaf_mask,
        "nodes_falsenodeids": (2 * node_ids - 7) * ~leaf_mask,
        "nodes_missing_value_tracks_true": rng.integers(2, size=56),
        f"{attribute_prefix}_treeids": tree_ids[leaf_mask],
        f"{attribute_prefix}_nodeids": node_ids[leaf_mask],
        f"{attribute_prefix}_ids": np.zeros(32, int),
        f"{attribute_prefix}_weights": rng.normal(size=32),
    }
    attributes = {name: values.tolist() for name, values in attributes.items()} | attribute_overrides
    attributes |= {"classlabels_int64s": classes} if classes else {"n_targets": 1}
    inputs = [helper.make_tensor_value_info(name, element_type, [None, 1]) for name in make_cohort()[0]]
    outputs = [helper.make_tensor_value_info("label", TensorProto.INT64, [None])] if classes else []
    operator = "TreeEnsembleClassifier" if classes else "TreeEnsembleRegressor"
    nodes = [helper.make_node("Concat", [value_info.name for value_info in inputs[::-1]], ["x0"], axis=1)]
    nodes += [
        helper.make_node(op_type, [f"x{i}"], [f"x{i + 1}"], **operator_attributes)
        for i, (op_type, operator_attributes) in enumerate(input_operators)
    ]
    output_names = [*(value_info.name for value_info in outputs), "y0"]
    nodes.append(
        helper.make_node(
            operator, [f"x{len(input_operators)}"], output_names, domain="ai.onnx.ml", **attributes
        )
    )
    nodes += [
        helper.make_node(op_type, [f"y{i}"], [f"y{i + 1}"]) for i, op_type in enumerate(output_operators)
    ]
    outputs.append(
        helper.make_tensor_value_info(
            f"y{len(output_operators)}", TensorProto.FLOAT, [None, len(output_names)]
        )
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(
        helper.make_graph(nodes, "trees", inputs, outputs), ir_version=9, opset_imports=opsets
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"element_type": TensorProto.DOUBLE},
        {"aggregate_function": "AVERAGE", "base_values": [3.0]},
        {"input_operators": [("Cast", {"to": TensorProto.FLOAT})], "output_operators": ["Identity"]},
        {"classes": [0, 1], "post_transform": "LOGISTIC"},
        {"classes": [0, 1], "post_transform": "LOGISTIC", "base_values": [0.4]},
        {"classes": [0, 1, 2], "post_transform": "SOFTMAX", "class_ids": [0] * 16 + [2] * 16},
    ],
    ids=str,
)
def test_branch_modes_and_missing_values_match_onnxruntime(options):
    assert isinstance(assert_matches_onnxruntime(build_tree_proto(**options), make_cohort()[0]), TreeModel)


@pytest.mark.parametrize(
    "options",
    [
        {"modes": [*BRANCH_MODES, "BRANCH_EQ"]},
        {"aggregate_function": "MAX"},
        {"input_operators": [("Neg", {})]},
        {"output_operators": ["Exp"]},
        {"element_type": TensorProto.DOUBLE, "input_operators": [("Cast", {"to": TensorProto.FLOAT})]},
        {"classes": [0, 1]},
        {
            "classes": [0, 1],
            "post_transform": "LOGISTIC",
            "base_values": [0.4, -1.0],
            "class_ids": [0, 1] * 16,
        },
        {"classes": [0, 1], "post_transform": "LOGISTIC", "class_weights": [0.1, 0.0, 0.05, 0.02] * 8},
        {"classes": [0, 1], "post_transform": "SOFTMAX", "class_ids": [0, 1] * 16},
    ],
    ids=str,
)
def test_unsupported_graph_falls_back_to_onnxruntime(options):
    assert not isinstance(
        assert_matches_onnxruntime(build_tree_proto(**options), make_cohort()[0]), TreeModel
    )


def test_tree_path_method_rejects_onnx_without_cover():
    with pytest.raises(shapward.ModelError, match="no training weights"):
        shapward.shapley(build_tree_proto(), make_cohort()[0], method="tree-path")
