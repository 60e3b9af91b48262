"""Erased data stays erased after a repeated import or a database failover."""

import time

from domain.events import Event
from storage.database import schema
from storage.importing.attributes import import_attributes
from storage.importing.events import import_events
from storage.privacy import erasure_journal
from storage.repositories import events, histories, users
from tests.storage.test_events import read_event_values


def test_repeated_import_does_not_restore_erased_data(database, tmp_path):
    local_timestamp = int(time.time()) + 8 * 3600  # a local time with no zone
    contents = {
        "orders": f"user,session,item,time\njo,s1,a,{local_timestamp}\ncookie,s2,b,1700000000",
        "clicks": "session,item,time\ns1,c,1700000000\ns9,d,1700000000",
        "users": "id,email\njo,jo@example.com",
    }
    for name, text in contents.items():
        (tmp_path / name).write_text(text)

    def import_all_files():
        import_attributes(database, "users", [tmp_path / "users"], {})
        for name in ("orders", "clicks"):
            import_events(database, [tmp_path / name], {})

    import_all_files()
    for account in ("jo", "sam"):  # they share a device
        users.merge_visitor(database, account, "cookie")
    assert len(users.read_user_data(database, "jo")["events"]) == 3
    assert users.erase_user(database, "jo") == 3
    events.append_events(database, [Event(user_id="jo", item_id="new")])
    import_all_files()
    assert read_event_values(database, "item_id") == ["d", "new"]
    assert users.read_user_data(database, "jo")["attributes"] == {}


def test_journal_repeats_erasures_that_database_has_lost(database, tmp_path):
    events.append_events(database, [Event(user_id=each, item_id="tea") for each in ("jo", "sam")])
    for user_id in ("jo", "never-stored"):
        users.erase_user(database, user_id)
    erasure_journal.update_journal(database, tmp_path)
    expected_marker = erasure_journal.get_erasure_marker(database)
    with database.begin_write() as connection:  # as after a failover to a replica that was behind
        connection.execute(schema.erasures.delete())
    events.append_events(database, [Event(user_id="jo", item_id="pan")])
    assert [erasure_journal.replay_journal(database, tmp_path) for _ in range(2)] == [2, 0]
    assert list(histories.read_user_keys(database)) == ["sam"]
    assert erasure_journal.get_erasure_marker(database) == expected_marker
