"""Parsing of cells into the values of fields."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import cached_property, partial
from itertools import islice
from typing import Any

from domain.attributes import check_attribute
from domain.events import MAX_ID_LENGTH, check_id
from domain.timestamps import from_datetime
from storage.errors import BadFileError
from storage.importing.parsing.dates import DateOrder, DateParser, parse_uniform_timestamps
from storage.importing.parsing.table import Cell, RowErrors, Table

NULL_MARKERS = {"null", "nan", "\\n"}  # as databases and data frames write null
MISSING_MARKERS = NULL_MARKERS | {"na", "n/a", "#n/a", "<na>", "nat", "none", "-", "(not set)"}
MISSING_MARKERS |= {"0001-01-01t00:00:00z", "0001-01-01 00:00:00 +0000 utc", "0000-00-00 00:00:00"}
MISSING_MARKERS |= {"0000-00-00"}
_MISSING_OWNER_MARKERS = NULL_MARKERS | {"#n/a", "<na>", "(not set)"}  # NA may be a real id
_MISSING_MARKERS_BY_FIELD = {
    "item_id": {"#n/a", "(not set)"},
    **dict.fromkeys(("user_id", "anonymous_id", "session_id"), _MISSING_OWNER_MARKERS),
    "cancelled_at": MISSING_MARKERS | {"0", "false", "no"},
}
_NUMBER_FIELDS = {"rating", "quantity", "price", "value", "position"}
_TEXT_FIELDS = {"name", "category", "brand", "status", "cancelled_at"}
_INFINITE_TIMESTAMP = from_datetime(datetime(9999, 1, 1))  # databases' sentinel for "never"
_SAMPLE_SIZE = 1000
_MAX_MEMOISED_CELLS = 2**18
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "in stock", "in_stock"), True),
    "instock": True,
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "out of stock", "out_of_stock"), False),
    "outofstock": False,
}
_UNDECODED_BYTE = re.compile(r"[\udc80-\udcff]")
_FLOAT_ID = re.compile(r"\d+[.,]00?")
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_CURRENCY = r"(USD|EUR|GBP|CHF|CAD|AUD|SEK|NOK|DKK|PLN|CZK|kr\.?|zł|Kč)"
_CURRENCY_OR_SPACING = re.compile(
    rf"(US|CA|AU|NZ|[ACR])?\$|[€£¥₹]|^{_CURRENCY}|{_CURRENCY}$"
    r"|(?<!\d)\s|\s(?!\d)|(?<=\d)[\s'’](?=\d{3}(?!\d))"  # between digits, only for thousands
)
_UNAMBIGUOUS_NUMBER = re.compile(r"\d{1,15}(\.(\d\d?|\d{4,}))?")
_ACCOUNTING_NEGATIVE = re.compile(r"^\((.+)\)$|^(.+)-$")
_PATTERN_BY_DECIMAL_MARK = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?"),
}


class ColumnReader(dict[Cell, Any]):
    """Parses the cells of one column, and memoises them, since most repeat an earlier cell."""

    def __init__(
        self, name: str, parse: Callable[[str], object], missing_markers: set[str]
    ) -> None:
        self._name = name.strip()
        self._parse = parse
        self._missing_markers = missing_markers

    def __missing__(self, cell: Cell) -> object:
        text = cell.strip() if cell else ""
        value = self._parse(text) if text and text.lower() not in self._missing_markers else None
        self[cell] = value
        return value

    def parse_cells(self, cells: Sequence[Cell], errors: RowErrors) -> list[Any]:
        """Return the values of `cells`: None if empty, or if invalid and so added to `errors`."""
        if len(self) > _MAX_MEMOISED_CELLS:
            self.clear()
        values: list[Any] = []
        remaining_values = map(self.__getitem__, cells)
        while True:
            try:
                values.extend(remaining_values)
                return values
            except ValueError as error:
                text = (cells[len(values)] or "").strip()
                reason = f"{self._name} is {text[:40]!r}: {error}{get_encoding_hint(text)}"
                errors.setdefault(len(values), reason)
                values.append(None)


class _IdReader(ColumnReader):
    def parse_cells(self, cells: Sequence[Cell], errors: RowErrors) -> list[Any]:
        """Ids are too many to memoise, so a batch that needs no conversion is validated at once."""
        ids = [*filter(None, cells)]
        text = " ".join(ids)
        is_clean = (
            text.isprintable()
            and not any(marker in text for marker in ("+", ".0", ",0"))
            and len(words := text.lower().split(" ")) == len(ids)
            and self._missing_markers.isdisjoint(words)
            and max(map(len, ids)) <= MAX_ID_LENGTH
        )
        return [cell or None for cell in cells] if is_clean else super().parse_cells(cells, errors)


class _TimestampReader(ColumnReader):
    def parse_cells(self, cells: Sequence[Cell], errors: RowErrors) -> list[Any]:
        """Timestamps rarely repeat, so the most common formats are parsed a batch at a time."""
        texts = [cell or "" for cell in cells]
        timestamps = parse_uniform_timestamps(texts) or super().parse_cells(cells, errors)
        if max(filter(None, timestamps), default=0) >= _INFINITE_TIMESTAMP:
            return [None if each and each >= _INFINITE_TIMESTAMP else each for each in timestamps]
        return timestamps


def build_field_reader(
    table: Table, field: str, index: int, date_order: DateOrder | None
) -> ColumnReader:
    """Return the reader of the column `index`, which contains `field`."""
    name = table.header[index]
    missing_markers = _MISSING_MARKERS_BY_FIELD.get(field, MISSING_MARKERS)
    if field == "timestamp":
        return _TimestampReader(name, DateParser(table, index, date_order), missing_markers)
    if field in _NUMBER_FIELDS:
        return ColumnReader(name, NumberParser(table, index), missing_markers)
    if field in _TEXT_FIELDS:
        return ColumnReader(name, partial(_parse_optional_text, table, name), missing_markers)
    if field in ("available", "hidden"):
        return ColumnReader(name, parse_flag, missing_markers)
    return _IdReader(name, _IdParser(table, index), missing_markers)


def parse_flag(text: str) -> bool:
    if (value := _FLAGS.get(text.lower())) is None:
        raise ValueError("expected true or false")
    return value


def get_encoding_hint(text: str) -> str:
    return "; try --encoding cp1252" if _UNDECODED_BYTE.search(text) else ""


def _parse_optional_text(table: Table, column_name: str, text: str) -> str | None:
    """Drop `text` if it is invalid, such as a name in another encoding, but keep its event."""
    try:
        check_attribute(text)
    except ValueError as error:
        table.notes.add(f"some of {column_name!r} is omitted: {error}{get_encoding_hint(text)}")
        return None
    return text


class _IdParser:
    """Keeps ids verbatim, unless the whole column was written as floats: 17850.0 is then 17850."""

    def __init__(self, table: Table, index: int) -> None:
        self._table = table
        self._index = index

    def __call__(self, text: str) -> str:
        if "+" in text and _ROUNDED_ID.fullmatch(text):
            raise ValueError("a spreadsheet has rounded this id; export the column as text")
        if text[-1] == "0" and _FLOAT_ID.fullmatch(text) and self._is_float_column:
            text = text.rstrip("0")[:-1]
        return check_id(text)

    @cached_property
    def _is_float_column(self) -> bool:
        cells = self._table.iterate_column(self._index)
        return all(_FLOAT_ID.fullmatch(cell) or cell.lower() in MISSING_MARKERS for cell in cells)


class NumberParser:
    """Accepts either decimal mark. The rest of the column, or of the file, disambiguates 1,234."""

    def __init__(self, table: Table, index: int) -> None:
        self._table = table
        self._index = index

    def __call__(self, text: str) -> float:
        if _UNAMBIGUOUS_NUMBER.fullmatch(text):
            return float(text)
        value_by_mark = parse_number_candidates(text)
        if not value_by_mark:
            raise ValueError("expected a number")
        if len(values := set(value_by_mark.values())) == 1:
            return values.pop()
        if not self._decimal_marks and "," not in text:
            return value_by_mark["."]
        if len(self._decimal_marks) != 1:
            raise BadFileError(
                f"{self._table.name}: in {self._table.header[self._index]!r}, {text} could be a "
                "fraction or thousands; specify --decimal comma or --decimal point"
            )
        (mark,) = self._decimal_marks
        return value_by_mark[mark]

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal mark that the user specified, or those that unambiguous cells use."""
        if self._table.decimal_mark:
            return {self._table.decimal_mark}
        cells = self._table.iterate_column(self._index)
        if column_marks := _collect_unambiguous_marks(map(parse_number_candidates, cells)):
            return column_marks
        if not self._table.is_all_text:  # a typed number has a point, whatever other columns use
            return set()
        file_marks = set[str]()
        for cells in map(self._table.iterate_column, range(len(self._table.header))):
            sample = [*map(parse_number_candidates, islice(cells, _SAMPLE_SIZE))]
            if all(sample):
                file_marks |= _collect_unambiguous_marks(sample)
        return file_marks if len(file_marks) == 1 else set()


def _collect_unambiguous_marks(candidates: Iterable[dict[str, float]]) -> set[str]:
    return {mark for each in candidates if len(each) == 1 for mark in each}


def parse_number_candidates(text: str) -> dict[str, float]:
    """Return the value of `text` for each decimal mark under which it is a valid number."""
    text = _CURRENCY_OR_SPACING.sub("", unicodedata.normalize("NFKC", text)).replace("−", "-")
    text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", text)
    value_by_mark = {}
    for mark, pattern in _PATTERN_BY_DECIMAL_MARK.items():
        if pattern.fullmatch(text) and re.match(r"[^eE]*\d", text):
            thousands_separator = "," if mark == "." else "."
            number = float(text.replace(thousands_separator, "").replace(",", "."))
            if math.isfinite(number):
                value_by_mark[mark] = number
    return value_by_mark
