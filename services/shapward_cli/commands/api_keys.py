"""Commands for API keys and the audit log. They access the database directly and need no gateway."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shapward.errors import OptionError
from shapward_cli.common_options import DataDir

if TYPE_CHECKING:
    from shapward_jobs.database.engine import Database

commands = typer.Typer()
keys_app = typer.Typer(help="Manage API keys.", no_args_is_help=True, rich_markup_mode=None)
commands.add_typer(keys_app, name="keys")

TenantFilter = Annotated[str | None, typer.Option(help="Filter by this tenant. [default: all tenants]")]


@keys_app.command("create")
def create_key(
    tenant: Annotated[
        str, typer.Option(help="The key's tenant. Keys of one tenant access the same uploads and jobs.")
    ] = "default",
    scope: Annotated[
        str, typer.Option(help="read, write or admin. Each scope includes the preceding ones.")
    ] = "write",
    name: Annotated[str, typer.Option(help="A label for the user or application of the key.")] = "",
    data_dir: DataDir = None,
) -> None:
    """Create an API key and print it. Only its hash is stored."""
    from shapward_jobs.audit_log import AuditLogEntry
    from shapward_jobs.tenants import api_keys as keys

    with _open_database(data_dir, allow_create=True).begin_write() as connection:
        key = keys.create_key(
            connection, tenant, scope.lower(), name, AuditLogEntry("operator", "create_key")
        )
    typer.echo(key)


@keys_app.command("list")
def list_keys(tenant: TenantFilter = None, data_dir: DataDir = None) -> None:
    """Print each key's id, tenant, name and scope as a line of JSON."""
    from shapward_jobs.tenants import api_keys as keys

    for row in keys.list_keys(_open_database(data_dir), tenant):
        _print_json_line({name: value for name, value in row._asdict().items() if name != "digest"})


@keys_app.command("revoke")
def revoke_key(
    key: Annotated[str, typer.Argument(help="The key's id from `keys list`, or the key itself.")],
    data_dir: DataDir = None,
) -> None:
    """Revoke an API key. Subsequent requests with it are rejected."""
    from shapward_jobs.audit_log import AuditLogEntry
    from shapward_jobs.tenants import api_keys as keys

    database = _open_database(data_dir)
    key_id = key_record.id if (key_record := keys.find_key(database, key.strip())) else key.strip()
    with database.begin_write() as connection:
        keys.revoke_key(connection, key_id, None, AuditLogEntry("operator", "revoke_key"))
    typer.echo(f"Revoked {key_id}")


@commands.command("audit")
def print_audit_log(
    tenant: TenantFilter = None,
    target: Annotated[str | None, typer.Option(help="Filter by this target id.")] = None,
    after: Annotated[int, typer.Option(help="Only entries with a greater id.", min=0, max=2**53)] = 0,
    data_dir: DataDir = None,
) -> None:
    """Print the audit log as JSON lines, oldest first."""
    from shapward_jobs.audit_log import build_audit_query, convert_rows_to_dicts
    from shapward_jobs.database import schema

    database, id_column = _open_database(data_dir), schema.audit.c.id
    while rows := database.fetch_rows(
        build_audit_query(tenant, target).where(id_column > after).order_by(id_column).limit(10_000)
    ):
        for entry in convert_rows_to_dicts(rows):
            _print_json_line(entry)
        after = rows[-1].id


def _open_database(data_dir: Path | None, *, allow_create: bool = False) -> "Database":
    from shapward_jobs.backend import Backend
    from shapward_jobs.settings import Settings

    settings = Settings.from_flags(data_dir=data_dir)
    if not (allow_create or settings.database_url or (settings.data_dir / "shapward.db").exists()):
        raise OptionError(f"No service database in {settings.data_dir}. Set --data-dir to its directory.")
    backend = Backend(settings)
    backend.initialize_storage()
    return backend.database


def _print_json_line(fields: dict[str, Any]) -> None:
    timestamps = {
        name: datetime.fromtimestamp(value, UTC).isoformat(timespec="milliseconds")
        for name, value in fields.items()
        if isinstance(value, float)
    }
    typer.echo(json.dumps(fields | timestamps))
