"""Build the interaction graph from a user-supplied tensor or from an `interactions` result."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import IntArray
from shapward.errors import TableError
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.execution.runner import ProgressCallback, run_computation
from shapward.methods.interaction_graph.options import InteractionGraphOptions
from shapward.methods.interaction_graph.result import MAX_STORED_PAIRS, InteractionGraphResult
from shapward.methods.model_inputs import TableLike
from shapward.methods.value_inputs.loading import ExplainedValues, InteractionValues, load_explained_values
from shapward.methods.value_inputs.options import ValuesOptions
from shapward.options.signatures import OptionValues, expand_options
from shapward.statistics.interaction_graph.graph import GraphBuilder
from shapward.statistics.interaction_graph.options import GraphThresholds

MAX_SHARD_ELEMENTS = 20_000_000


@expand_options(InteractionGraphOptions)
def interaction_graph(
    data: TableLike | None,
    tensor: Any,
    *,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    options: OptionValues,
) -> InteractionGraphResult:
    """Build the interaction graph of precomputed interaction values.

    Parameters
    ----------
    data : DataFrame, array or path of shape (n_rows, n_columns)
        The rows that the values explain. None selects the rows stored in an earlier result.
    tensor : array, path or shap.Explanation of shape (n_rows, n_features, n_features)
        The interaction values, or a result of `interactions`. A path names a `.npy` file.

    Returns
    -------
    InteractionGraphResult
        `nodes` has a row for each feature, and `edges` a row for each ordered pair of features.

    Examples
    --------
    >>> import numpy as np, pandas as pd, shapward
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    >>> tensor = np.einsum("ij,ik->ijk", data, data)
    >>> graph = shapward.interaction_graph(data, tensor, top_percent=100)
    >>> len(graph.nodes), len(graph.edges)
    (2, 2)
    """
    return run_computation(
        prepare_computation(InteractionGraphOptions.parse(options), data, tensor), threads, progress
    )


def prepare_computation(
    options: InteractionGraphOptions, data: TableLike | None, tensor: Any
) -> "GraphComputation":
    values_options = ValuesOptions.parse(options.model_dump(exclude=set(GraphThresholds.model_fields)))
    explained_values = load_explained_values(values_options, data, tensor)
    if explained_values.interactions is None:
        raise TableError(
            "interaction_graph needs interaction values: `tensor` must be symmetric with shape (n_rows, "
            f"n_features, n_features), got {explained_values.values.shape}. Compute it with `interactions`."
        )
    return GraphComputation(options, explained_values, explained_values.interactions)


class GraphComputation(Computation[InteractionGraphResult]):
    """Computes the edge measures in one stage. A shard is an index range of the nonzero pairs."""

    def __init__(
        self,
        options: InteractionGraphOptions,
        explained_values: ExplainedValues,
        interaction_values: InteractionValues,
    ) -> None:
        self._options, self._explained_values, self._interaction_values = (
            options,
            explained_values,
            interaction_values,
        )
        values = explained_values.values
        main_effects = np.column_stack(
            [interaction_values.get_pair_values(j, j) for j in range(values.shape[1])]
        )
        self._main_effects = pd.DataFrame(main_effects, values.index, values.columns)
        single_feature_players = [
            name for name, member_features in explained_values.groups.items() if member_features == [name]
        ]
        self._graph_builder = GraphBuilder(
            explained_values.features[single_feature_players], self._main_effects
        )

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        pairs_per_shard = max(MAX_SHARD_ELEMENTS // len(self._main_effects), 1)
        return Stage(
            []
            if finished_shards
            else [
                (start, start + pairs_per_shard)
                for start in range(0, len(self._nonzero_pairs), pairs_per_shard)
            ]
        )

    def run_shard(self, shard: Shard) -> ShardOutput:
        pairs = self._nonzero_pairs[slice(*shard)]
        return {
            "measures": self._graph_builder.correlation_calculator.measure_pairs(
                pairs, (self._interaction_values.get_pair_values(j, k) for j, k in pairs)
            )
        }

    def merge_shards(self, finished_shards: FinishedShards) -> InteractionGraphResult:
        thresholds = GraphThresholds.parse(
            self._options.model_dump(include=set(GraphThresholds.model_fields))
        )
        pair_measures = [
            (self._nonzero_pairs[slice(*shard)], shard_output["measures"])
            for shard, shard_output in finished_shards
        ]
        graph = self._graph_builder.build_graph(pair_measures, thresholds)
        top_pairs = graph.pairs[graph.pairs["mean_abs"] > 0].head(MAX_STORED_PAIRS)
        pair_indices = zip(
            *(
                self._main_effects.columns.get_indexer(top_pairs[column_name])
                for column_name in ("first", "second")
            ),
            strict=True,
        )
        return InteractionGraphResult(
            graph.node_measures,
            graph.edge_measures,
            thresholds,
            features=self._explained_values.features,
            main_effects=self._main_effects,
            pair_values=pd.DataFrame(
                {
                    str(rank): self._interaction_values.get_pair_values(j, k)
                    for rank, (j, k) in enumerate(pair_indices)
                },
                self._main_effects.index,
            ),
            options=self._options.model_dump(),
            notes=self._explained_values.notes,
        )

    @cached_property
    def _nonzero_pairs(self) -> IntArray:
        return np.argwhere(np.triu(self._interaction_values.compute_strengths(), 1))
