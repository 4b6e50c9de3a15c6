"""Exact Shapley interaction values of a tree model."""

import threading
from dataclasses import replace
from typing import Any

import numba
import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import LimitError, ModelError, OptionError, format_names
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.execution.runner import ProgressCallback, run_computation
from shapward.methods.interactions.options import InteractionsOptions
from shapward.methods.interactions.pipelines import TreeInputs, transform_tree_inputs
from shapward.methods.interactions.result import InteractionsResult
from shapward.methods.model_inputs import ModelInputs, TableLike, build_model_inputs
from shapward.models.base import LinearModel, Model, TreeModel
from shapward.models.callable_model import FunctionModel
from shapward.models.pipeline_model import PipelineFunction
from shapward.models.split_tree_model import SplitTreeModel, create_tree_explainers, describe_method
from shapward.models.value_units import get_value_units
from shapward.options.signatures import OptionValues, expand_options
from shapward.results.interaction_store import PairValues, compute_chunk_size, split_into_chunks
from shapward.trees.combinations.tree_path import SplitTreePathExplainer
from shapward.trees.shapley.explainer import ExactTreeExplainer
from shapward.trees.shapley.interaction_pairs import sum_pairs

MAX_PLAYERS = 2000
MAX_STORED_VALUES = 20_000_000_000
"""Upper bound on n_rows * n_pairs. Each value takes 4 bytes on disk."""

MAX_ACCUMULATOR_BYTES = 256 << 20
"""Memory budget for the accumulators of concurrent shards, which limits the number of threads."""


@expand_options(InteractionsOptions)
def interactions(
    model: Any,
    data: TableLike,
    *,
    background: TableLike | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    options: OptionValues,
) -> InteractionsResult:
    """Decompose each row's Shapley values into exact main effects and pairwise interactions.

    For j ≠ k, with Δ(S) = v(S ∪ {j, k}) − v(S ∪ {j}) − v(S ∪ {k}) + v(S),

        I_jk = Σ_{S ∌ j, k} |S|! (p − |S| − 2)! / (2 (p − 1)!) · Δ(S),    I_jj = φ_j − Σ_{k ≠ j} I_jk.

    Parameters
    ----------
    model : model or path
        The tree model, or pipeline that ends in one, to explain: any source that `load_model` accepts.
    data : DataFrame, array or path of shape (n_rows, n_columns)
        The rows to explain.
    background : DataFrame, array or path of shape (n_background_rows, n_columns)
        The reference population. Default: the trees' training counts, as in XGBoost's
        `pred_interactions`.

    Returns
    -------
    InteractionsResult
        `values` and `main_effects` have shape (n_rows, n_players), and `dense()` has shape (n_rows,
        n_players, n_players). `graph()` returns the interaction graph.

    Examples
    --------
    >>> import numpy as np, pandas as pd, shapward
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> data = pd.DataFrame({"a": [-1, -1, 1, 1], "b": [-1, 1, -1, 1]})
    >>> model = DecisionTreeRegressor().fit(data, data["a"] * data["b"])
    >>> shapward.interactions(model, data).dense()[:, 0, 1].tolist()
    [0.5, -0.5, -0.5, 0.5]
    """
    computation = prepare_computation(InteractionsOptions.parse(options), model, data, background)
    if threads is None:
        # The allocator retains freed memory per thread, so threads blocked on the semaphore also use memory.
        threads = min(numba.config.NUMBA_NUM_THREADS, computation.max_threads)  # type: ignore[attr-defined]
    return run_computation(computation, threads, progress)


def prepare_computation(
    options: InteractionsOptions, model: Any, data: TableLike, background: TableLike | None = None
) -> "InteractionsComputation":
    method = options.method or ("tree-path" if background is None else "marginal")
    if method == "tree-path" and background is not None:
        raise OptionError("method='tree-path' uses no background. Omit `background` or `method`.")
    model_inputs = build_model_inputs(
        model, data, background, groups=options.groups, id_column=options.id_column
    )
    model = model_inputs.model
    pipeline = model.function if isinstance(model, FunctionModel) else None
    final_model = pipeline.final_model if isinstance(pipeline, PipelineFunction) else model
    tree_model, output_index = _select_output(final_model, model_inputs, options)
    players = model_inputs.players
    if len(players.names) > MAX_PLAYERS:
        raise LimitError(
            f"Interaction values support at most {MAX_PLAYERS:,} players, got {len(players.names):,}. "
            "Combine features with `groups`."
        )
    explainer_background = model_inputs.background if method == "marginal" else None
    tree_inputs = TreeInputs(model_inputs.rows, explainer_background, players.player_of_feature)
    if isinstance(pipeline, PipelineFunction):
        tree_inputs = transform_tree_inputs(model, pipeline, tree_inputs, players.names)
    (explainer,) = create_tree_explainers(
        tree_model, [output_index], tree_inputs.player_of_feature, len(players.names), tree_inputs.background
    )
    if len(model_inputs.rows) * len(players.names) ** 2 / 2 > MAX_STORED_VALUES:
        max_rows = MAX_STORED_VALUES // max(len(explainer.pairs), 1)
        if len(model_inputs.rows) > max_rows:
            raise LimitError(
                f"The model's {len(explainer.pairs):,} pairs can be stored for {max_rows:,} rows at most, "
                f"but `data` has {len(model_inputs.rows):,}. Pass a sample of the rows, or combine features "
                "with `groups`."
            )
    model_inputs = replace(
        model_inputs, notes=(*model_inputs.notes, *describe_method(tree_model, method, options.output))
    )
    return InteractionsComputation(
        options.model_copy(update={"method": method}), model_inputs, explainer, tree_inputs.rows
    )


def _select_output(
    model: Model, model_inputs: ModelInputs, options: InteractionsOptions
) -> tuple[TreeModel | SplitTreeModel, int]:
    if isinstance(model_inputs.model, LinearModel):
        raise ModelError("`model` is linear, so it has only main effects. Compute them with `shapley`.")
    if not isinstance(model, TreeModel | SplitTreeModel):
        raise ModelError(
            "Interaction values need a tree model: `model` must be XGBoost, LightGBM, CatBoost, a "
            "scikit-learn forest or boosting model, a pipeline that ends in one, or an ONNX graph with only "
            "tree operators. "
            "Use `shapley` for other models."
        )
    if options.output == "response" and model.link != "identity":
        raise OptionError(
            f"output='response' is not supported for a model with link={model.link!r}: interaction values "
            "are exact only on the margin. Use output='margin'."
        )
    output_indices = model_inputs.select_outputs(options.output_index)
    if len(output_indices) > 1:
        class_names_suffix = f" ({format_names(model.classes)})" if model.classes else ""
        raise OptionError(
            f"The model has {len(output_indices)} outputs{class_names_suffix}, and interaction values are "
            f"computed for one. Set output_index to a value from 0 to {len(output_indices) - 1}."
        )
    return model, output_indices[0]


class InteractionsComputation(Computation[InteractionsResult]):
    """Computes interaction values in one stage. A shard is a half-open row range (start, stop)."""

    def __init__(
        self,
        options: InteractionsOptions,
        model_inputs: ModelInputs,
        explainer: ExactTreeExplainer | SplitTreePathExplainer,
        tree_rows: FloatArray,
    ) -> None:
        self._tree_rows = tree_rows
        self._options, self._model_inputs, self._explainer = options, model_inputs, explainer
        self._pairs_per_chunk = compute_chunk_size(len(model_inputs.rows))
        # The accumulators of a running shard take up to 1.5 kB per ordered pair of players.
        self.max_threads = max(MAX_ACCUMULATOR_BYTES // (1500 * len(model_inputs.players.names) ** 2), 2)
        self._shard_semaphore = threading.Semaphore(self.max_threads)

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        if finished_shards:
            return Stage([])
        row_count, block_size = len(self._model_inputs.rows), self._explainer.interaction_block_rows
        return Stage(
            [(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size)]
        )

    def run_shard(self, shard: Shard) -> ShardOutput:
        with self._shard_semaphore:
            values, pair_values = self._explainer.compute_interactions(self._tree_rows[slice(*shard)])
        interaction_sums, abs_sums = sum_pairs(self._explainer.pairs, pair_values, values.shape[1])
        return {
            "values": values,
            "main": values - interaction_sums,
            "sizes": abs_sums,
            **split_into_chunks(pair_values, self._pairs_per_chunk),
        }

    def merge_shards(self, finished_shards: FinishedShards) -> InteractionsResult:
        model_inputs, pairs, shard_outputs = (
            self._model_inputs,
            self._explainer.pairs,
            [shard_output for _, shard_output in finished_shards],
        )
        player_names = pd.Index(model_inputs.players.names)
        tables = np.empty((2, len(model_inputs.rows), len(player_names)))
        for shard, block_output in finished_shards:
            tables[:, slice(*shard)] = block_output["values"], block_output["main"]
        values, main_effects = (
            pd.DataFrame(table, model_inputs.row_ids, player_names, copy=False) for table in tables
        )
        mean_abs_matrix = np.diag([main_effects[name].abs().mean() for name in player_names])
        mean_abs_matrix[*pairs.T] = mean_abs_matrix[*pairs.T[::-1]] = sum(
            block_output["sizes"] for block_output in shard_outputs
        ) / len(values)
        return InteractionsResult(
            values=values,
            main_effects=main_effects,
            strength=pd.DataFrame(mean_abs_matrix, player_names.rename("player"), player_names),
            base_value=self._explainer.base_value,
            value_units=get_value_units(model_inputs.model, self._options.output),
            features=model_inputs.build_feature_table(),
            groups=model_inputs.players.get_members(model_inputs.model.features),
            dendrogram=model_inputs.players.dendrogram,
            options=self._options,
            notes=model_inputs.notes,
            pair_values=PairValues(pairs, len(values), self._pairs_per_chunk, shard_outputs),
        )
