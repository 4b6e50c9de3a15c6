"""Options of `interactions`."""

from typing import Literal

from pydantic import Field

from shapward.options.base import Groups, IdColumn, OutputIndex, OutputScale
from shapward.statistics.interaction_graph.options import GraphThresholds


class InteractionsOptions(GraphThresholds):
    method: Literal["marginal", "tree-path"] | None = Field(
        None,
        description="marginal: unknown features come from the background. tree-path: they follow the "
        "trees' training counts. Default: marginal if a background is given, else tree-path.",
    )
    groups: Groups = None
    output: OutputScale = "margin"
    output_index: OutputIndex = None
    id_column: IdColumn = None
