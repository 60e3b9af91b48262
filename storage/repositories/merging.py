"""Merges a visitor into an account, and reverses the merge.

A moved event keeps the visitor's id in `visitor_id`. The visitor's `merge_record` holds their
`attributes`, and those that were `copied` to the account. Merges never form a chain: an account is
not merged into another. Events that arrive under a merged id are stored under that id, and belong
to the account for erasure. Every function that writes needs an exclusive transaction.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Text, func, select

from domain.timestamps import MICROSECONDS_PER_DAY
from storage.database import Database
from storage.database.schema import event_variants, events, users
from storage.repositories import catalogue, served_lists
from storage.repositories.events import update_revisions

_EVENT_TABLES = (event_variants, events)

type _User = Row[*tuple[Any, ...]]


class _Owner(NamedTuple):
    user_key: int
    visitor_id: str | None = None


class MergeConflictError(Exception):
    """The request conflicts with the stored merges. Nothing was changed."""


def merge_visitor(
    database: Database,
    connection: Connection,
    account_id: str,
    visitor_id: str,
    purchase_types: Collection[str],
) -> int:
    user_ids = {account_id, visitor_id}
    user_ids.update(*(list_account_ids(connection, user_id) for user_id in [*user_ids]))
    update_revisions(database, connection, users.c.user_id, {*user_ids})
    account, visitor = (_read_user(connection, user_id) for user_id in (account_id, visitor_id))
    _require_visitor(connection, account, visitor, purchase_types)
    if account.merged_into is not None:  # a sign-in proves that it was not a visitor
        _separate_visitor(database, connection, account.merged_into, account)
    if visitor.merged_into not in (None, account.key):  # the visitor id is from a shared device
        _transfer_history(database, connection, visitor.merged_into, visitor)
        previous_account_id = select(users.c.user_id).where(users.c.key == visitor.merged_into)
        served_lists.reassign_lists(
            connection, visitor_id, connection.execute(previous_account_id).scalar_one()
        )
        _update_user(connection, visitor.key, merged_into=None, merge_record=None)
        visitor = _read_user(connection, visitor_id)
    return _transfer_history(database, connection, account.key, visitor)


def unmerge_visitor(
    database: Database, connection: Connection, account_id: str, visitor_id: str
) -> int:
    if account_id not in list_account_ids(connection, visitor_id):
        raise MergeConflictError(f"{visitor_id!r} is not merged into {account_id!r}")
    require_separable(connection, visitor_id)
    keys = update_revisions(database, connection, users.c.user_id, {account_id, visitor_id})
    visitor = _read_user(connection, visitor_id)
    return _separate_visitor(database, connection, keys[account_id], visitor)


def list_visitor_ids(connection: Connection, account_id: str) -> list[str]:
    visitors = select(users.c.user_id).where(users.c.merged_into == _select_key(account_id))
    return list(connection.scalars(visitors.order_by(users.c.key)))


def list_account_ids(connection: Connection, visitor_id: str) -> list[str]:
    """Return the account that a visitor is merged into, and any that hold their earlier events."""
    visitor = users.alias()
    current_key = select(visitor.c.merged_into).where(visitor.c.user_id == visitor_id)
    holder_keys = (
        select(table.c.user_key).where(table.c.visitor_id == visitor_id) for table in _EVENT_TABLES
    )
    keys = current_key.union(*holder_keys)
    return list(connection.scalars(select(users.c.user_id).where(users.c.key.in_(keys))))


def require_separable(connection: Connection, visitor_id: str) -> None:
    """Raise if release 0.1.0 merged `visitor_id`: it did not record which events it moved."""
    account = users.alias()
    statement = select(account.c.user_id).join_from(
        users, account, users.c.merged_into == account.c.key
    )
    statement = statement.where(users.c.user_id == visitor_id, users.c.merge_record.is_(None))
    if account_id := connection.scalar(statement):
        raise MergeConflictError(
            f"Nextpick 0.1.0 merged {visitor_id!r} into {account_id!r}, so their events cannot be "
            f"separated; erasing {account_id!r} erases both"
        )


def get_own_attributes(user: _User) -> dict[str, Any]:
    """Return the attributes of `user`, including those that it had before it was merged."""
    return {**(user.merge_record or {}).get("attributes", {}), **(user.attributes or {})}


def remove_copied_attributes(database: Database, connection: Connection, visitor_id: str) -> None:
    """Remove the values that the merge of `visitor_id` copied to its account. Lock both first."""
    visitor = _read_user(connection, visitor_id)
    if visitor.merge_record:
        copied_attributes = visitor.merge_record["copied"]
        catalogue.remove_user_attributes(
            database, connection, visitor.merged_into, copied_attributes
        )


def _require_visitor(
    connection: Connection, account: _User, visitor: _User, purchase_types: Collection[str]
) -> None:
    has_visitors = select(users).where(users.c.merged_into == visitor.key).exists()
    merged_events = select(events).where(events.c.visitor_id.is_not(None))
    has_merged_events = merged_events.where(events.c.user_key == visitor.key).exists()
    if connection.scalar(select(has_visitors | has_merged_events)):
        raise MergeConflictError(
            f"{visitor.user_id!r} is an account, not a visitor: other ids are merged into it"
        )
    if (
        visitor.merged_into is None
        and _count_orders(connection, visitor.key, purchase_types) > 1
        and _count_orders(connection, account.key, purchase_types)
    ):
        raise MergeConflictError(
            f"{visitor.user_id!r} has several orders and {account.user_id!r} is also a customer, "
            "so they may be two people; if they are one, merge them with the admin key"
        )


def _count_orders(connection: Connection, user_key: int, purchase_types: Collection[str]) -> int:
    """Purchases with no `order_id` count as one order a day, or one each if they have no time."""
    day = (events.c.timestamp // MICROSECONDS_PER_DAY).cast(Text)
    order = func.coalesce(events.c.order_id, day, events.c.id.cast(Text))
    purchases = events.c.user_key == user_key, events.c.type.in_(purchase_types)
    return connection.execute(select(func.count(order.distinct())).where(*purchases)).scalar_one()


def _transfer_history(
    database: Database, connection: Connection, account_key: int, visitor: _User
) -> int:
    def read_account_attributes() -> dict[str, Any]:
        attributes = catalogue.read_user_attributes(database, connection, [account_key])
        return attributes.get(account_key, {})

    before = read_account_attributes()
    catalogue.merge_user_attributes(database, connection, account_key, visitor.key)
    after = read_account_attributes()
    record = visitor.merge_record or {"attributes": {}, "copied": {}}
    record = {
        "attributes": get_own_attributes(visitor),
        "copied": record["copied"] | {name: after[name] for name in after.keys() - before.keys()},
    }
    is_unrecorded = visitor.merged_into is not None and visitor.merge_record is None
    _update_user(
        connection,
        visitor.key,
        merged_into=account_key,
        merge_record=None if is_unrecorded else record,
    )
    return _move_events(connection, _Owner(visitor.key), _Owner(account_key, visitor.user_id))


def _separate_visitor(
    database: Database, connection: Connection, account_key: int, visitor: _User
) -> int:
    if visitor.merged_into == account_key:
        remove_copied_attributes(database, connection, visitor.user_id)
        attributes = get_own_attributes(visitor)
        change = {"user_id": visitor.user_id, "attributes": attributes}
        catalogue.apply_user_changes(database, connection, [change], limit_size=False)
        _update_user(connection, visitor.key, merged_into=None, merge_record=None)
    return _move_events(connection, _Owner(account_key, visitor.user_id), _Owner(visitor.key))


def _move_events(connection: Connection, source: _Owner, target: _Owner) -> int:
    """Move the events and variants of `source` to `target`. Return the event count."""
    for table in _EVENT_TABLES:
        is_owned = (table.c.user_key == source.user_key) & (table.c.visitor_id == source.visitor_id)
        result = connection.execute(table.update().where(is_owned).values(target._asdict()))
    return result.rowcount


def _read_user(connection: Connection, user_id: str) -> _User:
    return connection.execute(select(users).where(users.c.user_id == user_id)).one()


def _update_user(connection: Connection, key: int, **values: Any) -> None:
    connection.execute(users.update().where(users.c.key == key).values(values))


def _select_key(user_id: str) -> ColumnElement[int]:
    user = users.alias()
    return select(user.c.key).where(user.c.user_id == user_id).scalar_subquery()
