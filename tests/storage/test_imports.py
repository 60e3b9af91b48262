"""Undoing, replacing, exporting and restoring, on SQLite and on PostgreSQL."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect

from domain.events import Event
from storage.database import open_database
from storage.database.schema import metadata
from storage.errors import BadFileError
from storage.importing.attributes import import_attributes
from storage.importing.events import import_events
from storage.importing.options import ImportOptions
from storage.repositories import catalogue, events, scenarios, users
from storage.transfer import bulk_load
from storage.transfer.export import write_export
from storage.transfer.restore import restore_export
from storage.transfer.undo import undo_import
from tests.storage.test_catalogue import read_items, read_revisions, read_users
from tests.storage.test_events import read_event_values


@pytest.fixture
def import_text(database, tmp_path):
    def import_text(text, kind="events", **options):
        (file := tmp_path / "file.csv").write_text(text)
        if kind == "events":
            return import_events(database, [file], {})
        return import_attributes(database, kind, [file], {}, None, ImportOptions(**options))

    return import_text


def read_logged_item_ids(database):
    return "".join(sorted(read_event_values(database, "item_id")))


def build_orders_csv(items):
    return "user,item,order_id\n" + "".join(f"{item},{item},1\n" for item in items)


def test_undo_keeps_events_from_other_imports_and_live_calls(database, import_text):
    events.append_events(database, [Event(user_id="a", item_id="a", order_id="1")])
    first, second, third = (
        import_text(build_orders_csv(items)).import_id for items in ("abcdef", "cegh", "e")
    )
    events.append_events(database, [Event(user_id="b", item_id="b", order_id="1")])
    assert (undo_import(database, first), read_logged_item_ids(database)) == (2, "abcegh")
    assert set(read_users(database)) == set("abcegh")
    assert (undo_import(database, second), read_logged_item_ids(database)) == (3, "abe")
    assert [undo_import(database, third) for _ in range(2)] == [1, None]
    assert read_logged_item_ids(database) == "ab"
    assert import_text(build_orders_csv("abcdef")).stored_count == 4


def test_undo_restores_item_and_user_attributes(database, import_text):
    import_text("id,price\na,1\nb,2", "items")
    import_text("id,age\nu,30", "users")
    wrong_reports = (
        import_text("id,price\na,9\nb,9\nc,9", "items"),
        import_text("id,age\nu,99", "users"),
    )
    catalogue.upsert_items(database, [{"item_id": "b", "attributes": {"price": 9}}])
    assert [undo_import(database, each.import_id) for each in wrong_reports] == [2, 1]
    assert read_items(database) == [
        ("a", True, {"price": 1}),
        ("b", True, {"price": 9}),
        ("c", False, {}),
    ]
    assert read_users(database) == {"u": {"age": 30}}
    import_text("user,item\nu,c")
    assert read_items(database)[2] == ("c", True, {})


def test_replace_marks_absent_items_unavailable(database, import_text):
    def replace_items(items, **options):
        return import_text("id\n" + "\n".join(items), "items", replace=True, **options)

    def read_available_ids():
        return "".join(item_id for item_id, is_available, _ in read_items(database) if is_available)

    import_text("user,item\nu,z")
    import_text("id\n" + "\n".join("abcde"), "items")
    replace_items("abcd")
    assert (read_available_ids(), read_items(database)[-1]) == ("abcd", ("z", False, {}))
    before = read_revisions(database).store_revision
    assert replace_items("abcd").stored_count == 0
    with pytest.raises(BadFileError, match=r"1 of 4 available items.*--force"):
        replace_items("abce")
    assert read_revisions(database).store_revision == before
    forced_report = replace_items("e", force=True)
    assert read_available_ids() == "e"
    undo_import(database, forced_report.import_id)
    assert read_available_ids() == "abcd"


def test_import_does_not_restore_erased_user(database, import_text):
    old_csv = "user,session,item,date\nu,s,a,2025-03-01\nu,,b,\n,s,c,2025-03-01\nv,,d,2025-03-01\n"
    import_text(old_csv)
    users.erase_user(database, "u")
    assert (
        import_text(old_csv).stored_count,
        import_text("id,age\nu,30", "users").stored_count,
    ) == (0, 0)
    old_event = Event(user_id="u", item_id="a", timestamp="2025-03-01")
    assert events.append_events(database, [old_event]) == 0
    assert (set(read_users(database)), read_logged_item_ids(database)) == ({"v"}, "d")
    assert import_text("user,item,date\nu,e,2999-01-01").stored_count == 1
    assert events.append_events(database, [Event(user_id="u", item_id="f")]) == 1


def test_large_import_rebuilds_the_same_indexes(database, import_text, monkeypatch):
    monkeypatch.setattr(bulk_load, "_MIN_REINDEX_ROW_COUNT", 2)
    assert [import_text(build_orders_csv(items)).stored_count for items in ("ab", "abcdee")] == [
        2,
        4,
    ]
    with database.open_connection() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert inspect(connection).get_pk_constraint("events")["constrained_columns"] == ["id"]


def test_export_and_restore_round_trip(database, tmp_path):
    source = open_database(f"sqlite:///{tmp_path}/source.db")
    (file := tmp_path / "log.csv").write_text("user,item,position\nz,a,1\nz,a,1\ngone,b,\n7.0,b,")
    import_events(source, [file], {})
    live_events = [
        Event(user_id=user, item_id=" NULL", value=0.1) for user in ("cookie", "cookie", "z")
    ]
    events.append_events(
        source, [*live_events, Event(session_id="s", item_id="a", timestamp="1969-07-20")]
    )
    attributes = {"Size": "042", "tags": [1, "é"], "when": "1/2/2025"}
    item = {"item_id": "a", "available": False, "group_id": "g", "attributes": attributes}
    catalogue.upsert_items(source, [item])
    users.merge_visitor(source, "z", "cookie")
    users.erase_user(source, "gone")
    users.erase_user(source, "back")
    catalogue.upsert_users(source, [{"user_id": "back", "attributes": attributes}])
    scenarios.save_scenario(source, "home", {"k": 3})
    first = tmp_path / "first"
    second = tmp_path / "second"

    assert write_export(source, first) == {"users": 4, "items": 1, "events": 7}
    for expected_counts in ([4, 1, 7], [0, 0, 0]):
        reports = restore_export(database, first, [first]).values()
        assert [report.stored_count for report in reports] == expected_counts
    write_export(database, second)
    for exported_file in first.iterdir():
        assert (second / exported_file.name).read_text() == exported_file.read_text()
    assert users.read_user_data(database, "z") == users.read_user_data(source, "z")
    assert import_events(database, [file], {}).stored_count == 0

    (first / "events.jsonl").write_text("")
    with pytest.raises(BadFileError, match="lost or gained rows"):
        restore_export(database, first, [first])
