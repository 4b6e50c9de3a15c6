"""An XGBoost fit, split into segments of a few seconds.

Each segment is a separate booster whose base margins are the previous segment's output. The cost of a segment
is therefore independent of its position, and the model is the concatenation of the segments' trees.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import orjson

from shapward.array_types import FloatArray, IntArray
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.methods.train.cohort import Cohort
from shapward.methods.train.dmatrix_cache import DMatrixPool, get_bin_count
from shapward.models.training_metadata import METADATA_ATTRIBUTE, TrainingMetadata

SEGMENT_SECONDS = 3.0
_TYPICAL_ROUNDS_AT_UNIT_RATE = 20
"""Early stopping typically occurs after this value divided by the learning rate, in rounds."""


@dataclass(frozen=True, eq=False)
class FitConfig:
    training_rows: IntArray
    parameters: Mapping[str, float]
    max_rounds: int
    validation_rows: IntArray | None = None
    """The rows for early stopping. If None, exactly `max_rounds` rounds are run."""
    early_stopping_rounds: int = 0

    def estimate_round_seconds(self, n_features: int) -> float:
        """Estimate the time of one boosting round from the row count, the depth and `n_features`."""
        depth, column_count = self.parameters["max_depth"], n_features * self.parameters["colsample_bytree"]
        node_count = min(2**depth, len(self.training_rows) / 2)
        return (
            3e-4
            + len(self.training_rows) * (1e-7 + 7e-10 * column_count * depth)
            + 6e-9 * node_count * column_count * self.bin_count
        )

    @property
    def bin_count(self) -> int:
        return get_bin_count(len(self.training_rows))

    @property
    def expected_rounds(self) -> float:
        typical_rounds = _TYPICAL_ROUNDS_AT_UNIT_RATE / self.parameters["learning_rate"]
        return self.max_rounds if self.validation_rows is None else min(self.max_rounds, typical_rounds)


@dataclass(frozen=True, eq=False)
class FitResult:
    config: FitConfig
    tree_count: int
    validation_losses: FloatArray
    """The loss of each validation row at the best round."""
    segments: Sequence[ShardOutput]
    label_scale: float
    """The factor that converts the segments' leaf values to outcome units."""

    def serialize_model(self, training_metadata: TrainingMetadata) -> bytes:
        """Return the model as XGBoost JSON, with `training_metadata` and the trees up to the best round."""
        documents = [orjson.loads(segment["booster"].tobytes()) for segment in self.segments]
        ensembles = [document["learner"]["gradient_booster"]["model"] for document in documents]
        trees = [tree for ensemble in ensembles for tree in ensemble["trees"]][: self.tree_count]
        ensembles[0].update(
            trees=[self._rescale_leaves(tree) | {"id": tree_index} for tree_index, tree in enumerate(trees)],
            tree_info=[0] * self.tree_count,
            iteration_indptr=list(range(self.tree_count + 1)),
        )
        ensembles[0]["gbtree_model_param"]["num_trees"] = str(self.tree_count)
        learner = documents[0]["learner"]
        learner["attributes"] = {METADATA_ATTRIBUTE: training_metadata.model_dump_json()}
        learner["feature_names"] = training_metadata.features
        return orjson.dumps(documents[0])

    def _rescale_leaves(self, tree: dict[str, Any]) -> dict[str, Any]:
        if self.label_scale == 1:
            return tree
        # `split_conditions` stores the value of a leaf node and the threshold of an internal node.
        factors = np.where(np.equal(tree["left_children"], -1), self.label_scale, 1)
        return tree | {
            "split_conditions": (factors * tree["split_conditions"]).tolist(),
            "base_weights": [self.label_scale * weight for weight in tree["base_weights"]],
        }


class BoostingComputation(Computation[FitResult]):
    """A resumable XGBoost fit. Each shard is one segment: (start_round, end_round)."""

    def __init__(self, cohort: Cohort, config: FitConfig) -> None:
        self._cohort, self._config = cohort, config
        self._matrix_pool = DMatrixPool.get_shared_pool(cohort, config.training_rows, config.validation_rows)

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        config, start_round = self._config, finished_shards[-1][0][1] if finished_shards else 0
        if start_round == config.max_rounds or (finished_shards and finished_shards[-1][1]["stopped"]):
            return Stage([])
        segment_rounds = max(
            int(SEGMENT_SECONDS / config.estimate_round_seconds(len(self._cohort.features))), 10
        )
        end_round = min(start_round + segment_rounds, config.max_rounds)
        return Stage([(start_round, end_round)], min(end_round / config.expected_rounds, 1))

    def run_shard(self, shard: Shard) -> ShardOutput:
        return self.run_shard_with_inputs(shard, list)

    def run_shard_with_inputs(
        self, shard: Shard, load_finished_shards: Callable[[], FinishedShards]
    ) -> ShardOutput:
        with self._matrix_pool.acquire_matrices() as matrices:
            state = dict(load_finished_shards()[-1][1]) if shard[0] else self._build_initial_state(matrices)
            return self._run_boosting_rounds(matrices, state, *shard)

    def merge_shards(self, finished_shards: FinishedShards) -> FitResult:
        last_output = finished_shards[-1][1]
        segments = [shard_output for _, shard_output in finished_shards]
        return FitResult(
            self._config,
            int(last_output["trees"]),
            last_output["losses"],
            segments,
            self._matrix_pool.scaling.scale,
        )

    def _run_boosting_rounds(
        self, matrices: dict[str, Any], state: dict[str, Any], start_round: int, end_round: int
    ) -> ShardOutput:
        import xgboost

        config = self._config
        for partition, matrix in matrices.items():
            matrix.set_base_margin(state[partition])
        booster = xgboost.Booster(self._build_booster_parameters(start_round), list(matrices.values()))
        predict_margins = partial(booster.predict, output_margin=True, validate_features=False)
        for completed_rounds in range(start_round + 1, end_round + 1):
            booster.update(matrices["training"], completed_rounds - 1 - start_round)
            if config.validation_rows is None:
                state["trees"] = np.array(completed_rounds)
                continue
            losses = self._compute_validation_losses(
                config.validation_rows, predict_margins(matrices["validation"])
            )
            if losses.mean() < state["losses"].mean():
                state.update(trees=np.array(completed_rounds), losses=losses)
            if completed_rounds - state["trees"] >= config.early_stopping_rounds:
                state["stopped"] = np.array(True)
                break
        margins = {partition: predict_margins(dmatrix) for partition, dmatrix in matrices.items()}
        return state | margins | {"booster": np.frombuffer(booster.save_raw("json"), np.uint8)}

    def _build_initial_state(self, matrices: dict[str, Any]) -> dict[str, Any]:
        margin = self._matrix_pool.scaling.initial_margin
        margins = {
            partition: np.full(dmatrix.num_row(), margin, np.float32)
            for partition, dmatrix in matrices.items()
        }
        return margins | {"trees": np.array(1), "losses": np.array([np.inf]), "stopped": np.array(False)}

    def _build_booster_parameters(self, start_round: int) -> dict[str, Any]:
        return {
            **self._config.parameters,
            "reg_alpha": self._config.parameters["reg_alpha"] / self._matrix_pool.scaling.scale,
            "objective": self._cohort.outcome_type.xgboost_objective,
            "base_score": self._matrix_pool.scaling.base_score,
            "max_bin": self._config.bin_count,
            "seed": int(np.random.default_rng([self._cohort.seed, 2, start_round]).integers(2**31)),
            "nthread": 1,
            "verbosity": 0,
        }

    def _compute_validation_losses(self, rows: IntArray, margins: FloatArray) -> FloatArray:
        y, margins = self._matrix_pool.compute_labels(rows), margins.astype(np.float64)
        return self._cohort.outcome_type.compute_validation_losses(
            y, margins, self._matrix_pool.scaling.scale
        )
