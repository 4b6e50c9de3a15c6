"""Options of `validity`."""

from pydantic import Field

from shapward.methods.value_inputs.options import ROWS_DESCRIPTION, RowOrigin, ValuesOptions


class ValidityOptions(ValuesOptions):
    outcome: str = Field(description="The name of the observed outcome column in `data`.")
    rows: RowOrigin = Field(description=ROWS_DESCRIPTION)
