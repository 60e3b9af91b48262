"""Upgrading the events of schema version 1, and restoring its exports.

Release 0.1.0 wrote schema_v1/export and the rows in schema_v1/tables.jsonl. It imported
`FILE_NAMES` and then orders.csv again, took live.json, merged cookie into ann, and erased gone.
"""

import json
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from sqlalchemy import JSON, LargeBinary, MetaData, event, select

from domain.events import Event
from storage.database import create_database_client, open_database
from storage.database.schema import metadata
from storage.importing.events import import_events
from storage.repositories import events, users
from storage.transfer.export import write_export
from storage.transfer.restore import restore_export
from storage.transfer.undo import undo_import
from tests.storage.identity.test_identity import read_events

DIRECTORY = Path(__file__).with_name("schema_v1")
FILE_NAMES = ["orders.csv", "views.csv", "clicks.csv", "plays.csv"]
EVENT_COUNT = 11


@pytest.fixture
def v1_database(database_url):
    database = create_database_client(database_url)
    config = Config()
    tables = MetaData()
    config.set_main_option("script_location", "migrations:")
    with database.begin_write() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "1")
        tables.reflect(connection)
        connection.execute(tables.tables["state"].delete())
        for name, row in map(json.loads, (DIRECTORY / "tables.jsonl").read_text().splitlines()):
            table = tables.tables[name]
            values = {key: decode_value(table.c[key].type, value) for key, value in row.items()}
            connection.execute(table.insert(), values)
        if connection.dialect.name == "postgresql":
            for sequence in ("events_id", "users_key", "imports_import_id"):
                connection.exec_driver_sql(f"SELECT setval('{sequence}_seq', 100)")
    yield database
    database.engine.dispose()


def decode_value(column_type, value):
    if isinstance(column_type, LargeBinary):
        return bytes.fromhex(value)
    return json.loads(value) if isinstance(column_type, JSON) else value


@pytest.fixture(params=["migrated", "restored", "restored twice"])
def upgraded_database(request, database_url, tmp_path):
    if request.param == "migrated":
        request.getfixturevalue("v1_database")
    database = open_database(database_url)
    backup = DIRECTORY / "export"
    if request.param == "restored twice":  # through the current export format
        source = open_database(f"sqlite:///{tmp_path}/source.db")
        restore_export(source, backup, [backup])
        write_export(source, backup := tmp_path / "backup")
    if request.param != "migrated":
        assert restore_export(database, backup, [backup])["events"].stored_count == EVENT_COUNT
    yield database
    database.engine.dispose()


def read_tables(database):
    tables = MetaData()
    with database.open_connection() as connection:
        tables.reflect(connection)
        return {
            name: (
                sorted(index.name for index in table.indexes),
                connection.execute(select(table).order_by(*table.primary_key)).mappings().all(),
            )
            for name, table in tables.tables.items()
        }


def test_released_events_are_still_duplicates_or_erased(upgraded_database, tmp_path):
    database = upgraded_database
    backup = DIRECTORY / "export"
    expected_events = read_events(database, "item_id", "type", "timestamp")
    assert len(expected_events) == EVENT_COUNT
    live_events = [Event(**fields) for fields in json.loads((DIRECTORY / "live.json").read_text())]
    assert events.append_events(database, live_events) == 0
    for name in FILE_NAMES:
        assert import_events(database, [DIRECTORY / name], {}).stored_count == 0, name
    assert restore_export(database, backup, [backup])["events"].stored_count == 0
    # A live order under the export's id, and an erased order under another id.
    (path := tmp_path / "orders.csv").write_text(
        "user,item,order_id,date\ncy,pan,4,2025-03-03\ncy,tea,2,2025-03-01"
    )
    assert import_events(database, [path], {}).stored_count == 0
    assert read_events(database, "item_id", "type", "timestamp") == expected_events
    assert users.read_user_data(database, "gone") is None

    other_lines = [
        Event(user_id="cy", item_id="tea", order_id="1"),
        Event(user_id="cy", item_id="pan", order_id="5"),
    ]
    assert events.append_events(database, other_lines) == 2


def test_released_imports_can_be_undone(v1_database):
    v1_database.migrate_schema()
    first_id, repeated_id = 1, 5  # both loaded orders.csv
    assert [undo_import(v1_database, each) for each in (first_id, repeated_id)] == [0, 3]


@pytest.mark.parametrize("statement_start", ["ALTER TABLE events DROP", "UPDATE alembic_version"])
def test_interrupted_migration_changes_nothing_and_can_be_repeated(v1_database, statement_start):
    expected_tables = read_tables(v1_database)

    def interrupt_migration(_connection, _cursor, statement, *_):
        if statement.startswith(statement_start):
            raise KeyboardInterrupt

    event.listen(v1_database.engine, "after_cursor_execute", interrupt_migration)
    with pytest.raises(KeyboardInterrupt):
        v1_database.migrate_schema()
    event.remove(v1_database.engine, "after_cursor_execute", interrupt_migration)
    assert read_tables(v1_database) == expected_tables

    v1_database.migrate_schema()
    assert len(read_events(v1_database)) == EVENT_COUNT
    with v1_database.open_connection() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
