"""Reads and writes items, and the attributes of items and users."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import batched
from typing import Any

import orjson
from sqlalchemy import Connection, Insert, Select, Text, Update, bindparam, select, true

from domain.attributes import check_accumulated_size
from domain.items import Item
from storage.database import Database
from storage.database.schema import (
    build_catalogue_change,
    events,
    items,
    removed_attributes,
    state,
    users,
)
from storage.identity.attribute_provenance import (
    AVAILABLE,
    EXISTS,
    GROUP_ID,
    Record,
    Values,
    apply_write,
    decode_attributes,
    encode_values,
    find_removed_names,
    merge_records,
    remove_values,
)
from storage.identity.erasures import read_erasure_times
from storage.repositories.events import update_revisions

Change = Mapping[str, Any]  # the given fields of an ItemChange or a UserChange

BATCH_SIZE = 10_000
_MAX_REMOVED_NAMES = 10_000
_ITEM_FIELDS = ("available", "group_id", "attributes")
_SCALAR_COLUMNS = ("item_id", "available", "group_id", "serial", "added_at", "withdrawn")
_JSON_COLUMNS = ("attributes", "undo")
_EMPTY_RECORD = Record({})
_USER_ATTRIBUTES = select(users.c.key, users.c.attributes).where(users.c.attributes.is_not(None))


def upsert_items(database: Database, changes: Sequence[Change]) -> int:
    """Apply `changes` in order, in one transaction. Return the count of new or changed items."""
    with database.begin_write(exclusive=True) as connection:
        return apply_item_changes(database, connection, changes)


def apply_item_changes(
    database: Database,
    connection: Connection,
    changes: Sequence[Change],
    import_id: int | None = None,
    *,
    limit_size: bool = True,
) -> int:
    """Do the work of `upsert_items` in the caller's exclusive transaction.

    `import_id` makes the changes undoable. `limit_size` enforces the limits on attributes.
    """
    added_at = {change["item_id"]: change["added_at"] for change in changes if "added_at" in change}
    changed_count = 0
    for batch in batched(_combine_changes(changes, "item_id").items(), BATCH_SIZE, strict=False):
        before = read_item_records(database, connection, [item_id for item_id, _ in batch])
        after = {
            item_id: apply_write(before.get(item_id, _EMPTY_RECORD), asserted, import_id)
            for item_id, asserted in batch
        }
        changed_count += write_item_records(
            database, connection, before, after, added_at, limit_size=limit_size
        )
    return changed_count


def _combine_changes(changes: Iterable[Change], id_field: str) -> dict[str, Values]:
    combined = dict[str, Values]()
    for change in changes:
        values = encode_values(change)
        earlier_values = combined.get(change[id_field])
        combined[change[id_field]] = earlier_values | values if earlier_values else values
    return combined


def fill_item_attributes(
    database: Database,
    connection: Connection,
    attributes: Mapping[str, Mapping[str, Any]],
    logged_item_ids: Select[Any],
    import_id: int,
) -> None:
    """Add the `attributes` (by name, then item) of an event file that the catalogue lacks.

    Withdrawn items that are among `logged_item_ids` become available again.
    """
    item_ids = dict.fromkeys(item_id for values in attributes.values() for item_id in values)
    for batch in batched(item_ids, BATCH_SIZE, strict=False):
        rows = _read_item_rows(database, connection, batch)
        before = dict[str, Record]()
        after = dict[str, Record]()
        history_rows = []
        for item_id in batch:
            offered_values = {
                name: values[item_id] for name, values in attributes.items() if item_id in values
            }
            row = rows.get(item_id)
            if row and offered_values.items() <= orjson.loads(row[2]).items():
                history_rows.append(
                    [item_id, _append_equal_fill(row[3], (*offered_values,), import_id)]
                )
            else:
                before[item_id] = _parse_item_row(*row) if row else _EMPTY_RECORD
                asserted = encode_values({"attributes": offered_values})
                after[item_id] = apply_write(before[item_id], asserted, import_id, is_fill=True)
        _write_item_histories(database, connection, history_rows)
        write_item_records(database, connection, before, after, dict.fromkeys(after))
    _set_withdrawn_availability(connection, logged_item_ids, available=True)


@lru_cache(maxsize=1024)  # the result does not depend on the values, so most items share one
def _append_equal_fill(undo: str | None, names: tuple[str, ...], import_id: int) -> str | None:
    """Return `undo` after a fill that offers the stored values of the attributes `names`."""
    values = encode_values({"attributes": dict.fromkeys(names, True)})
    record = Record(values, orjson.loads(undo) if undo else ())
    return _encode_json(apply_write(record, values, import_id, is_fill=True).histories)


def refresh_withdrawn_items(connection: Connection) -> None:
    """An item that no remaining write lists is available exactly if the log has an event for it.

    The transaction must be exclusive.
    """
    for available in (True, False):
        _set_withdrawn_availability(connection, select(events.c.item_id), available=available)


def reinstate_withdrawn_items(database: Database) -> None:
    """Make withdrawn items available if live events have named them since."""
    with database.open_connection() as connection:  # the scan of the events must not block writers
        item_ids = _find_stale_items(connection, select(events.c.item_id), available=True)
    if item_ids:
        with database.begin_write(exclusive=True) as connection:
            refresh_withdrawn_items(connection)


def _find_stale_items(
    connection: Connection, logged_item_ids: Select[Any], *, available: bool
) -> Sequence[str]:
    """Return the withdrawn items whose availability must change to `available`."""
    candidates = select(items.c.item_id).where(items.c.withdrawn, items.c.available != available)
    if not connection.scalar(select(candidates.exists())):  # avoids a scan of the events
        return ()
    stale = (
        candidates.intersect(logged_item_ids) if available else candidates.except_(logged_item_ids)
    )
    return connection.scalars(stale).all()


def _set_withdrawn_availability(
    connection: Connection, logged_item_ids: Select[Any], *, available: bool
) -> None:
    if item_ids := _find_stale_items(connection, logged_item_ids, available=available):
        serial, _ = _advance_serial(connection)
        update = items.update().where(items.c.item_id == bindparam("id"))
        rows = [{"id": item_id} for item_id in item_ids]
        connection.execute(update.values(available=available, serial=serial), rows)


def read_item_records(
    database: Database, connection: Connection, item_ids: Collection[str]
) -> dict[str, Record]:
    rows = _read_item_rows(database, connection, item_ids)
    return {item_id: _parse_item_row(*row) for item_id, row in rows.items()}


def _read_item_rows(
    database: Database, connection: Connection, item_ids: Collection[str]
) -> dict[str, Any]:
    """Return the arguments of `_parse_item_row`, by item id."""
    json_texts = (
        column.cast(Text) for column in items.c[_JSON_COLUMNS]
    )  # orjson parses them faster
    statement = select(*items.c["item_id", "available", "group_id"], *json_texts).where(
        ~items.c.withdrawn
    )
    rows = connection.execute(
        statement.where(database.match_ids(items.c.item_id)), {"ids": [*item_ids]}
    )
    return {row[0]: row[1:] for row in rows.all()}


def _parse_item_row(
    available: bool, group_id: str | None, attributes: str, undo: str | None
) -> Record:
    row = {"available": available, "group_id": group_id, "attributes": orjson.loads(attributes)}
    return Record(encode_values(row), orjson.loads(undo) if undo else ())


def _write_item_histories(
    database: Database, connection: Connection, rows: Sequence[Sequence[str | None]]
) -> None:
    """Each row is an item id and its `undo`. The serial stays, so the cache remains valid."""
    if rows:
        connection.execute(_build_history_update(database), {"rows": _encode_json(rows)})


def write_item_records(
    database: Database,
    connection: Connection,
    before: Mapping[str, Record],
    after: Mapping[str, Record],
    added_at: Mapping[str, float | None],
    *,
    limit_size: bool = False,
) -> int:
    """Return how many items changed. `added_at` overrides the default of a new item.

    The transaction must be exclusive, so that serials commit in order and no worker misses one.
    """
    changed_rows = []
    history_rows = []
    removed_names = set[str]()
    for item_id, record in after.items():
        old_record = before.get(item_id, _EMPTY_RECORD)
        if record.values != old_record.values and (
            (row := _decode_item(record.values)) != (old_row := _decode_item(old_record.values))
        ):
            if limit_size:
                check_accumulated_size("item", item_id, old_row["attributes"], row["attributes"])
            changed_rows.append(row | {"item_id": item_id, "undo": record.histories or None})
            removed_names.update(find_removed_names(old_record.values, record.values))
        elif record.histories != old_record.histories and (
            record.histories or old_record.histories
        ):
            history_rows.append([item_id, _encode_json(record.histories or None)])
    _write_item_histories(database, connection, history_rows)
    if changed_rows:
        serial, is_serving = _advance_serial(connection)
        now = time.time() if is_serving else None
        for row in changed_rows:
            row.update(serial=serial, added_at=added_at.get(row["item_id"], now))
        cells = _encode_json([_encode_cells(row) for row in changed_rows])
        connection.execute(_build_upsert(database), {"rows": cells})
        record_removed_attributes(database, connection, removed_names)
    return len(changed_rows)


def record_removed_attributes(
    database: Database, connection: Connection, names: Collection[str]
) -> None:
    """Keep the attribute `names` valid in rules. Call it after `_advance_serial`."""
    if not names:
        return
    serial = connection.scalar(select(state.c.catalogue_serial))
    upsert = database.build_insert(removed_attributes).on_conflict_do_update(
        index_elements=["name"], set_={"serial": serial}
    )
    connection.execute(upsert, [{"name": name, "serial": serial} for name in names])
    name = removed_attributes.c.name
    oldest = select(name).order_by(removed_attributes.c.serial.desc()).offset(_MAX_REMOVED_NAMES)
    connection.execute(removed_attributes.delete().where(name.in_(oldest)))


def read_removed_attributes(connection: Connection) -> list[str]:
    return sorted(connection.scalars(select(removed_attributes.c.name)))


def _decode_item(values: Values) -> dict[str, Any]:
    exists = bool(values.get(EXISTS))
    return {
        "available": exists and values.get(AVAILABLE) is not False,
        "group_id": values.get(GROUP_ID),
        "attributes": decode_attributes(values),
        "withdrawn": not exists,
    }


def _advance_serial(connection: Connection) -> tuple[int, bool]:
    """Return the catalogue's new serial, and whether a version is active."""
    advance = build_catalogue_change().returning(state.c.catalogue_serial, state.c.active_version)
    serial, active_version = connection.execute(advance).one()
    return serial, bool(active_version)


def _encode_json(value: object) -> str | None:
    return None if value is None else orjson.dumps(value).decode()


def _encode_cells(row: Change) -> list[Any]:
    return [row[name] for name in _SCALAR_COLUMNS] + [
        _encode_json(row[name]) for name in _JSON_COLUMNS
    ]


@cache
def _build_upsert(database: Database) -> Insert:
    """The rows are sent as one JSON text, which is several times faster than executemany."""
    columns = items.c[*_SCALAR_COLUMNS, *_JSON_COLUMNS]
    cells = database.unnest_json_rows([column.type for column in columns])
    rows = select(*cells).where(true())  # SQLite needs a WHERE before ON CONFLICT
    insert = database.build_insert(items).from_select(list(columns), rows)
    new_values = {
        name: insert.excluded[name] for name in (*_ITEM_FIELDS, "serial", "undo", "withdrawn")
    }
    return insert.on_conflict_do_update(index_elements=["item_id"], set_=new_values)


@cache
def _build_history_update(database: Database) -> Update:
    item_id, undo = database.unnest_json_rows([Text(), items.c.undo.type])
    rows = select(item_id.label("item_id"), undo.label("undo")).subquery()
    return items.update().where(items.c.item_id == rows.c.item_id).values(undo=rows.c.undo)


def upsert_users(database: Database, changes: Sequence[Change]) -> int:
    """Apply `changes` in one transaction. Return the count of users whose attributes changed."""
    with database.begin_write() as connection:
        return apply_user_changes(database, connection, changes)


def apply_user_changes(
    database: Database,
    connection: Connection,
    changes: Sequence[Change],
    import_id: int | None = None,
    *,
    limit_size: bool = True,
) -> int:
    """Do the work of `upsert_users` in the caller's transaction. An import skips erased users."""
    user_ids = {change["user_id"] for change in changes}
    if import_id:
        user_ids -= read_erasure_times(database, connection, user_ids).keys()
    keys = update_revisions(database, connection, users.c.user_id, user_ids)
    before = read_user_records(database, connection, keys.values())  # locked by `update_revisions`
    after = dict[int, Record]()
    for user_id, asserted in _combine_changes(changes, "user_id").items():
        if key := keys.get(user_id):
            after[key] = apply_write(after.get(key, before[key]), asserted, import_id)
            if limit_size:
                old, new = (decode_attributes(records[key].values) for records in (before, after))
                check_accumulated_size("user", user_id, old, new)
    return write_user_records(connection, before, after)


def merge_user_attributes(
    database: Database, connection: Connection, account_key: int, visitor_key: int
) -> None:
    """Move the attributes that the account lacks, and delete the visitor's others.

    Both rows must be locked.
    """
    before = read_user_records(database, connection, [account_key, visitor_key])
    merged = merge_records(before[account_key], before[visitor_key])
    write_user_records(connection, before, {visitor_key: _EMPTY_RECORD, account_key: merged})


def remove_user_attributes(
    database: Database, connection: Connection, user_key: int, attributes: Mapping[str, Any]
) -> None:
    """Remove the values in `attributes` from a locked user's row, and from its undo history."""
    values = encode_values({"attributes": attributes})
    del values[EXISTS]
    before = read_user_records(database, connection, [user_key])
    write_user_records(connection, before, {user_key: remove_values(before[user_key], values)})


def read_user_records(
    database: Database, connection: Connection, keys: Collection[int]
) -> dict[int, Record]:
    statement = select(*users.c["key", "attributes", "undo"]).where(database.match_ids(users.c.key))
    return {
        key: Record(encode_values({"attributes": attributes}), undo or ())
        for key, attributes, undo in connection.execute(statement, {"ids": [*keys]})
    }


def write_user_records(
    connection: Connection, before: Mapping[int, Record], after: Mapping[int, Record]
) -> int:
    """Return how many users' attributes changed."""
    rows = []
    changed_count = 0
    for key, (values, histories) in after.items():
        attributes = decode_attributes(values)
        is_changed = attributes != decode_attributes(before[key].values)
        changed_count += is_changed
        if is_changed or histories or before[key].histories:
            rows.append({"user": key, "attributes": attributes or None, "undo": histories or None})
    if rows:
        connection.execute(users.update().where(users.c.key == bindparam("user")), rows)
    return changed_count


def find_erased_users(database: Database, connection: Connection, user_ids: set[str]) -> set[str]:
    """Return the `user_ids` that were erased and have not been stored again since."""
    erasure_times = read_erasure_times(database, connection, user_ids)
    statement = select(users.c.user_id).where(database.match_ids(users.c.user_id))
    return erasure_times.keys() - set(connection.scalars(statement, {"ids": list(erasure_times)}))


def read_changed_items(connection: Connection, since: int = 0) -> list[Item]:
    """Return the items that changed after the serial `since`, in insertion order."""
    statement = select(*items.c["item_id", "available", "attributes", "group_id", "added_at"])
    rows = connection.execute(statement.where(items.c.serial > since).order_by(items.c.key))
    return [Item._make(row) for row in rows]


def read_all_items(database: Database) -> list[Item]:
    with database.open_connection() as connection:
        return read_changed_items(connection)


def read_user_attributes(
    database: Database, connection: Connection, keys: Collection[int] | None = None
) -> dict[int, dict[str, Any]]:
    """Return the attributes of the users `keys`, by default all. Users with none are omitted."""
    if keys is None:
        return dict(connection.execute(_USER_ATTRIBUTES).all())
    return dict(connection.execute(_build_attribute_statement(database), {"ids": list(keys)}).all())


@cache  # it runs for every batch of requests
def _build_attribute_statement(database: Database) -> Select[*tuple[Any, ...]]:
    return _USER_ATTRIBUTES.where(database.match_ids(users.c.key))
