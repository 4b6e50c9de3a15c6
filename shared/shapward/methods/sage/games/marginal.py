"""The marginal game: unknown features are copied from the rows of the background."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.games.prediction_game import find_used_features
from shapward.methods.sage.games.base import LossGame
from shapward.methods.sage.loss_target import LossTarget
from shapward.methods.sage.options import SageOptions

_LARGE_TABLE_ROW_COUNT, _REFERENCE_TOLERANCE = 512, 0.025
"""In a large table, the variance between rows exceeds that of a small background sample, so evaluating more
rows is more efficient. This does not apply if all rows are evaluated (small table or low tolerance)."""


class MarginalGame(LossGame):
    """All coalitions of a call use the same background rows, so most of the sampling error cancels."""

    def __init__(
        self,
        loss_target: LossTarget,
        background: FloatArray,
        player_of_feature: IntArray,
        options: SageOptions,
    ) -> None:
        self._loss_target, self._model, self._background = loss_target, loss_target.model, background
        self._player_of_feature, self._options = player_of_feature, options
        self._is_large_table = (
            len(loss_target.rows)
            > _LARGE_TABLE_ROW_COUNT * max(_REFERENCE_TOLERANCE / options.tolerance, 1) ** 2
        )

    @property
    @abstractmethod
    def _uses_full_background(self) -> bool:
        """False if each call resamples the background, which makes the cost independent of its size."""

    @cached_property
    def active_players(self) -> IntArray:
        return np.unique(self._player_of_feature[find_used_features(self._model)])

    @property
    def notes(self) -> list[str]:
        note = (
            f"Each order of the players met a fresh sample of the background's {len(self._background):,} "
            "rows. The values are those of all of them, within the errors."
        )
        return [] if self._uses_full_background else [note]


def subsample_rows(rows: FloatArray) -> FloatArray:
    """Return at most 512 evenly spaced `rows`, for approximating a mean."""
    return rows[:: 1 + len(rows) // 512]
