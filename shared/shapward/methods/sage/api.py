"""SAGE: the Shapley decomposition of a model's loss reduction among players."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shapward.errors import OptionError
from shapward.execution.computation import Computation
from shapward.execution.runner import ProgressCallback, run_computation
from shapward.games.prediction_game import PredictionGame
from shapward.methods.model_inputs import TableLike, build_model_inputs, to_dataframe
from shapward.methods.sage.computation import SageComputation
from shapward.methods.sage.games.black_box import BlackBoxGame
from shapward.methods.sage.games.conditional import ConditionalGame
from shapward.methods.sage.games.incremental_margin import create_margin_game
from shapward.methods.sage.loss_target import build_loss_target
from shapward.methods.sage.options import SageOptions
from shapward.methods.sage.result import SageResult
from shapward.models.base import LinearModel, TreeModel
from shapward.options.signatures import OptionValues, expand_options
from shapward.outcomes.parsing import get_outcome_column


@expand_options(SageOptions)
def sage(
    model: Any,
    data: TableLike,
    *,
    outcome: str | pd.Series | np.ndarray,
    background: TableLike | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    options: OptionValues,
) -> SageResult:
    """Compute SAGE values: the loss reduction of `model` attributed to each feature or group.

    These are the Shapley values of

        v(S) = E[loss(E f, y)] − E[loss(E[f | x_S], y)],

    with the outer means over the rows of `data`.

    Parameters
    ----------
    model : model, path or callable
        The model to explain: any source that `load_model` accepts.
    data : DataFrame, array or path of shape (n_rows, n_columns)
        The evaluation rows, which should not be training rows of the model.
    outcome : str, or Series or array of shape (n_rows,)
        The name of the outcome column in `data`, or the outcome of each row.
    background : DataFrame, array or path of shape (n_background_rows, n_columns)
        The reference population. Default: `data`.

    Returns
    -------
    SageResult
        `values` and their standard `errors` have shape (n_players,).

    Examples
    --------
    >>> import numpy as np, pandas as pd, shapward
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    >>> model = shapward.load_model(lambda rows: 3 * rows["a"] + rows["b"], features=["a", "b"])
    >>> result = shapward.sage(model, data, outcome=3 * data["a"] + data["b"])
    >>> result.values.idxmax()
    'a'
    """
    table = to_dataframe(data, "data")
    outcome_values = get_outcome_column(table, outcome)
    parsed_options = SageOptions.parse({**options, "outcome": str(outcome_values.name)})
    external_outcome = None if isinstance(outcome, str) else outcome_values
    return run_computation(
        prepare_computation(parsed_options, model, table, background, external_outcome), threads, progress
    )


def prepare_computation(
    options: SageOptions,
    model: Any,
    data: TableLike,
    background: TableLike | None = None,
    outcome: pd.Series | None = None,
) -> Computation[SageResult]:
    """Validate the inputs and build the computation. `outcome` defaults to the column `options.outcome`."""
    table = to_dataframe(data, "data")
    outcome_values = get_outcome_column(table, options.outcome) if outcome is None else outcome
    is_outcome_in_data = outcome is None or outcome_values.equals(table.get(outcome_values.name))
    model_inputs = build_model_inputs(
        model,
        table,
        background,
        groups=options.groups,
        ignored_columns=[outcome_values.name] if is_outcome_in_data else [],
    )
    if is_outcome_in_data and str(outcome_values.name) in model_inputs.model.features:
        raise OptionError(
            f"outcome={options.outcome!r} is one of the model's own features. Pass the column that the "
            "model predicts."
        )
    loss_target = build_loss_target(options, model_inputs.model, model_inputs.rows, outcome_values)
    create_computation = partial(SageComputation, options, model_inputs, loss_target)
    encoded_background, player_of_feature = model_inputs.background, model_inputs.players.player_of_feature
    if options.method == "conditional":
        game = PredictionGame(loss_target.response_function, encoded_background, player_of_feature, options)
        return game.prepend_fit(lambda: create_computation(ConditionalGame(loss_target, game)))
    if isinstance(model_inputs.model, TreeModel | LinearModel):
        return create_computation(
            create_margin_game(loss_target, encoded_background, player_of_feature, options)
        )
    return create_computation(BlackBoxGame(loss_target, encoded_background, player_of_feature, options))
