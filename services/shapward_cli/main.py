"""The Typer application: service commands, and one command for each method in the registry."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from shapward.errors import ShapwardError
from shapward.registry import METHODS
from shapward_cli.commands import api_keys, backup
from shapward_cli.commands.method_signatures import build_method_command, build_report_command
from shapward_cli.common_options import DataDir, Host, Port, TlsCert, TlsKey, Workers


class _ErrorHandlingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ShapwardError, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=_ErrorHandlingGroup,
    help="Shapley values, SAGE and statistics for tabular models, in process or as a service.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # Pretty tracebacks can print local variables, which may contain patient data.
    pretty_exceptions_enable=False,
)

for _method in METHODS.values():
    app.command(_method.name.replace("_", "-"), help=_method.summary)(build_method_command(_method))
app.command("report", help="Regenerate the report of a results directory.")(build_report_command())
app.add_typer(api_keys.commands)
app.add_typer(backup.commands)


@app.command("serve")
def start_service(
    data_dir: DataDir = None,
    host: Host = None,
    port: Port = None,
    workers: Workers = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Run the gateway and the workers until Ctrl-C."""
    from shapward_cli.commands.serve import run_until_stopped

    run_until_stopped(
        with_gateway=True,
        data_dir=data_dir,
        host=host,
        port=port,
        workers=workers,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )


@app.command("gateway")
def start_gateway(
    data_dir: DataDir = None,
    host: Host = None,
    port: Port = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Run the gateway without workers."""
    start_service(data_dir, host, port, 0, tls_cert, tls_key)


@app.command("worker")
def start_workers(data_dir: DataDir = None, workers: Workers = None) -> None:
    """Run workers without a gateway."""
    from shapward_cli.commands.serve import run_until_stopped

    run_until_stopped(with_gateway=False, data_dir=data_dir, workers=workers)


@app.command("demo")
def start_demo(
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("demo-results"),
) -> None:
    """Run a small study of a simulated cohort over HTTP, and write its report."""
    from shapward_cli.commands.demo import run_demo

    run_demo(out)


@app.command("openapi")
def print_openapi() -> None:
    """Print the OpenAPI description of the service."""
    from shapward_gateway.app import create_app

    typer.echo(json.dumps(create_app().openapi(), indent=1))
