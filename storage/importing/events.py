"""Import of event files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress, repeat
from pathlib import Path
from typing import Any
from zlib import crc32

from domain.events import MAX_ID_LENGTH, EventRow, compute_v1_identity, infer_event_type
from domain.timestamps import MICROSECONDS_PER_DAY, format_iso_timestamp
from storage.database import Database
from storage.identity.deduplication import has_v1_identities
from storage.importing.formats.sources import Sources
from storage.importing.options import DEFAULT_OPTIONS, ImportOptions
from storage.importing.parsing.ambiguous_columns import (
    is_zero_guest_id,
    resolve_event_columns,
)
from storage.importing.parsing.cells import build_field_reader
from storage.importing.parsing.column_names import FieldMapper, normalise_column_name
from storage.importing.parsing.dates import DateOrder, find_time_column, join_date_and_time
from storage.importing.parsing.orders import Columns, OrderTracker, build_basket_session_id
from storage.importing.parsing.table import Batch, RowErrors, Table
from storage.transfer.bulk_load import ItemAttributes, LoadResult, load_events
from storage.transfer.reports import FileReport, ImportReport, require_rows
from storage.transfer.staging import EventBatch

_ITEM_ATTRIBUTE_FIELDS = ("name", "category", "brand", "price")
_TYPE_HINT_FIELDS = ("type", "order_id", "rating", "quantity")
# In order of preference. Stored file digests depend on the order.
_DIGEST_OWNER_FIELDS = ("user_id", "anonymous_id", "session_id", "order_id")
_V1_VALUE_NAMES = ("value", "eventvalue")  # schema version 1 ignored the other names of `value`
_YEAR_1974 = 4 * 365 * MICROSECONDS_PER_DAY
_DRY_RUN_SAMPLE_SIZE = 10_000
_MISSING_OWNER_MESSAGE = "an event needs a user_id, a session_id or an order_id"


def import_events(
    database: Database | None,
    paths: Sequence[Path],
    column_overrides: Mapping[str, str],
    date_order: DateOrder | None = None,
    options: ImportOptions = DEFAULT_OPTIONS,
) -> ImportReport:
    """Import `paths` in one transaction, or only validate them if `database` is None.

    `column_overrides` maps a field to its column, and takes precedence over the default names.
    """
    mapper = FieldMapper("events", column_overrides)
    sources = Sources(paths, mapper, options)
    files = [
        _EventFile(table, mapper, date_order, options.rejects_path) for table in sources.tables
    ]
    reports = [file.report for file in files]
    item_attributes: ItemAttributes = {name: {} for name in _ITEM_ATTRIBUTE_FIELDS}
    needs_v1_identities = database is not None and has_v1_identities(database)

    def read_batches() -> Iterator[EventBatch]:
        for file_index, file in enumerate(files):
            for columns in file.iterate_batches(item_attributes):
                if database is not None:
                    file.add_digests(columns, needs_v1_identities)
                yield EventBatch(file_index, columns)
        require_rows(reports)

    if database is None:
        sample = _sample_batches(read_batches())
        return ImportReport(reports, None, sources.collect_notes(), event_sample=sample)
    file_names = [table.name for table in sources.tables]
    result = load_events(database, file_names, read_batches(), item_attributes)
    notes = [*sources.collect_notes(), *_describe_ambiguous_matches(result)]
    return ImportReport(reports, result.stored_count, notes, result.import_id)


def _sample_batches(batches: Iterable[EventBatch]) -> list[Mapping[str, Sequence[Any]]]:
    """Return the columns of the first `batches`. The rest are consumed, to validate them."""
    sample: list[Mapping[str, Sequence[Any]]] = []
    row_count = 0
    for batch in batches:
        if row_count < _DRY_RUN_SAMPLE_SIZE:
            sample.append(batch.columns)
            row_count += len(batch.columns["item_id"])
    return sample


def _describe_ambiguous_matches(result: LoadResult) -> Iterator[str]:
    for is_duplicate, row_count, example in result.ambiguous_matches:
        ids = ", ".join(
            f"{name} {value!r}"
            for name in ("event_id", "order_id", "user_id", "item_id")
            if (value := getattr(example, name))
        )
        if is_duplicate:
            outcome = (
                "counted as duplicates although their user, time or amounts differ from the stored "
                "event's. The stored values remain until the import that supplied them is undone"
            )
        else:
            outcome = (
                "stored as new events although they resemble stored ones, whose user, time or file "
                "differs. If they replace an earlier import, undo that one"
            )
        yield f"Doubtful matches: {row_count:,} rows (first: {ids}) were {outcome}."
    if row_count := result.ambiguous_erased_count:
        yield (
            f"Doubtful matches: {row_count:,} rows were skipped because they match erased events, "
            "although they name another user."
        )


class _EventFile:
    """Converts the rows of one table to the event log's columns."""

    def __init__(
        self,
        table: Table,
        mapper: FieldMapper,
        date_order: DateOrder | None,
        rejects_path: Path | None,
    ) -> None:
        indices = resolve_event_columns(table, mapper)
        column_names = {field: table.header[index] for field, index in indices.items()}
        self.report = FileReport(table.name, column_names, rejects_path)
        self._table = table
        self._indices = indices
        self._readers = {
            field: build_field_reader(table, field, index, date_order)
            for field, index in indices.items()
        }
        self._orders = OrderTracker(table, indices.get("order_id"))
        date_index = indices.get("timestamp")
        self._time_index = (
            None if date_index is None else find_time_column(table.header, date_index)
        )
        # Shopify leaves the SKU empty if a product has none.
        self._uses_name_as_id = (
            normalise_column_name(column_names.get("name", "")) == "lineitemname"
        )
        self._is_zero_guest_id = is_zero_guest_id(table, indices)
        value_name = normalise_column_name(column_names.get("value", ""))
        self._has_v1_value = "value" in mapper.column_overrides or value_name in _V1_VALUE_NAMES
        self._max_timestamp: int | None = None
        self._has_user_ids = False

    def iterate_batches(self, item_attributes: ItemAttributes) -> Iterator[Columns]:
        """Yield the valid rows, and add their items' attributes to `item_attributes`."""
        for batch in self._table.iterate_batches():
            errors: RowErrors = {}
            columns = self._parse_batch(batch, errors)
            self._orders.forward_fill(columns)
            self._derive_ids(columns, errors)
            self._derive_types(columns)
            self.report.record_rows(batch.row_count, batch.collect_rejected_rows(errors))
            if errors:
                is_valid = [row not in errors for row in range(len(batch.line_numbers))]
                columns = {
                    field: list(compress(values, is_valid)) for field, values in columns.items()
                }
            if columns["item_id"]:
                _collect_item_attributes(columns, item_attributes)
                self._update_statistics(columns)
                yield {field: columns[field] for field in EventRow._fields if field in columns}
        self.report.check_rejected_share()
        self._readers.clear()
        if self.report.read_count:
            self._table.notes.update(self._iterate_warnings())

    def add_digests(self, columns: Columns, needs_v1_identities: bool) -> None:
        """Add `file_digest` to the rows that have no timestamp, and `v1_identity` on request."""
        if needs_v1_identities:
            v1_columns = columns if self._has_v1_value else {**columns, "value": []}
            padded_columns = [v1_columns.get(field) or repeat(None) for field in EventRow._fields]
            digest = self._table.digest
            columns["v1_identity"] = [
                compute_v1_identity(row, digest) for row in zip(*padded_columns, strict=False)
            ]
        timestamps = columns.get("timestamp") or [None] * len(columns["item_id"])
        if None in timestamps:
            file_digest = self._file_digest
            columns["file_digest"] = [file_digest if each is None else None for each in timestamps]

    @cached_property
    def _file_digest(self) -> bytes:
        """A checksum of the owners and items. It ignores the rows' order and the other columns."""
        owner_field = next(field for field in _DIGEST_OWNER_FIELDS if field in self._indices)
        checksum = 0
        row_count = 0
        for batch in self._table.iterate_batches():
            cells = (batch.columns[self._indices[field]] for field in (owner_field, "item_id"))
            texts = map(ascii, zip(*cells, strict=True))
            checksum += sum(map(crc32, map(str.encode, texts)))
            row_count += len(batch.line_numbers)
        return checksum.to_bytes(8) + row_count.to_bytes(4)

    def _update_statistics(self, columns: Columns) -> None:
        self._has_user_ids |= any(columns.get("user_id", ()))
        timestamps = [self._max_timestamp, *columns.get("timestamp", ())]
        self._max_timestamp = max(filter(None, timestamps), default=None)

    def _iterate_warnings(self) -> Iterator[str]:
        """These fields are optional, so a column with an unrecognised name could go unnoticed."""
        if not (self._has_user_ids or "session_id" in self._indices):
            yield "no event has a user; if a column does, name it with --map user_id=COLUMN"
        if self._max_timestamp is None and "position" not in self._indices:
            yield "no event has a time; if a column does, name it with --map timestamp=COLUMN"
        if self._max_timestamp is not None and 0 < self._max_timestamp < _YEAR_1974:
            end = format_iso_timestamp(self._max_timestamp)
            yield f"its times were read as Unix time, and end at {end}"

    def _parse_batch(self, batch: Batch, errors: RowErrors) -> Columns:
        cells = {field: batch.columns[index] for field, index in self._indices.items()}
        if self._time_index is not None:
            times = batch.columns[self._time_index]
            cells["timestamp"] = list(
                map(join_date_and_time, cells["timestamp"], times, strict=False)
            )
        return {field: self._readers[field].parse_cells(cells[field], errors) for field in cells}

    def _derive_ids(self, columns: Columns, errors: RowErrors) -> None:
        """Derive missing ids from other fields. A row without an item or an owner is an error."""
        if self._is_zero_guest_id and "0" in columns["user_id"]:
            columns["user_id"] = [None if each == "0" else each for each in columns["user_id"]]
            self._table.notes.add("customer 0 is treated as a guest, as in WooCommerce")
        nulls = [None] * len(columns["item_id"])
        if self._uses_name_as_id:
            names = [name and " ".join(name.split())[:MAX_ID_LENGTH] for name in columns["name"]]
            columns["item_id"] = _coalesce_columns(columns["item_id"], names)
        if "anonymous_id" in columns:
            user_ids = columns.get("user_id", nulls)
            columns["user_id"] = _coalesce_columns(user_ids, columns["anonymous_id"])
        for row in _find_empty_rows(columns["item_id"]):
            errors.setdefault(row, "the item_id is empty")
        if anonymous_rows := _find_empty_rows(columns.get("user_id", nulls)):
            session_ids = columns.setdefault("session_id", nulls.copy())
            order_ids = columns.get("order_id", nulls)
            for row in anonymous_rows:
                if session_ids[row]:
                    continue
                if order_id := order_ids[row]:
                    session_ids[row] = build_basket_session_id(order_id)
                else:
                    errors.setdefault(row, _MISSING_OWNER_MESSAGE)

    def _derive_types(self, columns: Columns) -> None:
        nulls = [None] * len(columns["item_id"])
        hints = (columns.get(field, nulls) for field in _TYPE_HINT_FIELDS)
        columns["type"] = list(map(infer_event_type, *hints, strict=False))
        for row in self._orders.find_cancelled_rows(columns):
            columns["type"][row] = "return"


def _collect_item_attributes(columns: Columns, item_attributes: ItemAttributes) -> None:
    """Keep each item's last values. Returns and write-offs often contain remarks instead."""
    names = [name for name in _ITEM_ATTRIBUTE_FIELDS if name in columns]
    if not names:
        return
    prices = columns.get("price") or repeat(None)
    is_sale = [
        event_type != "return" and (price is None or price > 0)
        for event_type, price in zip(columns["type"], prices, strict=False)
    ]
    for name in names:
        values = columns[name]
        mask = is_sale if all(values) else map(all, zip(is_sale, values, strict=True))
        item_attributes[name].update(compress(zip(columns["item_id"], values, strict=True), mask))


def _coalesce_columns(values: Sequence[Any], fallbacks: Sequence[Any]) -> list[Any]:
    return [value or fallback for value, fallback in zip(values, fallbacks, strict=True)]


def _find_empty_rows(values: Sequence[Any]) -> list[int]:
    return [] if all(values) else [row for row, value in enumerate(values) if not value]
