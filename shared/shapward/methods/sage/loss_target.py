"""The evaluation target of SAGE: the outcome of each row and the loss function for the model's task."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import ModelError, OptionError
from shapward.games import evaluators
from shapward.methods.sage.losses import LOSSES_BY_NAME, CrossEntropy, Loss
from shapward.methods.sage.options import SageOptions
from shapward.models.base import Model
from shapward.outcomes.base import OutcomeType
from shapward.outcomes.binary import BINARY
from shapward.outcomes.continuous import CONTINUOUS
from shapward.outcomes.count import COUNT
from shapward.outcomes.multiclass import MULTICLASS
from shapward.outcomes.parsing import read_outcome
from shapward.outcomes.registry import TYPES_BY_MODEL_TASK

_UNSUPPORTED_TASK_REASONS = {
    "survival": "a censored time has no per-row loss",
    "ranking": "its scores are comparable only within one query",
}
_TASK_INFERENCE_ROW_COUNT = 1_000
_PROBABILITY_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class LossTarget:
    """A model, its loss and the rows with an observed outcome. Arrays have shape (n_rows,) unless noted."""

    model: Model
    loss: Loss
    rows: FloatArray  # (n_rows, n_features)
    y: FloatArray
    output_indices: IntArray
    """The index of the output that predicts each row's outcome: its class index for a multiclass model."""
    complement_mask: BoolArray
    """True where the single output of a binary classifier is the probability of the unobserved class."""
    notes: tuple[str, ...]
    _margin_cache: dict[bytes, FloatArray] = field(default_factory=dict)

    def get_margins(self, row_indices: IntArray) -> FloatArray:
        """Return the model's margins for `row_indices`, cached because blocks are evaluated repeatedly."""
        if (cache_key := row_indices.tobytes()) not in self._margin_cache:
            self._margin_cache[cache_key] = evaluators.PredictionFunction(
                self.model, self.response_function.output_indices, use_response=False
            )(self.rows[row_indices])
        return self._margin_cache[cache_key]

    def compute_responses(self, row_indices: IntArray) -> FloatArray:
        return self.model.compute_response(self.get_margins(row_indices))

    @cached_property
    def response_function(self) -> evaluators.PredictionFunction:
        """The function from encoded rows to the model's responses (n_rows, n_outputs)."""
        return evaluators.PredictionFunction(self.model, range(self.model.n_outputs), use_response=True)

    def select_predictions(self, responses: FloatArray, row_indices: IntArray) -> FloatArray:
        """Return the loss function's input (..., n_rows) from `responses` (..., n_rows, n_outputs)."""
        selected_responses = responses[..., np.arange(len(row_indices)), self.output_indices[row_indices]]
        return np.where(self.complement_mask[row_indices], 1 - selected_responses, selected_responses)

    def compute_losses(self, responses: FloatArray, row_indices: IntArray) -> FloatArray:
        return self.loss(self.y[row_indices], self.select_predictions(responses, row_indices))

    @cached_property
    def one_hot_target(self) -> FloatArray:
        """The responses that minimize the loss, of shape (n_rows, n_outputs)."""
        target_responses = np.zeros((len(self.y), self.model.n_outputs))
        target_responses[np.arange(len(self.y)), self.output_indices] = np.where(
            self.complement_mask, 1 - self.y, self.y
        )
        return target_responses

    def compute_quadratic_loss_weights(self, mean_response: FloatArray) -> FloatArray:
        """Return the weights (n_outputs,) of a quadratic approximation of the loss at `mean_response`."""
        if self.model.n_outputs > 1:
            return 1 / (2 * np.maximum(mean_response, 1e-3))
        return self.loss.compute_curvature(mean_response, mean_response)


def build_loss_target(
    options: SageOptions, model: Model, rows: FloatArray, outcome_values: pd.Series
) -> LossTarget:
    """Validate `outcome_values` and `options.loss` against `model`, and return the `LossTarget`."""
    if model.task in _UNSUPPORTED_TASK_REASONS:
        raise ModelError(
            f"SAGE does not support a {model.task} model ({model.objective}): "
            f"{_UNSUPPORTED_TASK_REASONS[model.task]}. Use `shapley` to rank its features."
        )
    task = _infer_task(options, model, rows, outcome_values) if model.task == "unknown" else model.task
    if model.n_outputs > 1 and task != "multiclass":
        raise ModelError(
            f"`model` has {model.n_outputs} outputs that are not class probabilities, but SAGE supports only "
            "one outcome. Pass a single-output model or a multiclass classifier."
        )
    default_loss = TYPES_BY_MODEL_TASK[task].sage_loss
    loss = LOSSES_BY_NAME[default_loss if options.loss == "auto" else options.loss]
    if loss.name != default_loss and not _is_compatible_loss(loss, task, model):
        raise OptionError(
            f"loss={loss.name!r} cannot score the predictions of a {task} model. Use loss={default_loss!r}."
        )

    outcome_type = _select_outcome_type(task, model, loss)
    classes = _resolve_classes(options, model, outcome_type)
    outcome = read_outcome(outcome_values, outcome_type, positive=options.positive, classes=classes)
    observed_indices = outcome.observed_indices
    y, output_indices, complement_mask = (
        outcome.values[observed_indices],
        np.zeros(len(observed_indices), np.int64),
        np.zeros(len(observed_indices), bool),
    )
    if model.n_outputs > 1:
        if (y % 1).any():
            raise OptionError(
                f"outcome={outcome.name!r} has fractional values, but a model with {model.n_outputs} "
                "outputs requires class labels."
            )
        y, output_indices = np.ones(len(y)), y.astype(np.int64)
    elif isinstance(loss, CrossEntropy):
        y, complement_mask = np.maximum(y, 1 - y), y < 0.5
    observed_rows = rows if len(observed_indices) == len(rows) else rows[observed_indices]
    return LossTarget(model, loss, observed_rows, y, output_indices, complement_mask, outcome.notes)


def _select_outcome_type(task: str, model: Model, loss: Loss) -> OutcomeType:
    """Select by the number of outputs for a classifier, and by `loss` for a regression or count model."""
    if task in ("binary", "multiclass"):
        return MULTICLASS if model.n_outputs > 2 else BINARY
    return COUNT if loss.name == COUNT.sage_loss else CONTINUOUS


def _is_compatible_loss(loss: Loss, task: str, model: Model) -> bool:
    if loss.name == "poisson-deviance":
        return task == "regression" and model.link == "log"
    return loss.name == "squared-error" and task != "multiclass"


def _resolve_classes(
    options: SageOptions, model: Model, outcome_type: OutcomeType
) -> tuple[object, ...] | None:
    class_count = max(model.n_outputs, 2)
    if options.classes is None:
        return model.classes or tuple(range(class_count))
    if outcome_type not in (BINARY, MULTICLASS):
        raise OptionError(f"`classes` applies only to classifiers, but model.task={model.task!r}. Omit it.")
    if len(options.classes) != class_count or len(set(options.classes)) != class_count:
        raise OptionError(
            f"`classes` must list {class_count} distinct labels, one per model class, got "
            f"{len(options.classes)} ({len(set(options.classes))} distinct)."
        )
    return tuple(options.classes)


def _infer_task(options: SageOptions, model: Model, rows: FloatArray, outcome_values: pd.Series) -> str:
    """Infer the task of a `model` with task "unknown" from its predictions and `outcome_values`."""
    predictions = model.compute_response(
        model.predict_margin(rows[:: -(-len(rows) // _TASK_INFERENCE_ROW_COUNT)])
    )
    is_in_unit_interval = bool((np.abs(predictions - 0.5) <= 0.5 + _PROBABILITY_TOLERANCE).all())
    if model.n_outputs > 1:
        return (
            "multiclass"
            if is_in_unit_interval and np.allclose(predictions.sum(1), 1, atol=_PROBABILITY_TOLERANCE)
            else "regression"
        )
    if options.loss == "poisson-deviance":
        return "count" if (predictions >= 0).all() else "regression"
    has_two_classes = (
        options.positive is not None or options.classes is not None or outcome_values.nunique() == 2
    )
    if options.loss == "squared-error" or (options.loss == "auto" and not has_two_classes):
        return "regression"
    if is_in_unit_interval and not np.isin(predictions, (0, 1)).all():
        return "binary"
    raise ModelError(
        f"outcome={str(outcome_values.name)!r} is binary, but the predictions of `model` are not "
        "probabilities. Pass a model that returns probabilities, or set loss='squared-error'."
    )
