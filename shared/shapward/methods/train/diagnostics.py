"""Diagnostic warnings on performance, data leakage, class size and confounder adjustment."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.errors import format_names
from shapward.methods.train import feature_screening
from shapward.methods.train.cohort import Cohort
from shapward.methods.train.confounders import list_contaminated_features
from shapward.methods.train.options import TrainOptions
from shapward.methods.train.result import Caution
from shapward.outcomes.base import OutcomeType
from shapward.outcomes.binary import BINARY
from shapward.outcomes.continuous import CONTINUOUS
from shapward.outcomes.count import COUNT
from shapward.tables.id_columns import SITE_PATTERN, is_id_header
from shapward.tables.subject_ids import factorize_column


class _Thresholds(NamedTuple):
    """The limits at which a warning is issued. None disables the check."""

    leakage_metric: float
    """The primary metric of a single feature."""
    follow_up_metric: float | None = None
    """The primary metric of a single feature whose name suggests a follow-up time."""
    min_class_rows: int | None = None


_REGRESSION_THRESHOLDS = _Thresholds(leakage_metric=0.8)
_THRESHOLDS: dict[OutcomeType, _Thresholds] = {
    CONTINUOUS: _REGRESSION_THRESHOLDS,
    COUNT: _REGRESSION_THRESHOLDS,
    BINARY: _Thresholds(leakage_metric=0.95, follow_up_metric=0.65, min_class_rows=50),
}

_FOLLOW_UP_PATTERN = re.compile(
    r"time|futime|.*follow[ _.-]?up.*|(?:survival|surv|os|event)[ _.-]?(?:time|days|months)", re.I
)


def list_warnings(
    options: TrainOptions,
    cohort: Cohort,
    feature_columns: Iterable[FloatArray],
    performance: dict[str, Any] | None,
) -> tuple[Caution, ...]:
    """Return the warnings in decreasing severity. `feature_columns` are the encoded features of `cohort`."""
    warnings = [
        *_check_performance(cohort, performance),
        *_check_subject_overlap(cohort),
        *_check_target_leakage(cohort, feature_columns),
        *_check_excluded_columns(options, cohort),
        *_check_site_overlap(options, cohort),
    ]
    min_class_rows = _THRESHOLDS[cohort.outcome_type].min_class_rows
    if (
        min_class_rows
        and (minority_row_count := round(min(cohort.y.sum(), (1 - cohort.y).sum()))) < min_class_rows
    ):
        warnings.append(
            Caution(
                "few-cases", f"The rarer class has only {minority_row_count} rows, so every figure is unsure."
            )
        )
    if (
        cohort.confounders
        and cohort.design != "given"
        and (contaminated_features := list_contaminated_features(cohort))
    ):
        message = (
            f"Regressing out {format_names(cohort.confounders)} brings their effect into "
            f"{len(contaminated_features)} feature(s) that showed none: "
            f"{format_names(contaminated_features)}. These may seem important for that reason alone. Compare "
            "with a study without confounders."
        )
        warnings.append(Caution("confounders", message))
    return tuple(warnings)


def _check_performance(cohort: Cohort, performance: dict[str, Any] | None) -> Iterator[Caution]:
    if performance is None:
        message = (
            "The model saw all of the rows, or nearly all of the cases, so it may be no better than chance."
        )
        yield Caution("untested", message)
    elif not performance["better_than_chance"]:
        row_type = "out-of-fold" if cohort.design == "k-fold" else "held-out"
        score_text = f"{cohort.outcome_type.primary_metric_label} {performance['value']:.2f}"
        yield Caution(
            "chance",
            f"The model is at chance: it predicts {cohort.outcome.name} no better than chance in "
            f"{performance['rows']:,} {row_type} rows ({score_text}). No association is claimed.",
        )


def _check_subject_overlap(cohort: Cohort) -> Iterator[Caution]:
    if overlap_count := _count_overlapping_units(cohort.subject_indices, cohort.partitions):
        yield Caution(
            "patients",
            f"{overlap_count:,} patient(s) have rows on both sides of the split, which flatters the "
            "metrics. The outcome tests leave them out. Split by patient.",
        )


def _check_target_leakage(cohort: Cohort, feature_columns: Iterable[FloatArray]) -> Iterator[Caution]:
    similarity = feature_screening.OutcomeSimilarity(cohort.y[cohort.fitting_rows], cohort.outcome_type)
    thresholds = _THRESHOLDS[cohort.outcome_type]
    for name, feature_values in zip(cohort.features, feature_columns, strict=True):
        univariate_score = similarity.compute_univariate_score(
            feature_values[cohort.fitting_rows], name in cohort.categories
        )
        score_text = f"{cohort.outcome_type.primary_metric_label} {univariate_score:.2f}"
        if univariate_score >= thresholds.leakage_metric:
            yield Caution(
                "near-outcome",
                f"{name!r} alone nearly gives the outcome ({score_text}). If it was recorded after the "
                "outcome, or worked out from it, exclude it.",
            )
        elif (
            thresholds.follow_up_metric
            and univariate_score > thresholds.follow_up_metric
            and _FOLLOW_UP_PATTERN.fullmatch(name)
        ):
            yield Caution(
                "near-outcome",
                f"{name!r} alone predicts the outcome ({score_text}), and is named like a time of follow-up, "
                "which an event cuts short. If it is one, exclude it.",
            )


def _check_excluded_columns(options: TrainOptions, cohort: Cohort) -> Iterator[Caution]:
    if outcome_duplicates := [
        name
        for name, reason in cohort.excluded_columns.items()
        if reason == feature_screening.OUTCOME_DUPLICATE_REASON
    ]:
        yield Caution(
            "left-out",
            f"{format_names(outcome_duplicates)} give the outcome away, as its twins, and were left out.",
        )
    id_columns = [
        name for name, reason in cohort.excluded_columns.items() if reason == feature_screening.ID_REASON
    ]
    if requested_ids := [name for name in id_columns if name in (options.features or ())]:
        yield Caution(
            "left-out", f"{format_names(requested_ids)} are among `features`, but were left out as ids."
        )
    if id_like_features := [
        name for name in cohort.features if is_id_header(name) and cohort.source_table[name].nunique() > 2
    ]:
        yield Caution(
            "near-outcome",
            f"The model takes {format_names(id_like_features)} as features, which are named like ids.",
        )


def _check_site_overlap(options: TrainOptions, cohort: Cohort) -> Iterator[Caution]:
    if cohort.design == "given" or options.split_by:
        return
    for name in filter(SITE_PATTERN.search, cohort.source_table.columns):
        known_mask = cohort.source_table[name].notna().to_numpy()
        column = cohort.source_table[name][known_mask]
        site_count = column.nunique()
        if 2 <= site_count <= len(column) / 10 and _count_overlapping_units(
            factorize_column(column), cohort.partitions[known_mask]
        ):
            yield Caution(
                "sites",
                f"The {site_count} levels of {name!r} are on both sides of the split. If they are sites, the "
                f"model will do worse at a new one: split_by={name!r} measures that.",
            )
            return


def _count_overlapping_units(unit_indices: IntArray, partitions: IntArray) -> int:
    return int((np.bincount(np.unique(np.column_stack([unit_indices, partitions]), axis=0)[:, 0]) > 1).sum())
