"""A model that applies fitted transformers, and then a final model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from shapward.array_types import FloatArray
from shapward.models.base import Model
from shapward.models.callable_model import FunctionModel
from shapward.models.schema.encoding import encode_table


def encode_step_output(model: Model, table: Any, *, sparse_as_missing: bool) -> FloatArray:
    """Encode `table`, a transformer's array, sparse matrix or DataFrame, by position for `model`.

    With `sparse_as_missing`, the unstored entries of a sparse matrix are NaN instead of zero, as in XGBoost.
    """
    if sparse.issparse(table) and sparse_as_missing:
        coo_matrix, table = table.tocoo(), np.full(table.shape, np.nan)
        table[coo_matrix.row, coo_matrix.col] = coo_matrix.data
    elif sparse.issparse(table):
        table = table.toarray()
    frame = pd.DataFrame(table, copy=False).set_axis(model.features, axis="columns")
    if model.input_schema.unassigned_categories:
        model = model.bind_tables(frame)
    return encode_table(frame, model.features, model.categories, model.input_schema)


@dataclass(frozen=True)
class PipelineFunction:
    steps: Sequence[Any]
    final_model: Model
    columns: tuple[str, ...] | None
    """The columns that the first step was fitted on, including those that it drops."""
    sparse_as_missing: bool

    def __call__(self, table: Any) -> Any:
        if isinstance(self.final_model, FunctionModel):
            return self.final_model.function(self._apply_steps(table))
        return self.final_model.predict_margin(self.encode_final_input(table))

    def encode_final_input(self, table: Any) -> FloatArray:
        """Return the encoded rows that `final_model` receives for `table`."""
        return encode_step_output(
            self.final_model, self._apply_steps(table), sparse_as_missing=self.sparse_as_missing
        )

    def _apply_steps(self, table: Any) -> Any:
        if self.columns is not None:
            table = table.reindex(columns=self.columns)
        for step in self.steps:
            table = step.transform(table)
        return table
