"""Training settings that change a booster's predictions but that its file does not record."""

from dataclasses import dataclass
from typing import Literal

UnrecordedSetting = Literal["sentinel", "sparse", "offset"]


@dataclass(frozen=True, kw_only=True)
class BoosterSettings:
    unrecorded: frozenset[UnrecordedSetting]
    """The settings that neither the model nor a `load_model` option specifies."""
    sparse_as_missing: bool = False
    """Whether the library reads the absent entries of a sparse matrix as missing."""
    has_only_indicator_splits: bool = False
    """Whether every split separates a value of at most 1 from a missing value, as for sparse indicators."""
    has_offset_evidence: bool = False
    """Whether the first tree shows that boosting did not start from the model's intercept."""
    replaced_intercept: float = 0.0
    """The part of the margin that an offset replaces: XGBoost's `base_score` as a margin."""
