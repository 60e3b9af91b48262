"""Histories for serving: future-dated events, and the limit on their length."""

import time

import pytest
from sqlalchemy import text

from domain.events import Event
from storage.database import run_transaction
from storage.importing.events import import_events
from storage.repositories import events, histories
from training.fit.errors import InvalidTrainingRequestError
from training.loading import load_dataset

YEAR_2099 = 4_070_908_800
HOUR = 3600


@pytest.fixture
def import_rows(database, tmp_path):
    def import_rows(header, rows):
        (file := tmp_path / "events.csv").write_text("\n".join([header, *rows]))
        import_events(database, [file], {})

    return import_rows


def send_event(database, item_id, **fields):
    events.append_events(database, [Event(user_id="u", session_id="s", item_id=item_id, **fields)])


def read_histories(database, connection):
    """Return the histories of user `u` and session `s`, as item:type."""
    key = histories.read_revisions(database, connection, ["u"]).users["u"][0]
    stored_histories = histories.read_stored_histories(database, connection, [key], ["s"])
    return [
        [f"{item_id}:{event_type}" for item_id, event_type, *_ in history]
        for history in (stored_histories.users[key], stored_histories.sessions["s"])
    ]


def assert_history(database, expected):
    with database.open_connection() as connection:
        assert read_histories(database, connection) == [expected, expected]


@pytest.mark.parametrize("source", ["live", "file"])
def test_future_dated_event_takes_its_arrival_position(database, import_rows, source):
    send_event(database, "a")
    if source == "live":
        send_event(database, "b", timestamp=YEAR_2099)
    else:
        import_rows("user,session,item,timestamp", [f"u,s,b,{YEAR_2099}"])
    assert_history(database, ["a:view", "b:view"])
    send_event(database, "c")
    assert_history(database, ["a:view", "b:view", "c:view"])


def test_future_dated_purchase_precedes_its_return_after_its_timestamp_passes(
    database, monkeypatch
):
    send_event(database, "a", type="purchase", timestamp=time.time() + HOUR)
    send_event(database, "a", type="return")
    assert_history(database, ["a:purchase", "a:return"])
    monkeypatch.setattr(histories, "time_ns", lambda: time.time_ns() + 2 * HOUR * 10**9)
    assert_history(database, ["a:purchase", "a:return"])
    assert load_dataset(database).strength.tolist() == [1, -1]


def test_future_dated_events_are_stored_but_excluded_from_training(database):
    send_event(database, "future", timestamp=YEAR_2099)
    with pytest.raises(
        InvalidTrainingRequestError, match="all 1 events have a timestamp in the future"
    ):
        load_dataset(database)
    send_event(database, "skewed", timestamp=time.time() + 60)
    send_event(database, "ahead", timestamp=time.time() + HOUR)
    dataset = load_dataset(database)
    assert dataset.item_ids == ["skewed"]
    assert histories.get_log_position(database)[0] == 3
    assert histories.get_training_log_position(database) == (1, dataset.event[0])


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(histories, "MAX_HISTORY_LENGTH", 20)
    monkeypatch.setattr(histories, "TRUNCATED_HISTORY_LENGTH", 6)


@pytest.mark.usefixtures("small_limits")
def test_history_over_length_limit_keeps_latest_events_of_each_type(database, import_rows):
    expected = ["x:dislike", "y:purchase", *(f"{index}:view" for index in range(18))]
    import_rows("user,session,item,type", [f"u,s,{each.replace(':', ',')}" for each in expected])
    assert_history(database, expected)
    send_event(database, "new")
    with database.open_connection() as connection:
        user_history, session_history = read_histories(database, connection)
    assert user_history == ["x:dislike", "y:purchase", "17:view", "new:view"]
    assert session_history == [*expected[-5:], "new:view"]


def measure_read_cost(database):
    """Return SQLite's instruction count, or the rows and index entries that PostgreSQL read."""
    with database.open_connection() as connection:
        if database.engine.name == "sqlite":
            steps = []
            driver = connection.connection.driver_connection
            driver.set_progress_handler(lambda: steps.append(1), 1)
            read_histories(database, connection)
            driver.set_progress_handler(None, 1)
            return len(steps)
        tuple_count = text(
            "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class"
            " WHERE relname LIKE 'events%'"
        )
        connection.exec_driver_sql("ANALYZE events")
        with run_transaction(connection):
            before = connection.scalar(tuple_count)
            read_histories(database, connection)
            return int(connection.scalar(tuple_count) - before)


@pytest.mark.usefixtures("small_limits")
def test_read_cost_does_not_grow_with_history_length(database, import_rows):
    costs = []
    for event_count in (1000, 4000):
        rows = [f"u,s,{index},{('view', 'cart')[index % 2]}" for index in range(event_count)]
        rows += [f"u{index},s{index},{index},view" for index in range(event_count // 2)]
        import_rows("user,session,item,type", rows)
        costs.append(measure_read_cost(database))
    assert 0 < costs[1] < 1.5 * costs[0]
