"""The reader of JSON Lines, and of JSON documents that contain a list of records."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, TextIO

import orjson

from domain.attributes import MAX_ATTRIBUTE_COUNT
from storage.errors import BadFileError
from storage.importing.limits import MEBIBYTE, ExpansionBudget
from storage.importing.parsing.column_names import FieldMapper
from storage.importing.parsing.table import Batch, Cell, Table, split_batches
from storage.transfer.reports import RejectedRow

MAX_DOCUMENT_LENGTH = 256 * MEBIBYTE  # characters
MAX_VALUE_COUNT = 16_000_000
_MAX_KEY_COUNT = 2 * MAX_ATTRIBUTE_COUNT
# A list of objects under one of these keys yields a row for each, as in a request body or an order.
_ROW_LIST_KEYS = {
    *("events", "feedback", "items", "line_items", "lineitems"),
    *("products", "orders", "users", "customers", "data"),
}
_UNPREFIXED_KEYS = {"attributes", "labels", "properties"}  # their objects are flattened as they are
_CONTAINER_TYPES = {dict, list}

type Record = dict[str, Any]


def read_json(name: str, file: TextIO, mapper: FieldMapper, budget: ExpansionBudget) -> Table:
    """Read `file` as JSON Lines if its first line is a whole object, or else as one document."""
    raw_lines = iter(partial(file.readline, MAX_DOCUMENT_LENGTH + 1), "")
    # Each concatenated file has a byte-order mark.
    lines = map(str.removeprefix, raw_lines, repeat("\ufeff"))
    numbered_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    first_number, first_line = next(numbered_lines)
    if (stripped_line := first_line.strip()).startswith("{") and stripped_line.endswith("}"):
        all_lines = chain([(first_number, first_line)], numbered_lines)
        values = ((number, _parse_line(name, line)) for number, line in all_lines)
        return build_table_from_records(name, values, mapper, budget)
    remainder = file.read(max(MAX_DOCUMENT_LENGTH + 1 - len(first_line), 0))
    try:
        document = parse_json(name, first_line + remainder)
    except orjson.JSONDecodeError as error:
        raise BadFileError(f"{name}: not valid JSON: {error}") from None
    records = document if type(document) is list else [document]
    return build_table_from_records(name, enumerate(records, 1), mapper, budget)


def parse_json(name: str, text: str) -> Any:
    """Parse `text` within the size limits. A value can use 100 bytes, however short its text."""
    if len(text) > MAX_VALUE_COUNT and (
        len(text) > MAX_DOCUMENT_LENGTH or sum(map(text.count, ",[{")) > MAX_VALUE_COUNT
    ):
        raise BadFileError(
            f"{name}: a JSON document or line may have at most {MAX_DOCUMENT_LENGTH:,} characters "
            f"and {MAX_VALUE_COUNT:,} values; save it as JSON Lines, with one record on each line"
        )
    return orjson.loads(text)


def _parse_line(name: str, line: str) -> object:
    """Return the value of `line`, or its text if it is invalid, which rejects only its row."""
    try:
        return parse_json(name, line)
    except orjson.JSONDecodeError:
        return line.strip()


def _measure_record(record: object) -> int:
    return len(record if type(record) is str else orjson.dumps(record))


def build_table_from_records(
    name: str,
    numbered_values: Iterable[tuple[int, Any]],
    mapper: FieldMapper,
    budget: ExpansionBudget,
) -> Table:
    """Build a table with one column for each key of the flattened `numbered_values`."""
    header: list[str] = []
    numbered_rows = (
        (number, row) for number, value in numbered_values for row in _expand_rows(value, mapper)
    )

    def iterate_batches() -> Iterator[Batch]:
        for rows in split_batches(name, numbered_rows, _measure_record, budget):
            malformed_rows: list[RejectedRow] = [
                (number, "expected a JSON object in UTF-8", [str(row)])
                for number, row in rows
                if type(row) is not dict
            ]
            records = [row for _, row in rows if type(row) is dict]
            header[:] = dict.fromkeys(chain(header, *records))
            if len(header) > _MAX_KEY_COUNT:
                raise BadFileError(
                    f"{name}: there may be at most {_MAX_KEY_COUNT:,} different keys"
                )
            budget.consume_bytes(len(records) * len(header))  # a missing key also uses a cell
            line_numbers = [number for number, row in rows if type(row) is dict]
            columns = [_extract_column(records, key) for key in header]
            yield Batch(line_numbers, columns, malformed_rows)

    try:
        return Table(name, header, iterate_batches())
    except RecursionError, orjson.JSONEncodeError:
        raise BadFileError(f"{name}: its records are nested too deeply") from None


def _expand_rows(value: Any, mapper: FieldMapper) -> Iterable[Any]:
    """Return the flat rows of `value`. The rows of a nested list inherit their parent's keys."""
    if type(value) is not dict or _CONTAINER_TYPES.isdisjoint(map(type, value.values())):
        return (value,)
    for key, children in value.items():
        if children == [] and key == "items" and "user_pseudo_id" in value:
            return ()  # most GA4 events have no item
        is_list = key.lower() in _ROW_LIST_KEYS and type(children) is list
        if is_list and set(map(type, children)) == {dict}:
            if mapper.kind != "events" and not mapper.find_missing_fields(list(value)):
                break  # a customer's orders are not customers
            parent = _flatten_record({name: each for name, each in value.items() if name != key})
            return (parent | row for child in children for row in _expand_rows(child, mapper))
    return (_flatten_record(value),)


def _flatten_record(record: Record) -> Record:
    """Convert {"customer": {"id": 7}} to {"customer.id": 7}."""
    flat_record = {key: value for key, value in record.items() if type(value) is not dict}
    for key, value in record.items():
        if type(value) is dict:
            for inner_key, inner_value in _flatten_record(value).items():
                needs_prefix = key.lower() not in _UNPREFIXED_KEYS or inner_key in flat_record
                flat_record[f"{key}.{inner_key}" if needs_prefix else inner_key] = inner_value
    return flat_record


def _extract_column(records: Sequence[Record], key: str) -> list[Cell]:
    values = [record.get(key, ...) for record in records]
    return [value if type(value) is str else _format_cell(value) for value in values]


def _format_cell(value: object) -> Cell:
    """Return None for a missing key (`...`), "" for null, and otherwise `value` as JSON."""
    if value is ...:
        return None
    return "" if value is None else orjson.dumps(value).decode()
