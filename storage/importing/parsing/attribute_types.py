"""Type inference for attribute columns: lists, booleans, dates, numbers or text."""

import re
from collections.abc import Callable, Collection
from functools import partial

import orjson

from domain.attributes import check_attribute
from domain.timestamps import format_iso_timestamp
from storage.importing.parsing.cells import (
    MISSING_MARKERS,
    NULL_MARKERS,
    ColumnReader,
    NumberParser,
    parse_flag,
    parse_number_candidates,
)
from storage.importing.parsing.dates import DateOrder, DateParser
from storage.importing.parsing.table import Table

_LIST_NAMES = {"genres", "genre", "categories", "tags", "labels"}
_IDENTIFIER = re.compile(r"0\d+$|\+|\d{16}")  # text that conversion to a number would change
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"([a-z]+, )?((1[89]|20)\d\d[-/.][01]?\d[-/.][0-3]?\d|[0-3]?\d[-/.][0-3]?\d[-/.](19|20)\d\d"
    rf"|\d\d?/\d\d?/\d\d|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})"
    r"(,?[ T]\d\d?:\d\d.{0,30})?",
    re.I,
)
_DATE_NAME = re.compile(r"(^|_)date(_|$)|time_?stamp|(date|ed_?at|ed_on|published|created)$")
_DATE_NUMBER = re.compile(r"\d{9,19}(\.\d+)?|(19|20)\d\d[01]\d[0-3]\d|[34]\d{4}([.,]\d+)?")


def build_attribute_reader(
    table: Table, name: str, index: int, date_order: DateOrder | None
) -> ColumnReader:
    """Infer the type of the column `index`, and return its reader.

    A column has dates or numbers if most of its cells do. Its other cells remain text.
    """
    column_name = table.header[index]
    cells = {cell for cell in table.iterate_column(index) if cell.lower() not in MISSING_MARKERS}
    if column_name.strip().endswith("_seq"):  # RecBole's list types
        return ColumnReader(column_name, lambda text: check_attribute(text.split()), NULL_MARKERS)
    if name in _LIST_NAMES or _is_majority(cells, _is_json_list):
        uses_commas = name == "tags" and not any("|" in cell for cell in cells)
        parse_list = partial(_parse_list, "," if uses_commas else "|")
        return ColumnReader(column_name, parse_list, NULL_MARKERS)
    if cells and {cell.lower() for cell in cells} <= {"true", "false"}:
        return ColumnReader(column_name, parse_flag, MISSING_MARKERS)

    def is_date(text: str) -> object:
        return _DATE.fullmatch(text) or (_DATE_NAME.search(name) and _DATE_NUMBER.fullmatch(text))

    if _is_majority(cells, is_date):
        parse_date = DateParser(table, index, date_order)
        return _build_mixed_reader(
            column_name, is_date, lambda text: format_iso_timestamp(parse_date(text))
        )
    if any(map(_IDENTIFIER.match, cells)) or not _is_majority(cells, parse_number_candidates):
        missing_markers = NULL_MARKERS if cells else MISSING_MARKERS
        return ColumnReader(column_name, check_attribute, missing_markers)
    parse_float = NumberParser(table, index)
    return _build_mixed_reader(
        column_name, parse_number_candidates, lambda text: _narrow_to_integer(parse_float(text))
    )


def _build_mixed_reader(
    column_name: str, predicate: Callable[[str], object], parse: Callable[[str], object]
) -> ColumnReader:
    """Return a reader that applies `parse` where `predicate` holds, and keeps other text."""

    def parse_cell(text: str) -> object:
        return parse(text) if predicate(text) else check_attribute(text)

    return ColumnReader(column_name, parse_cell, MISSING_MARKERS)


def _narrow_to_integer(number: float) -> float:
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _is_majority(cells: Collection[str], predicate: Callable[[str], object]) -> bool:
    return sum(map(bool, map(predicate, cells))) > len(cells) / 2


def _is_json_list(text: str) -> bool:
    """Return whether `text` is a JSON array of scalars."""
    try:
        return text[0] == "[" and all(type(each) not in (dict, list) for each in orjson.loads(text))
    except orjson.JSONDecodeError:
        return False


def _parse_list(separator: str, text: str) -> object:
    if _is_json_list(text):
        return check_attribute([each for each in orjson.loads(text) if each is not None] or None)
    return check_attribute([value for part in text.split(separator) if (value := part.strip())])
