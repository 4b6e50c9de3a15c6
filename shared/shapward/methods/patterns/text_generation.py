"""Generation of a sentence for each finding. The wording depends on the evidence grade and is not causal."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapward.methods.patterns.options import PatternsOptions
from shapward.outcomes.base import OutcomeType
from shapward.outcomes.binary import BINARY
from shapward.outcomes.continuous import CONTINUOUS
from shapward.outcomes.count import COUNT
from shapward.statistics.features import MISSING_LABEL, Feature
from shapward.statistics.outcome_test import NOT_PASSED

Finding = Mapping[str, Any]

_SHAPE_SENTENCES = {"line": " The trend is linear.", "curve": " The trend is curved."}


class _AssociationWording(NamedTuple):
    claim_template: str
    format_mean: Callable[[float, float], str]
    """Called with a group's mean outcome and the absolute difference between the two groups' means."""


_MEAN_WORDING = _AssociationWording("{direction} {outcome}", lambda mean, scale: _format_rounded(mean, scale))
_WORDING_BY_OUTCOME_TYPE: dict[OutcomeType, _AssociationWording] = {
    CONTINUOUS: _MEAN_WORDING,
    COUNT: _MEAN_WORDING,
    BINARY: _AssociationWording("{direction} odds of {outcome}", lambda mean, _: f"{mean:.0%}"),
}


@dataclass(frozen=True)
class SentenceBuilder:
    """Formats findings as sentences, with the labels and units in `options`."""

    options: PatternsOptions
    outcome_type: OutcomeType

    def get_feature_label(self, feature: Feature | str) -> str:
        column = feature if isinstance(feature, str) else feature.name
        return self.options.labels.get(column, column)

    def format_category(self, feature: Feature, category: str) -> str:
        if category == MISSING_LABEL:
            return f"a missing {self.get_feature_label(feature)}"
        unit_suffix = "" if feature.labels else self._get_unit_suffix(feature)
        return f"{self.get_feature_label(feature)} = {category}{unit_suffix}"

    def format_feature_value(self, feature: Feature, value: float) -> str:
        """Format `value` with the unit of `feature`, rounded relative to its interquartile range."""
        observed_values = feature.values[feature.observed_mask]
        scale = float(np.ptp(np.quantile(observed_values, [0.25, 0.75])) or observed_values.std())
        if (
            value > 0 and feature.distinct_values[0] >= 0
        ):  # small values of a skewed feature must not round to 0
            scale = min(scale, value)
        return _format_rounded(value, scale) + self._get_unit_suffix(feature)

    def describe_effect(self, finding: Finding) -> str:
        feature_label = self.get_feature_label(finding["feature"])
        if finding["pattern"] == "none":
            return self._describe_effect_without_pattern(finding, feature_label)
        direction = "higher" if finding["size"] > 0 else "lower"
        subject, baseline, size_text = (
            finding["subject"],
            finding["baseline"],
            self._format_effect_size(finding),
        )
        notes = _SHAPE_SENTENCES.get(finding["shape"], "")
        if pd.notna(missing_effect_size := finding["missing_size"]):
            notes += (
                f" In the {finding['missing']:,.0f} rows where {feature_label} is missing, its contribution "
                f"is {self._format_contribution(abs(missing_effect_size))} "
                f"{'higher' if missing_effect_size > 0 else 'lower'} than in the others."
            )
        model_clause = (
            f"{self._prediction_label} is {direction} for {subject} than for {baseline}, by "
            f"{size_text}.{notes}"
        )
        if finding["evidence"] == "model":
            return f"The {model_clause} {self._format_disclaimer(finding)}"
        observed_means = finding["observed_subject"], finding["observed_baseline"]
        # The outcome test covers the whole univariate effect, so the observed contrast can differ in sign.
        if not (observed_means[0] - observed_means[1]) * finding["size"] > 0:
            return (
                f"{feature_label} {self._format_association(finding, self._outcome_label)}. The "
                f"{model_clause}"
            )
        wording = _WORDING_BY_OUTCOME_TYPE[self.outcome_type]
        outcome_phrase = wording.claim_template.format(direction=direction, outcome=self._outcome_label)
        formatted_means = [
            wording.format_mean(mean, abs(observed_means[0] - observed_means[1])) for mean in observed_means
        ]
        subject_phrase = f"A missing {feature_label}" if finding["shape"] == "missing" else subject
        return (
            f"{subject_phrase}, compared with {baseline}, "
            f"{self._format_association(finding, outcome_phrase)} (observed: {formatted_means[0]} against "
            f"{formatted_means[1]}). Its contribution in the model is {direction} by {size_text}.{notes}"
        )

    def describe_interaction(self, finding: Finding) -> str:
        feature_label, partner_label = (
            self.get_feature_label(finding["feature"]),
            self.get_feature_label(finding["partner"]),
        )
        detail_sentence = ""
        if finding["in_model"]:
            detail_sentence = (
                f" Among rows with {finding['region']}, the contribution of {feature_label} is "
                f"{'higher' if finding['size'] > 0 else 'lower'} for {finding['subject']} than for "
                f"{finding['baseline']}, by {self._format_effect_size(finding)}."
            )
        if finding["evidence"] == "model":
            disclaimer = self._format_disclaimer(finding)
            return (
                f"In the {self._prediction_label}, {feature_label} interacts with "
                f"{partner_label}.{detail_sentence} {disclaimer}"
            )
        association_phrase = self._format_association(finding, self._outcome_label)
        return (
            f"The combination of {feature_label} and {partner_label} {association_phrase}, beyond each of "
            f"them alone.{detail_sentence}"
        )

    @property
    def _outcome_label(self) -> str:
        name, positive = self.options.outcome or "", self.options.positive
        if name and positive is not None:  # The column name alone does not identify the positive class.
            name += f" = {' or '.join(map(str, positive if isinstance(positive, list) else [positive]))}"
        return self.options.label or name

    @property
    def _prediction_label(self) -> str:
        return f"model's prediction of {self._outcome_label}" if self._outcome_label else "model's prediction"

    def _get_unit_suffix(self, feature: Feature) -> str:
        return f" {unit}" if (unit := self.options.units.get(feature.name)) else ""

    def _format_contribution(self, magnitude: float, scale: float | None = None) -> str:
        return f"{_format_rounded(magnitude, scale or magnitude)} {self.options.value_units or 'model units'}"

    def _format_effect_size(self, finding: Finding) -> str:
        magnitude = abs(finding["size"])
        lower_bound, upper_bound = sorted(
            np.sign(finding["size"]) * finding[bound_key] for bound_key in ("low", "high")
        )
        scale = float(np.clip(10 * (upper_bound - lower_bound), magnitude / 10, magnitude))
        return (
            f"{self._format_contribution(magnitude, scale)} (95% interval "
            f"{_format_rounded(lower_bound, scale)} to {_format_rounded(upper_bound, scale)})"
        )

    def _describe_effect_without_pattern(self, finding: Finding, feature_label: str) -> str:
        if finding["type"] == "constant":
            return (
                f"{feature_label} is the same in every row, so the {self._prediction_label} shows no pattern "
                "in it."
            )
        if finding["mean_abs"] == 0:
            return f"The {self._prediction_label} does not use {feature_label}."
        no_pattern_clause = {
            "group": "",
            "continuous": ", but no linear, quadratic or sigmoid curve fits it clearly",
        }.get(finding["type"], ", with no clear difference between its categories")
        size_text = (
            f"{self._format_contribution(finding['mean_abs'])} on average, up or down{no_pattern_clause}"
        )
        if finding["evidence"] == "model":
            return (
                f"The share of {feature_label} in the {self._prediction_label} is {size_text}. "
                f"{self._format_disclaimer(finding)}"
            )
        return (
            f"{feature_label} {self._format_association(finding, self._outcome_label)}. Its contribution in "
            f"the model is {size_text}."
        )

    @staticmethod
    def _format_association(finding: Finding, outcome_phrase: str) -> str:
        adjustment_clause = (
            ", also after adjusting for the other features" if finding["evidence"] == "adjusted" else ""
        )
        return f"is associated with {outcome_phrase} in rows that the model did not see{adjustment_clause}"

    @staticmethod
    def _format_disclaimer(finding: Finding) -> str:
        if finding["outcome_test"] == NOT_PASSED:
            return "This describes the model: the test against the observed outcome did not confirm it."
        return f"This describes the model, and was not tested against the outcome: {finding['reason']}."


def _format_rounded(value: float, scale: float) -> str:
    """Format `value` with the number of decimals that gives `scale` two significant digits."""
    decimals = 1 - math.floor(math.log10(scale)) if scale > 0 else 0
    return f"{round(value, decimals) + 0.0:,.{max(decimals, 0)}f}"
