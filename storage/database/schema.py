"""The table definitions, which match the newest migration."""

from secrets import token_hex
from typing import Any
from uuid import uuid4

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    Update,
    false,
    func,
    text,
)

metadata = MetaData()

KEY_TYPE = BigInteger().with_variant(Integer, "sqlite")  # SQLite auto-increments only INTEGER
_SORTED_TEXT = Text().with_variant(Text(collation="C"), "postgresql")  # by bytes, in any locale


def _create_partial_index(name: str, *columns: str) -> Index:
    condition = text(f"{columns[0]} IS NOT NULL")
    return Index(name, *columns, sqlite_where=condition, postgresql_where=condition)


def generate_revision() -> str:
    """Return a token that never repeats, even after a restore or in another store."""
    return uuid4().hex


# One row. Its revision is replaced by writes that touch many users at once.
state = Table(
    "state",
    metadata,
    Column("revision", Text, primary_key=True),
    Column("store_id", Text, nullable=False),  # marks this store's model directories
    Column("secret", Text, nullable=False),  # keys the hashes in `erasures`
    Column("created_at", Double, nullable=False),
    Column("active_version", Text),
    Column("previous_version", Text),
    Column("paused_because", Text),  # set by a rollback; disables automatic promotion
    Column("catalogue_serial", BigInteger, nullable=False),  # counts the changes to `items`
    Column("scenarios", JSON, nullable=False),  # saved options, by scenario name
    # A random token for each recent catalogue_serial, newest first. A rewind repeats serials only.
    Column("catalogue_history", Text, nullable=False, server_default=""),
    Column("retention_clock", Double, nullable=False, server_default="0"),
    Column("shown_bytes", BigInteger, nullable=False, server_default="0"),  # the size of `shown`
    # When each model directory that learned from an erased user must be deleted.
    Column("model_deadlines", JSON, nullable=False, server_default="{}"),
    Column("erased_event_count", BigInteger, nullable=False, server_default="0"),
    Column("v1_erased_at", BigInteger),  # the last erasure that added to `erased_events`
)

CATALOGUE_TOKEN_LENGTH = 8
_CATALOGUE_HISTORY_LENGTH = 1024 * CATALOGUE_TOKEN_LENGTH


def build_catalogue_change() -> Update:
    """Return an update that makes workers reload items, scenarios and experiments.

    It also replaces the store revision, which invalidates every cached list.
    """
    history = token_hex(CATALOGUE_TOKEN_LENGTH // 2) + state.c.catalogue_history
    return state.update().values(
        catalogue_serial=state.c.catalogue_serial + 1,
        catalogue_history=func.substr(history, 1, _CATALOGUE_HISTORY_LENGTH),
        revision=generate_revision(),
    )


users = Table(
    "users",
    metadata,
    Column("key", KEY_TYPE, primary_key=True),
    Column("user_id", Text, nullable=False, unique=True),
    Column("revision", Text, nullable=False),
    Column("attributes", JSON(none_as_null=True)),
    Column("merged_into", BigInteger),  # the account into which this visitor was merged
    Column("undo", JSON(none_as_null=True)),  # as in `items`; it is erased with the row
    Column("merge_record", JSON(none_as_null=True)),  # on a merged visitor: see `merging`
    sqlite_autoincrement=True,  # models identify users by key, so none may be reused
)

# Erased users, identified only by a keyed hash of their id.
erasures = Table(
    "erasures",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("erased_at", BigInteger, nullable=False),  # microseconds since 1970
)

# Unkeyed hashes of their events, which may be resent under another id or with a later timestamp.
event_tombstones = Table(
    "event_tombstones",
    metadata,
    Column("id_digest", BigInteger, nullable=False),  # of an event, order, user or session id
    Column("digest", BigInteger, nullable=False),  # of that id, the item and the type
    Column("user_digest", BigInteger),
    Column("session_digest", BigInteger),
    Column("timestamp", BigInteger),
    Column("is_live", Boolean, nullable=False),
    Index("event_tombstones_by_id", "id_digest"),
)

# The same for erasures under schema version 1: see `compute_v1_identity`.
erased_events = Table("erased_events", metadata, Column("identity", LargeBinary, primary_key=True))

# The catalogue. An item that is not in it is available, and has no attributes.
items = Table(
    "items",
    metadata,
    Column("key", KEY_TYPE, primary_key=True),
    Column("item_id", Text, nullable=False, unique=True),
    Column("available", Boolean, nullable=False),
    Column("group_id", Text),
    Column("attributes", JSON, nullable=False),
    Column("serial", BigInteger, nullable=False),  # the catalogue's, at the item's last change
    Column("added_at", Double),  # only for an item added while a version was active
    Column("undo", JSON(none_as_null=True)),  # the histories of `attribute_provenance`
    Column("withdrawn", Boolean, nullable=False),  # undone; kept so that workers see the change
    Index("items_by_serial", "serial"),
    sqlite_autoincrement=True,
)

# Attribute names that were removed from some item. A rule may still use them.
removed_attributes = Table(
    "removed_attributes",
    metadata,
    Column("name", Text, primary_key=True),
    Column("serial", BigInteger, nullable=False),
)

# The cache revisions of the sessions that have had a live event.
sessions = Table(
    "sessions",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("revision", Text, nullable=False),
)


def _create_value_columns() -> list[Column[Any]]:
    """Return the columns on which two sources of one event can differ."""
    return [
        Column("user_key", BigInteger),
        Column("visitor_id", Text),  # the user_id that it was sent under, if a merge moved it
        Column("timestamp", BigInteger),  # microseconds since 1970, UTC
        Column("rating", Double),
        Column("quantity", Double),
        Column("price", Double),
        Column("value", Double),
        Column("session_id", Text),
        Column("order_id", Text),
        Column("event_id", Text),
        Column("request_id", _SORTED_TEXT),
        Column("position", Double),
    ]


EVENT_VALUE_NAMES = tuple(column.name for column in _create_value_columns())

events = Table(
    "events",
    metadata,
    Column("id", KEY_TYPE, primary_key=True),
    Column("item_id", Text, nullable=False),
    Column("type", Text, nullable=False),
    *_create_value_columns(),
    Column("import_id", Integer),  # the oldest import that asserts it; NULL if a live call does
    Column("received_at", BigInteger),  # only if `timestamp` was later; it then orders histories
    Column("is_live", Boolean, nullable=False, server_default=false()),  # survives a restore
    Column("file_digest", LargeBinary),  # identifies the file of a row that has no timestamp
    Index("events_by_user", "user_key", "type", "id"),
    Index("events_by_content", "timestamp", "item_id", "user_key", "session_id"),
    _create_partial_index("events_by_session", "session_id", "id"),
    _create_partial_index("events_by_request", "request_id"),
    _create_partial_index("events_by_visitor", "visitor_id", "timestamp", "item_id"),
    _create_partial_index("events_by_order", "order_id", "item_id"),
    _create_partial_index("events_by_event_id", "event_id", "item_id"),
    sqlite_autoincrement=True,
)

# Each set of values that is asserted for an event, if its sources differ. See `event_provenance`.
event_variants = Table(
    "event_variants",
    metadata,
    Column("event_key", BigInteger, primary_key=True),
    Column("variant", Integer, primary_key=True),
    Column("import_id", Integer),
    *_create_value_columns(),
    Column("received_at", BigInteger),  # of a live call with no timestamp, which any other outranks
    Index("event_variants_by_user", "user_key"),
    _create_partial_index("event_variants_by_visitor", "visitor_id"),
    sqlite_with_rowid=False,
)

# A batch of live events locks some of these rows while it looks for duplicates.
identity_locks = Table("identity_locks", metadata, Column("bucket", Integer, primary_key=True))

imports = Table(
    "imports",
    metadata,
    Column("import_id", KEY_TYPE, primary_key=True),
    Column("created_at", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("files", JSON, nullable=False),
    Column("rows", BigInteger, nullable=False),  # the valid rows
    Column("stored", BigInteger, nullable=False),
    Column("revision", Text, nullable=False),  # given to the users that the import added
    Column("undone_at", Double),
    sqlite_autoincrement=True,
)

# Id ranges of the events that an import duplicated. Some may since have been deleted.
supplies = Table(
    "supplies",
    metadata,
    Column("import_id", BigInteger, primary_key=True),
    Column("variant", Integer, primary_key=True),  # the values that it asserts
    Column("first_event", BigInteger, primary_key=True),
    Column("last_event", BigInteger, primary_key=True),
)

versions = Table(
    "versions",
    metadata,
    Column("version", Text, primary_key=True),
    Column("created_at", Double, nullable=False),
    Column("events", BigInteger, nullable=False),
    Column("last_event", BigInteger, nullable=False),
    Column("pipelines", JSON, nullable=False),
    Column("held_because", Text),
    Column("left_out", JSON, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("created_at", Double, nullable=False),
    Column("request", JSON, nullable=False),
    Column("status", Text, nullable=False),
    Column("progress", Double, nullable=False),
    Column("origin", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("version", Text),
    Column("metrics", JSON),
    Column("reason", Text),
)

# The lists that were served.
shown = Table(
    "shown",
    metadata,
    Column("request_id", _SORTED_TEXT, primary_key=True),
    Column("shown_at", BigInteger, nullable=False),  # in microseconds
    Column("user_id", Text),
    Column("kind", Text, nullable=False),
    Column("scenario", Text),
    Column("experiment", Text),
    Column("arm", Text),
    Column("list", JSON, nullable=False),  # its source, model version and items
    Column("session_id", Text),  # the experiment's unit, for a request with no user_id
    _create_partial_index("shown_by_session", "session_id"),
    _create_partial_index("shown_by_user", "user_id"),
    _create_partial_index("shown_by_experiment", "experiment", "user_id", "arm"),
    sqlite_with_rowid=False,
)

experiments = Table(
    "experiments",
    metadata,
    Column("name", Text, primary_key=True),
    Column("design", JSON, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("stopped_at", Double),
    Column("results", JSON),
)

# Dashboard sessions that were ended by Sign out. A row is kept until its token has expired.
sign_outs = Table(
    "sign_outs",
    metadata,
    Column("token_id", Text, primary_key=True),
    Column("signed_out_at", Double, nullable=False),
)
