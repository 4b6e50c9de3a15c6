"""Evaluators, which compute the model's mean prediction over a sampler's draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import ModelError
from shapward.games.samplers.base import DrawBatch
from shapward.games.samplers.coordinate_transforms import CategoryTransform, FeatureTransforms, RankTransform
from shapward.models.base import LinearModel, Model, TreeModel
from shapward.trees.bitsliced.compiler import (
    DRAWS_PER_LANE,
    ZERO_CODE,
    Program,
    QuantizedThresholds,
    SplitConditions,
    compile_trees,
    compute_rightmost_margin,
    quantize_thresholds,
)
from shapward.trees.bitsliced.deep_trees import (
    MAX_DEEP_TREE_FEATURES,
    DeepTrees,
    allocate_deep_scratch,
    build_deep_trees,
    run_deep_trees,
)
from shapward.trees.bitsliced.kernels import allocate_scratch, run_program
from shapward.trees.bitsliced.quantization import write_row_ranks
from shapward.trees.ensemble import Ensemble
from shapward.trees.simd import LANES

MAX_BATCH_ELEMENTS = 2_000_000
"""Approximate number of array elements passed to the model in one prediction call."""


class PredictionFunction:
    """The function to explain: the outputs `output_indices` of `model`, on the margin or response scale."""

    def __init__(self, model: Model, output_indices: Sequence[int], use_response: bool) -> None:
        self.model, self.output_indices = model, list(output_indices)
        self.applies_link = use_response and model.link != "identity"

    def __call__(self, rows: FloatArray) -> FloatArray:
        predictions = self.transform_margin(self.model.predict_margin(np.ascontiguousarray(rows)))
        if not np.isfinite(predictions).all():
            raise ModelError(
                "model returned a NaN or infinite prediction for an observed or sampled row. If it is "
                "defined only within the range of the data, use method='marginal' or approach='copula'."
            )
        return predictions

    def transform_margin(self, margin: FloatArray) -> FloatArray:
        return (self.model.compute_response(margin) if self.applies_link else margin)[
            ..., self.output_indices
        ]


class Evaluator(Protocol):
    seconds_per_draw: float
    """Estimated CPU time of one draw. It determines the choice of evaluator and the shard size."""

    def compute_means(self, rows: FloatArray, batches: Iterable[DrawBatch]) -> Iterator[FloatArray]:
        """Yield the mean prediction of each of `batches` for `rows`, with shape (n_lanes, n_outputs)."""

    def predict_rows(self, rows: FloatArray) -> FloatArray:
        """Return predictions (n_rows, n_outputs) for many `rows`, possibly with float32 precision."""


def choose_evaluator(prediction_function: PredictionFunction, categorical_mask: BoolArray) -> Evaluator:
    model = prediction_function.model
    if isinstance(model, LinearModel):
        return PredictEvaluator(prediction_function, 0.0)
    if not isinstance(model, TreeModel):
        return PredictEvaluator(prediction_function, 5e-6)
    # Cost model: one path per draw (traversal); all splits (bit slicing) or visited ones (pruning) per 512.
    ensembles = _get_required_ensembles(prediction_function, model)
    split_counts = np.concatenate([np.diff(ensemble.tree_offsets) // 2 for ensemble in ensembles])
    thresholds = ensembles[0].threshold[ensembles[0].feature >= 0][:50_000]
    distinct_fraction = len(np.unique(thresholds)) / max(len(thresholds), 1)
    candidates: list[Evaluator] = [
        PredictEvaluator(prediction_function, 2e-9 * np.log2(2 * split_counts + 2).sum())
    ]
    if split_counts.sum() < 2e6 and all(
        ensemble.category_sets.shape[1] < ZERO_CODE - 4 for ensemble in ensembles
    ):
        seconds_per_split = (4e-12 if prediction_function.applies_link else 2e-12) + (
            3e-12 if split_counts.sum() < 20_000 else 1.2e-11
        ) * distinct_fraction
        candidates.append(
            BitSlicedEvaluator(
                prediction_function, model, categorical_mask, seconds_per_split * split_counts.sum()
            )
        )
    is_numeric = all((ensemble.category_set < 0).all() for ensemble in ensembles)
    if (
        is_numeric
        and not prediction_function.applies_link
        and len(categorical_mask) <= MAX_DEEP_TREE_FEATURES
    ):
        visited_split_count = np.minimum(split_counts, 13 * split_counts**0.5).sum()
        candidates.append(
            PruningEvaluator(prediction_function, model, categorical_mask, 1.2e-11 * visited_split_count)
        )
    return min(candidates, key=lambda candidate: candidate.seconds_per_draw)


def _get_required_ensembles(prediction_function: PredictionFunction, model: TreeModel) -> Sequence[Ensemble]:
    """Return the ensembles to evaluate. A link such as softmax requires the margins of all outputs."""
    return (
        model.ensembles
        if prediction_function.applies_link
        else [model.ensembles[i] for i in prediction_function.output_indices]
    )


class PredictEvaluator:
    """Evaluator that materializes the draws as rows and passes them to the model in large batches."""

    def __init__(self, prediction_function: PredictionFunction, model_seconds: float) -> None:
        self._prediction_function = prediction_function
        self.seconds_per_draw = model_seconds + 2e-8 * len(prediction_function.model.features)

    def compute_means(self, rows: FloatArray, batches: Iterable[DrawBatch]) -> Iterator[FloatArray]:
        pending_batches: list[DrawBatch] = []
        rows, element_count = np.ascontiguousarray(rows), 0
        for draws in batches:
            pending_batches.append(draws)
            element_count += len(draws.set_of_lane) * draws.draw_pool.shape[2] * rows.shape[1]
            if element_count >= MAX_BATCH_ELEMENTS / 2:
                yield from self._evaluate_batches(rows, pending_batches)
                pending_batches, element_count = [], 0
        if pending_batches:
            yield from self._evaluate_batches(rows, pending_batches)

    def predict_rows(self, rows: FloatArray) -> FloatArray:
        return self._prediction_function(rows)

    def _evaluate_batches(self, rows: FloatArray, batches: list[DrawBatch]) -> list[FloatArray]:
        draw_count = batches[0].draw_pool.shape[2]
        batch_ends = np.cumsum([len(draws.set_of_lane) for draws in batches])
        lanes_per_chunk = max(1, MAX_BATCH_ELEMENTS // (draw_count * rows.shape[1]))
        means, row_buffer = [], np.empty((min(lanes_per_chunk, batch_ends[-1]) * draw_count, rows.shape[1]))
        for chunk_start in range(0, batch_ends[-1], lanes_per_chunk):
            filled_row_count = 0
            for draws, batch_start in zip(batches, [0, *batch_ends], strict=False):
                if lane_range := range(
                    max(chunk_start - batch_start, 0),
                    min(chunk_start + lanes_per_chunk - batch_start, len(draws.set_of_lane)),
                ):
                    filled_row_count += len(
                        draws.materialize_rows(
                            rows,
                            lane_range,
                            row_buffer[filled_row_count : filled_row_count + len(lane_range) * draw_count],
                        )
                    )
            predictions = self._prediction_function(row_buffer[:filled_row_count])
            means.append(predictions.reshape(-1, draw_count, predictions.shape[1]).mean(1))
        batch_means = np.split(np.concatenate(means), batch_ends[:-1])
        return [mean - draws.control_variate for mean, draws in zip(batch_means, batches, strict=True)]


class _TreeEvaluator(ABC):
    """Base class of the evaluators that run trees on quantized draws without materializing rows."""

    def __init__(
        self,
        prediction_function: PredictionFunction,
        model: TreeModel,
        categorical_mask: BoolArray,
        model_seconds: float,
    ) -> None:
        self._prediction_function, self._categorical_mask, self._ensembles = (
            prediction_function,
            categorical_mask,
            _get_required_ensembles(prediction_function, model),
        )
        self._margin_offsets = np.array([compute_rightmost_margin(ensemble) for ensemble in self._ensembles])
        self._threshold_cache: dict[int, tuple[FeatureTransforms, QuantizedThresholds]] = {}
        self.seconds_per_draw = model_seconds + 3e-10 * len(categorical_mask)

    @abstractmethod
    def _get_splits(self) -> tuple[IntArray, FloatArray]:
        """Return the feature index and the threshold of each split."""

    @abstractmethod
    def _create_kernel(self) -> Callable[..., None]:
        """Return the kernel, bound to the trees and to newly allocated scratch memory."""

    def compute_means(self, rows: FloatArray, batches: Iterable[DrawBatch]) -> Iterator[FloatArray]:
        kernel, rows = self._create_kernel(), np.array(rows, np.float64, order="C")
        for draws in batches:
            means = self._run_kernel(
                kernel, rows, draws, per_draw=self._prediction_function.applies_link
            ).mean(1)
            yield means.reshape(-1, means.shape[-1])[: len(draws.set_of_lane)] - draws.control_variate

    def predict_rows(self, rows: FloatArray) -> FloatArray:
        return self._prediction_function(rows)

    def _run_kernel(
        self, kernel: Callable[..., None], rows: FloatArray, draws: DrawBatch, per_draw: bool
    ) -> FloatArray:
        """Return predictions of shape (n_blocks, DRAWS if `per_draw` else 1, LANES, n_outputs)."""
        margin_increments = np.zeros(
            (
                len(self._margin_offsets),
                -(-len(draws.set_of_lane) // LANES),
                DRAWS_PER_LANE if per_draw else 1,
                LANES,
            )
        )
        kernel(
            self._get_quantized_thresholds(draws.transforms),
            draws.known_mask,
            rows,
            draws.centres,
            draws.draw_pool,
            draws.set_of_lane,
            margin_increments,
        )
        margins = margin_increments.transpose(1, 2, 3, 0) + self._margin_offsets
        return (
            self._prediction_function.transform_margin(margins)
            if self._prediction_function.applies_link
            else margins
        )

    def _get_quantized_thresholds(self, transforms: FeatureTransforms) -> QuantizedThresholds:
        if id(transforms) not in self._threshold_cache:
            split_features, split_thresholds = self._get_splits()
            coordinates, sort_order = np.empty(len(split_features)), np.argsort(split_features, kind="stable")
            splits_by_feature = np.split(
                sort_order, np.bincount(split_features, minlength=len(transforms)).cumsum()[:-1]
            )
            for transform, split_indices in zip(transforms, splits_by_feature, strict=True):
                coordinates[split_indices] = transform.transform_thresholds(split_thresholds[split_indices])
            self._threshold_cache[id(transforms)] = (
                transforms,
                quantize_thresholds(split_features, coordinates, self._categorical_mask),
            )
        return self._threshold_cache[id(transforms)][1]


class BitSlicedEvaluator(_TreeEvaluator):
    @cached_property
    def _compiled_trees(self) -> tuple[SplitConditions, Program]:
        return compile_trees(self._ensembles, len(self._categorical_mask))

    def _get_splits(self) -> tuple[IntArray, FloatArray]:
        slots = self._compiled_trees[0]
        return np.repeat(
            np.arange(len(self._categorical_mask)), np.diff(slots.feature_offsets[::2])
        ), slots.threshold

    def _create_kernel(self) -> Callable[..., None]:
        return partial(run_program, *self._compiled_trees, allocate_scratch(*self._compiled_trees))

    def predict_rows(self, rows: FloatArray) -> FloatArray:
        if (transforms := self._threshold_rank_transforms) is None:
            return super().predict_rows(rows)
        n_lanes, placeholder_row = -(-len(rows) // DRAWS_PER_LANE), np.zeros((1, rows.shape[1]))
        draw_pool, (*_, threshold_offsets, sorted_thresholds) = (
            np.empty((n_lanes, rows.shape[1], DRAWS_PER_LANE), np.float32),
            transforms.parameter_arrays,
        )
        write_row_ranks(
            np.require(rows.T, float, ["C", "W"]), sorted_thresholds, threshold_offsets, draw_pool
        )
        draws = DrawBatch(
            placeholder_row[0] > 0,
            transforms,
            placeholder_row.astype(np.float32),
            draw_pool,
            np.arange(n_lanes),
        )
        draw_predictions = self._run_kernel(self._create_kernel(), placeholder_row, draws, per_draw=True)
        return draw_predictions.swapaxes(1, 2).reshape(-1, draw_predictions.shape[-1])[: len(rows)]

    @cached_property
    def _threshold_rank_transforms(self) -> FeatureTransforms | None:
        """Transforms to ranks among the split thresholds, or None if the ranks do not fit in 16 bits."""
        slots = self._compiled_trees[0]
        thresholds_by_feature = [
            np.unique(np.append(feature_thresholds, -np.inf))
            for feature_thresholds in np.split(slots.threshold, slots.feature_offsets[2:-1:2])
        ]
        transforms = (
            CategoryTransform() if is_categorical else RankTransform(feature_thresholds)
            for is_categorical, feature_thresholds in zip(
                self._categorical_mask, thresholds_by_feature, strict=True
            )
        )
        return FeatureTransforms(transforms) if max(map(len, thresholds_by_feature)) < ZERO_CODE - 2 else None


class PruningEvaluator(_TreeEvaluator):
    @cached_property
    def _deep_trees(self) -> DeepTrees:
        return build_deep_trees(self._ensembles)

    def _get_splits(self) -> tuple[IntArray, FloatArray]:
        return self._deep_trees.splits["feature"], self._deep_trees.splits["threshold"]

    def _create_kernel(self) -> Callable[..., None]:
        return partial(run_deep_trees, self._deep_trees, allocate_deep_scratch(len(self._categorical_mask)))
