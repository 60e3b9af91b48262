"""Order-level fields of order lines, and detection of cancelled orders."""

import re
from functools import cached_property
from typing import Any

from domain.events import BASKET_PREFIX, MAX_ID_LENGTH, normalise_type_name
from storage.importing.parsing.column_names import normalise_column_name
from storage.importing.parsing.table import Table

type Columns = dict[str, list[Any]]  # the values of a batch, by field

_ORDER_LEVEL_FIELDS = ("user_id", "timestamp", "status", "cancelled_at")
_CANCELLED_STATUSES = {
    *("refunded", "refund", "voided", "void", "cancelled", "canceled", "returned", "failed")
}
_CREDIT_NOTE_ID = re.compile(r"[Cc]\d+")


class OrderTracker:
    """Tracks the orders of one table across its batches."""

    def __init__(self, table: Table, order_index: int | None) -> None:
        self._table = table
        self._order_index = order_index
        self._last_row: dict[str, tuple[str | None, Any]] = {}  # order id and value, by field

    def forward_fill(self, columns: Columns) -> None:
        """Fill in the order-level fields, which some exports write only on the first line."""
        if not (order_ids := columns.get("order_id")):
            return
        for field in columns.keys() & _ORDER_LEVEL_FIELDS:
            values = columns[field]
            previous_order_id, previous_value = self._last_row.get(field, (None, None))
            if None in values:
                for row, order_id in enumerate(order_ids):
                    if values[row] is None and order_id and order_id == previous_order_id:
                        values[row] = previous_value
                    previous_order_id = order_id
                    previous_value = values[row]
            self._last_row[field] = (order_ids[-1], values[-1])

    def find_cancelled_rows(self, columns: Columns) -> list[int]:
        """Return the indices of the rows whose order was cancelled, refunded or returned."""
        rows = [row for row, cell in enumerate(columns.get("cancelled_at", ())) if cell]
        statuses = columns.get("status", ())
        if cancelled_statuses := set(filter(_is_cancelled_status, set(statuses))):
            rows += [row for row, status in enumerate(statuses) if status in cancelled_statuses]
        order_ids = columns.get("order_id", ())
        credit_note_ids = set(filter(_CREDIT_NOTE_ID.fullmatch, filter(None, set(order_ids))))
        if credit_note_ids and self._has_credit_notes:
            rows += [row for row, order_id in enumerate(order_ids) if order_id in credit_note_ids]
        return rows

    @cached_property
    def _has_credit_notes(self) -> bool:
        """The prefix C marks a cancellation only if other invoice ids are numeric."""
        assert self._order_index is not None
        column_name = normalise_column_name(self._table.header[self._order_index])
        is_invoice = column_name.startswith(("invoice", "transaction"))
        return is_invoice and any(map(str.isdigit, self._table.iterate_column(self._order_index)))


def _is_cancelled_status(status: str | None) -> bool:
    name = normalise_type_name(status or "").removeprefix("wc_")  # WooCommerce's prefix
    return name in _CANCELLED_STATUSES


def build_basket_session_id(order_id: str) -> str:
    """Return a session id for a guest order, so that its lines still co-occur."""
    return f"{BASKET_PREFIX}{order_id}"[:MAX_ID_LENGTH]
