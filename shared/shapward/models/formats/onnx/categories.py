"""Finds the categories and sentinels of the features that an ONNX graph passes to encoders and imputers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx

from shapward.models.formats.onnx.validation import read_attributes

_PASSTHROUGH_OPERATORS = ("Cast", "Identity", "Imputer", "Reshape")
_CATEGORY_ATTRIBUTES = ("cats_strings", "cats_int64s", "keys_strings", "keys_int64s")


def find_encoder_categories(
    graph: onnx.GraphProto, features_by_input: Mapping[str, Sequence[int]]
) -> dict[int, tuple[Any, ...]]:
    """Return the categories by feature index. `features_by_input` maps input names to feature indices."""
    categories = {}
    for node, columns in _trace_features(graph, features_by_input):
        if node.op_type in ("OneHotEncoder", "LabelEncoder") and len(columns) == 1:
            node_attributes = read_attributes(node)
            if encoder_categories := next(
                (node_attributes[name] for name in _CATEGORY_ATTRIBUTES if name in node_attributes), None
            ):
                categories[columns[0]] = tuple(
                    category.decode() if isinstance(category, bytes) else category
                    for category in encoder_categories
                )
    return categories


def find_imputer_sentinels(
    graph: onnx.GraphProto, features_by_input: Mapping[str, Sequence[int]]
) -> tuple[tuple[int, float], ...]:
    """Return (feature index, sentinel) for each feature whose first imputer replaces a nonzero number."""
    sentinels: dict[int, float] = {}
    for node, columns in _trace_features(graph, features_by_input):
        if node.op_type == "Imputer":
            attributes = read_attributes(node)
            sentinel = attributes.get("replaced_value_float") or attributes.get("replaced_value_int64", 0)
            sentinels = dict.fromkeys(columns, sentinel) | sentinels
    return tuple((j, float(value)) for j, value in sentinels.items() if value and math.isfinite(value))


def _trace_features(
    graph: onnx.GraphProto, features_by_input: Mapping[str, Sequence[int]]
) -> Iterator[tuple[onnx.NodeProto, Sequence[int]]]:
    """Yield each node whose first input consists of untransformed features, with their indices."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    features_by_tensor, n_features = dict(features_by_input), sum(map(len, features_by_input.values()))
    for node in graph.node:
        if not node.input or node.input[0] not in features_by_tensor:
            continue
        columns, op_type = features_by_tensor[node.input[0]], node.op_type
        yield node, columns
        if op_type in _PASSTHROUGH_OPERATORS:
            features_by_tensor[node.output[0]] = columns
        elif op_type == "Concat" and set(node.input) <= features_by_tensor.keys():
            if sum(len(features_by_tensor[name]) for name in node.input) <= n_features:
                features_by_tensor[node.output[0]] = [
                    j for name in node.input for j in features_by_tensor[name]
                ]
        elif op_type in ("Gather", "ArrayFeatureExtractor") and node.input[1] in constants:
            selected_indices = onnx.numpy_helper.to_array(constants[node.input[1]]).ravel().tolist()
            if set(selected_indices) <= set(range(len(columns))):
                features_by_tensor[node.output[0]] = [
                    columns[int(selected_index)] for selected_index in selected_indices
                ]
