"""The result of `study`. Its directory is flat: file names have a subresult prefix (`sage-values.csv`)."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from shapward.file_names import SUMMARY_FILE
from shapward.methods.interactions.result import InteractionsResult
from shapward.methods.patterns.result import PatternsResult
from shapward.methods.sage.result import SageResult
from shapward.methods.shapley.result import ShapleyResult
from shapward.methods.study.options import StudyOptions
from shapward.methods.train.result import Caution, TrainResult
from shapward.methods.validity.result import ValidityResult
from shapward.models.base import Model
from shapward.reports.reportable_result import ReportableResult
from shapward.results.base import Result
from shapward.results.table_io import (
    read_indexed_table,
    read_saved_table,
    to_json_records,
    write_indexed_table,
    write_table,
)

_SUBRESULT_TYPES: dict[str, type[Result]] = {
    "marginal": ShapleyResult,
    "marginal_training": ShapleyResult,
    "conditional": ShapleyResult,
    "conditional_training": ShapleyResult,
    "sage": SageResult,
    "sage_groups": SageResult,
    "validity": ValidityResult,
    "validity_groups": ValidityResult,
    "patterns": PatternsResult,
    "interactions": InteractionsResult,
}
_TABLE_NAMES = ("rankings", "agreement", "refits", "stable_players", "stable_arrows")
_MAX_SUMMARY_PLAYERS = 20


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class StudyResult(ReportableResult):
    """Every table of a study. Values are for unseen rows (test or out-of-fold) unless named `_training`.

    In the tables, `method` is marginal, conditional, sage or sage_groups.
    """

    kind = "study"

    training: TrainResult
    """The result of `train`: metrics, calibration, row counts, warnings, notes and the record."""
    marginal: ShapleyResult
    marginal_training: ShapleyResult | None
    conditional: ShapleyResult
    """Conditional Shapley values per group, or per feature if there are no groups."""
    conditional_training: ShapleyResult | None
    sage: SageResult
    sage_groups: SageResult | None
    """SAGE values per group, or None if there are no groups."""
    validity: ValidityResult
    """The outcome tests of the marginal Shapley values."""
    validity_groups: ValidityResult
    """The outcome tests of the conditional Shapley values."""
    patterns: PatternsResult
    interactions: InteractionsResult | None
    """Interaction values and their `graph()`, or None if the model is not a tree ensemble."""
    group_values: pd.DataFrame
    """The mean quartile (1 to 4) of each player's features, with the rows and players of `conditional`."""
    group_values_training: pd.DataFrame | None
    rankings: pd.DataFrame
    """Columns: model ("main" or a refit), method, rows (unseen or training), player, importance, rank."""
    agreement: pd.DataFrame
    """Columns: comparison (robustness, sensitivity, methods, rows), method, rows, first, second, tau."""
    refits: pd.DataFrame
    """Columns: model, analysis (robustness or sensitivity), rows, learning_rate, max_depth, trees, metric,
    value."""
    stable_players: pd.DataFrame
    """Columns: method, player, rank, best_rank, worst_rank, always_top, evidence, associated_in, refits,
    always_associated. `always_top` is the top ten, or the top third of fewer than 30 players."""
    stable_arrows: pd.DataFrame
    """One row per drawn graph edge. Columns: source, target, spearman, same_sign_in, refits, holds."""
    options: StudyOptions

    def __repr__(self) -> str:
        return f"<StudyResult: {self.options.outcome} from {len(self.training.features)} features>"

    @property
    def model(self) -> Model:
        return self.training.model

    @property
    def metrics(self) -> pd.DataFrame:
        return self.training.metrics

    @property
    def performance(self) -> dict[str, Any] | None:
        return self.training.performance

    @property
    def at_chance(self) -> bool:
        return self.training.at_chance

    @property
    def cautions(self) -> tuple[Caution, ...]:
        return self.training.cautions

    @property
    def notes(self) -> tuple[str, ...]:
        return self.training.notes

    @property
    def record(self) -> dict[str, Any]:
        return self.training.record

    @property
    def findings(self) -> pd.DataFrame:
        return self.patterns.findings

    @property
    def groups(self) -> dict[str, list[str]]:
        return self.conditional.groups

    @property
    def ranking(self) -> pd.DataFrame:
        """The groups ranked by conditional Shapley values, with their evidence and stability."""
        players = self.stable_players
        column_names = ["player", "rank", "best_rank", "worst_rank", "evidence", "associated_in", "refits"]
        return players.loc[players["method"] == "conditional", column_names].reset_index(drop=True)

    def summary(self) -> dict[str, Any]:
        tau_ranges = self.agreement.groupby(["comparison", "method"], sort=False)["tau"].agg(["min", "max"])
        return self.training.summary() | {
            "ranking": to_json_records(self.ranking.head(_MAX_SUMMARY_PLAYERS)),
            "findings": self.patterns.summary()["findings"],
            "agreement": to_json_records(tau_ranges.reset_index()),
            "groups": self.groups,
            "parts": [name for name in _SUBRESULT_TYPES if getattr(self, name) is not None],
            "options": self.options.model_dump(mode="json"),
        }

    def write_files(self, directory: Path) -> None:
        self.training.write_files(directory)
        for name in _TABLE_NAMES:
            write_table(getattr(self, name), directory, name)
        for name in ("group_values", "group_values_training"):
            if (table := getattr(self, name)) is not None:
                write_indexed_table(table, directory, name)
        for name in _SUBRESULT_TYPES:
            if (subresult := getattr(self, name)) is not None:
                _write_subresult(subresult, directory, name)

    @classmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self:
        subresults = {
            name: _read_subresult(directory, name) if name in summary["parts"] else None
            for name in _SUBRESULT_TYPES
        }
        has_training = "conditional_training" in summary["parts"]
        return cls(
            training=TrainResult.read_files(directory, summary),
            **subresults,  # type: ignore[arg-type]
            **{name: read_saved_table(directory, name) for name in _TABLE_NAMES},
            group_values=read_indexed_table(directory, "group_values"),
            group_values_training=read_indexed_table(directory, "group_values_training")
            if has_training
            else None,
            options=StudyOptions.parse(summary["options"]),
        )


def _write_subresult(subresult: Result, directory: Path, name: str) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        subresult.write_files(Path(temporary_directory))
        Path(temporary_directory, SUMMARY_FILE).write_text(
            json.dumps(subresult.summary(), indent=1, allow_nan=False), encoding="utf-8"
        )
        for path in Path(temporary_directory).iterdir():
            path.replace(directory / f"{name}-{path.name}")


def _read_subresult(directory: Path, name: str) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        for path in directory.glob(f"{name}-*"):
            if path.suffix != ".csv":
                shutil.copyfile(path, Path(temporary_directory, path.name.removeprefix(f"{name}-")))
        return _SUBRESULT_TYPES[name].read_files(
            Path(temporary_directory), json.loads(Path(temporary_directory, SUMMARY_FILE).read_bytes())
        )
