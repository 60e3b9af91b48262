"""Imports, live events, undo, merges, erasures, exports and restores, in any order.

A state machine applies each write to a real store and to the reference model, and compares them.
"""

import csv
from collections import Counter
from copy import deepcopy
from itertools import count
from secrets import token_hex
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from sqlalchemy import select

from domain.events import Event
from domain.timestamps import SECONDS_PER_DAY
from storage.database import schema
from storage.importing.attributes import import_attributes
from storage.importing.events import import_events
from storage.repositories import catalogue, users
from storage.repositories.events import append_events
from storage.repositories.merging import MergeConflictError
from storage.transfer import restore, undo
from storage.transfer.export_directory import export_store
from tests.support.database import count_stored_events
from tests.support.reference_store import LIVE_SOURCE, Delivery, ReferenceStore

EXAMPLE_COUNT = 12
STEP_COUNT = 25
USER_IDS = ("ann", "bob", "cookie")
ITEM_IDS = ("tea", "pan")
EVENT_COLUMNS = ("user_id", "item_id", "type", "timestamp", "value", "order_id", "event_id")
FIRST_TIMESTAMP = 1_600_000_000


class RealEvent(NamedTuple):
    """Users have the same order number, ten days apart. A user's items share one event id."""

    id_field: str | None
    user_id: str
    item_id: str

    def create_fields(self, delay_seconds=0):
        day = 10 * USER_IDS.index(self.user_id)
        timestamp = FIRST_TIMESTAMP + day * SECONDS_PER_DAY + delay_seconds
        type_ = {"order_id": "purchase", "event_id": "cart", None: "view"}[self.id_field]
        id_value = "order-1001" if self.id_field == "order_id" else f"event-{self.user_id}"
        fields = {"user_id": self.user_id, "item_id": self.item_id, "timestamp": timestamp}
        return fields | {"type": type_} | ({self.id_field: id_value} if self.id_field else {})


user_ids = st.sampled_from(USER_IDS)
item_ids = st.sampled_from(ITEM_IDS)
identified_events = st.builds(
    RealEvent, st.sampled_from(["order_id", "event_id"]), user_ids, item_ids
)
anonymous_events = st.builds(RealEvent, st.none(), user_ids, item_ids)
attribute_changes = st.dictionaries(
    st.sampled_from(["brand", "colour"]), st.sampled_from(["x", "y", None]), min_size=1
)


@st.composite
def draw_file_rows(draw):
    """Rows may lack a column, disagree on a value, name no customer, or repeat."""
    deliveries = []
    has_guest_orders = draw(st.booleans())
    for event in draw(
        st.lists(identified_events | anonymous_events, min_size=1, max_size=5, unique=True)
    ):
        fields = event.create_fields()
        if event.id_field and (value := draw(st.sampled_from([None, 1.0, 2.0]))):
            fields["value"] = value
        if event.id_field == "order_id" and has_guest_orders:
            del fields["user_id"]
        copy_count = 1 if event.id_field else draw(st.integers(1, 2))
        deliveries += [Delivery(event, copy, fields) for copy in range(copy_count)]
    return deliveries


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, database, directory):
        super().__init__()
        self.database = database
        self.directory = directory
        self.model = ReferenceStore()
        self.import_ids = []
        self.exported_model = None
        self.click_numbers = count()
        clear_store(database)

    @rule(deliveries=draw_file_rows(), brand=st.sampled_from([None, "x", "z"]))
    def import_events_file(self, deliveries, brand):
        rows = [each.fields | {"brand": brand} for each in deliveries]
        report = import_events(
            self.database, [self._write_csv(rows, [*EVENT_COLUMNS, "brand"])], {}
        )
        self.import_ids.append(report.import_id)
        assert report.stored_count == self.model.deliver_events(report.import_id, deliveries)
        for row in rows if brand else ():
            self.model.write_item(report.import_id, row["item_id"], {"brand": brand}, is_fill=True)

    @rule(events=st.lists(identified_events, min_size=1, max_size=3, unique=True))
    def send_live_events(self, events):
        deliveries = [Delivery(each, 0, each.create_fields(delay_seconds=60)) for each in events]
        stored_count = append_events(self.database, [Event(**each.fields) for each in deliveries])
        assert stored_count == self.model.deliver_events(LIVE_SOURCE, deliveries)

    @rule(user_id=user_ids)
    def send_live_click(self, user_id):
        """It has no id and no timestamp, so it is new even for an erased user."""
        number = next(self.click_numbers)
        fields = {"user_id": user_id, "item_id": f"item-{number}", "type": "click"}
        assert append_events(self.database, [Event(**fields)]) == 1
        self.model.deliver_events(LIVE_SOURCE, [Delivery(number, 0, fields)])

    @rule(item_id=item_ids, attributes=attribute_changes, is_live=st.booleans())
    def write_item(self, item_id, attributes, is_live):
        source = self._write_attributes("items", {"item_id": item_id}, attributes, is_live)
        self.model.write_item(source, item_id, attributes)

    @rule(user_id=user_ids, attributes=attribute_changes, is_live=st.booleans())
    def write_user(self, user_id, attributes, is_live):
        source = self._write_attributes("users", {"user_id": user_id}, attributes, is_live)
        self.model.write_user(source, user_id, attributes)

    @precondition(lambda self: self.import_ids)
    @rule(index=st.integers(0, 9))
    def undo_import(self, index):
        import_id = self.import_ids.pop(index % len(self.import_ids))
        assert undo.undo_import(self.database, import_id) is not None
        self.model.undo_import(import_id)

    @rule(pair=st.permutations(USER_IDS))
    def merge_visitor(self, pair):
        account_id, visitor_id, _ = pair
        if self.model.is_account(visitor_id):
            with pytest.raises(MergeConflictError):
                users.merge_visitor(self.database, account_id, visitor_id)
            return
        users.merge_visitor(self.database, account_id, visitor_id)
        self.model.merge_visitor(account_id, visitor_id)
        self.exported_model = None

    @precondition(lambda self: self.model.accounts or self.model.owners)
    @rule(pair=st.permutations(USER_IDS))
    def unmerge_visitor(self, pair):
        account_id, visitor_id, _ = pair
        if not self.model.is_merged(account_id, visitor_id):
            with pytest.raises(MergeConflictError):
                users.unmerge_visitor(self.database, account_id, visitor_id)
            return
        users.unmerge_visitor(self.database, account_id, visitor_id)
        self.model.unmerge_visitor(account_id, visitor_id)
        self.exported_model = None

    @rule(user_id=user_ids)
    def erase_user(self, user_id):
        assert users.erase_user(self.database, user_id) == self.model.erase_user(user_id)

    @rule(is_restored=st.booleans())
    def export_and_restore(self, is_restored):
        export_store(self.database, self.directory / "backup", force=True)
        self.exported_model = deepcopy(self.model)
        if is_restored:
            clear_store(self.database)
            self.import_ids = []
            self.model = self.model.create_restored_copy(self._restore_export())

    @precondition(lambda self: self.exported_model)
    @rule()
    def import_earlier_export(self):
        self.model.import_export(self.exported_model, self._restore_export())

    @invariant()
    def compare_with_model(self):
        model = self.model
        assert count_stored_events(self.database) == len(model.events)
        for user_id in USER_IDS:
            user_data = users.read_user_data(self.database, user_id) or {}
            expected_events = map(model.get_event_fields, model.list_event_keys(user_id))
            assert count_events(user_data.get("events", ()), 10**6) == count_events(
                expected_events, 1
            )
            assert sorted(user_data.get("merged_from", ())) == sorted(
                model.list_visitor_ids(user_id)
            )
            own_attributes = model.merge_records.get(user_id, [{}])[0]
            expected_attributes = model.get_user_attributes(user_id) or own_attributes
            assert user_data.get("attributes", {}) == expected_attributes
        items = select(*schema.items.c["item_id", "attributes"]).where(~schema.items.c.withdrawn)
        with self.database.open_connection() as connection:
            assert dict(connection.execute(items).all()) == model.get_items()

    def _write_attributes(self, kind, id_field, attributes, is_live):
        """Return the write's source."""
        if is_live:
            put_changes = catalogue.upsert_items if kind == "items" else catalogue.upsert_users
            put_changes(self.database, [id_field | {"attributes": attributes}])
            return LIVE_SOURCE
        path = self._write_csv([id_field | attributes], [*id_field, *attributes])
        self.import_ids.append(import_attributes(self.database, kind, [path], {}).import_id)
        return self.import_ids[-1]

    def _write_csv(self, rows, column_names):
        with (path := self.directory / "rows.csv").open("w", newline="") as file:
            (writer := csv.DictWriter(file, column_names)).writeheader()
            writer.writerows(rows)
        return path

    def _restore_export(self):
        directory = self.directory / "backup"
        reports = restore.restore_export(self.database, directory, [directory])
        import_ids = {kind: report.import_id for kind, report in reports.items()}
        self.import_ids += import_ids.values()
        return import_ids


def count_events(events, ticks_per_second):
    """The server sets the timestamp of a click, so it is not compared."""
    return Counter(
        (
            *(event.get(name) for name in ("item_id", "type", "value", "order_id", "event_id")),
            None if event["type"] == "click" else event["timestamp"] / ticks_per_second,
        )
        for event in events
    )


def clear_store(database):
    """Make the database a new store, which is much faster than creating one."""
    with database.begin_write() as connection:
        for table in schema.metadata.sorted_tables:
            if table not in (schema.state, schema.identity_locks):
                connection.execute(table.delete())
        connection.execute(schema.state.update().values(secret=token_hex(), erased_event_count=0))


def test_store_matches_reference_model(database, tmp_path):
    options = settings(
        max_examples=EXAMPLE_COUNT,
        stateful_step_count=STEP_COUNT,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking takes minutes
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: StoreMachine(database, tmp_path), settings=options)
