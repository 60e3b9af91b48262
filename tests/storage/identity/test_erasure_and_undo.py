"""Erasure, merges, undo and restore neither lose nor bring back data when they are combined."""

import pytest

from domain.events import Event
from storage.database import open_database
from storage.identity import erasures
from storage.importing.attributes import import_attributes
from storage.importing.events import import_events
from storage.repositories import catalogue, events, users
from storage.transfer.export import write_export
from storage.transfer.restore import restore_export
from storage.transfer.undo import undo_import


@pytest.fixture
def import_text(database, tmp_path):
    def import_text(kind, text):
        path = tmp_path / f"{kind}.csv"
        path.write_text(text)
        if kind == "events":
            return import_events(database, [path], {}).import_id
        return import_attributes(database, kind, [path], {}).import_id

    return import_text


def set_attributes(database, user_id, **attributes):
    catalogue.upsert_users(database, [{"user_id": user_id, "attributes": attributes}])


def get_attributes(database, user_id):
    return users.read_user_data(database, user_id)["attributes"]


def get_item_ids(database, user_id):
    return [event["item_id"] for event in users.read_user_data(database, user_id)["events"]]


def test_undo_does_not_restore_attribute_of_erased_visitor(database, import_text):
    import_text("users", "id,town\ncookie,York")
    import_text("users", "id,town\ncookie,Leeds")
    set_attributes(database, "ann", size=8)
    users.merge_visitor(database, "ann", "cookie")
    import_id = import_text("users", "id,town\nann,Bath")
    users.erase_user(database, "cookie")
    assert get_attributes(database, "ann") == {"size": 8, "town": "Bath"}
    undo_import(database, import_id)
    assert get_attributes(database, "ann") == {"size": 8}


def test_earlier_export_does_not_restore_attribute_of_erased_visitor(database, tmp_path):
    set_attributes(database, "cookie", town="Leeds")
    set_attributes(database, "ann", size=8)
    users.merge_visitor(database, "ann", "cookie")
    directory = tmp_path / "export"
    write_export(database, directory)
    users.erase_user(database, "cookie")
    restore_export(database, directory, [directory])
    assert get_attributes(database, "ann") == {"size": 8}


def test_undoing_user_import_keeps_user_named_by_event_variant(database, import_text):
    row = "tea,e1,2025-03-01 10:00"
    users_import_id = import_text("users", "id,town\nbob,York")
    first_import_id = import_text("events", f"user,item,event_id,date\nguest,{row}")
    import_text("events", f"user,item,event_id,date\nbob,{row}")
    undo_import(database, users_import_id)
    undo_import(database, first_import_id)
    assert get_item_ids(database, "bob") == ["tea"]


def test_replayed_erasure_keeps_shared_cookie_events_of_other_account(database, tmp_path):
    events.append_events(database, [Event(user_id="cookie", item_id="tea")])
    for account_id in ("ann", "bob"):
        users.merge_visitor(database, account_id, "cookie")
    directory = tmp_path / "export"
    write_export(database, directory)
    users.erase_user(database, "bob")
    restored_database = open_database(f"sqlite:///{tmp_path}/restored.db")
    restore_export(restored_database, directory, [directory])
    with database.open_connection() as connection:
        users.replay_erasures(restored_database, erasures.read_all_erasures(connection))
    assert users.read_user_data(restored_database, "bob") is None
    assert get_item_ids(restored_database, "ann") == get_item_ids(database, "ann") == ["tea"]


def test_user_data_of_merged_visitor_has_earlier_and_later_attributes(database):
    set_attributes(database, "cookie", town="Leeds")
    users.merge_visitor(database, "ann", "cookie")
    set_attributes(database, "cookie", size=8)
    assert get_attributes(database, "cookie") == {"town": "Leeds", "size": 8}


@pytest.mark.parametrize("item_ids", ["aabca", "abaca", "cabaa"])
def test_reimported_untimed_rows_keep_their_count_in_any_order(database, import_text, item_ids):
    texts = [
        "user,item\n" + "".join(f"ann,{item_id}\n" for item_id in ordered_ids)
        for ordered_ids in ("aabca", item_ids)
    ]
    for import_id in [import_text("events", text) for text in texts]:
        assert get_item_ids(database, "ann") == list("aabca")
        undo_import(database, import_id)
    assert users.read_user_data(database, "ann") is None
