"""Options of `shapley`."""

from typing import Literal

from pydantic import Field

from shapward.games.options import GameOptions
from shapward.options.base import IdColumn, OutputIndex, OutputScale, SubgroupColumn, Tolerance


class ShapleyOptions(GameOptions):
    method: Literal["marginal", "conditional", "tree-path", "kernel"] = Field(
        "marginal",
        description="How features outside a coalition are imputed. marginal: from the background. "
        "conditional: conditionally on the coalition's features. tree-path: by the trees' training counts. "
        "kernel: as marginal, but always estimated by sampling.",
    )
    output: OutputScale = "margin"
    output_index: OutputIndex = None
    tolerance: Tolerance = 0.02
    id_column: IdColumn = None
    by: SubgroupColumn = None
