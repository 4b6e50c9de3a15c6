"""Converts an ONNX graph that is only a sum of trees to ensembles for the tree kernels.

Other graphs, and those whose result depends on a runtime's interpretation of the standard, use onnxruntime.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from shapward.array_types import FloatArray, IntArray
from shapward.models.base import Link
from shapward.models.formats.onnx.validation import TREE_OPERATORS, TreeTopology, read_attributes
from shapward.models.formats.thresholds import (
    convert_float32_le_threshold,
    convert_float32_lt_threshold,
    convert_le_threshold,
)
from shapward.models.limits import check_shape
from shapward.trees.ensemble import MAX_NODES, Ensemble, RawNodes, build_ensembles

_SUPPORTED_NODE_MODES = (b"LEAF", b"BRANCH_LEQ", b"BRANCH_LT", b"BRANCH_GT", b"BRANCH_GTE")
_LINKS: dict[bytes, Link] = {b"NONE": "identity", b"LOGISTIC": "logit", b"SOFTMAX": "softmax"}


class ParsedTrees(NamedTuple):
    ensembles: tuple[Ensemble, ...]
    link: Link


def find_trees(
    graph: onnx.GraphProto, output_name: str, features_by_input: Mapping[str, Sequence[int]], dtype: np.dtype
) -> ParsedTrees | None:
    """Return the trees that compute `output_name`, or None if `graph` is not a supported sum of trees.

    `features_by_input` maps input names to feature indices. All inputs have type `dtype`.
    """
    producer_nodes = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def trace_source_tensor(name: str, allowed_dtypes: tuple[Any, ...] = (dtype,)) -> str:
        while (node := producer_nodes.get(name)) and _is_passthrough(node, constants, allowed_dtypes):
            name = node.input[0]
        return name

    source_tensor = trace_source_tensor(output_name, (np.float32, np.float64))
    if (
        not (node := producer_nodes.get(source_tensor))
        or node.op_type not in TREE_OPERATORS
        or source_tensor != node.output[-1]
    ):
        return None
    input_names = [trace_source_tensor(node.input[0])]
    if (
        (concat_node := producer_nodes.get(input_names[0]))
        and concat_node.op_type == "Concat"
        and read_attributes(concat_node)["axis"] in (1, -1)
    ):
        input_names = [trace_source_tensor(name) for name in concat_node.input]
    if not set(input_names) <= features_by_input.keys():
        return None
    columns = np.concatenate([features_by_input[name] for name in input_names])
    return _read_tree_operator(
        read_attributes(node), columns, sum(map(len, features_by_input.values())), dtype == np.float32
    )


def _is_passthrough(
    node: onnx.NodeProto, constants: Mapping[str, onnx.TensorProto], allowed_dtypes: tuple[Any, ...]
) -> bool:
    if node.op_type == "Cast":
        return onnx.helper.tensor_dtype_to_np_dtype(read_attributes(node)["to"]) in allowed_dtypes
    if node.op_type == "Mul" and node.input[1] in constants:
        return onnx.numpy_helper.to_array(constants[node.input[1]]).ravel().tolist() == [1]
    return node.op_type == "Identity"


def _read_tree_operator(
    node_attributes: dict[str, Any], columns: IntArray, n_features: int, is_float32: bool
) -> ParsedTrees | None:
    topology = TreeTopology(node_attributes)
    modes = np.array(node_attributes["nodes_modes"])
    leaf_data = _read_leaf_values(node_attributes, topology)
    if (
        leaf_data is None
        or not np.isin(modes, _SUPPORTED_NODE_MODES).all()
        or (np.diff(topology.sort_order) != 1).any()
    ):
        return None
    node_values, base_values, link = leaf_data

    thresholds = _read_float_attribute(node_attributes, "nodes_values")
    # Swap the children of GT and GTE nodes, so that smaller values always go to the left child.
    swap_mask = np.isin(modes, (b"BRANCH_GT", b"BRANCH_GTE"))
    inclusive_mask = np.isin(modes, (b"BRANCH_LEQ", b"BRANCH_GT"))
    inclusive_thresholds, exclusive_thresholds = (
        (convert_float32_le_threshold(thresholds), convert_float32_lt_threshold(thresholds))
        if is_float32
        else (convert_le_threshold(thresholds), thresholds)
    )
    missing_tracks_true = (
        np.array(node_attributes.get("nodes_missing_value_tracks_true") or np.zeros(len(thresholds))) == 1
    )
    nodes = RawNodes(
        tree_sizes=topology.node_counts,
        left=np.where(swap_mask, topology.false_children, topology.true_children),
        right=np.where(swap_mask, topology.true_children, topology.false_children),
        feature=columns[np.where(topology.true_children < 0, 0, topology.split_features)],
        threshold=np.where(inclusive_mask, inclusive_thresholds, exclusive_thresholds),
        missing_left=missing_tracks_true != swap_mask,
        value=node_values,
        cover=np.zeros(len(thresholds)),
    )
    nodes_by_output = [_select_output_trees(nodes, output) for output in range(len(base_values))]
    if all(len(output_nodes.tree_sizes) == len(nodes.tree_sizes) for output_nodes in nodes_by_output):
        return ParsedTrees(build_ensembles(nodes, base_values, n_features), link)
    return ParsedTrees(
        tuple(
            build_ensembles(output_nodes, base_values[[i]], n_features)[0]
            for i, output_nodes in enumerate(nodes_by_output)
        ),
        link,
    )


def _read_leaf_values(
    node_attributes: dict[str, Any], topology: TreeTopology
) -> tuple[FloatArray, FloatArray, Link] | None:
    """Return the node values (n_nodes, n_outputs), the base values and the link, or None if unsupported."""
    labels = node_attributes.get("classlabels_int64s") or node_attributes.get("classlabels_strings")
    attribute_prefix, n_outputs = (
        ("class", len(labels)) if labels else ("target", node_attributes["n_targets"])
    )
    output_indices, weights = (
        np.array(node_attributes[f"{attribute_prefix}_ids"]),
        _read_float_attribute(node_attributes, f"{attribute_prefix}_weights"),
    )
    base_values, link = (
        _read_float_attribute(node_attributes, "base_values"),
        _LINKS.get(node_attributes.get("post_transform", b"NONE")),
    )
    check_shape(1, n_outputs)
    if labels and n_outputs <= 2:
        # Exporters write one score, for the second class. onnxruntime infers its scale from the signs.
        is_supported, n_outputs = (
            n_outputs == 2 and link == ("logit" if (weights < 0).any() else "identity"),
            1,
        )
    else:
        is_supported = link == "identity" or (link == "softmax" and bool(labels))
    aggregate_function = node_attributes.get("aggregate_function", b"SUM")
    is_supported &= aggregate_function in (b"SUM", b"AVERAGE") and len(base_values) in (0, n_outputs)
    if not (link and is_supported and ((output_indices >= 0) & (output_indices < n_outputs)).all()):
        return None
    flat_indices = (
        topology.find_node_indices(
            node_attributes[f"{attribute_prefix}_treeids"], node_attributes[f"{attribute_prefix}_nodeids"]
        )
        * n_outputs
        + output_indices
    )
    if n_outputs * len(topology.sort_order) > MAX_NODES or np.bincount(flat_indices).max() > 1:
        return None
    node_values = np.zeros((len(topology.sort_order), n_outputs))
    node_values.flat[flat_indices] = weights / (
        len(topology.node_counts) if aggregate_function == b"AVERAGE" else 1
    )
    return node_values, base_values if len(base_values) else np.zeros(n_outputs), link


def _select_output_trees(nodes: RawNodes, output_index: int) -> RawNodes:
    """Return the trees with a non-zero value for `output_index`. Boosting fits separate trees per class."""
    tree_mask = np.logical_or.reduceat(
        nodes.value[:, output_index] != 0, np.cumsum(nodes.tree_sizes) - nodes.tree_sizes
    )
    tree_mask[0] |= not tree_mask.any()
    node_mask = np.repeat(tree_mask, nodes.tree_sizes)
    split_arrays = (nodes.left, nodes.right, nodes.feature, nodes.threshold, nodes.missing_left)
    return RawNodes(
        nodes.tree_sizes[tree_mask],
        *(node_array[node_mask] for node_array in (*split_arrays, nodes.value[:, output_index], nodes.cover)),
    )


def _read_float_attribute(node_attributes: dict[str, Any], name: str) -> FloatArray:
    tensor = node_attributes.get(f"{name}_as_tensor")
    return np.array(
        onnx.numpy_helper.to_array(tensor) if tensor else node_attributes.get(name, []), np.float64
    ).ravel()
