"""Maps a pipeline's inputs to the inputs of its final trees.

If each transformed column depends on one player, the pipeline's game is the trees' game with the columns
grouped by player, so the tree kernels are exact for it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import ModelError, format_names
from shapward.models.base import TreeModel
from shapward.models.callable_model import FunctionModel
from shapward.models.pipeline_model import PipelineFunction

_MIN_PROBE_ROWS = 256


class TreeInputs(NamedTuple):
    rows: FloatArray
    background: FloatArray | None
    player_of_feature: IntArray


def transform_tree_inputs(
    model: FunctionModel,
    pipeline: PipelineFunction,
    inputs: TreeInputs,
    player_names: Sequence[str],
) -> TreeInputs:
    """Apply the transformers of `model` to `inputs`. Raise `ModelError` if they combine several players."""

    def transform(rows: FloatArray) -> FloatArray:
        try:
            return pipeline.encode_final_input(model.decode_rows(rows))
        except (TypeError, ValueError) as error:
            raise ModelError(f"The pipeline's transformers failed: {str(error)[:300]}") from error

    rows = inputs.rows if inputs.background is None else np.vstack([inputs.rows, inputs.background])
    transformed_rows = transform(rows)
    # These rows make each transformed column vary, even one that indicates a rare value.
    filled_rows = np.nan_to_num(transformed_rows, nan=-np.inf)
    extreme_rows = rows[np.unique([filled_rows.argmin(axis=0), filled_rows.argmax(axis=0)])]
    probe_rows = _build_probe_rows(model, rows, extreme_rows)
    dependence_mask = _find_dependence(transform, probe_rows, inputs.player_of_feature, len(player_names))
    used_mask = np.ones(transformed_rows.shape[1], bool)
    if isinstance(pipeline.final_model, TreeModel):
        split_features = np.concatenate([ensemble.feature for ensemble in pipeline.final_model.ensembles])
        used_mask = np.isin(np.arange(len(used_mask)), split_features)
    if inputs.background is None and (used_mask & ~dependence_mask.any(axis=0)).any():
        # The training counts cover values that the rows lack, such as those behind a missing indicator.
        for j in range(rows.shape[1]):
            modified_rows = probe_rows[:2].copy()
            modified_rows[:, j] = np.nan
            with suppress(ModelError):
                changed_mask = _find_changed_columns(transform(probe_rows[:2]), transform(modified_rows))
                dependence_mask[inputs.player_of_feature[j]] |= changed_mask
    player_counts = dependence_mask.sum(axis=0)
    if (mixed_mask := used_mask & (player_counts > 1)).any():
        mixed_players = np.flatnonzero(dependence_mask[:, mixed_mask.argmax()]).tolist()
        raise ModelError(
            f"A step of the pipeline combines {format_names(player_names[i] for i in mixed_players)} into "
            "one column, so exact interaction values are unavailable. Make them one player with `groups`, or "
            "use `shapley`."
        )
    if inputs.background is None and (used_mask & (player_counts == 0)).any():
        raise ModelError(
            "`data` varies too little to assign the pipeline's transformed columns to features, which "
            "method='tree-path' requires. Pass more rows, or a `background`."
        )
    # A column that depends on no player is constant, and contributes nothing to the player that it is given.
    return TreeInputs(
        transformed_rows[: len(inputs.rows)],
        None if inputs.background is None else transformed_rows[len(inputs.rows) :],
        dependence_mask.argmax(axis=0).astype(inputs.player_of_feature.dtype),
    )


def _build_probe_rows(model: FunctionModel, rows: FloatArray, extreme_rows: FloatArray) -> FloatArray:
    """Return `extreme_rows`, then rows that combine the distinct values of each feature independently."""
    rng = np.random.default_rng(0)
    row_count = max([_MIN_PROBE_ROWS, *map(len, model.categories.values())])
    columns = []
    for name, column in zip(model.features, rows.T, strict=True):
        values = np.unique(column[~np.isnan(column)])
        if name in model.categories:
            values = np.arange(len(model.categories[name]), dtype=np.float64)
        elif len(values) < 2:
            values = np.append(values, np.abs(values).sum() + 1)
        probe_column = np.resize(rng.permutation(values), row_count)
        if np.isnan(column).any():
            probe_column[len(values) if name in model.categories else row_count * 3 // 4 :][::2] = np.nan
        columns.append(rng.permutation(probe_column))
    return np.vstack([extreme_rows, np.column_stack(columns)])


def _find_dependence(
    transform: Callable[[FloatArray], FloatArray],
    rows: FloatArray,
    player_of_feature: IntArray,
    n_players: int,
) -> BoolArray:
    """Return a mask (n_players, n_transformed_columns) of the columns that change with each player."""
    transformed_rows, shifted_rows = transform(rows), np.roll(rows, 1, axis=0)
    return np.array(
        [
            _find_changed_columns(
                transformed_rows, transform(np.where(player_of_feature == player, shifted_rows, rows))
            )
            for player in range(n_players)
        ]
    )


def _find_changed_columns(before: FloatArray, after: FloatArray) -> BoolArray:
    return np.logical_not(np.isclose(before, after, rtol=1e-12, atol=0, equal_nan=True).all(axis=0))
