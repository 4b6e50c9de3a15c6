"""Sign stability of the edges of the main model's interaction graph across the refits."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray, IntArray
from shapward.execution.computation import ShardOutput
from shapward.execution.runner import run_computation
from shapward.execution.task_graph import SingleShardComputation, Task
from shapward.methods.interactions.result import InteractionsResult
from shapward.methods.study.fold_pooling import pool_interaction_results
from shapward.methods.study.pipeline import StudyPipeline
from shapward.methods.train.trainer import TrainingPlan
from shapward.models.base import Model
from shapward.statistics.interaction_graph.graph import ROUNDING_TOLERANCE, GraphBuilder

MAX_TREND_ROWS = 1000


def add_drawn_pairs_task(pipeline: StudyPipeline, interactions_task: Task) -> Task:
    def find_drawn_pairs(result: InteractionsResult) -> ShardOutput:
        edges, players = result.graph().arrows.iloc[::2], result.values.columns
        return {
            "pairs": np.column_stack(
                [players.get_indexer(edges[endpoint]) for endpoint in ("source", "target")]
            )
        }

    return pipeline.tasks.add_task(
        lambda result: SingleShardComputation(partial(find_drawn_pairs, result)), interactions_task, cost=0.3
    )


def add_edge_trends_task(pipeline: StudyPipeline, training_plan: TrainingPlan, drawn_pairs: Task) -> Task:
    """Add a task that computes the trends of `drawn_pairs` for the refit in `training_plan`.

    The task has one shard, so only these trends are stored, and not the values of thousands of pairs.
    """
    fold_rows = pipeline.select_explained_rows(training_plan, MAX_TREND_ROWS)

    def compute_trends(drawn_pairs: ShardOutput, *models: Model) -> ShardOutput:
        fold_results = [
            run_computation(pipeline.prepare_interactions(rows, model), 1, None)
            for (_, rows), model in zip(fold_rows, models, strict=True)
        ]
        pooled_result = pool_interaction_results(
            np.arange(sum(len(rows) for _, rows in fold_rows)), *fold_results
        )
        return {"spearman": _compute_edge_trends(pooled_result, drawn_pairs["pairs"])}

    models = (model for model, _ in fold_rows)
    return pipeline.tasks.add_task(
        lambda *dependency_results: SingleShardComputation(partial(compute_trends, *dependency_results)),
        drawn_pairs,
        *models,
        cost=0.5,
    )


def build_edge_stability_table(
    main_interactions: InteractionsResult | None, refit_trends: Sequence[ShardOutput]
) -> pd.DataFrame:
    columns = ["source", "target", "spearman"]
    edges = main_interactions.graph().arrows[columns] if main_interactions else pd.DataFrame(columns=columns)
    signs = np.sign(edges["spearman"].to_numpy(float))
    same_sign_counts = sum(
        (signs * trends["spearman"] > 0 for trends in refit_trends), np.zeros(len(edges), int)
    )
    table = edges.assign(
        same_sign_in=same_sign_counts,
        refits=len(refit_trends),
        holds=(same_sign_counts == len(refit_trends)) & bool(refit_trends),
    )
    return table.reset_index(drop=True)


def _compute_edge_trends(result: InteractionsResult, pairs: IntArray) -> FloatArray:
    """Return the Spearman correlations of both directed edges of each of `pairs`, shape (2 * n_pairs,).

    The order is that of the graph's edges. The value is NaN if the pair has no interaction.
    """
    interaction_values = np.zeros((len(pairs), len(result.values)), np.float32)
    index_by_pair = {frozenset(pair): i for i, pair in enumerate(pairs.tolist())}
    for chunk_pairs, chunk_values in result.pair_values.iter_chunks():
        for pair, pair_values in zip(chunk_pairs.tolist(), chunk_values, strict=True):
            if frozenset(pair) in index_by_pair:
                interaction_values[index_by_pair[frozenset(pair)]] = pair_values
    trend_statistics = GraphBuilder(
        result.features, result.main_effects
    ).correlation_calculator.measure_pairs(pairs, interaction_values)
    interaction_mask = trend_statistics[:, :1] > ROUNDING_TOLERANCE * np.trace(result.strength)
    return np.where(interaction_mask, trend_statistics[:, [1, 3]], np.nan).ravel()
