"""Options of a report."""

from pydantic import Field

from shapward.options.base import Options


class ReportOptions(Options):
    title: str | None = Field(None, max_length=300, description="The title of the report.")
    row: str | int | float | None = Field(
        None, description="Add a waterfall for the row with this id. The report then contains personal data."
    )
    labels: dict[str, str] = Field({}, description="Feature labels for figures and tables: {column: label}.")
    units: dict[str, str] = Field({}, description="Feature units: {column: unit}.")
    value_units: str | None = Field(None, description="The unit of the contributions, such as log-odds.")
