"""Erasures, merges and event writes that run concurrently."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from domain.events import Event
from storage.repositories.events import append_events
from storage.repositories.users import erase_user, merge_visitor, read_user_data
from tests.support.database import count_stored_events

ATTEMPT_COUNT = 70
ROUND_COUNT = 25


def run_concurrently(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        futures = [pool.submit(function) for function in functions]
    return [future.result() for future in futures]


@pytest.mark.parametrize(
    "fields",
    [{"event_id": "1"}, {"order_id": "1"}, {"timestamp": "2025-03-01"}],
    ids=["event_id", "order_id", "timestamp"],
)
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)  # It has parallel writers.
def test_retry_during_erasure_does_not_restore_user(database, fields):
    with ThreadPoolExecutor(1) as pool:
        for attempt in range(ATTEMPT_COUNT):
            user_id = f"user-{attempt}"
            batch = [Event(user_id=user_id, item_id=f"item-{attempt}", **fields)]
            assert append_events(database, batch) == 1
            erasure = pool.submit(erase_user, database, user_id)
            time.sleep(attempt / 5000)  # The delays span the erasure's transaction.
            append_events(database, batch)
            erasure.result()
            assert read_user_data(database, user_id) is None
    assert count_stored_events(database) == 0


def test_account_erasure_leaves_no_events_despite_concurrent_merge_and_retries(database):
    for index in range(ROUND_COUNT):
        account_id = f"zoe-{index}"
        visitor_id = f"cookie-{index}"
        fields = {"session_id": f"s-{index}", "item_id": "tea", "timestamp": 1.7e9}
        batch = [
            Event(user_id=user_id, event_id=f"{user_id}/{index}", **fields)
            for user_id in (None, visitor_id, account_id)
        ]
        append_events(database, batch)
        merge_visitor(database, account_id, visitor_id)
        run_concurrently(
            partial(erase_user, database, account_id),
            partial(merge_visitor, database, account_id, visitor_id),
            *(partial(append_events, database, retry) for retry in (batch, batch[:1], batch[1:2])),
        )
        assert count_stored_events(database) == 0


def test_merge_loses_no_concurrent_event(database):
    for index in range(ROUND_COUNT):
        account_id = f"zoe-{index}"
        visitor_id = f"cookie-{index}"
        batch = [Event(user_id=user_id, item_id="tea") for user_id in (account_id, visitor_id)]
        run_concurrently(
            partial(append_events, database, batch),
            partial(merge_visitor, database, account_id, visitor_id),
            partial(append_events, database, batch[::-1]),
        )
        assert [erase_user(database, user_id) for user_id in (visitor_id, account_id)] == [2, 2]
