"""The interface of an outcome type, and an encoded outcome column.

Behaviour that belongs to a higher layer (metrics, regression tests, report sections) is selected there, from
a table keyed by outcome type.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray, IntArray

TrainingTask = Literal["continuous", "binary"]


class LabelScaling(NamedTuple):
    """XGBoost is fitted to `(y - offset) / scale`, starting from `initial_margin`."""

    base_score: float
    initial_margin: float
    offset: float = 0
    scale: float = 1


class OutcomeType(ABC):
    """The base interface of outcome types, sufficient for SAGE. Each concrete subclass has one instance."""

    sage_loss: ClassVar[str]
    """The name of the loss that `loss="auto"` selects."""

    @abstractmethod
    def encode_column(
        self, column: pd.Series, categories: list[Any], positive: Any, classes: Sequence[Any] | None
    ) -> FloatArray:
        """Convert `column`, whose distinct non-missing values are `categories`, to an array (n_rows,).

        The caller overwrites the values of missing rows.
        """


class TrainableOutcomeType(OutcomeType):
    """A type that `train`, `study`, `validity` and `patterns` also support."""

    training_task: ClassVar[TrainingTask]
    """Stored as `TrainResult.task`."""
    xgboost_objective: ClassVar[str]
    primary_metric: ClassVar[str]
    primary_metric_label: ClassVar[str]
    margin_units: ClassVar[str | None] = None
    """The units of a trained model's margin. None means the units of the outcome."""
    inverted_prediction_note: ClassVar[str | None] = None
    """Shown when the predictions correlate negatively with the outcome."""

    @abstractmethod
    def get_strata(self, y: FloatArray) -> IntArray:
        """Return each row's stratum for a stratified split."""

    @abstractmethod
    def fit_label_scaling(self, y: FloatArray) -> LabelScaling:
        """Return the scaling for training rows with the outcomes `y`."""

    @abstractmethod
    def compute_validation_losses(self, labels: FloatArray, margins: FloatArray, scale: float) -> FloatArray:
        """Return each row's loss in unscaled units. `labels` and `margins` are in multiples of `scale`."""

    @abstractmethod
    def convert_to_margin(self, prediction: float) -> float:
        """Apply the link function of `xgboost_objective`."""

    def get_class_labels(self, column: pd.Series, y: FloatArray) -> tuple[Any, Any] | None:
        """Return the class labels to store in a trained model, given `column` and its encoding `y`."""
        return None

    def count_events(self, y: FloatArray) -> dict[str, int]:
        """Return the type's additional entries of `TrainResult.accounting`."""
        return {}

    def list_training_notes(self, y: FloatArray) -> list[str]:
        """Return notes on how training interprets `y`."""
        return []


@dataclass(frozen=True, eq=False)
class Outcome:
    name: str
    type: OutcomeType
    values: FloatArray
    """Shape (n_rows,): the number, 1 for a case, or the class index. NaN where the outcome is missing."""
    notes: tuple[str, ...]
    case_level: str | None = None
    """The categories that a binary outcome encodes as 1, as text."""

    @property
    def observed_indices(self) -> IntArray:
        """The indices of the rows with a non-missing outcome."""
        return np.flatnonzero(~np.isnan(self.values))

    @property
    def trainable_type(self) -> TrainableOutcomeType:
        """`type`, narrowed for the methods that accept only a `TrainableOutcomeType`."""
        assert isinstance(self.type, TrainableOutcomeType)
        return self.type
