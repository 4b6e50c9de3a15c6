"""A cache of XGBoost DMatrix objects. Fits on the same rows share them, because they are costly to build."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any, Self
from weakref import WeakValueDictionary

from shapward.array_types import FloatArray, IntArray
from shapward.methods.train.cohort import Cohort
from shapward.methods.train.confounders import compute_adjusted_features, fit_confounders

_ACTIVE_POOLS: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_LOCK = threading.Lock()


def get_bin_count(n_rows: int) -> int:
    """Return `max_bin` for `n_rows`. On small tables, more bins fit noise and dominate the training time."""
    return 256 if n_rows >= 2000 else 64


class DMatrixPool:
    """A pool of training and optional validation matrices for fixed rows, with scaled labels."""

    def __init__(self, cohort: Cohort, rows: IntArray, validation_rows: IntArray | None) -> None:
        self._cohort, self._training_rows, self._validation_rows = cohort, rows, validation_rows
        self._idle_matrices: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self.scaling = cohort.outcome_type.fit_label_scaling(cohort.y[rows])

    @classmethod
    def get_shared_pool(cls, cohort: Cohort, rows: IntArray, validation_rows: IntArray | None) -> Self:
        """Return the pool for `cohort`, `rows` and `validation_rows`, cached while a fit references it."""
        key = cohort, rows.tobytes(), None if validation_rows is None else validation_rows.tobytes()
        with _LOCK:
            return _ACTIVE_POOLS.setdefault(key, cls(cohort, rows, validation_rows))

    @contextmanager
    def acquire_matrices(self) -> Iterator[dict[str, Any]]:
        """Yield matrices keyed by partition, for exclusive use because a fit sets their base margins."""
        try:
            matrices = self._idle_matrices.get_nowait()
        except Empty:
            matrices = self._build_matrices()
        yield matrices
        self._idle_matrices.put(matrices)

    def compute_labels(self, rows: IntArray) -> FloatArray:
        return (self._cohort.y[rows] - self.scaling.offset) / self.scaling.scale

    def _build_matrices(self) -> dict[str, Any]:
        import xgboost

        cohort, rows = self._cohort, self._training_rows
        confounder_step = fit_confounders(cohort, rows)
        feature_types = ["c" if name in cohort.categories else "float" for name in cohort.features]
        matrix_options: dict[str, Any] = {"nthread": 1}
        if (
            "c" in feature_types
        ):  # XGBoost parses `feature_types` in every round, which is 20% of a short round.
            matrix_options |= {"feature_types": feature_types, "enable_categorical": True}
        training_matrix = xgboost.QuantileDMatrix(
            compute_adjusted_features(cohort, confounder_step, rows),
            self.compute_labels(rows),
            max_bin=get_bin_count(len(rows)),
            **matrix_options,
        )
        if self._validation_rows is None:
            return {"training": training_matrix}
        validation_matrix = xgboost.DMatrix(
            compute_adjusted_features(cohort, confounder_step, self._validation_rows), **matrix_options
        )
        return {"training": training_matrix, "validation": validation_matrix}
