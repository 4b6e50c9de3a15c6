"""Display thresholds of an interaction graph."""

from pydantic import Field

from shapward.options.base import Options


class GraphThresholds(Options):
    top_percent: float | None = Field(
        None,
        ge=0,
        le=100,
        description="Draw this percentage of all pairs, strongest first. Default: 20, but 50 pairs at most.",
    )
    node_threshold: float = Field(0, ge=0, description="Hide nodes whose mean |main effect| is below this.")
    arrow_threshold: float = Field(0, ge=0, description="Hide edges whose mean |interaction| is below this.")
    weak_correlation: float = Field(
        0.3, ge=0, le=1, description="An absolute Spearman correlation below this is drawn dashed."
    )
