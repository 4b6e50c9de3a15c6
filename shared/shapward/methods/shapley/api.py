"""Shapley values: the additive contribution of each player to each row's prediction."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import ModelError, OptionError
from shapward.estimators.estimate import ShapleyEstimate
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.execution.runner import ProgressCallback, run_computation
from shapward.methods.model_inputs import ModelInputs, TableLike, build_model_inputs
from shapward.methods.shapley.exact import ExactShapleyComputation, ExactSolver, LinearSolver
from shapward.methods.shapley.options import ShapleyOptions
from shapward.methods.shapley.result import ShapleyResult, flatten_columns
from shapward.models.base import LinearModel, TreeModel
from shapward.models.split_tree_model import (
    ExpansionLimitError,
    SplitTreeModel,
    create_tree_explainers,
    describe_method,
)
from shapward.models.value_units import get_value_units
from shapward.options.signatures import OptionValues, expand_options
from shapward.statistics.ranking import get_subgroup_column, rank_players

if TYPE_CHECKING:
    from shapward.games.dependence_fit import DependenceFit
    from shapward.games.prediction_game import PredictionGame


@expand_options(ShapleyOptions)
def shapley(
    model: Any,
    data: TableLike,
    *,
    background: TableLike | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    options: OptionValues,
) -> ShapleyResult:
    """Compute the Shapley values of each row's prediction, for features or groups of features.

    For p players and the coalition value v(S) = E[f | x_S],

        φ_j = Σ_{S ∌ j} |S|! (p − |S| − 1)! / p! · (v(S ∪ {j}) − v(S)).

    Marginal values of trees and linear models, and tree-path values, are exact. All others are sampled
    until their standard errors meet `tolerance`.

    Parameters
    ----------
    model : model, path or callable
        The model to explain: any source that `load_model` accepts.
    data : DataFrame, array or path of shape (n_rows, n_columns)
        The rows to explain.
    background : DataFrame, array or path of shape (n_background_rows, n_columns)
        The reference population. Default: `data`.

    Returns
    -------
    ShapleyResult
        `values` and their standard `errors` have shape (n_rows, n_players), with one block of columns
        per output. A row's values sum to its prediction minus `base_value`.

    Examples
    --------
    >>> import numpy as np, pandas as pd, shapward
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    >>> model = shapward.load_model(lambda rows: 3 * rows["a"] + rows["b"], features=["a", "b"])
    >>> result = shapward.shapley(model, data.head(5), background=data)
    >>> result.values.shape
    (5, 2)
    >>> np.allclose(result.values.sum(axis=1) + result.base_value, (3 * data["a"] + data["b"]).head(5))
    True
    """
    return run_computation(
        prepare_computation(ShapleyOptions.parse(options), model, data, background), threads, progress
    )


def prepare_computation(
    options: ShapleyOptions,
    model: Any,
    data: TableLike,
    background: TableLike | None = None,
    dependence_fit: "DependenceFit | None" = None,
) -> "ShapleyComputation":
    """Validate the inputs and return the computation.

    A `dependence_fit` from `prepare_dependence_fit` replaces the fit to `background`.
    """
    model_inputs = build_model_inputs(
        model, data, background, groups=options.groups, id_column=options.id_column
    )
    notes = [*model_inputs.notes, *describe_method(model_inputs.model, options.method, options.output)]
    if options.method == "tree-path" and background is not None:
        notes.append("Tree-path values follow the trees' training counts, so the background was not used.")
    elif options.method != "tree-path" and background is None:
        notes.append("No background was given, so each row is compared with the explained rows themselves.")
    return ShapleyComputation(
        options,
        model_inputs,
        create_estimator_factory(options, model_inputs, dependence_fit)(model_inputs.rows),
        notes,
    )


def prepare_dependence_fit(
    options: ShapleyOptions, model: Any, table: TableLike
) -> "Computation[DependenceFit]":
    """Return the fit of the dependence model to `table`, for several computations to share."""
    return _create_game(
        options, build_model_inputs(model, table, None, groups=options.groups)
    ).create_fit_computation()


def create_estimator_factory(
    options: ShapleyOptions, model_inputs: ModelInputs, dependence_fit: "DependenceFit | None" = None
) -> Callable[[FloatArray], Computation[ShapleyEstimate]]:
    """Return a function that creates the estimator for a matrix of encoded rows.

    Its estimators share the state that is precomputed from the model and the background.
    """
    model, players = model_inputs.model, model_inputs.players
    output_indices, n_players = model_inputs.select_outputs(options.output_index), len(players.names)
    applies_link = options.output == "response" and model.link != "identity"
    if options.method == "tree-path" and not isinstance(model, TreeModel | SplitTreeModel):
        raise ModelError("method='tree-path' requires a tree model. Use method='marginal' for other models.")
    if options.method == "tree-path" and applies_link:
        raise OptionError(
            "method='tree-path' does not support output='response' for a model with a non-identity link. "
            "Use output='margin' or method='marginal'."
        )

    solvers: list[ExactSolver] = []
    if options.method in ("marginal", "tree-path") and not applies_link:
        if isinstance(model, TreeModel | SplitTreeModel):
            background = model_inputs.background if options.method == "marginal" else None
            with suppress(ExpansionLimitError):  # The model is sampled, and `describe_method` says so.
                solvers += create_tree_explainers(
                    model, output_indices, players.player_of_feature, n_players, background
                )
        elif isinstance(model, LinearModel):
            solvers = [
                LinearSolver(
                    model.slopes[:, i],
                    model.intercepts[i],
                    players.player_of_feature,
                    model_inputs.background,
                )
                for i in output_indices
            ]
    if solvers:
        return lambda rows: ExactShapleyComputation(solvers, rows, n_players)

    from shapward.methods.shapley.estimator_selection import create_sampling_factory

    game = _create_game(options, model_inputs)
    if dependence_fit and dependence_fit.has_encoding_of(model):
        game.dependence_fit = dependence_fit
    create_estimator = create_sampling_factory(
        game, model_inputs.background, players.player_of_feature, options
    )
    return lambda rows: game.prepend_fit(partial(create_estimator, rows))


def _create_game(options: ShapleyOptions, model_inputs: ModelInputs) -> "PredictionGame":
    from shapward.games.evaluators import PredictionFunction
    from shapward.games.prediction_game import PredictionGame

    output_indices = model_inputs.select_outputs(options.output_index)
    return PredictionGame(
        PredictionFunction(model_inputs.model, output_indices, options.output == "response"),
        model_inputs.background,
        model_inputs.players.player_of_feature,
        options,
    )


class ShapleyComputation(Computation[ShapleyResult]):
    """A computation that delegates its shards to `estimator` and wraps the estimate in a `ShapleyResult`."""

    def __init__(
        self,
        options: ShapleyOptions,
        model_inputs: ModelInputs,
        estimator: Computation[ShapleyEstimate],
        notes: list[str],
    ) -> None:
        self._options, self._model_inputs, self._estimator, self._notes = (
            options,
            model_inputs,
            estimator,
            notes,
        )
        self._subgroups = get_subgroup_column(model_inputs.data, options.by)
        self.thread_safe = model_inputs.model.thread_safe

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        return self._estimator.plan_stage(finished_shards)

    def run_shard(self, shard: Shard) -> ShardOutput:
        return self._estimator.run_shard(shard)

    def run_shard_with_inputs(
        self, shard: Shard, load_finished_shards: Callable[[], FinishedShards]
    ) -> ShardOutput:
        return self._estimator.run_shard_with_inputs(shard, load_finished_shards)

    def merge_shards(self, finished_shards: FinishedShards) -> ShapleyResult:
        options, model_inputs, estimate = (
            self._options,
            self._model_inputs,
            self._estimator.merge_shards(finished_shards),
        )
        model, player_names = model_inputs.model, model_inputs.players.names
        values, errors = (
            model_inputs.build_value_table(tensor, player_names, "player")
            for tensor in (estimate.values, estimate.errors)
        )
        total_errors = (
            None
            if estimate.total_errors is None
            else model_inputs.build_value_table(estimate.total_errors, player_names, "player")
        )
        base_value = (
            pd.Series(estimate.base_values, values.columns.unique(0))
            if len(estimate.base_values) > 1
            else float(estimate.base_values[0])
        )
        return ShapleyResult(
            values=values,
            errors=errors,
            total_errors=total_errors,
            dependence_fit=estimate.dependence_fit,
            base_value=base_value,
            value_units=get_value_units(model, options.output),
            converged=estimate.converged,
            rounds=estimate.round_count,
            features=model_inputs.build_feature_table(),
            groups=model_inputs.players.get_members(model.features),
            dendrogram=model_inputs.players.dendrogram,
            options=options,
            notes=(*self._notes, *estimate.notes),
            _compute_ranking=partial(
                rank_players,
                flatten_columns(values),
                flatten_columns(errors if total_errors is None else total_errors),
                by=self._subgroups,
                seed=options.seed,
            ),
        )
