"""Rejects ONNX graphs that could load code or files, or not terminate, before onnxruntime loads them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from shapward.array_types import IntArray
from shapward.errors import ModelError
from shapward.trees.ensemble import RawNodes, build_ensembles, require_valid_model

TREE_OPERATORS = ("TreeEnsembleClassifier", "TreeEnsembleRegressor")
_ALLOWED_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


def parse_and_validate_model(content: bytes) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        raise ModelError("The ONNX file is corrupt or truncated. Export the model again.") from None
    for message in _iterate_messages(proto):
        if isinstance(message, onnx.TensorProto) and (message.external_data or message.data_location):
            raise ModelError(
                "The ONNX model stores tensors in external files. Save it with save_as_external_data=False."
            )
        if isinstance(message, onnx.NodeProto):
            _check_node(message)
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        raise ModelError(f"The ONNX model is not valid: {str(error)[:300]}") from None
    return proto


def check_trees(proto: onnx.ModelProto) -> None:
    """Validate the tree operators of `proto` with `build_ensembles`; onnxruntime does not check children."""
    for node in (message for message in _iterate_messages(proto) if isinstance(message, onnx.NodeProto)):
        if node.op_type in TREE_OPERATORS:
            topology = TreeTopology(read_attributes(node))
            zeros = np.zeros(len(topology.sort_order))
            nodes = RawNodes(
                topology.node_counts,
                topology.true_children,
                topology.false_children,
                topology.split_features,
                zeros,
                zeros > 0,
                zeros,
                zeros,
            )
            build_ensembles(nodes, np.zeros(1), 1 << 30)


class TreeTopology:
    """A tree operator's child indices, in the layout of `RawNodes`. `sort_order` groups nodes by tree."""

    def __init__(self, node_attributes: dict[str, Any]) -> None:
        tree_ids, node_ids = (
            np.array(node_attributes["nodes_treeids"]),
            np.array(node_attributes["nodes_nodeids"]),
        )
        # A tree's root is its first listed node, regardless of its node id.
        self.sort_order = np.argsort(tree_ids, kind="stable")
        tree_ids, node_ids = tree_ids[self.sort_order], node_ids[self.sort_order]
        self._key_order = np.argsort(keys := (tree_ids << 32) + node_ids, kind="stable")
        self._sorted_keys = keys[self._key_order]
        _, root_indices, self.node_counts = np.unique(tree_ids, return_index=True, return_counts=True)
        split_mask = np.array(node_attributes["nodes_modes"])[self.sort_order] != b"LEAF"
        self.split_features = np.array(node_attributes["nodes_featureids"])[self.sort_order]
        self.true_children: IntArray = np.full(len(node_ids), -1)
        self.false_children: IntArray = self.true_children.copy()
        for children, attribute_name in (
            (self.true_children, "nodes_truenodeids"),
            (self.false_children, "nodes_falsenodeids"),
        ):
            node_indices = self.find_node_indices(
                tree_ids[split_mask], np.array(node_attributes[attribute_name])[self.sort_order][split_mask]
            )
            children[split_mask] = node_indices - np.repeat(root_indices, self.node_counts)[split_mask]

    def find_node_indices(
        self, tree_ids: Sequence[int] | IntArray, node_ids: Sequence[int] | IntArray
    ) -> IntArray:
        """Return the indices, after sorting by `sort_order`, of the nodes (`tree_ids`, `node_ids`)."""
        requested_keys = (np.asarray(tree_ids) << 32) + np.asarray(node_ids)
        key_indices = np.searchsorted(self._sorted_keys, requested_keys).clip(max=len(self._sorted_keys) - 1)
        require_valid_model(
            (self._sorted_keys[key_indices] == requested_keys).all(),
            "a referenced node id is not in nodes_nodeids",
        )
        return self._key_order[key_indices]


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _iterate_messages(message: Message) -> Iterator[Message]:
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        field_value = getattr(message, field.name)
        if not isinstance(field_value, Message):
            for child_message in field_value:
                yield from _iterate_messages(child_message)
        elif message.HasField(field.name):
            yield from _iterate_messages(field_value)


def _check_node(node: onnx.NodeProto) -> None:
    if node.domain not in _ALLOWED_DOMAINS:
        raise ModelError(
            f"The ONNX model has the custom operator {node.domain}.{node.op_type}. Use standard operators."
        )
    if node.op_type == "Loop":
        raise ModelError("The ONNX model has a Loop operator, which may not terminate. Export without it.")
