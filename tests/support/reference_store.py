"""A reference model of the store, written from docs/data.md, docs/files.md and docs/privacy.md.

It never compares rows to find duplicates: each delivery names the real event that it reports.
Every current value is recomputed from the assertions that have not been undone.
"""

from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

LIVE_SOURCE = 0  # the source of a live call; it sorts before every import's id


class Delivery(NamedTuple):
    """One report of a real event. `copy` numbers the equal rows of one file."""

    event: object
    copy: int
    fields: dict


@dataclass
class ReferenceStore:
    events: dict = field(default_factory=dict)  # (event, copy): [(source, fields)]
    owners: dict = field(default_factory=dict)  # (event, copy): the account that it was moved to
    accounts: dict = field(default_factory=dict)  # visitor: account
    merge_records: dict = field(default_factory=dict)  # visitor: own and copied attributes
    user_values: dict = field(default_factory=lambda: defaultdict(dict))  # name: [(source, value)]
    item_writes: list = field(default_factory=list)  # (source, item, attributes, is_fill)
    erased_users: set = field(default_factory=set)
    erased_events: set = field(default_factory=set)

    def deliver_events(self, source, deliveries):
        """Return the number of new events. Every timestamp precedes every erasure."""
        previous_count = len(self.events)
        for event, copy, fields in deliveries:
            is_erased_user = "timestamp" in fields and fields.get("user_id") in self.erased_users
            if not is_erased_user and event not in self.erased_events:
                self.events.setdefault((event, copy), []).append((source, fields))
        return len(self.events) - previous_count

    def write_item(self, source, item_id, attributes, *, is_fill=False):
        self.item_writes.append((source, item_id, attributes, is_fill))

    def write_user(self, source, user_id, attributes):
        if source == LIVE_SOURCE or user_id not in self.erased_users:
            for name, value in attributes.items():
                self.user_values[user_id].setdefault(name, []).append((source, value))

    def undo_import(self, source):
        for assertions in [*self.events.values(), self.item_writes, *self._list_value_histories()]:
            assertions[:] = [each for each in assertions if each[0] != source]
        self.events = {key: assertions for key, assertions in self.events.items() if assertions}
        self.owners = {key: each for key, each in self.owners.items() if self._get_sender(key)}

    def is_account(self, user_id):
        return user_id in {*self.accounts.values(), *self.owners.values()}

    def is_merged(self, account_id, visitor_id):
        moved_keys = self._list_moved_keys(visitor_id, account_id)
        return self.accounts.get(visitor_id) == account_id or bool(moved_keys)

    def merge_visitor(self, account_id, visitor_id):
        if account_id in self.accounts:
            self.unmerge_visitor(self.accounts[account_id], account_id)
        if (earlier_id := self.accounts.get(visitor_id, account_id)) != account_id:
            self.merge_visitor(earlier_id, visitor_id)
            del self.merge_records[visitor_id]
        self.accounts[visitor_id] = account_id
        self.owners |= dict.fromkeys(self._list_moved_keys(visitor_id, None), account_id)
        own, copied = self.merge_records.setdefault(visitor_id, ({}, {}))
        for name, value in self.get_user_attributes(visitor_id).items():
            own[name] = value
            if name not in self.get_user_attributes(account_id):
                self.user_values[account_id][name] = self.user_values[visitor_id][name]
                copied[name] = value
        self.user_values[visitor_id] = {}

    def unmerge_visitor(self, account_id, visitor_id):
        for key in self._list_moved_keys(visitor_id, account_id):
            del self.owners[key]
        if self.accounts.get(visitor_id) == account_id:
            own, copied = self.merge_records.pop(visitor_id)
            current = self.get_user_attributes(account_id)
            removals = {name: None for name, value in copied.items() if current.get(name) == value}
            self.write_user(LIVE_SOURCE, account_id, removals)
            self.write_user(LIVE_SOURCE, visitor_id, own | self.get_user_attributes(visitor_id))
            del self.accounts[visitor_id]

    def erase_user(self, user_id):
        """Return the number of deleted events."""
        keys = self.list_event_keys(user_id)
        if user_id in self.accounts:
            self.unmerge_visitor(self.accounts[user_id], user_id)
        for erased_id in (user_id, *self.list_visitor_ids(user_id)):
            for table in (self.accounts, self.merge_records, self.user_values):
                table.pop(erased_id, None)
            self.erased_users.add(erased_id)
        for key in keys:
            del self.events[key]
            self.owners.pop(key, None)
            self.erased_events.add(key[0])
        return len(keys)

    def create_restored_copy(self, import_ids):
        """Return the store that an export of this one gives, with one import of each kind."""
        restored = deepcopy(self)
        restored.events = {
            key: [(import_ids["events"], self.get_event_fields(key))] for key in self.events
        }
        restored.item_writes = [
            (import_ids["items"], *item, False) for item in self.get_items().items()
        ]
        for user_id in self.user_values:
            attributes = self.get_user_attributes(user_id).items()
            restored.user_values[user_id] = {
                name: [(import_ids["users"], value)] for name, value in attributes
            }
        return restored

    def import_export(self, exported, import_ids):
        """Load an export of `exported`, whose merges are those of this store, into this store."""
        for key in exported.events:
            owner = exported.owners.get(key)
            if owner in self.erased_users and key not in self.events:
                continue
            is_new = not self._get_sender(key)
            delivery = Delivery(*key, exported.get_event_fields(key))
            self.deliver_events(import_ids["events"], [delivery])
            if owner and is_new and self._get_sender(key):
                self.owners[key] = owner
        for item_id, attributes in exported.get_items().items():
            self.write_item(import_ids["items"], item_id, attributes)
        for user_id in [*exported.user_values]:
            self.write_user(import_ids["users"], user_id, exported.get_user_attributes(user_id))

    def get_event_fields(self, key):
        assertions = sorted(self.events.get(key, ()), key=lambda assertion: assertion[0])
        return {name: value for _, fields in reversed(assertions) for name, value in fields.items()}

    def list_event_keys(self, user_id):
        user_ids = {user_id, *self.list_visitor_ids(user_id)}
        return [
            key
            for key in self.events
            if (sender := self._get_sender(key)) == user_id
            or self.owners.get(key, sender) in user_ids
        ]

    def list_visitor_ids(self, account_id):
        return [visitor_id for visitor_id, each in self.accounts.items() if each == account_id]

    def get_user_attributes(self, user_id):
        latest = {name: each[-1][1] for name, each in self.user_values[user_id].items() if each}
        return {name: value for name, value in latest.items() if value is not None}

    def get_items(self):
        items = {}
        for _, item_id, attributes, is_fill in self.item_writes:
            current = items.get(item_id, {})
            merged = attributes | current if is_fill else current | attributes
            items[item_id] = {name: value for name, value in merged.items() if value is not None}
        return items

    def _get_sender(self, key):
        return self.get_event_fields(key).get("user_id")

    def _list_moved_keys(self, visitor_id, account_id):
        sent_keys = (key for key in self.events if self._get_sender(key) == visitor_id)
        return [key for key in sent_keys if self.owners.get(key) == account_id]

    def _list_value_histories(self):
        return [history for values in self.user_values.values() for history in values.values()]
