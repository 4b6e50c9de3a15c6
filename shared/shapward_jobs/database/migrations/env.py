"""Alembic's entry point. `Database.begin_migration` supplies the connection and manages the transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
