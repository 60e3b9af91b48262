"""Merges are refused or reversible, and erasure follows them."""

import pytest

from domain.events import Event
from storage.database import schema
from storage.repositories import catalogue, events, served_lists, users
from storage.repositories.merging import MergeConflictError


def send_events(database, user_id, item_ids, **fields):
    events.append_events(
        database, [Event(user_id=user_id, item_id=each, **fields) for each in item_ids]
    )


def get_item_ids(database, user_id):
    user_data = users.read_user_data(database, user_id)
    return user_data and "".join(event["item_id"] for event in user_data["events"])


def upsert_attributes(database, user_id, **attributes):
    catalogue.upsert_users(database, [{"user_id": user_id, "attributes": attributes}])


def get_attributes(database, user_id):
    return users.read_user_data(database, user_id)["attributes"]


@pytest.fixture
def merged_database(database):
    send_events(database, "ann", "abcdefghijklmn")
    send_events(database, "bob", "z")
    upsert_attributes(database, "ann", email="ann@example.com", town="Leeds", size=8)
    upsert_attributes(database, "bob", email="bob@example.com")
    assert users.merge_visitor(database, "bob", "ann") == 14
    upsert_attributes(database, "bob", size=11)
    return database


def test_erasing_merged_id_deletes_its_events_and_copied_attributes(merged_database):
    assert get_item_ids(merged_database, "ann") == "abcdefghijklmn"
    assert users.erase_user(merged_database, "ann") == 14
    assert get_item_ids(merged_database, "ann") is None
    assert get_item_ids(merged_database, "bob") == "z"
    assert get_attributes(merged_database, "bob") == {"email": "bob@example.com", "size": 11}


def test_unmerge_restores_both_users(merged_database):
    assert users.unmerge_visitor(merged_database, "bob", "ann") == 14
    assert get_attributes(merged_database, "bob") == {"email": "bob@example.com", "size": 11}
    assert users.erase_user(merged_database, "bob") == 1
    assert get_item_ids(merged_database, "ann") == "abcdefghijklmn"
    expected_attributes = {"email": "ann@example.com", "town": "Leeds", "size": 8}
    assert get_attributes(merged_database, "ann") == expected_attributes
    with pytest.raises(MergeConflictError, match="is not merged"):
        users.unmerge_visitor(merged_database, "bob", "ann")


def test_sign_in_to_merged_id_reverses_its_merge(merged_database):
    send_events(merged_database, "cookie", "o")
    assert users.merge_visitor(merged_database, "ann", "cookie") == 1
    assert get_item_ids(merged_database, "ann") == "abcdefghijklmno"
    assert get_item_ids(merged_database, "bob") == "z"


def test_account_with_visitors_is_not_merged(merged_database):
    for account_id in ("ann", "cat"):
        with pytest.raises(MergeConflictError, match="'bob' is an account"):
            users.merge_visitor(merged_database, account_id, "bob")
    assert users.read_user_data(merged_database, "cat") is None


def test_customer_with_several_orders_is_not_merged_into_another_customer(database):
    for user_id, order_ids in {"ann": "12", "bob": "3", "cookie": "4", "guest": "56"}.items():
        for order_id in order_ids:
            send_events(database, user_id, "ab", order_id=order_id)
    with pytest.raises(MergeConflictError, match="two people"):
        users.merge_visitor(database, "bob", "ann", ["purchase"])
    assert users.merge_visitor(database, "bob", "cookie", ["purchase"]) == 2
    assert users.merge_visitor(database, "new-account", "guest", ["purchase"]) == 4


def test_late_events_of_shared_cookie_stay_with_first_account(database):
    send_events(database, "cookie", "a")
    users.merge_visitor(database, "ann", "cookie")
    send_events(database, "cookie", "b", order_id="late")
    log_fields = ("cookie", "recommend", None, None, None)
    served_lists.insert_lists(
        database, [served_lists.encode_list(served_lists.generate_request_id(), log_fields, b"{}")]
    )
    assert users.merge_visitor(database, "bob", "cookie") == 0
    send_events(database, "cookie", "c")
    assert users.erase_user(database, "ann") == 2
    assert get_item_ids(database, "bob") == "c"
    assert users.read_user_data(database, "bob")["shown"] == []
    assert served_lists.get_usage(database, 1).used_bytes == 0


def test_erasing_shared_cookie_deletes_its_events_from_every_account(database):
    for account_id, item_id in (("ann", "a"), ("bob", "b")):
        send_events(database, account_id, item_id.upper())
        users.merge_visitor(database, account_id, "cookie")
        send_events(database, "cookie", item_id)
        users.merge_visitor(database, account_id, "cookie")
    assert users.erase_user(database, "cookie") == 2
    assert [get_item_ids(database, each) for each in ("ann", "bob")] == ["A", "B"]


def test_erasing_id_from_unrecorded_merge_is_refused(merged_database):
    with merged_database.begin_write() as connection:  # as release 0.1.0 stored a merge
        connection.execute(schema.users.update().values(merge_record=None))
        connection.execute(schema.events.update().values(visitor_id=None))
    users.merge_visitor(merged_database, "bob", "ann")
    with pytest.raises(MergeConflictError, match="erasing 'bob' erases both"):
        users.erase_user(merged_database, "ann")
    assert users.erase_user(merged_database, "bob") == 15


def test_shared_cookie_still_shows_events_of_account_that_was_not_erased(database):
    send_events(database, "cookie", "a")
    for account_id in ("ann", "bob"):
        users.merge_visitor(database, account_id, "cookie")
    assert users.erase_user(database, "bob") == 0
    assert get_item_ids(database, "cookie") == get_item_ids(database, "ann") == "a"
