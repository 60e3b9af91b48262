"""Which imports and live calls assert each event, and with which values.

While all its sources agree, an event is only a row of `events`: `import_id` names the oldest
source, and id ranges in `supplies` name the others. Once they differ, each set of values is a row
of `event_variants`, with sources recorded the same way. The original values are variant 0. Each
column of `events` then holds the first non-null value among the variants: live, then oldest import.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import orjson
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    FromClause,
    Integer,
    Select,
    and_,
    bindparam,
    case,
    func,
    literal,
    select,
    true,
)

from domain.events import BASKET_PREFIX, EventRow
from storage.database import Database
from storage.database.schema import (
    EVENT_VALUE_NAMES,
    event_variants,
    events,
    generate_revision,
    sessions,
    supplies,
    users,
)
from storage.identity.deduplication import Pair
from storage.identity.rules import lock_identities

_variants = event_variants.alias("variants")
_belongs_to_event = _variants.c.event_key == events.c.id
_has_variants = select(_variants.c.variant).where(_belongs_to_event).correlate(events).exists()
_PRIORITY = (_variants.c.import_id.nulls_first(), _variants.c.variant)
_VARIANT_NAMES = ("event_key", "variant", "import_id", *EVENT_VALUE_NAMES, "received_at")


def select_variant_number(incoming: FromClause) -> ColumnElement[int]:
    """Return the variant that equals `incoming`, or NULL, in a query that joins it to `events`."""
    values = _get_asserted_values(incoming)

    def build_equality(table: FromClause) -> ColumnElement[bool]:
        return and_(*(table.c[name].is_not_distinct_from(value) for name, value in values.items()))

    equal_variant = select(func.min(_variants.c.variant)).where(
        _belongs_to_event, build_equality(_variants)
    )
    return case(
        (_has_variants, equal_variant.correlate_except(_variants).scalar_subquery()),
        (build_equality(events), 0),
    )


def _get_asserted_values(incoming: FromClause) -> dict[str, ColumnElement[Any]]:
    """Return the values of `incoming`. A duplicate of an event that a merge moved moves too."""
    new = incoming.c
    is_moved = (events.c.visitor_id == new.user_id) | (events.c.user_key == new.merged_into)
    return {
        "user_key": case((is_moved, events.c.user_key), else_=new.user_key),
        "visitor_id": case((is_moved, new.user_id)),
        **{name: new[name] for name in EVENT_VALUE_NAMES[2:]},
    }


def add_variants(
    connection: Connection,
    incoming: FromClause,
    import_id: int | None,
    parameters: Mapping[str, Any] | None = None,
    null_names: Collection[str] = (),
) -> None:
    """Record that `import_id`, or a live call, asserts the rows of `incoming`.

    Its columns are `event_key`, which is unique, `user_key`, `merged_into`, `received_at` and
    those of an `EventRow`. The columns in `null_names` have no values, and are not recomputed.
    """
    is_affected = events.c.id.in_(select(incoming.c.event_key))
    locked_events = select(events.c.id).where(is_affected).order_by(events.c.id).with_for_update()
    if not connection.scalar(
        select(func.count()).select_from(locked_events.subquery()), parameters
    ):
        return
    originals = select(events.c.id, literal(0), *events.c[_VARIANT_NAMES[2:]])
    last_variant = select(func.max(_variants.c.variant)).where(_belongs_to_event).scalar_subquery()
    additions = select(
        events.c.id,
        last_variant + 1,
        literal(import_id, Integer),
        *_get_asserted_values(incoming).values(),
        incoming.c.received_at,
    ).join_from(incoming, events, incoming.c.event_key == events.c.id)
    # NOT EXISTS could be planned as a scan, for each row, of the table that is being filled.
    keys = select(incoming.c.event_key)
    expanded_keys = select(_variants.c.event_key).where(_variants.c.event_key.in_(keys))
    for rows in (originals.where(events.c.id.in_(keys.except_(expanded_keys))), additions):
        connection.execute(event_variants.insert().from_select(_VARIANT_NAMES, rows), parameters)
    values = {name: value for name, value in _resolve_values().items() if name not in null_names}
    connection.execute(events.update().where(is_affected).values(values), parameters)


def add_live_variants(database: Database, connection: Connection, pairs: Sequence[Pair]) -> None:
    """Record that a live call asserts each pair's stored event, unless it adds nothing."""
    if not pairs:
        return
    statement = select(events.c.id).where(database.match_ids(events.c.id), events.c.import_id > 0)
    imported_keys = set(connection.scalars(statement, {"ids": [old.key for _, old in pairs]}))
    rows = [
        (old.key, new.row.timestamp, *new.row._replace(timestamp=None))
        if new.has_server_timestamp
        else (old.key, None, *new.row)
        for new, old in pairs
        if old.key in imported_keys or _fills_field(new.row, old.row)
    ]
    if not rows:
        return
    columns = (events.c.id, events.c.received_at, users.c.user_id, *events.c[EventRow._fields[1:]])
    types = [column.type for column in columns]
    names = ("event_key", "received_at", *EventRow._fields)
    named_cells = zip(database.unnest_json_rows(types), names, strict=True)
    cells = select(*(cell.label(name) for cell, name in named_cells)).subquery()
    incoming = select(cells, users.c.key.label("user_key"), users.c.merged_into)
    incoming = incoming.outerjoin_from(cells, users, cells.c.user_id == users.c.user_id)
    _update_owner_revisions(database, connection, [row[0] for row in rows])
    add_variants(connection, incoming.subquery(), None, {"rows": orjson.dumps(rows).decode()})


def _fills_field(new: EventRow, old: EventRow) -> bool:
    """Return whether `new` has a value for some field that `old` lacks."""
    return any(
        old_value is None and new_value is not None
        for new_value, old_value in zip(new, old, strict=True)
    )


def _update_owner_revisions(
    database: Database, connection: Connection, event_keys: Sequence[int]
) -> None:
    """Invalidate the cached lists of the users and sessions that own `event_keys`."""
    is_listed = database.match_ids(events.c.id)
    parameters = {"ids": event_keys}
    owners = users.update().where(users.c.key.in_(select(events.c.user_key).where(is_listed)))
    connection.execute(owners.values(revision=generate_revision()), parameters)
    revision = generate_revision()
    session_ids = select(events.c.session_id, literal(revision)).distinct()
    insert = database.build_insert(sessions).from_select(
        list(sessions.c), session_ids.where(is_listed, events.c.session_id.is_not(None))
    )
    upsert = insert.on_conflict_do_update(
        index_elements=["session_id"], set_={"revision": revision}
    )
    connection.execute(upsert, parameters)


@cache
def _resolve_values() -> dict[str, ColumnElement[Any]]:
    """Return the expressions that compute each column of an event from its variants."""

    def select_first(name: str, *conditions: ColumnElement[bool]) -> ColumnElement[Any]:
        first = select(_variants.c[name]).where(_belongs_to_event, *conditions).order_by(*_PRIORITY)
        return first.limit(1).correlate(events).scalar_subquery()

    values = {
        name: select_first(name, _variants.c[name].is_not(None)) for name in EVENT_VALUE_NAMES
    }
    # A guest order's synthetic session is dropped once a source names the customer.
    is_basket = _variants.c.session_id == BASKET_PREFIX + _variants.c.order_id
    other_variants = event_variants.alias()
    siblings = select(other_variants.c.variant).where(
        other_variants.c.event_key == _variants.c.event_key
    )
    has_user = siblings.where(other_variants.c.user_key.is_not(None)).correlate(_variants).exists()
    is_kept = case((is_basket, ~has_user), else_=_variants.c.session_id.is_not(None))
    received_at = select_first("received_at", _variants.c.received_at.is_not(None))
    return values | {
        "timestamp": func.coalesce(values["timestamp"], received_at),
        "session_id": select_first("session_id", is_kept),
        "visitor_id": select_first("visitor_id", _variants.c.user_key.is_not(None)),
        "import_id": select_first("import_id"),
        "is_live": events.c.is_live | select_first("import_id").is_(None),
    }


def add_supplies(
    database: Database, connection: Connection, import_id: int, matches: Select[int, int]
) -> None:
    """Record, as id ranges, that `import_id` also asserts the (event, variant) `matches`."""
    event_key, variant = matches.selected_columns
    # The difference is constant within a range of consecutive ids.
    range_label = event_key - func.row_number().over(partition_by=variant, order_by=event_key)
    rows = matches.add_columns(range_label.label("range_label")).subquery()
    key, variant_number, _ = rows.c
    ranges = select(literal(import_id), variant_number, func.min(key), func.max(key)).where(true())
    insert = database.build_insert(supplies).from_select(
        list(supplies.c), ranges.group_by(variant_number, rows.c.range_label)
    )
    connection.execute(insert.on_conflict_do_nothing())


def retract_import(database: Database, connection: Connection, import_id: int) -> int:
    """Remove the assertions of `import_id`. Return how many events were deleted or replaced."""
    lock_identities(connection)
    is_own_variant = event_variants.c.import_id == import_id
    own_keys = select(event_variants.c.event_key).where(is_own_variant).distinct()
    parameters = {"ids": connection.scalars(own_keys).all()}
    connection.execute(supplies.delete().where(supplies.c.import_id == import_id))
    _transfer_ownership(connection, import_id, has_variants=bool(parameters["ids"]))
    deletion = event_variants.delete().where(is_own_variant).returning(event_variants.c.event_key)
    removed_keys = {"ids": connection.scalars(deletion).all()}
    is_own_event = events.c.import_id == import_id
    has_other_values = database.match_ids(events.c.id) & _has_variants
    count_statement = select(func.count()).where(has_other_values, is_own_event)
    replaced_count = connection.execute(count_statement, removed_keys).scalar_one()
    connection.execute(
        events.update().where(has_other_values).values(_resolve_values()), parameters
    )
    return replaced_count + connection.execute(events.delete().where(is_own_event)).rowcount


def _transfer_ownership(connection: Connection, import_id: int, *, has_variants: bool) -> None:
    """Give each event and variant of `import_id` to the oldest other import that asserts it."""
    ranges = [
        {
            "successor_id": successor_id,
            "variant_number": variant,
            "first_key": first_event,
            "last_key": last_event,
        }
        for successor_id, variant, first_event, last_event in connection.execute(
            select(supplies).order_by("import_id")
        )
    ]
    first_key = bindparam("first_key", type_=BigInteger)
    last_key = bindparam("last_key", type_=BigInteger)
    if original_ranges := [id_range for id_range in ranges if id_range["variant_number"] == 0]:
        update = events.update().where(
            events.c.import_id == import_id, events.c.id.between(first_key, last_key)
        )
        connection.execute(update.values(import_id=bindparam("successor_id")), original_ranges)
    if ranges and has_variants:
        update = event_variants.update().where(
            event_variants.c.import_id == import_id,
            event_variants.c.variant == bindparam("variant_number"),
            event_variants.c.event_key.between(first_key, last_key),
        )
        connection.execute(update.values(import_id=bindparam("successor_id")), ranges)


def delete_events(
    connection: Connection,
    *conditions: ColumnElement[bool],
    parameters: Mapping[str, Any] | None = None,
) -> int:
    """Delete the events that meet `conditions`, with their variants. Return their count."""
    lock_identities(connection)
    is_selected = event_variants.c.event_key.in_(select(events.c.id).where(*conditions))
    connection.execute(event_variants.delete().where(is_selected), parameters)
    return connection.execute(events.delete().where(*conditions), parameters).rowcount
