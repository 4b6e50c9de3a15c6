"""Flags that the service's commands share. Each overrides a `SHAPWARD_*` variable."""

from pathlib import Path
from typing import Annotated

import typer

from shapward.options.model_loading import ModelOptions
from shapward.registry import Method

DataDir = Annotated[
    Path | None, typer.Option(help="The service's data directory. [default: shapward-data]", metavar="DIR")
]
Host = Annotated[str | None, typer.Option(help="The address to listen on. [default: 127.0.0.1]")]
Port = Annotated[int | None, typer.Option(help="The TCP port; 0 selects a free port. [default: 8000]")]
Workers = Annotated[int | None, typer.Option(help="Worker process count. [default: one for each core]")]
TlsCert = Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate.", metavar="FILE")]
TlsKey = Annotated[Path | None, typer.Option(help="The private key, if not in --tls-cert.", metavar="FILE")]

FILE_OPTION_HELP = {
    "sheet": "The name of the workbook's sheet, or JSON by file name.",
    "header_rows": "The rows with the column names, from 1: 3, or 1,2, or [] for none, or JSON by file name.",
    "encoding": "The text encoding of the tables, such as cp1252, or JSON by file name.",
    "separator": "The column separator, such as ';' or tab, or JSON by file name.",
}


def list_model_options(method: Method) -> list[str]:
    """Return the `ModelOptions` field names that the command accepts, except those in `method.options`."""
    if not any(method_input.kind == "model" for method_input in method.inputs):
        return []
    return [name for name in ModelOptions.model_fields if name not in method.options.model_fields]
