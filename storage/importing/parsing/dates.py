"""Parsing of date and time columns, including locale and spreadsheet formats."""

import math
import re
import warnings
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Literal

from dateutil import parser

from domain.timestamps import (
    MICROSECONDS_PER_SECOND,
    MIN_UNIX_TIME,
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    from_datetime,
    parse_timestamp,
)
from storage.errors import BadFileError
from storage.importing.parsing.column_names import normalise_column_name
from storage.importing.parsing.table import Cell, Table

_YEAR_LAST = re.compile(r"(?<![\d:])(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b")
_COMPACT_DATE = re.compile(r"(19|20)\d{6}(\.0)?")
_NO_CENTURY = re.compile(r"\d\d-\d\d-\d\d\b")  # the year could be at either end
_TIME_SUFFIX = re.compile(r"\d\d?:\d\d.*")
_UNIX_TIME = re.compile(r"\d{9,}(\.\d+)?")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_SMALL_NUMBER = re.compile(r"\d{1,8}([.,]\d+)?")  # below MIN_UNIX_TIME
_FIVE_DIGITS = re.compile(r"\d{5}([.,]\d+)?")
_NUMBER_WITH_TIME = re.compile(r"\d{1,4} \d\d?:\d\d[\d:.]*$")
_SWAPPABLE_DATE = re.compile(r"\d{4}-(\d\d)-(?!\1)(\d\d)")
_MIN_SWAPPED_DATE_COUNT = 6  # so many dates, none after the 12th, are unlikely by chance
_TIME_OF_DAY = re.compile(
    r"(?<=[ T])([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?![\d:])"
)
_ZONE_NAME = re.compile(r"(?<=[-+]\d{4}) [A-Z]+$")  # Go's "+0100 CET"
_ZONE_OFFSET = re.compile(r"(?:GMT|UTC)(?=[-+]\d)")  # dateutil would invert its sign
_SERIAL_DATE = re.compile(r"[34]\d{4}([.,]\d+)?")  # a spreadsheet's days, from 1982 to 2036
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d{1,5}E\+\d+")
_SERIAL_DATE_OF_1970 = 25569
_MICROSECONDS_BY_DIGIT_COUNT = {9: 10**6, 10: 10**6, 13: 10**3, 16: 1}
_NO_YEAR = datetime.min

DateOrder = Literal["day-first", "month-first"]


def find_time_column(header: Sequence[str], date_index: int) -> int | None:
    """Return the index of the time-of-day column that belongs to the column `date_index`."""
    names = [normalise_column_name(name) for name in header]
    date_name = names[date_index]
    time_name = date_name.removesuffix("date") + "time"
    return names.index(time_name) if time_name in names and date_name.endswith("date") else None


def join_date_and_time(date: Cell, time: Cell) -> Cell:
    """Combine two cells. `time` may be a Unix time, or start with a spreadsheet's epoch date."""
    if date and time and (time_of_day := _TIME_SUFFIX.search(time)):
        return f"{date.strip()} {time_of_day[0]}"
    return time if time and _UNIX_TIME.fullmatch(time.strip()) else date


def parse_uniform_timestamps(texts: Sequence[str]) -> list[int] | None:
    """Parse `texts` if all are ISO dates, or all are integer Unix times in one unit."""
    if min(texts, default="") < "1":
        return None
    if {text[4:5] for text in texts} == {"-"}:
        try:
            return list(map(from_datetime, map(datetime.fromisoformat, texts)))
        except ValueError:
            return None
    unit = _MICROSECONDS_BY_DIGIT_COUNT.get(len(texts[0]))
    if unit and len(set(map(len, texts))) == 1 and "".join(texts).isdecimal():
        return [int(text) * unit for text in texts]
    return None


class DateParser:
    """Parses one column into Unix microseconds. The date order is the same for all its cells."""

    def __init__(self, table: Table, index: int, date_order: DateOrder | None) -> None:
        self._table = table
        self._index = index
        self._specified_order = date_order

    def __call__(self, text: str) -> int:
        if text[4:5] == "-" and (timestamps := parse_uniform_timestamps([text])):
            return timestamps[0]
        if _NO_CENTURY.match(text):
            raise ValueError("write the year with four digits")
        if _YEAR_LAST.search(text):
            return _parse_text_date(text, self._is_day_first)
        if _SERIAL_DATE.fullmatch(text) and self._has_serial_dates:
            days = float(text.replace(",", ".")) - _SERIAL_DATE_OF_1970
            return round(days * SECONDS_PER_DAY) * MICROSECONDS_PER_SECOND
        if _SMALL_NUMBER.fullmatch(text) and self._is_ordinal:
            return int(Decimal(text.replace(",", ".")) * MICROSECONDS_PER_SECOND)
        if _NUMBER.fullmatch(text):  # dateutil would parse 93 as 1993
            return parse_timestamp(text)
        if _NUMBER_WITH_TIME.match(text):
            raise ValueError("expected a date before the time of day")
        if ":" in text:
            return _parse_text_date(text)
        if _ROUNDED_NUMBER.fullmatch(text):
            raise ValueError("a spreadsheet has rounded this time; export the column as text")
        try:
            return parse_timestamp(text)
        except ValueError:
            return _parse_text_date(text)

    @cached_property
    def _has_serial_dates(self) -> bool:
        """Whether the small numbers are spreadsheet dates. A counter would exceed their range."""
        serial_count = 0
        other_count = 0
        for cell in filter(_SMALL_NUMBER.fullmatch, self._table.iterate_column(self._index)):
            if _SERIAL_DATE.fullmatch(cell):
                serial_count += 1
            elif _FIVE_DIGITS.fullmatch(cell):
                return False
            elif not _COMPACT_DATE.fullmatch(cell):
                other_count += 1
        return serial_count > other_count

    @cached_property
    def _is_ordinal(self) -> bool:
        """Whether the column is a counter. Otherwise a small number in it is invalid."""
        small_count = 0
        other_count = 0
        max_small_number = 0.0
        min_unix_time = math.inf
        for cell in self._table.iterate_column(self._index):
            if not _NUMBER.fullmatch(cell):
                if _is_text_date(cell):
                    return False
            elif _COMPACT_DATE.fullmatch(cell):
                other_count += 1
            elif (number := float(cell.replace(",", "."))) < MIN_UNIX_TIME:
                small_count += 1
                max_small_number = max(max_small_number, number)
            else:
                other_count += 1
                min_unix_time = min(min_unix_time, number)
        is_continuous = min_unix_time < 2 * max_small_number  # a counter may exceed MIN_UNIX_TIME
        return (small_count > other_count or is_continuous) and not self._has_serial_dates

    @cached_property
    def _is_day_first(self) -> bool:
        """Infer the date order, or raise `BadFileError` if it is ambiguous or inconsistent."""
        example_by_order: dict[DateOrder, str] = {}
        ambiguous_date = None
        dates = {cell.partition(":")[0] for cell in self._table.iterate_column(self._index)}
        for match in filter(None, map(_YEAR_LAST.search, sorted(dates))):
            first, second = map(int, match.group(1, 2))
            if min(first, second) <= 12 < max(first, second) <= 31:
                example_by_order["day-first" if first > 12 else "month-first"] = match[0]
            elif first != second:
                ambiguous_date = match[0]
        orders = {*example_by_order, *filter(None, [self._specified_order])}
        name = self._table.name
        if len(orders) > 1:
            examples = " and ".join(
                f"{date} is {order}" for order, date in example_by_order.items()
            )
            raise BadFileError(f"{name}: the dates disagree on their order: {examples}")
        if ambiguous_date and not orders:
            raise BadFileError(
                f"{name}: {ambiguous_date} could have the day or the month first; "
                "specify --dates day-first or --dates month-first"
            )
        if example_by_order and not ambiguous_date and _is_partially_converted(dates):
            (example,) = example_by_order.values()
            raise BadFileError(
                f"{name}: a spreadsheet has swapped day and month in the dates up to the 12th, "
                f"and left those like {example} as text; import the original"
            )
        return "day-first" in orders


def _is_text_date(text: str) -> bool:
    try:
        _parse_text_date(text)
    except ValueError:
        return False
    return True


def _is_partially_converted(dates: Iterable[str]) -> bool:
    """A spreadsheet with the other date order converts only the `dates` whose day is 12 or less."""
    matches = filter(None, map(_SWAPPABLE_DATE.match, dates))
    day_by_date = {match[0]: int(match[2]) for match in matches}
    return len(day_by_date) >= _MIN_SWAPPED_DATE_COUNT and max(day_by_date.values()) <= 12


def _parse_text_date(text: str, is_day_first: bool = False) -> int:
    """dateutil is slow, so it parses only the start of each half day, which is cached."""
    if not (time := _TIME_OF_DAY.search(text)):
        return _parse_with_dateutil(text, is_day_first)
    half_days, hours = divmod(int(time[1]), 12)
    start = f"{text[: time.start()]}{'12' if half_days else '00'}:00{text[time.end() :]}"
    seconds = float((time[3] or "0").replace(",", "."))
    seconds += hours * SECONDS_PER_HOUR + int(time[2]) * 60
    return _parse_with_dateutil(start, is_day_first) + round(seconds * MICROSECONDS_PER_SECOND)


@lru_cache(maxsize=2**15)
def _parse_with_dateutil(text: str, is_day_first: bool) -> int:
    try:
        with warnings.catch_warnings(action="error"):  # an unknown time zone only warns
            cleaned_text = _ZONE_OFFSET.sub("", _ZONE_NAME.sub("", text))
            parsed = parser.parse(cleaned_text, dayfirst=is_day_first, default=_NO_YEAR)
        if parsed.year > _NO_YEAR.year:
            return from_datetime(parsed)
    except ValueError, ArithmeticError, Warning:
        pass
    raise ValueError("expected a date like 2025-03-01 09:00:00 +01:00, or Unix time")
