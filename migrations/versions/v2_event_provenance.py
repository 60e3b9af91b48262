"""Event identity by indexed columns, provenance, and reversible merges."""

import time

import sqlalchemy as sa
from alembic import op

from migrations.attribute_histories import convert_undo_values

revision = "2"
down_revision = "1"


def upgrade() -> None:
    _upgrade_state()
    op.add_column("users", sa.Column("merge_record", sa.JSON))
    convert_undo_values(op.get_bind())
    op.add_column("shown", sa.Column("session_id", sa.Text))
    _create_partial_index("shown_by_session", "shown", "session_id")
    op.create_table(
        "removed_attributes",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("serial", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "sign_outs",
        sa.Column("token_id", sa.Text, primary_key=True),
        sa.Column("signed_out_at", sa.Double, nullable=False),
    )
    _upgrade_events()
    _upgrade_supplies()
    _create_identity_tables()


def _upgrade_events() -> None:
    for name in ("events_by_identity", "events_by_user", "events_by_session"):
        op.drop_index(name)
    op.add_column("events", sa.Column("visitor_id", sa.Text))
    op.add_column("events", sa.Column("received_at", sa.BigInteger))
    op.add_column(
        "events", sa.Column("is_live", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("events", sa.Column("file_digest", sa.LargeBinary))
    op.execute("UPDATE events SET is_live = true WHERE import_id IS NULL")
    # The file of a row with no timestamp is known only through the row's hash.
    op.execute('UPDATE events SET file_digest = "identity" WHERE "timestamp" IS NULL')
    op.drop_column("events", "identity")
    op.drop_column("events", "copy")
    op.create_index("events_by_user", "events", ["user_key", "type", "id"])
    content_columns = ["timestamp", "item_id", "user_key", "session_id"]
    op.create_index("events_by_content", "events", content_columns)
    _create_partial_index("events_by_session", "events", "session_id", "id")
    _create_partial_index("events_by_visitor", "events", "visitor_id", "timestamp", "item_id")
    _create_partial_index("events_by_order", "events", "order_id", "item_id")
    _create_partial_index("events_by_event_id", "events", "event_id", "item_id")


def _upgrade_supplies() -> None:
    """Rebuild the table, since SQLite cannot alter a primary key."""
    op.execute("CREATE TABLE supplies_v1 AS SELECT * FROM supplies")
    op.drop_table("supplies")
    op.create_table(
        "supplies",
        sa.Column("import_id", sa.BigInteger, primary_key=True),
        sa.Column("variant", sa.Integer, primary_key=True),
        sa.Column("first_event", sa.BigInteger, primary_key=True),
        sa.Column("last_event", sa.BigInteger, primary_key=True),
    )
    op.execute("INSERT INTO supplies SELECT import_id, 0, first_event, last_event FROM supplies_v1")
    op.drop_table("supplies_v1")


def _create_identity_tables() -> None:
    sorted_text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.create_table(
        "event_variants",
        sa.Column("event_key", sa.BigInteger, primary_key=True),
        sa.Column("variant", sa.Integer, primary_key=True),
        sa.Column("import_id", sa.Integer),
        sa.Column("user_key", sa.BigInteger),
        sa.Column("visitor_id", sa.Text),
        sa.Column("timestamp", sa.BigInteger),
        *(sa.Column(name, sa.Double) for name in ("rating", "quantity", "price", "value")),
        *(sa.Column(f"{name}_id", sa.Text) for name in ("session", "order", "event")),
        sa.Column("request_id", sorted_text),
        sa.Column("position", sa.Double),
        sa.Column("received_at", sa.BigInteger),
        sqlite_with_rowid=False,
    )
    op.create_index("event_variants_by_user", "event_variants", ["user_key"])
    _create_partial_index("event_variants_by_visitor", "event_variants", "visitor_id")
    op.create_table(
        "event_tombstones",
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("id_digest", "digest")),
        *(sa.Column(name, sa.BigInteger) for name in ("user_digest", "session_digest")),
        sa.Column("timestamp", sa.BigInteger),
        sa.Column("is_live", sa.Boolean, nullable=False),
    )
    op.create_index("event_tombstones_by_id", "event_tombstones", ["id_digest"])
    locks = op.create_table("identity_locks", sa.Column("bucket", sa.Integer, primary_key=True))
    op.bulk_insert(locks, [{"bucket": bucket} for bucket in range(256)])


def _upgrade_state() -> None:
    for name, type_, default in (
        ("catalogue_history", sa.Text(), ""),
        ("retention_clock", sa.Double(), "0"),
        ("shown_bytes", sa.BigInteger(), "0"),
        ("model_deadlines", sa.JSON(), "{}"),
        ("erased_event_count", sa.BigInteger(), "0"),
    ):
        op.add_column("state", sa.Column(name, type_, nullable=False, server_default=default))
    op.add_column("state", sa.Column("v1_erased_at", sa.BigInteger))
    op.execute(
        "UPDATE state SET v1_erased_at = (SELECT max(erased_at) FROM erasures), "
        "erased_event_count = (SELECT count(*) FROM erased_events)"
    )
    size = "length(CAST({} AS BLOB))" if _is_sqlite() else "octet_length(CAST({} AS TEXT))"
    row_size = f"{size.format('list')} + 3 * coalesce({size.format('user_id')}, 0) + 200"
    op.execute(f"UPDATE state SET shown_bytes = (SELECT coalesce(sum({row_size}), 0) FROM shown)")
    op.execute(f"UPDATE state SET retention_clock = {time.time()}")


def _is_sqlite() -> bool:
    return op.get_bind().dialect.name == "sqlite"


def _create_partial_index(name: str, table: str, *columns: str) -> None:
    condition = sa.text(f"{columns[0]} IS NOT NULL")
    op.create_index(name, table, list(columns), sqlite_where=condition, postgresql_where=condition)
