"""Parses an ONNX model. The onnxruntime session is created at the first prediction."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import onnx
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import ModelError, TableError, format_names
from shapward.models.base import Model, Task, TreeModel
from shapward.models.callable_model import is_probability_matrix, validate_output
from shapward.models.formats.onnx.categories import find_encoder_categories, find_imputer_sentinels
from shapward.models.formats.onnx.trees import find_trees
from shapward.models.formats.onnx.validation import check_trees, parse_and_validate_model, read_attributes
from shapward.models.limits import check_shape
from shapward.models.native import NativePrediction, NativePredictor
from shapward.models.schema.column_matching import make_placeholder_names, normalize_for_matching
from shapward.models.schema.encoding import InputSchema, encode_table, to_numeric
from shapward.trees.ensemble import Ensemble

_BATCH_SIZE = 4_096
"""Rows per inference call, chosen so that intermediate tensors fit in the CPU cache."""

_MAX_BATCH_SIZE = 1 << 16
_SAMPLE_ROW_COUNT = 32
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)


class _InputSpec(NamedTuple):
    name: str
    dtype: np.dtype
    row_shape: tuple[int, ...]
    """The input shape without the batch dimension."""
    batch_size: int
    """The fixed batch size, or 0 if the batch dimension is dynamic."""

    @property
    def n_columns(self) -> int:
        return int(np.prod(self.row_shape, dtype=object))


class _OnnxGraph:
    """A validated graph with a lazily created inference session."""

    def __init__(self, content: bytes, output_name: str, input_specs: tuple[_InputSpec, ...]) -> None:
        self._content, self._output_name, self.input_specs = content, output_name, input_specs

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # Fatal only: log messages may contain input values.
        return onnxruntime.InferenceSession(self._content, options, providers=["CPUExecutionProvider"])

    def predict_table(self, table: pd.DataFrame) -> NativePrediction:
        """Run the graph on the feature columns `table`, with no conversion but to the input types."""
        inputs, column_offset = [], 0
        for input_spec in self.input_specs:
            columns = table.iloc[:, column_offset : column_offset + input_spec.n_columns]
            column_offset += input_spec.n_columns
            if input_spec.dtype.kind == "O":
                inputs.append(columns.astype(object).map(_format_string_input).to_numpy(object))
            else:
                inputs.append(columns.to_numpy(np.float64, na_value=np.nan))
        return NativePrediction(response=self.run_inference(inputs))

    def run_inference(self, inputs: Sequence[np.ndarray]) -> FloatArray:
        """Return the output (n_rows, n_columns) for `inputs`, which has one array (n_rows, k) per input."""
        fixed_batch_size, n_rows = self.input_specs[0].batch_size, len(inputs[0])
        batch_size, outputs = fixed_batch_size or _BATCH_SIZE, []
        for start in range(0, n_rows, batch_size):
            row_count = min(batch_size, n_rows - start)
            padded_count = fixed_batch_size or row_count
            input_feed = {}
            for input_spec, values in zip(self.input_specs, inputs, strict=True):
                batch = np.ascontiguousarray(values[start : start + batch_size], input_spec.dtype)
                input_feed[input_spec.name] = np.resize(batch, (padded_count, *input_spec.row_shape))
            outputs.append(self._run_batch(input_feed, padded_count)[:row_count])
        return np.concatenate(outputs)

    def _run_batch(self, input_feed: dict[str, np.ndarray], n_rows: int) -> FloatArray:
        try:
            return np.asarray(self._session.run([self._output_name], input_feed)[0], np.float64).reshape(
                n_rows, -1
            )
        except Exception as error:  # The onnxruntime exceptions have no narrower base class.
            raise ModelError(f"The ONNX model failed to run: {str(error)[:300]}") from None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class OnnxModel(Model):
    graph: _OnnxGraph
    categories_by_normalized_text: Mapping[str, str]
    """The string categories of the graph's encoders, keyed by `normalize_for_matching`."""

    def bind_tables(self, *tables: pd.DataFrame, ignored_columns: Iterable[object] = ()) -> Model:
        """Bind the model, and set the task to "unknown" if a classifier's outputs are not probabilities."""
        model = super().bind_tables(*tables, ignored_columns=ignored_columns)
        assert isinstance(model, OnnxModel)
        if model.task not in ("binary", "multiclass") or not tables or tables[0].empty:
            return model
        rows = encode_table(
            tables[0][:_SAMPLE_ROW_COUNT], model.features, model.categories, model.input_schema
        )
        output = model.graph.run_inference(model._build_inputs(rows))
        return model if is_probability_matrix(output) else replace(model, task="unknown")

    def predict_margin(self, rows: FloatArray) -> FloatArray:
        margins = np.empty((len(rows), self.n_outputs))
        for start in range(0, len(rows), _MAX_BATCH_SIZE):
            inputs = self._build_inputs(rows[start : start + _MAX_BATCH_SIZE])
            margins[start : start + _MAX_BATCH_SIZE] = validate_output(self.graph.run_inference(inputs), self)
        return margins

    def _build_inputs(self, rows: FloatArray) -> list[np.ndarray]:
        rows, inputs, column_offset = self.restore_sentinels(rows), [], 0
        for input_spec in self.graph.input_specs:
            columns = range(column_offset, column_offset + input_spec.n_columns)
            if input_spec.dtype.kind == "O":
                input_values = np.column_stack([self._build_string_input(rows, j) for j in columns])
            else:
                input_values = self._build_numeric_input(rows, columns)
            if input_spec.dtype.kind not in "Of":
                if np.isnan(input_values).any():
                    raise TableError(
                        f"The model's input {input_spec.name!r} has dtype {input_spec.dtype}, which cannot "
                        "represent missing values. Impute them, or drop those rows."
                    )
                input_values = np.rint(input_values)
            inputs.append(input_values)
            column_offset += input_spec.n_columns
        return inputs

    def _build_numeric_input(self, rows: FloatArray, columns: range) -> FloatArray:
        """Return `columns` of `rows`, with codes decoded to the numeric categories that encoders expect."""
        input_values = rows[:, columns.start : columns.stop]
        categorical_features = [j for j in self.input_schema.text_features if j in columns]
        input_values = input_values.copy() if categorical_features else input_values
        for j in categorical_features:
            name = self.features[j]
            numeric_categories = to_numeric(pd.Series([*self.categories[name], np.nan], name=name))
            input_values[:, j - columns.start] = numeric_categories[
                np.nan_to_num(rows[:, j], nan=-1).astype(np.intp)
            ]
        return input_values

    def _build_string_input(self, rows: FloatArray, j: int) -> np.ndarray:
        """Decode categorical feature `j` of `rows` to strings. A missing value becomes the empty string."""
        category_names = map(_format_string_input, self.categories[self.features[j]])
        input_strings = np.array(
            [
                *(
                    self.categories_by_normalized_text.get(normalize_for_matching(category), category)
                    for category in category_names
                ),
                "",
            ],
            object,
        )
        return input_strings[np.nan_to_num(rows[:, j], nan=-1).astype(np.intp)]


def _format_string_input(value: Any) -> str:
    if pd.isna(value):
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def read_onnx(content: bytes) -> Model:
    proto = parse_and_validate_model(content)
    graph = proto.graph
    constants = {tensor.name for tensor in graph.initializer}
    input_specs = tuple(
        _read_input_spec(value_info) for value_info in graph.input if value_info.name not in constants
    )
    column_counts = [input_spec.n_columns for input_spec in input_specs]
    classes = _read_class_labels(graph)
    _drop_zipmap(graph)
    _merge_class_columns(graph)
    output_name, n_output_columns = _select_output(graph)
    task = _infer_task(graph, output_name, n_output_columns, classes)
    _orient_svm_scores(graph, output_name, classes)
    n_output_columns = len(classes) if classes else n_output_columns
    n_outputs = 1 if n_output_columns == 2 and (classes or task == "binary") else n_output_columns
    check_shape(sum(column_counts), n_outputs)

    has_feature_names = len(input_specs) > 1 and set(column_counts) == {1}
    features = (
        tuple(input_spec.name for input_spec in input_specs)
        if has_feature_names
        else make_placeholder_names(sum(column_counts))
    )
    string_features = np.flatnonzero(
        np.repeat([input_spec.dtype.kind == "O" for input_spec in input_specs], column_counts)
    )
    column_ends = accumulate(column_counts)
    features_by_input = {
        input_spec.name: range(end - input_spec.n_columns, end)
        for input_spec, end in zip(input_specs, column_ends, strict=True)
    }
    model_fields: dict[str, Any] = {
        "objective": "onnx",
        "task": task,
        "classes": classes,
        "n_outputs": n_outputs,
    }
    check_trees(proto)
    onnx_graph = _OnnxGraph(proto.SerializeToString(), output_name, input_specs)
    model_fields["native_predictor"] = NativePredictor("ONNX Runtime", onnx_graph.predict_table)
    dtype = input_specs[0].dtype
    has_uniform_float_inputs = dtype in (np.float32, np.float64) and all(
        input_spec.dtype == dtype and len(input_spec.row_shape) == 1 for input_spec in input_specs
    )
    if has_uniform_float_inputs and (trees := find_trees(graph, output_name, features_by_input, dtype)):
        model_fields["n_outputs"] = len(trees.ensembles)  # Exporters often declare one column for several.
        if classes and trees.link == "identity" and not _has_probability_range(trees.ensembles):
            model_fields["task"] = "unknown"
        return TreeModel(
            features=features,
            input_schema=InputSchema(has_feature_names=has_feature_names),
            **trees._asdict(),
            **model_fields,
        )

    encoder_categories = find_encoder_categories(graph, features_by_input)
    return OnnxModel(
        features=features,
        categories={features[j]: categories for j, categories in encoder_categories.items()},
        input_schema=InputSchema(
            has_feature_names=has_feature_names,
            text_features=tuple(sorted({*string_features.tolist(), *encoder_categories})),
            feature_sentinels=find_imputer_sentinels(graph, features_by_input),
        ),
        graph=onnx_graph,
        categories_by_normalized_text=_index_categories_by_normalized_text(graph),
        **model_fields,
    )


def _read_input_spec(value_info: onnx.ValueInfoProto) -> _InputSpec:
    tensor_type = value_info.type.tensor_type
    dimension_sizes = [dimension.dim_value for dimension in tensor_type.shape.dim]
    if (
        not dimension_sizes
        or min(dimension_sizes[1:], default=1) < 1
        or not 0 <= dimension_sizes[0] <= _MAX_BATCH_SIZE
    ):
        raise ModelError(
            f"The ONNX input {value_info.name!r} has shape {dimension_sizes}. It must be (rows, columns), "
            "such as [None, 10]."
        )
    return _InputSpec(
        value_info.name,
        onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type),
        tuple(dimension_sizes[1:]),
        dimension_sizes[0],
    )


def _read_class_labels(graph: onnx.GraphProto) -> tuple[Any, ...] | None:
    """Return the class labels from the last `classlabels_*` attribute or `classes` tensor, or None."""
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_"):
                return tuple(attribute.ints) or tuple(label.decode() for label in attribute.strings)
        if node.op_type == "ArrayFeatureExtractor" and node.input[0].startswith("classes"):
            label_tensors = (tensor for tensor in graph.initializer if tensor.name == node.input[0])
            return next(
                (
                    tuple(onnx.numpy_helper.to_array(label_tensor).ravel().tolist())
                    for label_tensor in label_tensors
                ),
                None,
            )
    return None


def _drop_zipmap(graph: onnx.GraphProto) -> None:
    """Replace ZipMap outputs by tensors in place: a dictionary per row costs more than the inference."""
    for node in graph.node:
        for value_info in graph.output:
            if node.op_type == "ZipMap" and value_info.name == node.output[0]:
                node.CopyFrom(onnx.helper.make_node("Identity", list(node.input), [value_info.name]))
                value_info.CopyFrom(
                    onnx.helper.make_tensor_value_info(value_info.name, onnx.TensorProto.FLOAT, None)
                )


def _merge_class_columns(graph: onnx.GraphProto) -> None:
    """Replace, in place, outputs that are all slices of one tensor by that tensor (`zipmap="columns"`)."""
    float_outputs = _get_float_outputs(graph)
    source_nodes = [_find_source_node(graph, value_info.name) for value_info in float_outputs]
    if len(source_nodes) < 2 or any(node.op_type != "Slice" for node in source_nodes):
        return
    if len(source_names := {node.input[0] for node in source_nodes}) == 1:
        for value_info in float_outputs:
            graph.output.remove(value_info)
        element_type = float_outputs[0].type.tensor_type.elem_type
        graph.output.append(
            onnx.helper.make_tensor_value_info(source_names.pop(), element_type, [None, len(float_outputs)])
        )


def _get_float_outputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [
        value_info for value_info in graph.output if value_info.type.tensor_type.elem_type in _FLOAT_TYPES
    ]


def _find_source_node(graph: onnx.GraphProto, tensor_name: str) -> onnx.NodeProto:
    """Return the node that computes the values of `tensor_name`, skipping changes of type and shape."""
    producer_nodes = {name: node for node in graph.node for name in node.output}
    node = producer_nodes[tensor_name]
    while node.op_type in ("Identity", "Cast", "Reshape", "Squeeze") and node.input[0] in producer_nodes:
        node = producer_nodes[node.input[0]]
    return node


def _select_output(graph: onnx.GraphProto) -> tuple[str, int]:
    """Return the name and column count of the only float output, or else of the only probability output."""
    float_outputs = _get_float_outputs(graph)
    if not float_outputs:
        raise ModelError("The ONNX model has no float output. Export it with probabilities or scores.")
    candidates = [
        value_info for value_info in float_outputs if "prob" in value_info.name.lower()
    ] or float_outputs
    if len(candidates) > 1:
        raise ModelError(
            f"The ONNX model has several outputs: {format_names(output.name for output in candidates)}. "
            "Keep the one to explain, with onnx.utils.extract_model(path, new_path, inputs, [output])."
        )
    dimension_sizes = [
        max(dimension.dim_value, 1) for dimension in candidates[0].type.tensor_type.shape.dim[1:]
    ]
    return candidates[0].name, int(np.prod(dimension_sizes, dtype=object))


def _orient_svm_scores(graph: onnx.GraphProto, output_name: str, classes: tuple[Any, ...] | None) -> None:
    """Negate, in place, the pairwise score of an SVMClassifier, which is positive for the first class."""
    node = _find_source_node(graph, output_name)
    attributes = read_attributes(node) if node.op_type == "SVMClassifier" else {}
    if not attributes.get("vectors_per_class") or attributes.get("prob_a"):
        return
    if len(classes or ()) > 2:
        raise ModelError(
            "The ONNX model's scores are for pairs of classes. Export the SVC with "
            "decision_function_shape='ovr' or with probabilities."
        )
    if attributes.get("post_transform", b"NONE") == b"NONE":
        score_name, node.output[1] = node.output[1], f"{node.output[1]}/pairwise"
        graph.node.insert(
            list(graph.node).index(node) + 1, onnx.helper.make_node("Neg", [node.output[1]], [score_name])
        )


def _has_probability_range(ensembles: Sequence[Ensemble]) -> bool:
    """Return whether the sum of the trees is in [0, 1] for every output and every combination of leaves."""
    for ensemble in ensembles:
        leaf_values = np.where(ensemble.feature < 0, ensemble.value, np.nan)
        bounds = [
            ensemble.base_margin + extreme.reduceat(leaf_values, ensemble.tree_offsets[:-1]).sum()
            for extreme in (np.fmin, np.fmax)
        ]
        if not is_probability_matrix(np.array(bounds)[:, None]):
            return False
    return True


def _infer_task(
    graph: onnx.GraphProto, output_name: str, n_output_columns: int, classes: tuple[Any, ...] | None
) -> Task:
    """Infer the task from `graph`. `OnnxModel.bind_tables` checks a classifier's output on actual rows."""
    output_node = _find_source_node(graph, output_name)
    if (
        classes is None
        and output_node.op_type != "Softmax"
        and (output_node.op_type != "Sigmoid" or n_output_columns > 1)
    ):
        return "regression" if output_node.op_type.endswith("Regressor") else "unknown"
    for node in graph.node:
        if node.op_type in ("LinearClassifier", "SVMClassifier"):
            node_attributes = read_attributes(node)
            if node_attributes.get("post_transform", b"NONE") == b"NONE" and not node_attributes.get(
                "prob_a"
            ):
                return "unknown"
    return "binary" if (len(classes) if classes else n_output_columns) <= 2 else "multiclass"


def _index_categories_by_normalized_text(graph: onnx.GraphProto) -> dict[str, str]:
    categories = {
        category.decode()
        for node in graph.node
        for attribute in node.attribute
        if attribute.name in ("cats_strings", "keys_strings")
        for category in attribute.strings
    }
    normalized_counts = Counter(map(normalize_for_matching, categories))
    return {
        normalize_for_matching(category): category
        for category in categories
        if normalized_counts[normalize_for_matching(category)] == 1
    }
