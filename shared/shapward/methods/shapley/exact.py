"""Exact Shapley values of tree ensembles and linear models."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.estimators.estimate import ShapleyEstimate
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage


class ExactSolver(Protocol):
    """Protocol of the solvers that compute exact Shapley values for one model output."""

    @property
    def base_value(self) -> float: ...

    @property
    def block_rows(self) -> int: ...

    def compute_values(self, rows: FloatArray) -> FloatArray: ...

    def partition_by_trees(self) -> Sequence["ExactSolver"]:
        """Return solvers for parts of the model, whose values and base values sum to those of the model."""


class LinearSolver:
    """Marginal Shapley values of a linear model: `slope * (value - background mean)`, summed by player."""

    block_rows = 100_000

    def __init__(
        self, slopes: FloatArray, intercept: float, player_of_feature: IntArray, background: FloatArray
    ) -> None:
        self._background_mean = background.mean(0)
        self._slopes = slopes[:, None] * (player_of_feature[:, None] == np.unique(player_of_feature))
        self.base_value = float(intercept + self._background_mean @ slopes)

    def compute_values(self, rows: FloatArray) -> FloatArray:
        return (rows - self._background_mean) @ self._slopes

    def partition_by_trees(self) -> Sequence[ExactSolver]:
        return [self]


class ExactShapleyComputation(Computation[ShapleyEstimate]):
    """One stage, with one solver per output. A shard is (output index, part index, start row, end row)."""

    def __init__(self, solvers: Sequence[ExactSolver], rows: FloatArray, n_players: int) -> None:
        self._solvers, self._rows, self._n_players = solvers, rows, n_players

    @cached_property
    def _partial_solvers(self) -> list[Sequence[ExactSolver]]:
        return [solver.partition_by_trees() for solver in self._solvers]

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        if finished_shards:
            return Stage([])
        return Stage(
            [
                (output_index, part_index, start_row, start_row + partial_solver.block_rows)
                for output_index, partial_solvers in enumerate(self._partial_solvers)
                for part_index, partial_solver in enumerate(partial_solvers)
                for start_row in range(0, len(self._rows), partial_solver.block_rows)
            ]
        )

    def run_shard(self, shard: Shard) -> ShardOutput:
        output_index, part_index, start_row, end_row = shard
        partial_solver = self._partial_solvers[output_index][part_index]
        values = partial_solver.compute_values(self._rows[start_row:end_row])
        return {"values": values, "base": np.array(0.0 if start_row else partial_solver.base_value)}

    def merge_shards(self, finished_shards: FinishedShards) -> ShapleyEstimate:
        base_values = np.zeros(len(self._solvers))
        values = np.zeros((len(self._rows), self._n_players, len(base_values)))
        for (output_index, _, start_row, end_row), shard_output in finished_shards:
            values[start_row:end_row, :, output_index] += shard_output["values"]
            base_values[output_index] += shard_output["base"]
        return ShapleyEstimate(values, np.zeros(values.shape), base_values)
