"""Undoing item and user imports in any order."""

import itertools
import random
from typing import NamedTuple

import orjson
import pytest
from sqlalchemy import select

from domain.attributes import AttributeLimitError
from domain.events import Event
from migrations.attribute_histories import convert_undo_values
from storage.database import schema
from storage.errors import BadFileError
from storage.identity import attribute_provenance
from storage.identity.attribute_provenance import MAX_HISTORY_LENGTH, Record, UndoDepthError
from storage.importing.attributes import import_attributes
from storage.importing.events import import_events
from storage.importing.options import ImportOptions
from storage.repositories import catalogue, events
from storage.transfer.undo import undo_import
from tests.storage.test_catalogue import read_items, read_revisions, read_users


@pytest.fixture
def import_text(database, tmp_path):
    def import_text(text, kind="items", **options):
        (path := tmp_path / "file.csv").write_text(text)
        if kind == "events":
            return import_events(database, [path], {}).import_id
        return import_attributes(
            database, kind, [path], {}, None, ImportOptions(**options)
        ).import_id

    return import_text


class Write(NamedTuple):
    import_id: int | None
    kind: str
    attributes: dict


def round_trip_record(record):
    return Record(record.values, orjson.loads(orjson.dumps(record.histories)))


def test_undo_equals_replay_of_the_remaining_writes():
    for seed in range(200):
        rng = random.Random(seed)
        record = Record({})
        writes = []
        for write_id in range(1, 25):
            if (imported := [write for write in writes if write.import_id]) and rng.random() < 0.4:
                writes.remove(undone := rng.choice(imported))
                record = attribute_provenance.revert_import(record, undone.import_id)
            else:
                kind = rng.choice(["live", "import", "import", "fill"])
                choices = [0, 1] if kind == "fill" else [0, 1, None]
                attributes = {name: rng.choice(choices) for name in rng.sample("abc", 2)}
                import_id = None if kind == "live" else write_id
                writes.append(Write(import_id, kind, attributes))
                asserted = attribute_provenance.encode_values({"attributes": attributes})
                record = attribute_provenance.apply_write(
                    record, asserted, import_id, is_fill=kind == "fill"
                )
            record = round_trip_record(record)
            expected = {}
            for _, kind, attributes in writes:
                merged = attributes | expected if kind == "fill" else expected | attributes
                expected = {name: value for name, value in merged.items() if value is not None}
            assert attribute_provenance.decode_attributes(record.values) == expected
            assert bool(record.values.get(attribute_provenance.EXISTS)) == bool(writes)


@pytest.mark.parametrize("order", list(itertools.permutations(range(2))))
def test_undoing_two_bad_imports_restores_the_first_value(database, import_text, order):
    for kind in ("items", "users"):
        _, *bad_ids = (import_text(f"id,price\na,{price}", kind) for price in (10, 0.1, 0.2))
        for index in order:
            undo_import(database, bad_ids[index])
    assert read_items(database) == [("a", True, {"price": 10})]
    assert read_users(database) == {"a": {"price": 10}}


def test_file_imported_twice_is_undone_by_undoing_both(database, import_text):
    import_text("id,price\na,10")
    first_id = import_text("id,price,available\na,1,no\nb,2,yes")
    revision = read_revisions(database).store_revision
    second_id = import_text("id,price,available\na,1,no\nb,2,yes")
    assert read_revisions(database).store_revision == revision
    undo_import(database, first_id)
    assert read_items(database) == [("a", False, {"price": 1}), ("b", True, {"price": 2})]
    undo_import(database, second_id)
    assert read_items(database) == [("a", True, {"price": 10}), ("b", False, {})]


def test_live_write_overrides_only_its_own_attributes(database, import_text):
    import_id = import_text("id,price,stock\na,1,5")
    catalogue.upsert_items(database, [{"item_id": "a", "attributes": {"Stock": 4}}])
    undo_import(database, import_id)
    assert read_items(database) == [("a", True, {"Stock": 4})]


def test_undo_exposes_the_value_of_a_later_events_file(database, import_text):
    items_id = import_text("id,name\na,Wrong")
    first_id = import_text("user,item,product_name\nu,a,Mug", "events")
    second_id = import_text("user,item,product_name\nv,a,Cup", "events")
    last_id = import_text("user,item\nw,a", "events")
    for import_id, expected in [
        (items_id, ("a", True, {"name": "Mug"})),
        (first_id, ("a", True, {"name": "Cup"})),
        (second_id, ("a", True, {})),
        (last_id, ("a", False, {})),
    ]:
        undo_import(database, import_id)
        assert read_items(database) == [expected]


def test_value_stays_while_another_events_file_offers_it(database, import_text):
    first_id, second_id = (import_text(f"user,item,price\n{u},a,3", "events") for u in "uv")
    undo_import(database, first_id)
    assert read_items(database) == [("a", True, {"price": 3})]
    undo_import(database, second_id)
    assert read_items(database) == [("a", False, {})]


def test_live_event_reinstates_a_withdrawn_item(database, import_text):
    undo_import(database, import_text("id\na\nb"))
    events.append_events(database, [Event(user_id="u", item_id="a")])
    catalogue.reinstate_withdrawn_items(database)
    assert read_items(database) == [("a", True, {}), ("b", False, {})]


def test_removed_attribute_names_are_stored_up_to_a_limit(database, import_text, monkeypatch):
    monkeypatch.setattr(catalogue, "_MAX_REMOVED_NAMES", 2)
    import_text("id,x,y\na,1,1")
    for name in "xy":
        catalogue.upsert_items(database, [{"item_id": "a", "attributes": {name: None}}])
    undo_import(database, import_text("id,z\na,1"))
    with database.open_connection() as connection:
        assert catalogue.read_removed_attributes(connection) == ["y", "z"]


def test_item_stays_unavailable_while_a_later_replace_omits_it(database, import_text):
    import_text("id\na\nb")
    first_id, second_id = (import_text("id\na", replace=True, force=True) for _ in range(2))
    undo_import(database, first_id)
    assert read_items(database)[1] == ("b", False, {})
    undo_import(database, second_id)
    assert read_items(database)[1] == ("b", True, {})


def test_undo_deletes_a_user_that_only_the_import_mentions(database, import_text):
    import_text("user,item\nbuyer,a", "events")
    undo_import(database, import_text("id,age\nbuyer,30\nother,40", "users"))
    assert read_users(database) == {"buyer": None}


def test_undo_values_of_schema_v1_are_converted(database, import_text):
    import_text("id,price,sale\na,10,1")
    items_id = import_text("id,price,sale,available\na,1,,no\nb,2,,")
    events_id = import_text("user,item,product_name\nu,c,Mug", "events")
    users_id = import_text("id,age\nu,99", "users")
    old_item = {"available": True, "group_id": None, "attributes": {"price": 10, "sale": 1}}
    v1_values = {
        "a": {"import": items_id, "was": old_item},
        "b": {"import": items_id, "was": None},
        "c": {"import": events_id, "was": None, "filled": True},
    }
    with database.begin_write() as connection:
        for item_id, value in v1_values.items():
            update = schema.items.update().where(schema.items.c.item_id == item_id)
            connection.execute(update.values(undo=value))
        user_value = {"import": users_id, "was": {"age": 30}}
        connection.execute(schema.users.update().values(undo=user_value))
        convert_undo_values(connection)
    for import_id in (items_id, events_id, users_id):
        undo_import(database, import_id)
    assert read_items(database) == [
        ("a", True, old_item["attributes"]),
        ("b", False, {}),
        ("c", False, {}),
    ]
    assert read_users(database) == {"u": {"age": 30}}


def test_merged_attribute_is_undone_with_its_import():
    def build_record(attributes, import_id):
        asserted = attribute_provenance.encode_values({"attributes": attributes})
        return attribute_provenance.apply_write(Record({}), asserted, import_id)

    merged = attribute_provenance.merge_records(
        build_record({"a": 1}, 1), build_record({"A": 2, "b": 2}, 2)
    )
    assert attribute_provenance.decode_attributes(merged.values) == {"a": 1, "b": 2}
    assert attribute_provenance.decode_attributes(
        attribute_provenance.revert_import(merged, 2).values
    ) == {"a": 1}


def test_history_is_bounded_under_nightly_imports(database, import_text, monkeypatch):
    def get_history_size():
        with database.open_connection() as connection:
            return len(str(connection.scalar(select(schema.items.c.undo))))

    monkeypatch.setattr(attribute_provenance, "MAX_HISTORY_LENGTH", 3)
    sale_id = import_text("id,on_sale\na,true")
    nightly_ids = []
    sizes = []
    for stock in range(8):
        nightly_ids.append(import_text(f"id,name,stock\na,Mug,{stock}"))
        sizes.append(get_history_size())
    assert sizes[-1] == sizes[3]
    for import_id in (sale_id, nightly_ids[0], nightly_ids[7], nightly_ids[6]):
        undo_import(database, import_id)
    with pytest.raises(UndoDepthError, match="history of only 3 imports"):
        undo_import(database, nightly_ids[5])
    assert read_items(database) == [("a", True, {"name": "Mug", "stock": 5})]


def test_fills_do_not_evict_the_write_that_a_value_comes_from():
    record = Record({})
    for import_id in range(1, 3 * MAX_HISTORY_LENGTH):
        asserted = attribute_provenance.encode_values({"attributes": {"price": import_id}})
        record = attribute_provenance.apply_write(
            record, asserted, import_id, is_fill=import_id > 1
        )
    assert [len(writes) for _, writes, _ in record.histories] == [MAX_HISTORY_LENGTH]
    assert attribute_provenance.decode_attributes(
        attribute_provenance.revert_import(record, 1).values
    ) == {"price": 2}


@pytest.mark.parametrize("kind", ["item", "user"])
@pytest.mark.parametrize(
    ("count", "value", "message"),
    [(15, "x" * 50_000, "limit is 1,048,576"), (300, 1, "600 attributes")],
    ids=["bytes", "count"],
)
def test_accumulated_attributes_are_limited(database, import_text, kind, count, value, message):
    upsert = getattr(catalogue, f"upsert_{kind}s")
    first, second = ({f"{prefix}{n}": value for n in range(count)} for prefix in "ab")
    upsert(database, [{f"{kind}_id": "x", "attributes": first}])
    with pytest.raises(AttributeLimitError, match=message):
        upsert(database, [{f"{kind}_id": "x", "attributes": second}])
    with pytest.raises(BadFileError, match=message):
        import_text(f"id,{','.join(second)}\nx{f',{value}' * count}", f"{kind}s")
    assert upsert(database, [{f"{kind}_id": "x", "attributes": dict.fromkeys(first) | second}]) == 1
