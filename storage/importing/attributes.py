"""Import of item and user files. Every column that is not a field is an attribute."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Connection, select

from domain.attributes import MAX_ATTRIBUTE_COUNT, AttributeLimitError, check_accumulated_size
from domain.events import check_id
from storage.database import Database
from storage.database.schema import events, items
from storage.errors import BadFileError
from storage.importing.formats.sources import Sources
from storage.importing.options import DEFAULT_OPTIONS, ImportOptions
from storage.importing.parsing.attribute_types import build_attribute_reader
from storage.importing.parsing.cells import ColumnReader, build_field_reader, get_encoding_hint
from storage.importing.parsing.column_names import FieldMapper, strip_type_suffix
from storage.importing.parsing.dates import DateOrder
from storage.importing.parsing.table import Batch, RowErrors, Table
from storage.repositories import catalogue, imports
from storage.transfer.reports import FileReport, ImportReport, require_rows

_MAX_ABSENT_SHARE = 0.2  # of the available items, for `replace` without `force`
_TOTALS_LABEL = re.compile(r"((grand |sub)?totals?|sum):?", re.I)

type _Readers = Mapping[str, tuple[int, ColumnReader]]  # by name, with the column's index


def import_attributes(
    database: Database | None,
    kind: Literal["items", "users"],
    paths: Sequence[Path],
    column_overrides: Mapping[str, str],
    date_order: DateOrder | None = None,
    options: ImportOptions = DEFAULT_OPTIONS,
) -> ImportReport:
    """Import `paths` in one transaction, or only validate them if `database` is None.

    `column_overrides` maps a field to its column. A row that changes nothing is a duplicate.
    """
    mapper = FieldMapper(kind, column_overrides)
    sources = Sources(paths, mapper, options)
    files = [
        _AttributeFile(table, mapper, date_order, options.rejects_path) for table in sources.tables
    ]
    changes, row_count = _merge_changes(files)
    reports = [file.report for file in files]
    notes = sources.collect_notes()
    require_rows(reports)
    if database is None:
        _check_attribute_sizes(kind.removesuffix("s"), changes)
        return ImportReport(reports, None, notes)
    apply_changes = (
        catalogue.apply_item_changes if kind == "items" else catalogue.apply_user_changes
    )
    with database.begin_write(exclusive=True) as connection:
        import_id = imports.start_import(connection, kind, [report.name for report in reports])
        if kind == "items" and options.replace:
            listed_ids = {item_id for file in files for item_id in file.ids}
            absent_ids = _find_absent_items(connection, listed_ids, force=options.force)
            removals = [{"item_id": item_id, "available": False} for item_id in absent_ids]
            marked_count = apply_changes(database, connection, removals, import_id)
            notes.append(f"Marked {marked_count:,} absent items unavailable.")
            changes = [{"available": True, **change} for change in changes]
        try:
            stored_count = apply_changes(database, connection, changes, import_id)
        except AttributeLimitError as error:
            raise BadFileError(f"nothing was stored: {error}") from None
        imports.finish_import(connection, import_id, row_count, stored_count)
    return ImportReport(reports, stored_count, notes, import_id)


def _merge_changes(files: Sequence[_AttributeFile]) -> tuple[list[catalogue.Change], int]:
    """Return one change for each id, so that repeated rows use no memory, and the row count."""
    change_by_id: dict[str, catalogue.Change] = {}
    row_count = 0
    for file in files:
        for change in file.iterate_changes():
            row_count += 1
            if earlier := change_by_id.get(change[file.id_field]):
                attributes = earlier["attributes"] | change["attributes"]
                change = {**earlier, **change, "attributes": attributes}
            change_by_id[change[file.id_field]] = change
    return list(change_by_id.values()), row_count


def _check_attribute_sizes(entity: str, changes: Sequence[catalogue.Change]) -> None:
    """Raise `BadFileError` if `changes` alone exceed the limits of an "item" or a "user"."""
    for change in changes:
        attributes = {
            name: value for name, value in change["attributes"].items() if value is not None
        }
        try:
            check_accumulated_size(entity, change[f"{entity}_id"], {}, attributes)
        except AttributeLimitError as error:
            raise BadFileError(str(error)) from None


def _find_absent_items(connection: Connection, listed_ids: Set[str], *, force: bool) -> list[str]:
    """Return the ids of the items in the catalogue or the log that are not in `listed_ids`.

    Unavailable items are included, so that they stay unavailable if an earlier import is undone.
    """
    statement = select(items.c.item_id, items.c.available).where(~items.c.withdrawn)
    availability = dict(connection.execute(statement).all())
    logged_ids = set(connection.scalars(select(events.c.item_id).distinct()))
    available_ids = {item_id for item_id, is_available in availability.items() if is_available}
    available_ids = available_ids or logged_ids - availability.keys()
    absent_count = len(available_ids - listed_ids)
    if not force and absent_count > _MAX_ABSENT_SHARE * len(available_ids):
        raise BadFileError(
            f"--replace would mark {absent_count:,} of {len(available_ids):,} available items "
            f"unavailable, which is over {_MAX_ABSENT_SHARE:.0%}, so nothing was stored. "
            "If the file is complete, add --force"
        )
    return sorted((availability.keys() | logged_ids) - listed_ids)


class _AttributeFile:
    """Converts the rows of one table to changes."""

    def __init__(
        self,
        table: Table,
        mapper: FieldMapper,
        date_order: DateOrder | None,
        rejects_path: Path | None,
    ) -> None:
        field_indices = mapper.require_columns(table.name, table.header)
        attribute_indices = _find_attribute_columns(table, set(field_indices.values()))
        column_names = {field: table.header[index] for field, index in field_indices.items()}
        self.report = FileReport(table.name, column_names, rejects_path, list(attribute_indices))
        self.id_field = "item_id" if mapper.kind == "items" else "user_id"
        self.ids = set[str]()  # including those of rejected rows
        self._table = table
        self._id_index = field_indices[self.id_field]
        self._field_readers = {
            field: (index, build_field_reader(table, field, index, None))
            for field, index in field_indices.items()
        }
        self._attribute_readers = {
            name: (index, build_attribute_reader(table, name, index, date_order))
            for name, index in attribute_indices.items()
        }

    def iterate_changes(self) -> Iterator[catalogue.Change]:
        """Yield a change for each valid row, and record the other rows in `report`."""
        for batch in self._table.iterate_batches():
            errors: RowErrors = {}
            field_rows = _parse_rows(batch, self._field_readers, errors)
            attribute_rows = _parse_rows(batch, self._attribute_readers, errors)
            for row, fields in enumerate(field_rows):
                if not (row_id := fields.get(self.id_field)):
                    errors.setdefault(row, f"the {self.id_field} is empty")
                elif row == len(field_rows) - 1 and _TOTALS_LABEL.fullmatch(row_id):
                    errors.setdefault(row, "it is a row of totals")
                else:
                    self.ids.add(row_id)
                if row not in errors:
                    yield _resolve_availability(fields) | {"attributes": attribute_rows[row]}
            for _, _, cells in batch.malformed_rows:
                if self._id_index < len(cells) and (cell := cells[self._id_index]):
                    self.ids.add(cell.strip())
            self.report.record_rows(batch.row_count, batch.collect_rejected_rows(errors))
        self.report.check_rejected_share()


def _parse_rows(batch: Batch, readers: _Readers, errors: RowErrors) -> list[dict[str, Any]]:
    """Return each row's values by name, without the keys that its JSON record lacks."""
    rows: list[dict[str, Any]] = [{} for _ in batch.line_numbers]
    for name, (index, reader) in readers.items():
        cells = batch.columns[index]
        for row, cell, value in zip(rows, cells, reader.parse_cells(cells, errors), strict=True):
            if cell is not None:
                row[name] = value
    return rows


def _resolve_availability(fields: dict[str, Any]) -> dict[str, Any]:
    """Combine `available` and `hidden`. An empty cell leaves the stored availability unchanged."""
    is_available = fields.pop("available", None)
    is_hidden = fields.pop("hidden", None)
    if is_available is None and is_hidden is None:
        return fields
    return fields | {"available": is_available is not False and not is_hidden}


def _find_attribute_columns(table: Table, field_indices: Set[int]) -> dict[str, int]:
    """Return the index of each column outside `field_indices`, by its name in snake case."""
    indices: dict[str, int] = {}
    for index, column_name in enumerate(table.header):
        name = "_".join(re.findall(r"[^\W_]+", strip_type_suffix(column_name)))
        if index in field_indices or not name:
            continue
        try:
            check_id(" ".join(column_name.split()))
        except ValueError as error:
            raise BadFileError(
                f"{table.name}: the column name {column_name[:40]!r}: "
                f"{error}{get_encoding_hint(column_name)}"
            ) from None
        if indices.setdefault(name, index) != index:
            raise BadFileError(f"{table.name}: two columns are named {column_name!r}; rename one")
    if len(indices) > MAX_ATTRIBUTE_COUNT:
        raise BadFileError(f"{table.name}: there may be at most {MAX_ATTRIBUTE_COUNT} attributes")
    return indices
