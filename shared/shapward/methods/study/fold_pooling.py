"""Pooling of per-fold results. `row_order` permutes the concatenated fold rows into table order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import IntArray
from shapward.methods.interactions.result import InteractionsResult
from shapward.methods.sage.result import SageResult
from shapward.methods.shapley.result import ShapleyResult
from shapward.results.interaction_store import PairValues, compute_chunk_size, split_into_chunks
from shapward.statistics.ranking import rank_players

_POOLING_NOTE = "Each row is explained by the model of its fold. The base value is the mean of those models'."


def pool_shapley_results(row_order: IntArray, *folds: ShapleyResult) -> ShapleyResult:
    if len(folds) == 1:
        return folds[0]
    values, standard_errors, features = (
        _concatenate_tables(folds, name, row_order) for name in ("values", "errors", "features")
    )
    total_errors = (
        None if folds[0].total_errors is None else _concatenate_tables(folds, "total_errors", row_order)
    )
    ranking_errors = standard_errors if total_errors is None else total_errors
    return replace(
        folds[0],
        values=values,
        errors=standard_errors,
        total_errors=total_errors,
        features=features,
        base_value=_average_base_values(folds),
        converged=all(fold.converged for fold in folds),
        rounds=max(fold.rounds for fold in folds),
        notes=(_POOLING_NOTE, *_collect_notes(folds)),
        _compute_ranking=partial(rank_players, values, ranking_errors, by=None, seed=folds[0].options.seed),
    )


def pool_sage_results(_: IntArray, *folds: SageResult) -> SageResult:
    """Return the mean of `folds` weighted by row count, because SAGE values are means over rows."""
    if len(folds) == 1:
        return folds[0]
    row_count = sum(fold.rows for fold in folds)

    def compute_weighted_mean(attribute_name: str) -> Any:
        return sum(getattr(fold, attribute_name) * (fold.rows / row_count) for fold in folds)

    values = compute_weighted_mean("values")
    standard_errors: Any = sum((fold.errors * (fold.rows / row_count)) ** 2 for fold in folds) ** 0.5
    value_range = float(values.max() - values.min())
    return replace(
        folds[0],
        values=values,
        errors=standard_errors,
        converged=all(fold.converged for fold in folds),
        precision=float(standard_errors.max()) / value_range if value_range else 0.0,
        rounds=max(fold.rounds for fold in folds),
        rows=row_count,
        base_loss=compute_weighted_mean("base_loss"),
        model_loss=compute_weighted_mean("model_loss"),
        notes=("Each row is scored by the model of its fold.", *_collect_sage_notes(folds)),
    )


def pool_interaction_results(row_order: IntArray, *folds: InteractionsResult) -> InteractionsResult:
    if len(folds) == 1:
        return folds[0]
    player_count, n_rows = len(folds[0].groups), len(row_order)
    pair_keys = np.unique(np.concatenate([fold.pair_values.pairs @ [player_count, 1] for fold in folds]))
    interaction_values, start_row, row_indices = (
        np.zeros((len(pair_keys), n_rows), np.float32),
        0,
        np.argsort(row_order),
    )
    for fold in folds:
        rows, start_row = row_indices[start_row : start_row + len(fold.values)], start_row + len(fold.values)
        for pairs, values in fold.pair_values.iter_chunks():
            interaction_values[np.ix_(np.searchsorted(pair_keys, pairs @ [player_count, 1]), rows)] = values
    chunk_size, pairs = compute_chunk_size(n_rows), np.column_stack(np.divmod(pair_keys, player_count))
    return replace(
        folds[0],
        **{
            name: _concatenate_tables(folds, name, row_order)
            for name in ("values", "main_effects", "features")
        },
        strength=sum(fold.strength * (len(fold.values) / n_rows) for fold in folds),
        base_value=_average_base_values(folds),
        notes=(_POOLING_NOTE, *_collect_notes(folds)),
        pair_values=PairValues(
            pairs, n_rows, chunk_size, [split_into_chunks(interaction_values, chunk_size)]
        ),
        _graphs=[],
    )


def _concatenate_tables(folds: Sequence[Any], attribute_name: str, row_order: IntArray) -> pd.DataFrame:
    table = pd.concat([getattr(fold, attribute_name) for fold in folds]).iloc[row_order]
    table.attrs = {"adjusted": bool(getattr(folds[0], attribute_name).attrs.get("adjusted")), "pooled": True}
    return table


def _average_base_values(folds: Sequence[Any]) -> float:
    return float(
        np.average([fold.base_value for fold in folds], weights=[len(fold.values) for fold in folds])
    )


def _collect_notes(folds: Sequence[Any]) -> list[str]:
    return list(dict.fromkeys(note for fold in folds for note in fold.notes))


def _collect_sage_notes(folds: Sequence[SageResult]) -> list[str]:
    """Return the notes that all `folds` have, and the notes of unconverged folds.

    A note of a single fold, such as a loss above the baseline loss, may not apply to the pooled result.
    """
    unconverged_notes = [note for fold in folds if not fold.converged for note in fold.notes]
    return [
        candidate_note
        for candidate_note in _collect_notes(folds)
        if candidate_note in unconverged_notes or all(candidate_note in fold.notes for fold in folds)
    ]
