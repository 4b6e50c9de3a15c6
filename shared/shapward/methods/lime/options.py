"""Options of `lime`."""

from pydantic import Field

from shapward.options.base import IdColumn, Options, OutputIndex, OutputScale, Seed, SubgroupColumn, Tolerance


class LimeOptions(Options):
    kernel_width: float | None = Field(
        None,
        ge=0.01,
        le=1e6,
        description="Width of the distance kernel, in standard deviations. Default: 0.75 times the square "
        "root of the number of features. A smaller width gives a more local fit and a longer run time.",
    )
    output: OutputScale = "margin"
    output_index: OutputIndex = None
    tolerance: Tolerance = 0.02
    max_draws: int = Field(200_000, ge=8192, le=10_000_000, description="Maximum number of draws per row.")
    id_column: IdColumn = None
    by: SubgroupColumn = None
    seed: Seed = 0
