"""The `shapward backup` and `shapward restore` commands."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shapward.errors import ServiceError
from shapward_cli.common_options import DataDir

if TYPE_CHECKING:
    from shapward_jobs.backend import Backend

commands = typer.Typer()


@commands.command("backup")
def create_backup_file(
    file: Annotated[Path, typer.Argument(help="The ZIP file to create. It contains patient data.")],
    data_dir: DataDir = None,
) -> None:
    """Write the service's database and stored files to one archive. The service may be running."""
    from shapward_jobs.backup.create import create_backup

    typer.echo(f"Wrote {_run_backup_operation(create_backup, file, data_dir)} to {file}")


@commands.command("restore")
def restore_backup_file(
    file: Annotated[Path, typer.Argument(help="A backup.")], data_dir: DataDir = None
) -> None:
    """Restore a backup into a new service, before its first start."""
    from shapward_jobs.backup.restore import restore_backup

    typer.echo(f"Restored {_run_backup_operation(restore_backup, file, data_dir)} from {file}")


def _run_backup_operation(
    operation: Callable[["Backend", Path], dict[str, int]], archive_path: Path, data_dir: Path | None
) -> str:
    from sqlalchemy.exc import DBAPIError

    from shapward_jobs.backend import Backend
    from shapward_jobs.settings import Settings

    # Handle SIGTERM (from a scheduler, for example) like Ctrl-C, so that cleanup code runs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        row_counts = operation(Backend(Settings.from_flags(data_dir=data_dir)), archive_path)
    except DBAPIError as error:
        raise ServiceError(f"The database operation failed: {error.orig}") from None
    return "{uploads:,} uploads, {jobs:,} jobs, {keys:,} keys and {audit:,} audit entries".format(
        **row_counts
    )
