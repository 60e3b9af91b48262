"""Event identity and provenance, on SQLite and on PostgreSQL."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from time import time_ns

import pytest
from sqlalchemy import event as sqlalchemy_event
from sqlalchemy import func, select

from domain.events import Event
from domain.timestamps import parse_timestamp
from storage.database import open_database, schema
from storage.importing.events import import_events
from storage.repositories import event_deletion, events, users
from storage.transfer import bulk_load
from storage.transfer.export import write_export
from storage.transfer.restore import restore_export
from storage.transfer.undo import undo_import

ORDERS_HEADER = "user,item,order_id,date\n"
MARCH = "2024-03-01 10:00"
NEXT_AUGUST = "2025-08-01 10:00"


@pytest.fixture
def import_texts(database, tmp_path):
    def import_texts(*texts):
        paths = [tmp_path / f"{index}.csv" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return import_events(database, paths, {})

    return import_texts


def create_event(user_id="ann", item_id="tea", **fields):
    return Event(user_id=user_id, item_id=item_id, **fields)


def read_events(database, *names):
    """Return the user_id and the columns `names` of each event, in a fixed order."""
    statement = select(schema.users.c.user_id, *(schema.events.c[name] for name in names))
    statement = statement.outerjoin_from(
        schema.events, schema.users, schema.events.c.user_key == schema.users.c.key
    )
    with database.open_connection() as connection:
        return sorted(map(tuple, connection.execute(statement)), key=repr)


def count_rows(database, table):
    with database.open_connection() as connection:
        return connection.scalar(select(func.count()).select_from(table))


@pytest.mark.parametrize("names", [("ann", "bob"), ("", "")], ids=["customers", "guests"])
def test_reused_order_numbers_in_files_are_different_events(import_texts, names):
    for name, date in zip(names, (MARCH, NEXT_AUGUST), strict=True):
        rows = "".join(f"{name and name + str(n)},tea,{n},{date}\n" for n in range(1, 101))
        assert import_texts(ORDERS_HEADER + rows).stored_count == 100


@pytest.mark.parametrize("timestamps", [(MARCH, NEXT_AUGUST), (MARCH, MARCH), (None, None)])
def test_reused_order_numbers_over_http_are_different_events(database, timestamps):
    batches = [
        [create_event(name, order_id="7", timestamp=timestamp)]
        for name, timestamp in zip(("ann", "bob"), timestamps, strict=True)
    ]
    assert [events.append_events(database, batch) for batch in batches * 2] == [1, 1, 0, 0]


def test_same_order_id_of_two_users_is_stored_twice_and_reported_as_ambiguous(import_texts):
    report = import_texts(f"{ORDERS_HEADER}ann,tea,7,{MARCH}", f"{ORDERS_HEADER}bob,tea,7,{MARCH}")
    (note,) = report.notes
    assert report.stored_count == 2
    assert "1 rows (first: order_id '7', user_id 'bob', item_id 'tea') were stored as new" in note


def test_products_that_share_an_event_id_are_different_events(database, import_texts):
    text = "event_id,user_id,timestamp,event_name,product_id,transaction_id\n" + "".join(
        f"e1,u1,2025-03-14 09:00:00,purchase,{item},t1\n" for item in ("p1", "p2", "p3")
    )
    assert [import_texts(text).stored_count for _ in range(2)] == [3, 0]
    batch = [create_event("u1", item, event_id="e1", type="purchase") for item in ("p3", "p4")]
    assert events.append_events(database, batch) == 1


def test_redelivered_rows_are_stored_once_and_other_lines_of_the_event_are_kept(
    database, import_texts
):
    rows = [f"e1,ann,tea,{MARCH},1", f"e1,ann,tea,{MARCH}:05,1", f"e1,ann,tea,{MARCH},2"]
    assert import_texts("event_id,user,item,date,quantity\n" + "\n".join(rows)).stored_count == 2
    batch = [create_event(event_id="e2", quantity=quantity) for quantity in (1, 1, 2)]
    assert [events.append_events(database, batch) for _ in range(2)] == [2, 0]


def test_two_lines_of_one_item_in_an_order_both_count(database, import_texts):
    batch = [create_event(order_id="7", timestamp=MARCH)] * 2
    assert [events.append_events(database, each) for each in (batch, batch, batch[:1])] == [2, 0, 0]
    assert import_texts(ORDERS_HEADER + f"ann,tea,7,{MARCH}:30\n" * 3).stored_count == 1
    lines = [[create_event(order_id="8", price=price)] for price in (5, 0)]
    assert [events.append_events(database, line) for line in lines * 2] == [1, 1, 0, 0]


@pytest.mark.parametrize("owner", [{"user_id": "guest-1"}, {"user_id": None, "session_id": "s"}])
def test_live_order_is_stored_once_when_an_export_repeats_it(database, import_texts, owner):
    batch = [create_event(order_id="7", event_id="e", timestamp=MARCH, **owner)]
    events.append_events(database, batch)
    reports = [import_texts(f"{ORDERS_HEADER}ann,tea,7,2024-03-01 09:58") for _ in range(2)]
    assert [report.stored_count for report in reports] == [0, 0]
    assert events.append_events(database, batch) == 0
    is_ambiguous = owner["user_id"] is not None
    assert any("counted as duplicates" in note for note in reports[0].notes) == is_ambiguous
    assert read_events(database, "timestamp") == [
        (owner["user_id"] or "ann", parse_timestamp(MARCH))
    ]
    assert count_rows(database, schema.event_variants) == 2  # repeating the export adds none
    for report in reports:
        undo_import(database, report.import_id)
    assert read_events(database, "timestamp") == [(owner["user_id"], parse_timestamp(MARCH))]


def test_live_values_take_precedence_and_survive_undo(database, import_texts):
    report = import_texts(f"user,item,order_id,date,price\nann,tea,7,{MARCH},3")
    assert (
        events.append_events(database, [create_event(order_id="7", timestamp=f"{MARCH}:09")]) == 0
    )
    timestamp = parse_timestamp(f"{MARCH}:09")
    assert read_events(database, "timestamp", "price") == [("ann", timestamp, 3)]
    undo_import(database, report.import_id)
    assert read_events(database, "timestamp", "price") == [("ann", timestamp, None)]


def test_live_duplicate_with_no_timestamp_keeps_the_imported_one(database, import_texts):
    report = import_texts(f"{ORDERS_HEADER}ann,tea,7,{MARCH}")
    start = time_ns() // 1000
    assert events.append_events(database, [create_event(order_id="7")]) == 0
    assert read_events(database, "timestamp") == [("ann", parse_timestamp(MARCH))]
    undo_import(database, report.import_id)
    assert read_events(database, "timestamp")[0][1] >= start


@pytest.mark.parametrize(
    "wrong_row", ["bob,tea,7,2024-01-03", "ann,tea,7,2024-03-02", ",tea,7,2024-03-01"]
)
def test_undoing_a_wrong_file_leaves_the_corrected_rows(database, import_texts, wrong_row):
    wrong = import_texts(ORDERS_HEADER + wrong_row)
    import_texts(f"{ORDERS_HEADER}ann,tea,7,{MARCH}")
    assert undo_import(database, wrong.import_id) == 1
    assert read_events(database, "timestamp", "session_id") == [
        ("ann", parse_timestamp(MARCH), None)
    ]
    assert count_rows(database, schema.users) == 1


@pytest.mark.parametrize("undo_order", list(permutations(range(3))))
def test_undoing_in_any_order_leaves_what_the_remaining_imports_assert(
    database, import_texts, undo_order
):
    prices = [10, 0.1, 10]  # the first file is loaded twice
    texts = [f"user,item,order_id,price\nann,tea,7,{price}\nbob,mug,8,2" for price in prices]
    import_ids = [import_texts(text).import_id for text in texts]
    remaining = dict(enumerate(prices))
    for index in undo_order:
        assert read_events(database, "price") == [("ann", remaining[min(remaining)]), ("bob", 2)]
        undo_import(database, import_ids[index])
        del remaining[index]
    assert [
        count_rows(database, table)
        for table in (schema.events, schema.event_variants, schema.users)
    ] == [0, 0, 0]


@pytest.mark.parametrize(
    ("column", "date"),
    [("price", MARCH), ("price", ""), ("session_id", MARCH), ("event_id", MARCH), ("order_id", "")],
)
def test_log_with_one_more_column_is_a_duplicate(database, import_texts, column, date):
    rows = [f"{user},tea,purchase,{date}" for user in ("ann", "ann", "bob")]
    narrow = "user,item,type,date\n" + "\n".join(rows)
    wide = f"user,item,type,date,{column}\n"
    wide += "\n".join(f"{row},{number}" for number, row in enumerate(reversed(rows), 1))
    reports = [import_texts(text) for text in (narrow, wide, narrow, wide)]
    assert [report.stored_count for report in reports] == [3, 0, 0, 0]
    assert not any("Doubtful" in note for report in reports for note in report.notes)
    assert [int(value) for _, value in read_events(database, column)] == [2, 3, 1]
    for report in reports[1::2]:
        undo_import(database, report.import_id)
    assert read_events(database, column) == [("ann", None), ("ann", None), ("bob", None)]


def test_session_log_that_gains_or_loses_its_user_column_is_a_duplicate(database, import_texts):
    narrow = "session,item,date\n{0},tea,2024-03-01"
    wide = "user,session,item,date\nann,{0},tea,2024-03-01"
    texts = [narrow.format("s"), wide.format("s"), wide.format("t"), narrow.format("t")]
    assert [import_texts(text).stored_count for text in texts] == [1, 0, 1, 0]
    assert read_events(database, "session_id") == [("ann", "s"), ("ann", "t")]


def test_rows_that_conflict_in_any_field_are_different_events(import_texts):
    header = "user,item,type,date,order_id\n"
    rows = [f"ann,tea,purchase,{MARCH},{order_id}" for order_id in ("", "7", "8")]
    assert [import_texts(header + row).stored_count for row in rows] == [1, 0, 1]


def test_large_groups_of_similar_rows_are_paired_completely(import_texts):
    rows = [f"guest,tea,2024-03-01,{price}" for price in range(1, 301)]
    assert import_texts("user,item,date,price\n" + "\n".join(rows[:200])).stored_count == 200
    wide = "user,item,date,price,session\n" + "\n".join(f"{row},s" for row in reversed(rows))
    assert import_texts(wide).stored_count == 100


def test_merged_visitors_events_are_still_recognised(database, import_texts):
    text = f"{ORDERS_HEADER}cookie,tea,7,{MARCH}\ncookie,mug,,{MARCH}\ncookie,pot,,"
    first = import_texts(text)
    users.merge_visitor(database, "ann", "cookie")
    assert import_texts(text).stored_count == 0
    assert events.append_events(database, [create_event("cookie", order_id="7")]) == 0
    undo_import(database, first.import_id)
    assert read_events(database) == [("ann",)] * 3


def test_live_order_that_arrives_during_its_import_is_stored_once(
    database, import_texts, monkeypatch
):
    import_texts(f"{ORDERS_HEADER}bob,mug,1,{MARCH}")
    begin_transaction = database.begin_transaction
    batch = [create_event(order_id="7", timestamp=MARCH)]

    def send_before_merge(connection, *, exclusive=False):
        if exclusive and batch:
            assert events.append_events(database, [batch.pop()]) == 1
        return begin_transaction(connection, exclusive=exclusive)

    monkeypatch.setattr(database, "begin_transaction", send_before_merge)
    report = import_texts(f"{ORDERS_HEADER}ann,tea,7,{MARCH}")
    assert (report.stored_count, read_events(database)) == (0, [("ann",), ("bob",)])
    undo_import(database, report.import_id)
    assert read_events(database) == [("ann",), ("bob",)]


def test_concurrent_senders_of_one_order_store_it_once(database):
    owners = [{"user_id": "ann"}, *({"user_id": None, "session_id": f"s{n}"} for n in range(3))]
    batches = [[create_event(order_id=n, **owner)] for n in range(10) for owner in owners]
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda batch: events.append_events(database, batch), batches)) == 10
    assert read_events(database) == [("ann",)] * 10


@pytest.mark.parametrize("id_field", ["event_id", "order_id"])
def test_retrying_erased_event_does_not_restore_its_user(database, id_field):
    anonymous = create_event(None, "mug", session_id="s", **{id_field: "2"})
    batch = [create_event(session_id="s", **{id_field: "1"}), anonymous]
    events.append_events(database, batch)
    users.erase_user(database, "ann")
    assert events.append_events(database, [*batch, create_event("bob")]) == 1
    assert (read_events(database), users.read_user_data(database, "ann")) == ([("bob",)], None)


def test_erased_order_does_not_block_another_customers_line(database, import_texts):
    import_texts(f"{ORDERS_HEADER}ann,tea,7,{MARCH}")
    events.append_events(database, [create_event(order_id="8")])
    users.erase_user(database, "ann")
    assert (
        events.append_events(database, [create_event("bob", order_id=n) for n in ("7", "8")]) == 2
    )
    rows = f",tea,7,{NEXT_AUGUST}\nann,tea,7,{MARCH}\ncy,tea,7,{MARCH}"
    assert import_texts(ORDERS_HEADER + rows).stored_count == 2
    assert read_events(database) == [("bob",), ("bob",), ("cy",), (None,)]


def test_erased_order_stays_erased_under_the_exports_id(database, import_texts):
    events.append_events(database, [create_event("guest-1", order_id="7", timestamp=MARCH)])
    users.erase_user(database, "guest-1")
    report = import_texts(f"{ORDERS_HEADER}ann,tea,7,{MARCH}:30\nann,mug,8,{MARCH}")
    assert "1 rows were skipped because they match erased events" in report.notes[-1]
    assert read_events(database, "item_id") == [("ann", "mug")]


def test_erasure_and_deletion_remove_every_sources_values(database, import_texts):
    events.append_events(
        database, [create_event(f"guest-{n}", order_id=n, timestamp=MARCH) for n in (7, 8)]
    )
    text = f"{ORDERS_HEADER}ann,tea,7,{MARCH}\nbob,tea,8,{MARCH}"
    import_texts(text)
    users.erase_user(database, "ann")
    assert (import_texts(text).stored_count, read_events(database)) == (0, [("guest-8",)])
    selection = event_deletion.EventSelection(types=["purchase"])
    assert event_deletion.delete_events(database, selection) == 1
    assert count_rows(database, schema.event_variants) == 0


def test_restored_store_recognises_live_and_erased_events(database, import_texts, tmp_path):
    source = open_database(f"sqlite:///{tmp_path}/source.db")
    batch = [create_event("guest-1", order_id="7", timestamp=MARCH), create_event(event_id="e")]
    events.append_events(source, batch)
    users.erase_user(source, "ann")
    write_export(source, backup := tmp_path / "backup")
    restore_export(database, backup, [backup])
    assert events.append_events(database, batch) == 0
    assert import_texts(f"{ORDERS_HEADER}bob,tea,7,{MARCH}").stored_count == 0


def test_restoring_an_old_export_forms_no_chain_of_merges(database, tmp_path):
    source = open_database(f"sqlite:///{tmp_path}/source.db")
    for visitor_id, account_id in (("cookie", "tablet"), ("phone", "ann")):
        users.merge_visitor(source, account_id, visitor_id)
    users.merge_visitor(database, "bob", "tablet")
    write_export(source, backup := tmp_path / "backup")
    restore_export(database, backup, [backup])
    visitor_ids = [users.read_user_data(database, each)["merged_from"] for each in ("ann", "bob")]
    assert visitor_ids == [["phone"], ["tablet"]]
    with database.open_connection() as connection:
        assert connection.scalar(select(func.count(schema.users.c.merged_into))) == 2


def test_backup_loads_under_sqlites_stock_variable_limit(tmp_path):
    source, target = (open_database(f"sqlite:///{tmp_path}/{name}.db") for name in "ab")
    events.append_events(source, [create_event(f"u{n}", event_id=n) for n in range(2500)])
    write_export(source, backup := tmp_path / "backup")

    @sqlalchemy_event.listens_for(target.engine, "checkout")
    def set_limit(connection, *_):
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 32_766)

    assert restore_export(target, backup, [backup])["events"].stored_count == 2500


def test_files_of_one_import_are_compared_after_reindexing(import_texts, monkeypatch):
    monkeypatch.setattr(bulk_load, "_MIN_REINDEX_ROW_COUNT", 1)
    files = ["".join(f"ann,{item},7,{MARCH}\n" for item in items) for items in ("ab", "bcde", "ef")]
    assert import_texts(*(ORDERS_HEADER + rows for rows in files)).stored_count == 6


@pytest.mark.parametrize("owner", ["user", "session"])
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_matching_untimed_rows_takes_a_linear_number_of_steps(database, import_texts, owner):
    step_counts = []

    @sqlalchemy_event.listens_for(database.engine, "checkout")
    def count_steps(connection, *_):
        connection.set_progress_handler(lambda: step_counts.append(step_counts.pop() + 1), 1000)

    for row_count in (200, 800):
        step_counts.append(0)
        rows = [f"{owner},item", *(f"{row_count},item-{n}" for n in range(row_count))]
        for stop in (row_count + 1, row_count):  # every row of the second file has a candidate
            assert import_texts("\n".join(rows[:stop])).stored_count == stop - 1
    assert step_counts[1] < 6 * step_counts[0]
