"""Reads, merges and erases users, with all the data that is stored on them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import time_ns
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, func, select, union

from domain.events import EventRow
from domain.feedback import Feedback
from storage.database import Database
from storage.database.schema import (
    event_variants,
    events,
    generate_revision,
    sessions,
    shown,
    state,
    users,
)
from storage.identity import erasures
from storage.identity.rules import lock_identities
from storage.repositories import catalogue, histories, merging, served_lists
from storage.repositories.events import update_revisions

USER_ID_BATCH_SIZE = 500
_SCAN_BATCH_SIZE = 50_000


class UserProfile(NamedTuple):
    """The input of a model for one user."""

    key: int
    history: list[Feedback]
    attributes: dict[str, Any]


def iterate_user_id_batches(database: Database) -> Iterator[list[str]]:
    """Yield the ids of all users except merged visitors, in insertion order."""
    statement = select(users.c.key, users.c.user_id).where(users.c.merged_into.is_(None))
    statement = statement.order_by(users.c.key).limit(USER_ID_BATCH_SIZE)
    last_key = 0
    while True:
        with database.open_connection() as connection:
            rows = connection.execute(statement.where(users.c.key > last_key)).all()
        if not rows:
            return
        last_key = rows[-1].key
        yield [user_id for _, user_id in rows]


def read_user_profiles(database: Database, user_ids: Sequence[str]) -> dict[str, UserProfile]:
    """Return the profile of each of the `user_ids` that is stored."""
    with database.open_connection() as connection:
        revisions = histories.read_revisions(database, connection, user_ids)
        keys = {user_id: key for user_id, (key, _) in revisions.users.items()}
        stored_histories = histories.read_stored_histories(database, connection, keys.values(), ())
        attributes = catalogue.read_user_attributes(database, connection, keys.values())
    return {
        user_id: UserProfile(key, stored_histories.users[key], attributes.get(key, {}))
        for user_id, key in keys.items()
    }


def read_user_data(database: Database, user_id: str) -> dict[str, Any] | None:
    """Return all data on `user_id` and the visitors merged into it, or None if there is none."""
    with database.open_snapshot() as connection:
        user = connection.execute(select(users).where(users.c.user_id == user_id)).first()
        visitor_ids = merging.list_visitor_ids(connection, user_id)
        user_ids = [user_id, *visitor_ids]
        is_own_event = _match_events(user_ids)
        own_events = (
            select(*events.c[EventRow._fields[1:]]).where(is_own_event).order_by(events.c.id)
        )
        lists = select(shown).where(_match_lists(database, user_ids)).order_by("request_id")
        session_ids = _read_session_ids(connection, is_own_event)
        user_data = {
            "user_id": user_id,
            "attributes": merging.get_own_attributes(user) if user else {},
            "merged_from": visitor_ids,
            "events": [row._asdict() for row in connection.execute(own_events)],
            "shown": [row._asdict() for row in connection.execute(lists, {"ids": session_ids})],
        }
        return user_data if user or user_data["events"] or user_data["shown"] else None


def merge_visitor(
    database: Database, account_id: str, visitor_id: str, purchase_types: Collection[str] = ()
) -> int:
    """Move a visitor's events, and the attributes that the account lacks. Return the event count.

    With `purchase_types`, a visitor with several orders is not merged into another customer.
    """
    with _begin_exclusive_write(database) as connection:
        return merging.merge_visitor(database, connection, account_id, visitor_id, purchase_types)


def unmerge_visitor(database: Database, account_id: str, visitor_id: str) -> int:
    """Move back to `visitor_id` what was merged into `account_id`. Return the event count."""
    with _begin_exclusive_write(database) as connection:
        return merging.unmerge_visitor(database, connection, account_id, visitor_id)


def erase_user(database: Database, user_id: str) -> int:
    """Erase `user_id` and the visitors merged into it. Return the number of deleted events."""
    with _begin_exclusive_write(database) as connection:
        merging.require_separable(connection, user_id)
        return _erase_user(database, connection, user_id)


def replay_erasures(database: Database, erasure_times: Mapping[str, int]) -> None:
    """Erase the stored users whose time in `erasure_times`, by digest, is not yet recorded."""
    with _begin_exclusive_write(database) as connection:
        known_times = erasures.read_all_erasures(connection)
        missing_times = erasures.select_newer_erasures(erasure_times, known_times)
        if not missing_times:
            return
        compute_digest = erasures.create_hasher(connection)
        all_ids = select(users.c.user_id).union(select(shown.c.user_id))
        streamed_ids = connection.scalars(all_ids.execution_options(yield_per=_SCAN_BATCH_SIZE))
        digests = ((user_id, compute_digest(user_id)) for user_id in streamed_ids if user_id)
        times_by_id = {
            user_id: missing_times[digest] for user_id, digest in digests if digest in missing_times
        }
        for user_id, erased_at in [*times_by_id.items()]:
            # These were erased with their account, which leaves their events in other accounts.
            for visitor_id in merging.list_visitor_ids(connection, user_id):
                if times_by_id.get(visitor_id) == erased_at:
                    del times_by_id[visitor_id]
        for user_id, erased_at in times_by_id.items():
            _erase_user(database, connection, user_id, erased_at)


def is_unused_user() -> ColumnElement[bool]:
    """Return the condition that a row of `users` holds no data, and that nothing refers to it."""
    visitors = users.alias()
    account_keys = select(visitors.c.merged_into).where(visitors.c.merged_into.is_not(None))
    return and_(
        *(column.is_(None) for column in users.c["attributes", "undo", "merged_into"]),
        *(
            ~select(table.c.user_key).where(table.c.user_key == users.c.key).exists()
            for table in (events, event_variants)
        ),
        users.c.key.not_in(account_keys),
    )


@contextmanager
def _begin_exclusive_write(database: Database) -> Iterator[Connection]:
    with database.begin_write(exclusive=True) as connection:
        lock_identities(connection)
        yield connection


def _erase_user(
    database: Database, connection: Connection, user_id: str, erased_at: int | None = None
) -> int:
    user_ids = [user_id, *merging.list_visitor_ids(connection, user_id)]
    is_own_event = _match_events(user_ids)
    owner_keys = select(events.c.user_key).where(is_own_event)
    owner_ids = connection.scalars(select(users.c.user_id).where(users.c.key.in_(owner_keys)))
    affected_ids = {*user_ids, *owner_ids, *merging.list_account_ids(connection, user_id)}
    # Users, then sessions, then events: live writes lock in that order, so neither deadlocks.
    update_revisions(database, connection, users.c.user_id, {*affected_ids})
    session_ids = _read_session_ids(connection, is_own_event)
    update_revisions(database, connection, sessions.c.session_id, {*session_ids})

    merging.remove_copied_attributes(database, connection, user_id)
    event_count = erasures.erase_events(database, connection, is_own_event)
    connection.execute(users.delete().where(users.c.user_id.in_(user_ids)))
    digests = map(erasures.create_hasher(connection), user_ids)
    erasure_times = dict.fromkeys(digests, erased_at or time_ns() // 1000)
    erasures.record_erasures(database, connection, erasure_times)
    _delete_empty_sessions(database, connection, session_ids)
    served_lists.delete_lists(connection, _match_lists(database, user_ids), {"ids": session_ids})
    return event_count


def _delete_empty_sessions(
    database: Database, connection: Connection, session_ids: Sequence[str]
) -> None:
    is_empty = ~select(events).where(events.c.session_id == sessions.c.session_id).exists()
    deletion = sessions.delete().where(database.match_ids(sessions.c.session_id), is_empty)
    if connection.execute(deletion, {"ids": session_ids}).rowcount:
        # A session without a row reverts to its initial revision, whose lists may be cached.
        connection.execute(state.update().values(revision=generate_revision()))


def _match_events(user_ids: Sequence[str]) -> ColumnElement[bool]:
    """Match the users' events, those that merges took from `user_ids[0]`, and the events of their
    sessions that have no user. An event counts if any source attributes it to one of the users.
    """
    keys = select(users.c.key).where(users.c.user_id.in_(user_ids))
    user_events, variants, session_events = events.alias(), event_variants.alias(), events.alias()
    own_rows = [
        select(event_key, table.c.session_id).where(condition)
        for table, event_key in ((user_events, user_events.c.id), (variants, variants.c.event_key))
        for condition in (table.c.user_key.in_(keys), table.c.visitor_id == user_ids[0])
    ]
    event_keys, session_ids = (
        [rows.with_only_columns(rows.selected_columns[index]) for rows in own_rows]
        for index in (0, 1)
    )
    # `IS NULL` would let SQLite choose the index by user, and scan every event with no user.
    has_no_user = func.coalesce(session_events.c.user_key, 0) == 0
    anonymous = select(session_events.c.id).where(
        session_events.c.session_id.in_(union(*session_ids)), has_no_user
    )
    return events.c.id.in_(union(*event_keys, anonymous))


def _read_session_ids(connection: Connection, condition: ColumnElement[bool]) -> list[str]:
    session_ids = select(events.c.session_id).where(condition, events.c.session_id.is_not(None))
    return list(connection.scalars(session_ids.distinct()))


def _match_lists(database: Database, user_ids: Sequence[str]) -> ColumnElement[bool]:
    """Match the lists of `user_ids`, and those of the session ids in the parameter `ids`."""
    lists = shown.alias()
    by_user = select(lists.c.request_id).where(lists.c.user_id.in_(user_ids))
    by_session = select(lists.c.request_id).where(database.match_ids(lists.c.session_id))
    return shown.c.request_id.in_(by_user.union(by_session))
