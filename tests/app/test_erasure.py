"""Erasure covers SQLite's files, rejects files, the service's log and restored backups."""

import asyncio
import logging
import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

from app.admin import erasure
from app.cli.main import cli
from app.http.logging_middleware import LoggingMiddleware
from app.jobs.maintenance import Maintenance
from app.settings import load_settings
from domain.events import Event
from storage.database import open_database
from storage.errors import StorageError
from storage.repositories import catalogue, events, served_lists, users
from storage.transfer import rejects
from storage.transfer.export_directory import export_store

USER_ID = "customer-48151623"
EMAIL = "jo.bloggs@example.com"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTPICK_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def database(home):
    database = open_database(load_settings().database)
    user_ids = [*(f"customer-{index}" for index in range(500)), USER_ID]
    events.append_events(
        database, [Event(user_id=each, item_id="tea", session_id=f"{each}/1") for each in user_ids]
    )
    catalogue.upsert_users(database, [{"user_id": USER_ID, "attributes": {"email": EMAIL}}])
    log_fields = (USER_ID, "recommend", None, None, None)
    served_lists.insert_lists(
        database, [served_lists.encode_list(served_lists.generate_request_id(), log_fields, b"{}")]
    )
    return database


def list_files_with_personal_data(directory):
    contents = {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    markers = USER_ID.encode(), EMAIL.encode()
    return [name for name, content in contents.items() if any(each in content for each in markers)]


def run_command(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert result.exit_code == 0, result.exception


def test_erased_user_is_not_readable_in_sqlite_files(database, home):
    assert list_files_with_personal_data(home)
    assert erasure.erase_user(database, home, USER_ID) == 1
    assert list_files_with_personal_data(home) == []
    assert {
        path.stat().st_mode & 0o077 for path in home.glob("nextpick.db*") if path.stat().st_size
    } == {0}


def test_purge_removes_rows_that_were_deleted_without_overwriting(database, home):
    with database.begin_write() as connection:  # Release 0.1.0 and page splits leave such data.
        connection.exec_driver_sql("PRAGMA secure_delete = OFF").close()
        connection.exec_driver_sql(f"CREATE TABLE notes AS SELECT hex(zeroblob(9000)) || '{EMAIL}'")
        connection.exec_driver_sql("DROP TABLE notes")
    erasure.erase_user(database, home, USER_ID)
    assert list_files_with_personal_data(home) == []


def test_maintenance_purges_write_ahead_log_after_long_reader_ends(database, home):
    with database.open_snapshot() as connection:
        connection.exec_driver_sql("SELECT count(*) FROM events").scalar()
        erasure.erase_user(database, home, USER_ID)
        assert list_files_with_personal_data(home)
    Maintenance(load_settings(), database).run_due_tasks()
    assert list_files_with_personal_data(home) == []


def test_rejected_rows_are_redacted_at_erasure_and_at_later_imports(database, home, tmp_path):
    good_rows = "".join(f"u{index},tea,2025-01-01,\n" for index in range(5))
    bad_rows = f'{USER_ID},,2025-01-01,"{EMAIL}\n"""\nother,,2025-01-01,kept\n'
    (tmp_path / "log.csv").write_text(f"user,item,time,note\n{good_rows}{bad_rows}")
    run_command("import", tmp_path / "log.csv")
    assert len(list_files_with_personal_data(home / "rejects")) == 1
    erasure.erase_user(database, home, USER_ID)
    assert list_files_with_personal_data(home / "rejects") == []
    run_command("import", tmp_path / "log.csv")
    assert list_files_with_personal_data(home / "rejects") == []
    paths = rejects.list_files(home / "rejects")
    assert [path.read_text().count('"other","","2025-01-01","kept"') for path in paths] == [1, 1]


@pytest.mark.parametrize(
    ("user_id", "cell", "is_redacted"),
    [
        ("jo b", '{"user_id": "jo b", "item_id": ', True),
        ("17850", '{"user_id":17850}', True),
        ("17850", "17850.0", True),
        ("17850", "tea;17850;x", True),
        ("+4477", "+4477", True),
        ("17850", "178501", False),
    ],
)
def test_rejected_row_is_redacted_if_any_cell_contains_id(tmp_path, user_id, cell, is_redacted):
    rejects.append_rows(path := tmp_path / "bad.csv", [["log.csv", "2", "malformed", cell, "tail"]])
    rejects.redact_rows(path, lambda tokens: tokens & {user_id})
    assert ("tail" not in path.read_text()) == is_redacted
    assert '"log.csv","2"' in path.read_text()


def test_restored_database_backup_does_not_restore_erased_user(database, home, tmp_path):
    with closing(sqlite3.connect(home / "nextpick.db")) as source:
        source.execute(f"VACUUM INTO '{tmp_path}/backup.db'")
    erasure.erase_user(database, home, USER_ID)
    database.engine.dispose()
    (tmp_path / "backup.db").replace(home / "nextpick.db")
    run_command("imports", "list")
    assert users.read_user_data(database, USER_ID) is None
    assert users.read_user_data(database, "customer-1")["events"]
    assert (
        events.append_events(
            database, [Event(user_id=USER_ID, item_id="pan", timestamp=1700000000)]
        )
        == 0
    )


def test_restored_export_does_not_restore_erased_user(database, home, tmp_path, monkeypatch):
    run_command("export", tmp_path / "backup")
    erasure.erase_user(database, home, USER_ID)
    monkeypatch.setenv("NEXTPICK_DATABASE_URL", url := f"sqlite:///{tmp_path}/new.db")
    run_command("import", tmp_path / "backup")
    assert users.read_user_data(open_database(url), USER_ID) is None
    assert users.read_user_data(open_database(url), "customer-1")["events"]


def test_later_export_erases_user_whom_earlier_export_restored(database, tmp_path, monkeypatch):
    export_store(database, tmp_path / "monday")
    users.erase_user(database, USER_ID)
    export_store(database, tmp_path / "tuesday")
    monkeypatch.setenv("NEXTPICK_HOME", str(tmp_path / "replica"))
    for name, is_stored in (("monday", True), ("tuesday", False)):
        run_command("import", tmp_path / name)
        assert (
            bool(users.read_user_data(open_database(load_settings().database), USER_ID))
            == is_stored
        )


@pytest.mark.parametrize(
    ("path", "expected_path"),
    [
        (f"/users/{USER_ID}", "/users/{user}"),
        (f"/users/shop/{USER_ID}/merge", "/users/{user}/merge"),
        (f"/api/recommend/{USER_ID}\n", "/api/recommend/{user}"),
        ("/similar/tea", "/similar/tea"),
    ],
)
def test_service_log_omits_user_ids(path, expected_path, caplog):
    async def refuse_request(_scope, _receive, send):
        await send({"type": "http.response.start", "status": 401, "headers": []})

    scope = {"type": "http", "method": "DELETE", "path": path, "headers": []}
    with caplog.at_level(logging.INFO, "nextpick"):
        asyncio.run(LoggingMiddleware(refuse_request, [], False)(scope, None, asyncio.Queue().put))
    assert [record.path for record in caplog.records] == [expected_path]


def test_old_sqlite_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(StorageError, match=r"SQLite 3\.35 or later"):
        open_database(f"sqlite:///{tmp_path}/log.db")
