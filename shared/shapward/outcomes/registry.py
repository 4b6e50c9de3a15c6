"""The outcome types, by the strings that models and stored results use for them."""

from shapward.outcomes.base import OutcomeType, TrainableOutcomeType, TrainingTask
from shapward.outcomes.binary import BINARY
from shapward.outcomes.continuous import CONTINUOUS
from shapward.outcomes.count import COUNT
from shapward.outcomes.multiclass import MULTICLASS

TYPES_BY_MODEL_TASK: dict[str, OutcomeType] = {
    "regression": CONTINUOUS,
    "binary": BINARY,
    "count": COUNT,
    "multiclass": MULTICLASS,
}
"""Keyed by `Model.task`."""

TYPES_BY_TRAINING_TASK: dict[TrainingTask, TrainableOutcomeType] = {
    outcome_type.training_task: outcome_type for outcome_type in (CONTINUOUS, BINARY)
}
"""Keyed by `TrainResult.task`."""
