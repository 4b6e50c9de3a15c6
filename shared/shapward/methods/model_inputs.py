"""Input validation and encoding for every method that takes a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from shapward.array_types import BoolArray, FloatArray
from shapward.errors import OptionError, TableError
from shapward.groups.players import Players, resolve_players
from shapward.models.base import Model
from shapward.models.loading import load_model
from shapward.models.schema.conventions import share_declared_codes
from shapward.models.verification import verify_model
from shapward.options.base import Groups
from shapward.tables import get_row_ids, read_table
from shapward.tables.in_memory import InMemoryTable, convert_to_dataframe

TableLike: TypeAlias = InMemoryTable | str | PathLike[str]


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """A model with the data and the background encoded as its input matrices."""

    model: Model
    data: pd.DataFrame
    rows: FloatArray  # (rows, features)
    background: FloatArray  # (background rows, features)
    row_ids: pd.Index
    players: Players
    notes: tuple[str, ...]
    training_mask: BoolArray | None = None  # (rows,): True for training rows of the model; None if unknown

    def build_feature_table(self) -> pd.DataFrame:
        """Return `rows` as a DataFrame, with category codes decoded to category names."""
        table = pd.DataFrame(self.rows, self.row_ids, list(self.model.features))
        for feature_name, categories in self.model.categories.items():
            category_names, code_map = np.unique(
                [str(category) for category in categories], return_inverse=True
            )
            category_codes = np.append(code_map, -1)[table[feature_name].fillna(-1).to_numpy(int)]
            table[feature_name] = pd.Categorical.from_codes(category_codes, category_names)
        if self.model.training_metadata and self.training_mask is not None:
            # Parquet stores attrs, so the statistical methods also read these flags from a saved result.
            is_adjusted = self.model.training_metadata.confounders is not None
            table.attrs = {"seen": np.packbits(self.training_mask).tobytes().hex(), "adjusted": is_adjusted}
        return table

    def build_value_table(
        self, value_tensor: FloatArray, column_names: Iterable[str], level_name: str | None = None
    ) -> pd.DataFrame:
        """Convert `value_tensor` of shape (n_rows, n_names, n_outputs) to a DataFrame.

        With several outputs, the columns are a MultiIndex with the levels "output" and `level_name`.
        """
        columns = pd.Index(column_names)
        if value_tensor.shape[2] > 1:
            output_names = [
                str(output_name) for output_name in self.model.classes or range(self.model.n_outputs)
            ]
            columns = pd.MultiIndex.from_product([output_names, columns], names=["output", level_name])
        return pd.DataFrame(
            value_tensor.transpose(0, 2, 1).reshape(len(value_tensor), -1), self.row_ids, columns, copy=False
        )

    def select_outputs(self, output_index: int | None) -> list[int]:
        """Return the indices of the model outputs that `output_index` selects; None selects all."""
        output_count = self.model.n_outputs
        if output_index is not None and output_count == 1 and self.model.task == "binary":
            if output_index != 1:
                raise OptionError(
                    f"output_index={output_index} is invalid: a binary classifier is explained for class 1 "
                    "only. Omit output_index; the values of class 0 are the negated values of class 1."
                )
            return [0]
        if output_index is not None and output_index >= output_count:
            raise OptionError(
                f"output_index={output_index} is out of range: the model has {output_count} output(s), "
                "indexed from 0."
            )
        return list(range(output_count)) if output_index is None else [output_index]


def to_dataframe(table: TableLike, table_name: str) -> pd.DataFrame:
    """Convert an in-memory table or a path to a non-empty DataFrame. Errors name it `table_name`."""
    table = (
        read_table(table) if isinstance(table, str | PathLike) else convert_to_dataframe(table, table_name)
    )
    if table.empty:
        raise TableError(f"The {table_name} table is empty: at least one row and one column are required.")
    return table


def build_model_inputs(
    model: Any,
    data: TableLike,
    background: TableLike | None,
    *,
    groups: Groups = None,
    id_column: str | None = None,
    ignored_columns: Iterable[object] = (),
) -> ModelInputs:
    """Bind `model` to the tables, verify it on them and resolve `groups`. `background` defaults to `data`.

    `ignored_columns`, such as the outcome, are not used as features of a model without feature names.
    """
    tables = [to_dataframe(data, "data")]
    if background is not None:
        tables = share_declared_codes(tables[0], to_dataframe(background, "background"))
    bound_model = load_model(model).bind_tables(
        *tables,
        ignored_columns=[
            column_name for column_name in (id_column, *ignored_columns) if column_name is not None
        ],
    )
    encoded_tables = []
    for table_name, table in zip(("data", "background"), tables, strict=False):
        try:
            encoded_tables.append(bound_model.encode_features(table))
        except TableError as error:
            raise TableError(f"Invalid {table_name} table: {error}") from None
    distinct_count = 1 if tables[-1] is tables[0] else 2
    bound_model = verify_model(
        bound_model, tables[:distinct_count], encoded_tables[:distinct_count], requires_prediction_column=True
    )
    notes = bound_model.notes
    if (training_mask := bound_model.compute_training_mask(tables[0])) is not None and training_mask.any():
        notes += (f"{training_mask.sum():,} of the {len(training_mask):,} rows trained or tuned the model.",)
    return ModelInputs(
        model=bound_model,
        data=tables[0],
        rows=encoded_tables[0],
        background=encoded_tables[-1],
        row_ids=get_row_ids(tables[0], id_column, exclude=bound_model.features),
        players=resolve_players(groups, bound_model.features, encoded_tables[-1], bound_model.categories),
        notes=notes,
        training_mask=training_mask,
    )
