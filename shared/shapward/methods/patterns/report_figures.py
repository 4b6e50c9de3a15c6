"""The figure of a selected feature: its effect in all rows, and stratified by its interaction partner."""

from dataclasses import dataclass
from functools import partial

import pandas as pd

from shapward.methods.patterns.feature_analysis import get_strata
from shapward.methods.patterns.result import PatternsResult
from shapward.reports import privacy
from shapward.reports.document import Block, Figure
from shapward.reports.figures import effects
from shapward.reports.figures.colours import SERIES_COLOURS
from shapward.reports.figures.layout import FigureLayout, Panel
from shapward.reports.sections.contributions import Contributions
from shapward.statistics.features import Feature

MAX_STRATA = 5
MAX_BOXES = 12
MAX_COMPARISONS = 10


@dataclass(frozen=True)
class FeatureFigureBuilder:
    result: PatternsResult
    contributions: Contributions

    @property
    def legend_text(self) -> str:
        return (
            "On the left is the feature's contribution for everyone. On the right it is split by the feature "
            "that it most seems to depend on. A box holds the middle half of the people, with the median "
            f"as a line. Up to {MAX_BOXES} categories, {MAX_STRATA} strata and {MAX_COMPARISONS} of "
            f"Tukey's comparisons are drawn; the tables hold all.{self.contributions.sampling_note}"
        )

    def build_figure(self, feature_name: str, rank: int) -> list[Block]:
        result, labels, feature_type = self.result, self.contributions.labels, self.result.types[feature_name]
        category_row_counts = result.categories["rows"][result.categories["feature"] == feature_name]
        if feature_type in ("group", "constant") or (
            feature_type != "continuous" and not (category_row_counts >= privacy.MIN_CATEGORY_ROWS).any()
        ):
            return []
        caption, partner = f"The contribution of {labels.get_label(feature_name)}", None
        if feature_type == "continuous":
            fits = _select_feature_rows(result.fits, feature_name, None).query("chosen")
            caption += (
                f", with a {fits['family'].iloc[0]} curve" if len(fits) else ", which no curve fits clearly"
            )
        caption += "."
        if len(interactions := result.interactions[result.interactions["feature"] == feature_name]):
            partner, dependence_phrase = (
                interactions["partner"].iloc[0],
                "depends" if interactions["in_model"].iloc[0] else None,
            )
            caption += (
                f" In the model it {dependence_phrase or 'was not found to depend notably'} on "
                f"{labels.get_label(partner)}."
            )
        return [
            Figure(
                f"feature-{rank:02}", caption, partial(self._draw_figure, name=feature_name, partner=partner)
            )
        ]

    def _draw_figure(self, layout: FigureLayout, name: str, partner: str | None) -> None:
        feature, partner_feature = (
            self.contributions.get_feature(name),
            self.contributions.get_feature(partner) if partner else None,
        )
        assert feature
        strata = (
            effects.select_largest_strata(
                get_strata(partner_feature, self.result.options.cont_bound), MAX_STRATA
            )
            if partner_feature
            else {}
        )
        stratifications: list[tuple[str | None, dict]] = [(None, {}), *[(partner, strata)] * bool(strata)]
        for panel, stratification in zip(
            layout.add_grid(len(stratifications), 2), stratifications, strict=True
        ):
            (self._draw_curves if self.result.types[name] == "continuous" else self._draw_box_plots)(
                panel, feature, *stratification
            )
            panel.y_label, panel.height = self.contributions.labels.append_value_units("Contribution"), 100
        tukey_tables = [
            (
                _select_feature_rows(self.result.tukey, name, partner_name, list(panel_strata)),
                list(panel_strata) or [None],
            )
            for partner_name, panel_strata in stratifications
        ]
        if any(len(table) for table, _ in tukey_tables):
            for panel, (table, panel_strata) in zip(
                layout.add_grid(len(stratifications), 2), tukey_tables, strict=True
            ):
                self._draw_tukey_intervals(panel, table, panel_strata)

    def _draw_curves(self, panel: Panel, feature: Feature, partner: str | None, strata: dict) -> None:
        contribution, labels = (
            self.contributions.values[feature.name].to_numpy(float),
            self.contributions.labels,
        )
        if partner:
            effects.draw_stratified_scatter(
                panel, feature, contribution, labels.get_label(partner), strata, labels
            )
        else:
            effects.draw_scatter(panel, feature, contribution, labels)
        for fit in (
            _select_feature_rows(self.result.fits, feature.name, partner, list(strata))
            .query("chosen")
            .itertuples()
        ):
            if partner:
                colour = SERIES_COLOURS[list(strata).index(fit.stratum)]
                effects.draw_fitted_curve(
                    panel, fit, feature.values[feature.observed_mask & strata[fit.stratum]], colour
                )
            else:
                effects.draw_fitted_curve(panel, fit, feature.values[feature.observed_mask])

    def _draw_box_plots(self, panel: Panel, feature: Feature, partner: str | None, strata: dict) -> None:
        categories, labels = (
            list(effects.select_largest_strata(feature.get_category_masks(), MAX_BOXES)),
            self.contributions.labels,
        )
        table = _select_feature_rows(self.result.categories, feature.name, partner, list(strata))
        table = table[table["category"].isin(categories) & (table["rows"] >= privacy.MIN_CATEGORY_ROWS)]
        effects.draw_box_plots(panel, table, categories, list(strata) or [None])
        panel.x_label = labels.format_axis_label(feature.name)
        if partner:
            panel.legend = effects.build_strata_legend(labels.get_label(partner), list(strata))

    def _draw_tukey_intervals(self, panel: Panel, table: pd.DataFrame, strata: list) -> None:
        if table.empty:
            panel.hide_axes()
            return
        most_significant_pairs = (
            table.groupby(["first", "second"])["p"].min().nsmallest(MAX_COMPARISONS).index
        )
        plotted_comparisons = table[
            pd.MultiIndex.from_frame(table[["first", "second"]]).isin(most_significant_pairs)
        ]
        effects.draw_tukey_intervals(
            panel, plotted_comparisons, strata, self.contributions.labels.append_value_units("Difference")
        )
        panel.title = "Tukey's comparisons"


def _select_feature_rows(
    table: pd.DataFrame, feature: str, partner: str | None, strata: list[str] | None = None
) -> pd.DataFrame:
    """Return the rows of `table` for `feature` in `strata` of `partner`, or its univariate rows if None."""
    stratum_mask = (
        table["partner"].isin([partner]) & table["stratum"].isin(strata or ())
        if partner
        else table["partner"].isna()
    )
    return table[(table["feature"] == feature) & stratum_mask]
