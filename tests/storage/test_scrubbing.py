"""Stale copies of erased rows are removed from an SQLite file that is too large for VACUUM."""

import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import select

from domain.events import Event
from storage.database import open_database, schema, sqlite
from storage.privacy.scrubbing import ErasureScrubber
from storage.repositories import events, users

USER_IDS = [f"customer-{index * 7919 % 3000:04}-id" for index in range(3000)]


@pytest.fixture
def database_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_MAX_VACUUM_BYTES", 0)
    monkeypatch.setattr(sqlite, "_SCRUB_BATCH_BYTES", 2**17)
    return tmp_path / "nextpick.db"


@pytest.fixture
def database(database_path):
    database = open_database(f"sqlite:///{database_path}")
    with database.begin_write() as connection:  # in this order, page splits leave stale copies
        rows = [{"user_id": user_id, "revision": "r"} for user_id in USER_IDS]
        connection.execute(schema.users.insert(), rows)
    return database


@pytest.fixture
def erased_ids(database, database_path):
    """Erase users who have a copy besides their row and its index entry. Return their ids."""
    assert database.purge_deleted_rows()
    content = read_file(database_path)
    user_ids = [user_id for user_id in USER_IDS if content.count(user_id.encode()) > 2][:10]
    for user_id in user_ids:
        users.erase_user(database, user_id)
    assert database.purge_deleted_rows()
    assert find_stored_ids(database_path, user_ids)
    return user_ids


def read_file(path):
    """Read `path` in another process, since closing it here would release SQLite's locks."""
    return subprocess.check_output(["cat", path])


def find_stored_ids(database_path, user_ids):
    content = read_file(database_path)
    return [user_id for user_id in user_ids if user_id.encode() in content]


def dump_database(database_path):
    with closing(sqlite3.connect(database_path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return list(connection.iterdump())


def test_scrub_removes_stale_copies_and_changes_no_row(database, database_path, erased_ids):
    with database.begin_write() as connection:  # a value that needs overflow pages
        attributes = {"note": "\r" * 30_000}
        update = schema.users.update().where(schema.users.c.user_id == USER_IDS[-1])
        connection.execute(update.values(attributes=attributes))
    expected_dump = dump_database(database_path)
    ErasureScrubber(database).scrub_next_pages()
    assert find_stored_ids(database_path, erased_ids) == []
    assert dump_database(database_path) == expected_dump


def test_scrub_removes_rows_that_were_deleted_without_secure_delete(database, database_path):
    deleted_ids = USER_IDS[::50]
    with database.begin_write() as connection:  # as under release 0.1.0
        connection.exec_driver_sql("PRAGMA secure_delete = OFF").close()
        connection.exec_driver_sql("CREATE TABLE copies AS SELECT user_id FROM users")
        connection.execute(schema.users.delete().where(schema.users.c.user_id.in_(deleted_ids)))
        connection.exec_driver_sql("DROP TABLE copies")
        connection.exec_driver_sql("PRAGMA secure_delete = ON").close()
    users.erase_user(database, "another-user")
    assert database.purge_deleted_rows()
    assert find_stored_ids(database_path, deleted_ids) == deleted_ids
    ErasureScrubber(database).scrub_next_pages()
    assert find_stored_ids(database_path, deleted_ids) == []
    assert dump_database(database_path)


def test_scrub_resumes_after_long_reader_ends(database, database_path, erased_ids):
    scrubber = ErasureScrubber(database)
    with database.open_snapshot() as connection:
        connection.execute(select(schema.users)).all()
        events.append_events(database, [Event(user_id="ann", item_id="tea")])
        scrubber.scrub_next_pages()
    assert find_stored_ids(database_path, erased_ids)
    scrubber.scrub_next_pages()
    assert find_stored_ids(database_path, erased_ids) == []


def test_concurrent_writes_succeed_and_restore_no_stale_copy(database, database_path, erased_ids):
    def append_events():
        batches = ([Event(user_id=f"{user_id}2", item_id="tea")] for user_id in USER_IDS[1:1500:25])
        return sum(events.append_events(database, batch) for batch in batches)

    with ThreadPoolExecutor() as executor:
        future = executor.submit(append_events)
        next_page = database.scrub_pages()
        assert future.result() == 60
    assert next_page == 0 or database.scrub_pages(next_page) == 0
    assert find_stored_ids(database_path, erased_ids) == []
    assert dump_database(database_path)


def test_file_with_auto_vacuum_is_left_unchanged(database, database_path, caplog):
    with database.open_connection() as connection:
        connection.exec_driver_sql("PRAGMA auto_vacuum = FULL").close()
        connection.exec_driver_sql("VACUUM").close()
    users.erase_user(database, USER_IDS[0])
    expected_dump = dump_database(database_path)
    ErasureScrubber(database).scrub_next_pages()
    assert "run VACUUM" in caplog.text
    assert dump_database(database_path) == expected_dump
