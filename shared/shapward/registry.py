"""The registry of methods. Job kinds, CLI commands and client methods are generated from it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from shapward.methods.interaction_graph.options import InteractionGraphOptions
from shapward.methods.interactions.options import InteractionsOptions
from shapward.methods.lime.options import LimeOptions
from shapward.methods.patterns.options import PatternsOptions
from shapward.methods.sage.options import SageOptions
from shapward.methods.shapley.options import ShapleyOptions
from shapward.methods.study.options import StudyOptions
from shapward.methods.train.options import TrainOptions
from shapward.methods.validity.options import ValidityOptions
from shapward.options.base import Options

if TYPE_CHECKING:
    from shapward.execution.computation import Computation
    from shapward.reports.reportable_result import ReportableResult


@dataclass(frozen=True)
class InputSpec:
    name: str
    kind: Literal["model", "table", "values"]
    """A "values" input is a `Result` or a DataFrame. With a `Result`, the `data` input may be None."""
    description: str
    required: bool = True


@dataclass(frozen=True)
class Method:
    """A registered method.

    `package` has the modules `api` (the function `name`, and `prepare_computation`), `result` and `report`.
    """

    name: str
    package: str
    summary: str
    options: type[Options]
    inputs: tuple[InputSpec, ...]

    def prepare_computation(self, options: Options, **inputs: Any) -> "Computation[ReportableResult]":
        """Validate `inputs` (a `Model`, DataFrames, or None if omitted) and return the computation."""
        return import_module(f"{self.package}.api").prepare_computation(options, **inputs)

    def import_function(self) -> Callable[..., Any]:
        return getattr(import_module(f"{self.package}.api"), self.name)

    def import_modules(self) -> None:
        for module_name in ("api", "result", "report"):
            import_module(f"{self.package}.{module_name}")


MODEL_INPUT = InputSpec("model", "model", "The model to explain.")
DATA_INPUT = InputSpec("data", "table", "The rows to explain.")
BACKGROUND_INPUT = InputSpec(
    "background", "table", "The reference population. Default: the data.", required=False
)
COHORT_INPUT = InputSpec("data", "table", "The cohort: its features and its outcome.")
VALUES_INPUT = InputSpec("values", "values", "Shapley values: an earlier result, or a table of them.")
VALUES_DATA_INPUT = InputSpec(
    "data", "table", "The rows that the values explain. Default: the earlier result's.", required=False
)

METHODS = {
    method.name: method
    for method in (
        Method(
            "shapley",
            "shapward.methods.shapley",
            "Shapley values for each row.",
            ShapleyOptions,
            (MODEL_INPUT, DATA_INPUT, BACKGROUND_INPUT),
        ),
        Method(
            "sage",
            "shapward.methods.sage",
            "SAGE values: the loss reduction attributed to each player.",
            SageOptions,
            (MODEL_INPUT, DATA_INPUT, BACKGROUND_INPUT),
        ),
        Method(
            "interactions",
            "shapward.methods.interactions",
            "Exact main effects and pairwise interactions of a tree model, with their graph.",
            InteractionsOptions,
            (
                MODEL_INPUT,
                DATA_INPUT,
                InputSpec(
                    "background",
                    "table",
                    "The reference population. Default: the trees' training counts.",
                    required=False,
                ),
            ),
        ),
        Method(
            "patterns",
            "shapward.methods.patterns",
            "The important features' effects and interactions, as sentences with evidence grades.",
            PatternsOptions,
            (VALUES_DATA_INPUT, VALUES_INPUT),
        ),
        Method(
            "validity",
            "shapward.methods.validity",
            "Whether each player's contribution is associated with the observed outcome.",
            ValidityOptions,
            (VALUES_DATA_INPUT, VALUES_INPUT),
        ),
        Method(
            "interaction_graph",
            "shapward.methods.interaction_graph",
            "The interaction graph of precomputed interaction values.",
            InteractionGraphOptions,
            (
                VALUES_DATA_INPUT,
                InputSpec(
                    "tensor", "values", "A .npy of (rows, features, features), or an interactions result."
                ),
            ),
        ),
        Method(
            "lime",
            "shapward.methods.lime",
            "A local linear model for each row.",
            LimeOptions,
            (MODEL_INPUT, DATA_INPUT, BACKGROUND_INPUT),
        ),
        Method(
            "train",
            "shapward.methods.train",
            "An XGBoost model and its performance on held-out rows.",
            TrainOptions,
            (COHORT_INPUT,),
        ),
        Method(
            "study",
            "shapward.methods.study",
            "The full pipeline: training, explanations, tests and stability across eight refits.",
            StudyOptions,
            (
                COHORT_INPUT,
                InputSpec("model", "model", "A pretrained model. Default: one is trained.", required=False),
                InputSpec(
                    "background",
                    "table",
                    "With `model`: the reference population. Default: rows of the data.",
                    required=False,
                ),
            ),
        ),
    )
}


def load_result(folder: str | PathLike[str]) -> Any:
    """Load a result that `result.save`, a command or a job wrote.

    Parameters
    ----------
    folder : str or path
        The directory of the result.

    Returns
    -------
    Result
        A result of the type that the method returned.

    Examples
    --------
    >>> import tempfile, pandas as pd, shapward
    >>> data = pd.DataFrame({"a": [0.0, 1.0, 2.0], "b": [1.0, 0.0, 2.0]})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = shapward.shapley(lambda rows: rows["a"] + rows["b"], data).save(directory)
    ...     shapward.load_result(directory).values.shape
    (3, 2)
    """
    from shapward.results.base import Result, read_summary

    summary = read_summary(Path(folder), METHODS)
    import_module(f"{METHODS[summary['kind']].package}.result")
    return Result.types_by_kind[summary["kind"]].read_files(Path(folder), summary)
