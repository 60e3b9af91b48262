"""The event log, the catalogue, model versions and training jobs."""

import time
from uuid import uuid4

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    key = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    sorted_text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    state = op.create_table(
        "state",
        sa.Column("revision", sa.Text, primary_key=True),
        sa.Column("store_id", sa.Text, nullable=False),
        sa.Column("secret", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("active_version", sa.Text),
        sa.Column("previous_version", sa.Text),
        sa.Column("paused_because", sa.Text),
        sa.Column("catalogue_serial", sa.BigInteger, nullable=False),
        sa.Column("scenarios", sa.JSON, nullable=False),
    )
    tokens = {"revision": uuid4().hex, "store_id": uuid4().hex[:8], "secret": uuid4().hex}
    start = {"created_at": time.time(), "catalogue_serial": 0, "scenarios": {}}
    op.execute(state.insert().values(tokens | start))
    op.create_table("erased_events", sa.Column("identity", sa.LargeBinary, primary_key=True))
    op.create_table(
        "erasures",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("erased_at", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "users",
        sa.Column("key", key, primary_key=True),
        sa.Column("user_id", sa.Text, nullable=False, unique=True),
        sa.Column("revision", sa.Text, nullable=False),
        sa.Column("attributes", sa.JSON),
        sa.Column("merged_into", sa.BigInteger),
        sa.Column("undo", sa.JSON),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "items",
        sa.Column("key", key, primary_key=True),
        sa.Column("item_id", sa.Text, nullable=False, unique=True),
        sa.Column("available", sa.Boolean, nullable=False),
        sa.Column("group_id", sa.Text),
        sa.Column("attributes", sa.JSON, nullable=False),
        sa.Column("serial", sa.BigInteger, nullable=False),
        sa.Column("added_at", sa.Double),
        sa.Column("undo", sa.JSON),
        sa.Column("withdrawn", sa.Boolean, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("items_by_serial", "items", ["serial"])
    op.create_table(
        "sessions",
        sa.Column("session_id", sa.Text, primary_key=True),
        sa.Column("revision", sa.Text, nullable=False),
    )
    op.create_table(
        "events",
        sa.Column("id", key, primary_key=True),
        sa.Column("identity", sa.LargeBinary, nullable=False),
        sa.Column("copy", sa.Integer, nullable=False),
        sa.Column("user_key", sa.BigInteger),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("item_id", "type")),
        sa.Column("timestamp", sa.BigInteger),
        *(sa.Column(name, sa.Double) for name in ("rating", "quantity", "price", "value")),
        *(sa.Column(f"{name}_id", sa.Text) for name in ("session", "order", "event")),
        sa.Column("request_id", sorted_text),
        sa.Column("position", sa.Double),
        sa.Column("import_id", sa.Integer),
        sqlite_autoincrement=True,
    )
    op.create_index("events_by_identity", "events", ["identity", "copy"], unique=True)
    op.create_index("events_by_user", "events", ["user_key"])
    _create_partial_index("events_by_session", "events", "session_id")
    _create_partial_index("events_by_request", "events", "request_id")
    op.create_table(
        "imports",
        sa.Column("import_id", key, primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("files", sa.JSON, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("rows", "stored")),
        sa.Column("revision", sa.Text, nullable=False),
        sa.Column("undone_at", sa.Double),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "supplies",
        sa.Column("import_id", sa.BigInteger, primary_key=True),
        sa.Column("first_event", sa.BigInteger, primary_key=True),
        sa.Column("last_event", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "versions",
        sa.Column("version", sa.Text, primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("events", sa.BigInteger, nullable=False),
        sa.Column("last_event", sa.BigInteger, nullable=False),
        sa.Column("pipelines", sa.JSON, nullable=False),
        sa.Column("held_because", sa.Text),
        sa.Column("left_out", sa.JSON, nullable=False),
    )
    op.create_table(
        "jobs",
        sa.Column("job_id", sa.Text, primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("progress", sa.Double, nullable=False),
        sa.Column("origin", sa.Text, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("version", sa.Text),
        sa.Column("metrics", sa.JSON),
        sa.Column("reason", sa.Text),
    )
    op.create_table(
        "shown",
        sa.Column("request_id", sorted_text, primary_key=True),
        sa.Column("shown_at", sa.BigInteger, nullable=False),
        sa.Column("user_id", sa.Text),
        sa.Column("kind", sa.Text, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("scenario", "experiment", "arm")),
        sa.Column("list", sa.JSON, nullable=False),
        sqlite_with_rowid=False,
    )
    _create_partial_index("shown_by_user", "shown", "user_id")
    _create_partial_index("shown_by_experiment", "shown", "experiment", "user_id", "arm")
    op.create_table(
        "experiments",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("design", sa.JSON, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("stopped_at", sa.Double),
        sa.Column("results", sa.JSON),
    )


def _create_partial_index(name: str, table: str, *columns: str) -> None:
    present = sa.text(f"{columns[0]} IS NOT NULL")
    op.create_index(name, table, list(columns), sqlite_where=present, postgresql_where=present)
