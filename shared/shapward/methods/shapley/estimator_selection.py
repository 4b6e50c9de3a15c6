"""Selection of the sampling estimator that needs the fewest model calls."""

import math
from collections.abc import Callable

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.estimators.balanced_design import MIN_PAIRS_PER_SIZE, BalancedDesign
from shapward.estimators.estimate import ShapleyEstimate
from shapward.estimators.paired_coalitions import PairDesign
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.execution.runner import run_computation
from shapward.games.baseline_games import BaselineGames
from shapward.games.prediction_game import PredictionGame
from shapward.methods.shapley.black_box import BlackBoxShapleyComputation, estimate_sampling_calls
from shapward.methods.shapley.options import ShapleyOptions
from shapward.methods.shapley.sampling import SampledShapleyComputation, compute_max_variance
from shapward.models.base import LinearModel, TreeModel
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE

EstimatorFactory = Callable[[FloatArray], Computation[ShapleyEstimate]]

MAX_BLACK_BOX_PLAYERS = 300
"""Generating and calibrating a `BalancedDesign` has cubic cost in the player count."""

MAX_BLACK_BOX_BACKGROUND_ROWS = 4096
MAX_BACKGROUND_ROWS_WITHOUT_PILOT = 256
MAX_ENUMERATED_COALITIONS = 64
PILOT_ROW_COUNT, PILOT_ROUND_COUNT = 8, 4
BLACK_BOX_PREFERENCE = 2
"""The black-box estimator may use this multiple of the calls, as its first stage then has a smaller error."""


def create_sampling_factory(
    game: PredictionGame, background: FloatArray, player_of_feature: IntArray, options: ShapleyOptions
) -> EstimatorFactory:
    """Return a function that creates the estimator of `game` for a matrix of encoded rows."""
    n_players, n_background = int(player_of_feature.max()) + 1, len(background)

    def create_sampled_estimator(rows: FloatArray) -> Computation[ShapleyEstimate]:
        return SampledShapleyComputation(game, rows, n_players, options)

    if (
        options.method == "conditional"
        or isinstance(game.prediction_function.model, TreeModel | LinearModel)
        or not 2 <= n_players <= MAX_BLACK_BOX_PLAYERS
        or n_background > MAX_BLACK_BOX_BACKGROUND_ROWS
    ):
        return create_sampled_estimator
    # A deterministic game with few coalitions is exact at about the cost of sampling.
    affordable_coalitions = estimate_sampling_calls(n_players, options.tolerance) / (2 * n_background)
    if not game.is_stochastic and 2**n_players <= max(MAX_ENUMERATED_COALITIONS, affordable_coalitions):
        return create_sampled_estimator

    games = BaselineGames(game.prediction_function, background, player_of_feature)
    design = BalancedDesign(n_players, options.seed)

    def create_black_box_estimator(rows: FloatArray) -> Computation[ShapleyEstimate]:
        return BlackBoxShapleyComputation(games, design, rows, options)

    def prefers_black_box(rows: FloatArray) -> bool:
        """Return whether a pilot run on `rows` projects fewer model calls for per-background-row fits."""
        pilot_rows = rows[:: math.ceil(len(rows) / PILOT_ROW_COUNT)]
        pilot_options = options.model_copy(update={"max_rounds": PILOT_ROUND_COUNT})
        pilot = run_computation(
            SampledShapleyComputation(game, pilot_rows, n_players, pilot_options), 1, None
        )
        pair_count = PairDesign(n_players, True, options.seed).count_pairs(PILOT_ROUND_COUNT).sum()
        sampled_calls = 2 * DRAWS_PER_LANE * pair_count
        black_box_calls = 2 * design.count_pairs(MIN_PAIRS_PER_SIZE).sum() * n_background
        max_variance = compute_max_variance(pilot.values, pilot.base_values, options.tolerance)
        return bool(
            BLACK_BOX_PREFERENCE * sampled_calls * np.square(pilot.errors).mean()
            > black_box_calls * max_variance
        )

    if n_background <= MAX_BACKGROUND_ROWS_WITHOUT_PILOT:
        return create_black_box_estimator
    return lambda rows: _PilotedComputation(
        lambda: int(prefers_black_box(rows)),
        [create_sampled_estimator(rows), create_black_box_estimator(rows)],
    )


class _PilotedComputation(Computation[ShapleyEstimate]):
    """Runs `estimators[select_estimator()]`. The first shard selects; later shards start with that index."""

    _PILOT_SHARD = (-1,)

    def __init__(
        self, select_estimator: Callable[[], int], estimators: list[Computation[ShapleyEstimate]]
    ) -> None:
        self._select_estimator, self._estimators = select_estimator, estimators

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        if not finished_shards:
            return Stage([self._PILOT_SHARD], 0.02)
        estimator_index, estimator_shards = self._split_shards(finished_shards)
        stage = self._estimators[estimator_index].plan_stage(estimator_shards)
        return stage._replace(shards=[(estimator_index, *shard) for shard in stage.shards])

    def run_shard(self, shard: Shard) -> ShardOutput:
        if shard[0] == self._PILOT_SHARD[0]:
            return {"estimator_index": np.array(self._select_estimator())}
        return self._estimators[shard[0]].run_shard(shard[1:])

    def merge_shards(self, finished_shards: FinishedShards) -> ShapleyEstimate:
        estimator_index, estimator_shards = self._split_shards(finished_shards)
        return self._estimators[estimator_index].merge_shards(estimator_shards)

    @staticmethod
    def _split_shards(finished_shards: FinishedShards) -> tuple[int, FinishedShards]:
        (_, pilot_output), *estimator_shards = finished_shards
        return int(pilot_output["estimator_index"]), [
            (shard[1:], output) for shard, output in estimator_shards
        ]
