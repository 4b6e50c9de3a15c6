"""The backup format: one ZIP file, independent of the database and store type.

manifest.json       the format version, the release, the schema revision and the list of files
tables/NAME.jsonl   one JSON row per line
files/PATH          the store files that the rows reference
"""

from sqlalchemy import Connection, text

from shapward_jobs.database import schema

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
FILES_PREFIX = "files/"
CHUNK_BYTES = 1 << 20

BACKUP_TABLES = [
    table for table in schema.metadata.sorted_tables if table not in (schema.steps, schema.garbage)
]
"""Excludes `steps` and `garbage`, which are transient. Unfinished jobs restart and give identical results."""


def get_table_member_name(table_name: str) -> str:
    return f"tables/{table_name}.jsonl"


def read_schema_revision(connection: Connection) -> str:
    return connection.execute(text("SELECT version_num FROM alembic_version")).scalar_one()
