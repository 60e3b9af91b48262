"""Time units, parsing and formatting.

A timestamp is an integer number of microseconds since 1970, so comparisons are exact.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal, InvalidOperation

SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 24 * SECONDS_PER_HOUR
MICROSECONDS_PER_SECOND = 10**6
MICROSECONDS_PER_DAY = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND

MIN_UNIX_TIME = 10**8  # March 1973. A smaller number is a count, an index or a placeholder.
MAX_UNIX_SECONDS = 10**11  # the year 5138. A larger Unix time is in a smaller unit.

_UNITS_PER_SECOND = (1, 10**3, 10**6, 10**9)  # seconds to nanoseconds
_MAX_UNIX_TIME = MAX_UNIX_SECONDS * _UNITS_PER_SECOND[-1]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_COMPACT_DATE = re.compile(r"((?:19|20)\d{6})(\d{4}|\d{6})?(?:\.0)?")
_EXPECTED_FORMAT_MESSAGE = "expected a time like 2025-03-01T09:00:00Z, or Unix time from 1973 on"


def from_datetime(value: datetime) -> int:
    """Return the timestamp of `value`. A naive datetime is interpreted as UTC."""
    return (value - (_EPOCH if value.tzinfo else _NAIVE_EPOCH)) // _MICROSECOND


def to_datetime(timestamp: int) -> datetime:
    """Return `timestamp` as a UTC datetime, clamped to the years 1 to 9999."""
    try:
        return _EPOCH + timestamp * _MICROSECOND
    except OverflowError:  # a UTC offset can move a valid date just outside that range
        return (datetime.max if timestamp > 0 else datetime.min).replace(tzinfo=UTC)


def format_iso_timestamp(timestamp: int) -> str:
    """Format `timestamp` as RFC 3339 in UTC, or as a date if it is at midnight."""
    try:
        text = (_NAIVE_EPOCH + timestamp * _MICROSECOND).isoformat()
    except OverflowError:
        raise ValueError("this time is out of range") from None
    return f"{text}Z".removesuffix("T00:00:00Z")


def parse_timestamp(text: str, *, allow_ordinal: bool = False) -> int:
    """Parse `text` as RFC 3339, YYYYMMDD[hhmm[ss]], or Unix time in the unit its size implies.

    `allow_ordinal` accepts numbers below `MIN_UNIX_TIME`, as seconds.
    """
    if compact := _COMPACT_DATE.fullmatch(text):
        return _parse_iso_timestamp(f"{compact[1]}T{compact[2] or '00'}")
    try:
        number = Decimal(text)
    except InvalidOperation:
        return _parse_iso_timestamp(text)
    if not number.is_finite() or not 0 <= number < _MAX_UNIX_TIME:
        raise ValueError("this Unix time is out of range")
    if number < MIN_UNIX_TIME and not allow_ordinal:
        raise ValueError(f"{text} is too small for Unix time; {_EXPECTED_FORMAT_MESSAGE}")
    return int(number * MICROSECONDS_PER_SECOND / _infer_units_per_second(number))


def convert_to_seconds(number: float) -> float:
    """Convert `number`, which is YYYYMMDD or Unix time in any unit, to seconds since 1970."""
    if 1900_00_00 < number < 2100_00_00 and number.is_integer():
        with suppress(ValueError):
            return datetime.fromisoformat(f"{number:.0f}T00Z").timestamp()
    return number / _infer_units_per_second(number)


def _infer_units_per_second(unix_time: Decimal | float) -> int:
    """Return the coarsest resolution at which `unix_time` is below `MAX_UNIX_SECONDS`."""
    for units_per_second in _UNITS_PER_SECOND:
        if unix_time < MAX_UNIX_SECONDS * units_per_second:
            break
    return units_per_second


def _parse_iso_timestamp(text: str) -> int:
    try:
        return from_datetime(datetime.fromisoformat(text.upper()))
    except ValueError:
        raise ValueError(_EXPECTED_FORMAT_MESSAGE) from None
