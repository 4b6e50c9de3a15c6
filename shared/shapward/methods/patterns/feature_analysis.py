"""The tables of CLE-SH (Kim, Lee and Seo), sections 4 and 5, for one feature."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from shapward.array_types import BoolArray, FloatArray
from shapward.methods.patterns.curve_fitting import CURVE_FAMILIES, Curve, fit_curve, select_best_curve
from shapward.methods.patterns.options import PatternsOptions
from shapward.statistics import hypothesis_tests
from shapward.statistics.features import MIN_CATEGORY_ROWS, Feature
from shapward.statistics.linear_algebra import has_variation

AnalysisRecord = dict[str, Any]

_KEY_COLUMNS = ("feature", "partner", "stratum")
_ESTIMATE_COLUMNS = ("difference", "low", "high")
_BOX_PLOT_COLUMNS = ("whisker_low", "q1", "median", "q3", "whisker_high")

TABLE_COLUMNS = {
    "categories": (*_KEY_COLUMNS, "category", "rows", "mean", "low", "high", *_BOX_PLOT_COLUMNS, "test", "p"),
    "comparisons": (*_KEY_COLUMNS, "rows", "eta_squared", "test", "p"),
    "tukey": (*_KEY_COLUMNS, "first", "second", *_ESTIMATE_COLUMNS, "p", "reject"),
    "fits": (*_KEY_COLUMNS, "family", "rows", "a", "b", "c", "L", "x0", "rmse", "r2", "chosen", "p"),
    "margins": ("feature", "partner", "first", "second", "difference", "test", "p"),
}
"""`partner` and `stratum` are empty in the rows of the univariate analysis."""


class FeatureAnalysis:
    """Computes a feature's univariate tables on construction, and stratified ones in `analyze_strata`."""

    def __init__(self, feature: Feature, contribution: FloatArray, options: PatternsOptions) -> None:
        self.feature, self.contribution, self.options = feature, contribution, options
        self.feature_type = feature.infer_type(options.cont_bound)
        self.tables: dict[str, list[AnalysisRecord]] = defaultdict(list)
        self.curve: Curve | None = None
        key_fields = {"feature": feature.name}
        if self.feature_type == "continuous":
            self._compare_with_zero(feature.get_missing_category_mask(), key_fields)
            curves = [self._fit_curve(family, feature.observed_mask, key_fields) for family in CURVE_FAMILIES]
            z_scores = feature.z_scores[feature.observed_mask]
            self.curve = select_best_curve(
                [curve for curve in curves if curve], z_scores, options.p_univariate
            )
            for fit_record in self.tables["fits"]:
                fit_record["chosen"] = self.curve is not None and fit_record["family"] == self.curve.family
            self.p_value = self.curve.p_value if self.curve else 1.0
        else:
            self.p_value = self._compare_categories(
                feature.get_category_masks(), key_fields, options.p_univariate
            )

    def analyze_strata(self, partner: str, strata: Mapping[str, BoolArray]) -> None:
        """Compare the categories, or fit the selected curve, in each of `strata` (CLE-SH, section 5)."""
        fitted_values = {}
        for stratum, stratum_mask in strata.items():
            key_fields = {"feature": self.feature.name, "partner": partner, "stratum": stratum}
            if self.feature_type != "continuous":
                categories = {
                    name: category_mask & stratum_mask
                    for name, category_mask in self.feature.get_category_masks().items()
                }
                self._compare_categories(categories, key_fields, self.options.p_interaction)
            elif self.curve and (
                curve := self._fit_curve(
                    self.curve.family, stratum_mask & self.feature.observed_mask, key_fields
                )
            ):
                self.tables["fits"][-1]["chosen"] = curve.p_value < self.options.p_interaction
                if curve.p_value < self.options.p_interaction:
                    fitted_values[stratum] = curve(self.feature.z_scores[self.feature.observed_mask])
        for first_stratum, second_stratum in combinations(fitted_values, 2):
            test_name, p_value = hypothesis_tests.compare_paired(
                fitted_values[second_stratum], fitted_values[first_stratum]
            )
            mean_difference = float(np.mean(fitted_values[second_stratum] - fitted_values[first_stratum]))
            record = (
                self.feature.name,
                partner,
                first_stratum,
                second_stratum,
                mean_difference,
                test_name,
                p_value,
            )
            self.tables["margins"].append(dict(zip(TABLE_COLUMNS["margins"], record, strict=True)))

    def _fit_curve(self, family: str, row_mask: BoolArray, key_fields: AnalysisRecord) -> Curve | None:
        contribution = self.contribution[row_mask]
        if len(contribution) < MIN_CATEGORY_ROWS or not has_variation(contribution):
            return None
        if curve := fit_curve(family, self.feature.z_scores[row_mask], contribution):
            observed_values = self.feature.values[self.feature.observed_mask]
            fit_record = {
                "family": family,
                "rows": len(contribution),
                "rmse": curve.rmse,
                "r2": curve.r2,
                "p": curve.p_value,
            }
            self.tables["fits"].append(
                key_fields
                | fit_record
                | curve.to_original_units(observed_values.mean(), observed_values.std())
            )
        return curve

    def _compare_with_zero(
        self, categories: Mapping[str, BoolArray], key_fields: AnalysisRecord
    ) -> dict[str, FloatArray]:
        """Record all `categories`. Test those with enough rows against zero, and return their samples."""
        testable_samples = {}
        for name, row_mask in categories.items():
            sample = self.contribution[row_mask]
            record = key_fields | {"category": name, "rows": len(sample)}
            if len(sample) >= MIN_CATEGORY_ROWS:
                testable_samples[name] = sample
                record |= zip(("mean", "low", "high"), hypothesis_tests.estimate_mean(sample), strict=True)
                record |= zip(_BOX_PLOT_COLUMNS, _compute_box_plot_statistics(sample), strict=True)
                record |= zip(("test", "p"), hypothesis_tests.compare_with_zero(sample), strict=True)
            self.tables["categories"].append(record)
        return testable_samples

    def _compare_categories(
        self, categories: Mapping[str, BoolArray], key_fields: AnalysisRecord, alpha: float
    ) -> float:
        testable_samples = self._compare_with_zero(categories, key_fields)
        if len(testable_samples) < 2:
            return np.nan
        category_names, samples = list(testable_samples), list(testable_samples.values())
        pooled_sample = np.concatenate(samples)
        test_name, p_value = hypothesis_tests.compare_samples(samples)
        within_variance = sum(len(sample) * sample.var() for sample in samples) / len(pooled_sample)
        eta_squared = 1 - within_variance / pooled_sample.var() if has_variation(pooled_sample) else 0.0
        self.tables["comparisons"].append(
            key_fields
            | {"rows": len(pooled_sample), "eta_squared": eta_squared, "test": test_name, "p": p_value}
        )
        if p_value < alpha and len(samples) > 2:
            for i, j, estimate, pair_p_value in hypothesis_tests.compute_tukey_hsd(samples, alpha):
                pair_record = {
                    "first": category_names[i],
                    "second": category_names[j],
                    "p": pair_p_value,
                    "reject": pair_p_value < alpha,
                }
                self.tables["tukey"].append(
                    key_fields | pair_record | dict(zip(_ESTIMATE_COLUMNS, estimate, strict=True))
                )
        return p_value


def get_strata(partner: Feature, cont_bound: int) -> dict[str, BoolArray]:
    """Return a row mask for each category of `partner`. A continuous `partner` is split at its mean."""
    if partner.infer_type(cont_bound) != "continuous":
        return partner.get_category_masks()
    stratum_masks = {"below average": partner.z_scores <= 0, "above average": partner.z_scores > 0}
    return stratum_masks | partner.get_missing_category_mask()


def _compute_box_plot_statistics(sample: FloatArray) -> tuple[float, ...]:
    q1, median, q3 = np.quantile(sample, [0.25, 0.5, 0.75])
    inliers = sample[(sample >= q1 - 1.5 * (q3 - q1)) & (sample <= q3 + 1.5 * (q3 - q1))]
    return inliers.min(), q1, median, q3, inliers.max()
