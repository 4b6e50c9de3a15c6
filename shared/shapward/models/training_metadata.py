"""Metadata of an XGBoost model trained by Shapward: feature names, confounder step and training row digests.

It is stored in the booster attribute `shapward`, so XGBoost can still load the file.
"""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, model_validator

from shapward.array_types import BoolArray, FloatArray
from shapward.errors import TableError, format_names
from shapward.models.schema.column_matching import find_matching_columns, locate_features
from shapward.models.schema.conventions import convert_quantities, mask_declared_codes, replace_spellings
from shapward.models.schema.encoding import InputSchema, encode_table
from shapward.tables import validate_missing_codes
from shapward.tables.quantities import QuantityFormat
from shapward.trees.ensemble import require_valid_model

METADATA_ATTRIBUTE = "shapward"
METADATA_FORMAT_VERSION = 1
TRAINED_INPUT_SCHEMA = InputSchema(unknown_as_missing=True)

Category = bool | int | float | str


class ConfounderStep(BaseModel):
    """Regresses the confounders out of each feature, preserving the feature's mean and units."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    columns: list[str]
    levels: dict[str, list[Category]]
    centre: list[float]
    """The mean of each term. A term is a numeric column or the indicator of one category."""
    slopes: list[list[float]]
    """Regression coefficients with shape (n_terms, n_features)."""

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        n_terms = sum(len(self.levels.get(name, [0])) for name in self.columns)
        require_valid_model(
            n_terms == len(self.centre) == len(self.slopes),
            f"the confounder step's centre and slopes must have {n_terms} entries",
        )
        return self

    def adjust_features(self, rows: FloatArray, table: pd.DataFrame) -> FloatArray:
        """Return `rows` adjusted for the confounders in `table`. Missing or unknown values use the mean."""
        terms = build_confounder_terms(table, self.columns, self.levels)
        adjustment = np.zeros_like(rows)
        # A matrix product would round differently for different numbers of rows.
        for term, slopes in zip(np.nan_to_num(terms - self.centre).T, self.slopes, strict=True):
            adjustment += term[:, None] * np.array(slopes)
        return rows - adjustment


class TrainingMetadata(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = METADATA_FORMAT_VERSION
    features: list[str]
    levels: dict[str, list[Category]]
    classes: tuple[Category, Category] | None = None
    confounders: ConfounderStep | None = None
    rows: str = Field("", pattern=r"^[A-Za-z0-9+/=]*$")
    """Digests of the features of the rows that trained or tuned the model."""
    id_column: str | None = None
    ids: str = Field("", pattern=r"^[A-Za-z0-9+/=]*$")
    """Digests of the ids of those rows, which distinguish rows with identical features."""
    missing_codes: dict[str, list[str]] = {}
    """The missing codes that the training table declared for each feature and confounder."""
    quantities: dict[str, QuantityFormat] = {}
    """The format of each feature and confounder that the training table wrote with a unit."""
    spellings: dict[str, dict[str, str]] = {}
    """For each column, the category of each normalized spelling that differs from it in punctuation."""

    def normalize_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with the missing codes, units and spellings of the training table applied."""
        table = convert_quantities(mask_declared_codes(table, self.missing_codes), self.quantities)
        return replace_spellings(table, self.spellings)

    def compute_training_mask(self, rows: FloatArray, table: pd.DataFrame) -> BoolArray:
        """Return a mask of the encoded, unadjusted `rows` that were used for training or tuning."""
        training_mask = _match_digests(compute_row_digests(rows), self.rows)
        if self.id_column is not None and self.id_column in table:
            training_mask &= _match_digests(compute_id_digests(table[self.id_column]), self.ids)
        return training_mask


def build_confounder_terms(
    table: pd.DataFrame, columns: Sequence[str], categories: Mapping[str, Sequence[Any]]
) -> FloatArray:
    """Return the design matrix (n_rows, n_terms) of the confounder `columns`, with NaN for missing values."""
    matches = find_matching_columns(columns, table.columns)
    if absent_columns := [
        name for name, column_indices in zip(columns, matches, strict=True) if not column_indices
    ]:
        raise TableError(
            f"The model adjusts its features for the confounders {format_names(columns)}, but the table "
            f"lacks {format_names(absent_columns)}."
        )
    validate_missing_codes(table, table.columns[locate_features(columns, table)])
    terms = []
    for name, encoded_values in zip(
        columns, encode_table(table, columns, categories, TRAINED_INPUT_SCHEMA).T, strict=True
    ):
        column = encoded_values[:, None]
        terms.append(
            column * 0 + (column == np.arange(len(categories[name]))) if name in categories else column
        )
    return np.hstack(terms)


def compute_row_digests(rows: FloatArray) -> list[bytes]:
    """Hash each of `rows` in float32, the precision that XGBoost uses and every file format preserves."""
    with np.errstate(over="ignore"):
        float32_rows = rows.astype("<f4", order="C")
    float32_rows += 0  # Converts -0.0 to 0.0.
    float32_rows[np.isnan(float32_rows)] = np.inf
    return [_compute_digest(row.tobytes()) for row in float32_rows]


def compute_id_digests(ids: Iterable[object]) -> list[bytes]:
    return [_compute_digest(str(subject_id).removesuffix(".0").encode()) for subject_id in ids]


def pack_digests(digests: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(set(digests)))).decode()


def _compute_digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=6).digest()


def _match_digests(digests: Sequence[bytes], packed_digests: str) -> BoolArray:
    content = base64.b64decode(packed_digests)
    stored_digests = {content[offset : offset + 6] for offset in range(0, len(content), 6)}
    return np.array([digest in stored_digests for digest in digests], bool)
