"""The in-memory catalogue: one row for each item that is stored, or that a model references."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from types import MappingProxyType

import numpy as np

from domain.arrays import Array, BoolArray, IntArray, ValueIndexer
from domain.attributes import Attributes, normalise_attribute_name
from domain.items import Item, get_product_id
from engine.catalogue.columns import Column
from engine.catalogue.text_similarity import TfIdf

_NO_ATTRIBUTES: Attributes = MappingProxyType({})
_BUILT_IN_NAMES = ("item_id", "group_id")
# A row can reference three products: its own id, its group, and its group at training time.
_MAX_PRODUCTS_PER_ROW = 3


def _group_spellings(names: Iterable[str]) -> dict[str, list[str]]:
    """Group attribute `names` by their normalised form."""
    spellings = dict[str, list[str]]()
    for name in names:
        spellings.setdefault(normalise_attribute_name(name), []).append(name)
    return spellings


class Catalogue:
    def __init__(self) -> None:
        self.item_ids: list[str] = []
        self.row_by_item_id: dict[str, int] = {}
        self.attributes: list[Attributes] = []
        self.group_id_by_row: dict[int, str] = {}
        self.product_numbering = ValueIndexer()
        self.product_numbers: IntArray = np.empty(0, np.int64)
        self.is_listed: BoolArray = np.empty(0, bool)  # False if only a model references the item
        self.is_available: BoolArray = np.empty(0, bool)
        self.added_at: Array = np.empty(0)  # 0, unless the item was added while a model was active
        self.tf_idf = TfIdf(self.attributes)
        self.revision = 0  # incremented by every change
        self.structure_revision = 0  # incremented when an item is added or changes its group
        self._name_counts = Counter(_BUILT_IN_NAMES)  # the item count of each attribute name
        self._spellings = _group_spellings(self._name_counts)
        self._removed_names = set[str]()
        self._columns: dict[str, Column] = {}

    def __len__(self) -> int:
        return len(self.item_ids)

    def add_item_ids(self, item_ids: Iterable[str]) -> None:
        """Add a row for each of `item_ids` that has none: available, and without attributes."""
        new_ids = [each for each in dict.fromkeys(item_ids) if each not in self.row_by_item_id]
        if not new_ids:
            return
        new_count = len(new_ids)
        rows = range(len(self), len(self) + new_count)
        self.row_by_item_id.update(zip(new_ids, rows, strict=True))
        self.item_ids += new_ids
        self.attributes += [_NO_ATTRIBUTES] * new_count
        self.product_numbers = np.append(self.product_numbers, self.product_numbering(new_ids))
        self.is_listed = np.pad(self.is_listed, (0, new_count))
        self.is_available = np.pad(self.is_available, (0, new_count), constant_values=True)
        self.added_at = np.pad(self.added_at, (0, new_count))
        self.structure_revision += 1
        self._record_change(rows)

    def update_items(self, items: Sequence[Item]) -> None:
        """Insert `items`, or replace the rows that have their ids."""
        if not items:
            return
        item_ids, is_available, attributes, group_ids, added_at = zip(*items, strict=True)
        self.add_item_ids(item_ids)
        rows = [self.row_by_item_id[item_id] for item_id in item_ids]
        self._set_groups(rows, item_ids, group_ids)
        self._set_attributes(rows, attributes)
        self.is_listed[rows] = True
        self.is_available[rows] = is_available
        self.added_at[rows] = [timestamp or 0 for timestamp in added_at]
        self._record_change(rows)
        self._free_unused_values()

    def list_items(self) -> list[Item]:
        """Return the stored items, without their `added_at`."""
        return [
            Item(
                item_id=self.item_ids[row],
                is_available=bool(self.is_available[row]),
                attributes=self.attributes[row],
                group_id=self.group_id_by_row.get(row),
            )
            for row in np.flatnonzero(self.is_listed).tolist()
        ]

    @property
    def attribute_names(self) -> list[str]:
        return sorted(spellings[0] for spellings in self._spellings.values())

    def set_removed_names(self, names: Iterable[str]) -> None:
        self._removed_names = set(map(normalise_attribute_name, names))

    def has_attribute(self, name: str) -> bool:
        """Return whether any item has, or once had, the attribute `name`."""
        name = normalise_attribute_name(name)
        return name in self._spellings or name in self._removed_names

    def get_values(self, name: str, rows: Iterable[int]) -> list[object]:
        """Return the attribute `name` of `rows`, or None. `item_id` and `group_id` are valid."""
        name = normalise_attribute_name(name)
        if name == "itemid":
            return [self.item_ids[row] for row in rows]
        if name == "groupid":
            return [self.group_id_by_row.get(row) for row in rows]
        spellings = self._spellings.get(name, ())
        return [
            next((attributes[each] for each in spellings if each in attributes), None)
            for attributes in map(self.attributes.__getitem__, rows)
        ]

    def get_column(self, name: str) -> Column:
        """Return the column of the attribute `name`. It is built on first use, then updated."""
        name = normalise_attribute_name(name)
        if name not in self._columns:
            self._columns[name] = Column(self.get_values(name, range(len(self))))
        return self._columns[name]

    def _set_groups(
        self, rows: list[int], item_ids: Sequence[str], group_ids: Sequence[str | None]
    ) -> None:
        products = self.product_numbering(map(get_product_id, item_ids, group_ids, strict=True))
        if (products != self.product_numbers[rows]).any() or not self.is_listed[rows].all():
            self.structure_revision += 1
        self.product_numbers[rows] = products
        for row, group_id in zip(rows, group_ids, strict=True):
            self.group_id_by_row.pop(row, None)
            if group_id is not None:
                self.group_id_by_row[row] = group_id

    def _set_attributes(self, rows: list[int], new_attributes: Sequence[Attributes]) -> None:
        old_attributes = [self.attributes[row] for row in rows]
        old_counts = self._name_counts
        self._name_counts = (
            old_counts + Counter(chain(*new_attributes)) - Counter(chain(*old_attributes))
        )
        if self._name_counts.keys() != old_counts.keys():
            self._spellings = _group_spellings(self._name_counts)
        changed_rows = []
        for row, old, new in zip(rows, old_attributes, new_attributes, strict=True):
            self.attributes[row] = new
            if new != old:
                changed_rows.append(row)
        self.tf_idf.update_rows(changed_rows)

    def _record_change(self, rows: Sequence[int]) -> None:
        self.revision += 1
        for name, column in self._columns.items():
            column.update_rows(len(self), rows, self.get_values(name, rows))

    def _free_unused_values(self) -> None:
        """Drop the columns and product numbers in which overwritten values have accumulated."""
        self._columns = {
            name: column
            for name, column in self._columns.items()
            if name in self._spellings and not column.needs_rebuild
        }
        if len(self.product_numbering.indices) > _MAX_PRODUCTS_PER_ROW * len(self):
            group_ids = map(self.group_id_by_row.get, range(len(self)))
            product_ids = map(get_product_id, self.item_ids, group_ids, strict=True)
            self.product_numbering = ValueIndexer()
            self.product_numbers = self.product_numbering(product_ids)
            self.structure_revision += 1
