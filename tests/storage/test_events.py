"""The event log, on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import select

from domain.events import Event
from domain.feedback import ITEM_ID_INDEX
from storage.database import open_database, schema
from storage.database.schema import metadata
from storage.errors import BadFileError, DatabaseDownError, StorageError
from storage.importing.events import import_events
from storage.repositories import events, histories


@pytest.fixture
def import_texts(database, tmp_path):
    def import_texts(*texts):
        files = [tmp_path / f"{number}.csv" for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        return import_events(database, files, {}).stored_count

    return import_texts


def create_event(item_id="tea", user_id="u", **fields):
    return Event(item_id=item_id, user_id=user_id, **fields)


def read_event_values(database, column_name):
    """Return the column `column_name` of every event, in insertion order."""
    statement = select(schema.events.c[column_name]).order_by(schema.events.c.id)
    with database.open_connection() as connection:
        return list(connection.scalars(statement))


def read_revisions(database):
    with database.open_connection() as connection:
        return histories.read_revisions(database, connection, ["u", "v"], ["s"])


def test_migrations_build_the_declared_schema(database):
    with database.open_connection() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_database_from_newer_release_is_rejected(database, database_url):
    with database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(StorageError, match="newer Nextpick"):
        open_database(database_url)


def test_live_event_is_deduplicated_by_event_id_or_order_id(database):
    batch = [
        create_event(event_id="1"),
        create_event("mug", event_id="1"),
        create_event(order_id="7"),
        create_event(),
        create_event(),
    ]
    assert events.append_events(database, batch) == 5
    assert events.append_events(database, batch) == 2
    batch = [create_event(order_id="7", type="return"), create_event("mug", order_id="7")]
    assert events.append_events(database, batch) == 2


def test_concurrent_writers_store_each_event_once(database):
    batch = [create_event(user_id=f"u{n % 5}", event_id=str(n)) for n in range(20)]
    with ThreadPoolExecutor(8) as pool:
        stored_counts = pool.map(
            lambda n: events.append_events(database, batch[:: (-1) ** n]), range(24)
        )
    assert sum(stored_counts) == histories.get_log_position(database)[0] == 20


def test_failed_batch_is_rolled_back(database):
    before = read_revisions(database)
    with pytest.raises(DatabaseDownError):
        events.append_events(
            database, [create_event(), create_event().model_copy(update={"item_id": None})]
        )
    assert (read_revisions(database), histories.get_log_position(database)[0]) == (before, 0)


def test_write_changes_only_affected_revisions(database, import_texts):
    events.append_events(database, [create_event(session_id="s"), create_event(user_id="v")])
    first = read_revisions(database)
    events.append_events(database, [create_event(session_id="s")])
    second = read_revisions(database)
    assert (second.store_revision, second.users["v"]) == (first.store_revision, first.users["v"])
    assert second.users["u"][0] == first.users["u"][0]
    assert second.users["u"][1] != first.users["u"][1]
    assert second.sessions["s"] != first.sessions["s"]
    import_texts("user,item\nv,mug")
    assert read_revisions(database).store_revision != second.store_revision


def test_histories_are_ordered_by_microsecond_timestamp(database, import_texts):
    times = {"d": "2025-03-01T10:00:00.000002+01:00", "c": 1740819600000001, "e": None}
    events.append_events(
        database,
        [create_event(item, timestamp=time, session_id="s") for item, time in times.items()],
    )
    import_texts("user,session,item,position\nu,s,b,10\nu,s,a,9")
    key = read_revisions(database).users["u"][0]
    with database.open_connection() as connection:
        stored_histories = histories.read_stored_histories(database, connection, [key], ["s"])
    assert [feedback[ITEM_ID_INDEX] for feedback in stored_histories.users[key]] == list("abcde")
    assert stored_histories.sessions["s"] == stored_histories.users[key]


def test_equal_rows_are_separate_events_but_overlapping_files_are_duplicates(import_texts):
    january = "u,tea,2025-01-05\n"
    february = "u,tea,2025-02-05\n"
    assert import_texts("user,item,date\n" + january + february * 2) == 3
    assert import_texts("user,item,date\n" + february * 3, "user,item,date\n" + february * 3) == 1


def test_rows_without_timestamp_match_only_the_same_file(import_texts):
    assert import_texts("user,item\nu,tea\nu,tea") == 2
    assert import_texts("user,item\nu,tea\nu,tea") == 0
    assert import_texts("user,item\nu,tea\nu,mug") == 2


def test_live_events_are_not_stored_again_from_export(database, import_texts):
    events.append_events(
        database, [create_event(order_id=7, type="Purchase"), create_event(event_id="e")]
    )
    assert import_texts("user,item,order_id,event_id\nu,tea,7,\nu,tea,,e\nu,tea,,f\nu,tea,,f") == 1


def test_invalid_file_rolls_back_whole_import(database, import_texts):
    with pytest.raises(BadFileError, match=r"1\.csv, line 3"):
        import_texts("user,item\nu,tea", 'user,item\nu,tea\nu,"mug')
    assert (histories.get_log_position(database)[0], read_revisions(database).users) == (0, {})
    assert import_texts("user,item\nu,tea") == 1


def test_ids_are_stored_verbatim(database, import_texts):
    ids = ["007", "NA", "\\N", "'); DROP TABLE events; --", "茶 %s :x", "a\\tb"]
    import_texts("user,item\n" + "\n".join(f"u,{item}" for item in ids))
    assert read_event_values(database, "item_id") == ids


def test_return_and_rating_are_not_duplicates_of_purchase(database):
    batch = [
        create_event(order_id="7", **fields) for fields in ({}, {"rating": 1}, {"quantity": -1})
    ]
    assert events.append_events(database, batch) == 3
    assert (
        events.append_events(database, [create_event(order_id="7", type="purchase", quantity=-1)])
        == 0
    )
    assert read_event_values(database, "type") == ["purchase", "rating", "return"]
