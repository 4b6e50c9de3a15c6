"""The result of `train`."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import pandas as pd

from shapward.errors import ModelError
from shapward.file_names import MODEL_FILE
from shapward.methods.train.options import TrainOptions
from shapward.models.base import Model
from shapward.models.loading import load_model
from shapward.outcomes.base import TrainingTask
from shapward.reports.reportable_result import ReportableResult
from shapward.results.table_io import (
    read_indexed_table,
    read_saved_table,
    to_json_records,
    write_indexed_table,
    write_table,
)

_TABLE_NAMES = ("metrics", "calibration", "accounting", "left_out", "search")
_SUMMARY_FIELDS = ("task", "design", "rows", "performance", "features", "parameters", "record")


class Caution(NamedTuple):
    kind: str
    """One of chance, untested, left-out, near-outcome, patients, sites, confounders and few-cases."""
    text: str


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrainResult(ReportableResult):
    """A trained model and its evaluation. A study of a pretrained model has only the evaluation."""

    kind = "train"

    task: TrainingTask
    design: Literal["holdout", "k-fold", "given"]
    """The split design. The value is `given` for a pretrained model."""
    rows: Literal["held-out", "out-of-fold", "training"]
    """The relation of the evaluation rows to the model's training data."""
    metrics: pd.DataFrame
    """Columns: part (training, validation, test, out-of-fold), metric, value, lower, upper (95%), rows.

    The metrics are sd, rmse, mae and r2, or auc, brier, log_loss, calibration_slope and
    calibration_intercept. The evaluation partition is last.
    """
    performance: dict[str, Any] | None
    """The primary metric on unseen rows.

    Keys: rows, metric (r2 or auc), value, lower, upper, correlation, p, better_than_chance.
    """
    calibration: pd.DataFrame
    """One row per prediction bin of the evaluation rows. Columns: rows, predicted, observed, lower, upper."""
    predictions: pd.DataFrame
    """Indexed by row id. Columns: part, fold (k-fold only), outcome, prediction (a value or probability)."""
    accounting: pd.DataFrame
    """The row counts of the input table, the exclusions and each partition. Columns: step, rows."""
    features: list[str]
    left_out: pd.DataFrame
    """One row per column that is excluded from the features. Columns: column, reason."""
    search: pd.DataFrame
    """One row per candidate. Columns: the hyperparameters, trees, loss (validation), chosen."""
    parameters: dict[str, float]
    """The selected hyperparameters, including n_estimators."""
    cautions: tuple[Caution, ...]
    """The diagnostic warnings, in decreasing severity."""
    record: dict[str, Any]
    """Keys: format, hashes, options (with the seed), versions. Pass it as `record` to reproduce the run."""
    model_file: bytes | None
    options: TrainOptions
    informational_notes: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([self.metrics.to_string(index=False), *self.notes])

    @cached_property
    def model(self) -> Model:
        """The trained model, with its confounder step and split metadata. It accepts unencoded tables."""
        if self.model_file is None:
            raise ModelError(
                "The result contains no model, because the study used a pretrained one (design='given'). "
                "Pass the pretrained model instead."
            )
        return load_model(self.model_file)

    @property
    def at_chance(self) -> bool:
        return self.performance is not None and not self.performance["better_than_chance"]

    @property
    def notes(self) -> tuple[str, ...]:
        return (*(warning.text for warning in self.cautions), *self.informational_notes)

    @property
    def ranking(self) -> pd.DataFrame:
        """The table that the CLI prints: `metrics`."""
        return self.metrics

    def summary(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _SUMMARY_FIELDS},
            "at_chance": self.at_chance,
            **{name: to_json_records(getattr(self, name)) for name in ("metrics", "accounting", "left_out")},
            "cautions": [warning._asdict() for warning in self.cautions],
            "options": self.options.model_dump(mode="json", include=set(TrainOptions.model_fields)),
            "notes": list(self.notes),
        }

    def write_files(self, directory: Path) -> None:
        for name in _TABLE_NAMES:
            write_table(getattr(self, name), directory, name)
        write_indexed_table(self.predictions, directory, "predictions")
        (directory / "record.json").write_text(json.dumps(self.record, indent=1), encoding="utf-8")
        if self.model_file is not None:
            (directory / MODEL_FILE).write_bytes(self.model_file)

    @classmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self:
        return cls(
            **{name: read_saved_table(directory, name) for name in _TABLE_NAMES},
            **{name: summary[name] for name in _SUMMARY_FIELDS},
            predictions=read_indexed_table(directory, "predictions"),
            cautions=tuple(Caution(**warning) for warning in summary["cautions"]),
            model_file=None if summary["design"] == "given" else (directory / MODEL_FILE).read_bytes(),
            options=TrainOptions.parse(
                {
                    name: value
                    for name, value in summary["options"].items()
                    if name in TrainOptions.model_fields
                }
            ),
            informational_notes=tuple(summary["notes"][len(summary["cautions"]) :]),
        )
