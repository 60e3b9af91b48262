"""Timestamp parsing. A number that is not Unix time must not be parsed as a time in 1970."""

import pytest
from pydantic import ValidationError

from domain.attributes import parse_seconds
from domain.events import Event
from domain.timestamps import MICROSECONDS_PER_SECOND, format_iso_timestamp, parse_timestamp
from storage.database import open_database
from storage.importing.events import import_events
from tests.storage.importing.test_events import read_stored_columns


@pytest.mark.parametrize(
    ("timestamp", "expected"),
    [
        (20270104, "2027-01-04"),
        ("20270104", "2027-01-04"),
        (20270104.0, "2027-01-04"),
        (202701040930, "2027-01-04T09:30:00Z"),
        (20270104093005, "2027-01-04T09:30:05Z"),
        (1799055005, "2027-01-04T09:30:05Z"),
        (1799055005000, "2027-01-04T09:30:05Z"),
        ("1970-01-01T00:01:33Z", "1970-01-01T00:01:33Z"),
    ],
)
def test_live_timestamp_is_parsed(timestamp, expected):
    event = Event(user_id="u", item_id="a", timestamp=timestamp)
    assert format_iso_timestamp(event.timestamp) == expected


@pytest.mark.parametrize("timestamp", [0, 93, 2027, 270104, 45678.5, 20271304, "04012027"])
def test_live_timestamp_too_small_for_unix_time_is_rejected(timestamp):
    with pytest.raises(ValidationError, match="Unix time from 1973 on"):
        Event(user_id="u", item_id="a", timestamp=timestamp)


@pytest.mark.parametrize(
    "text",
    [
        "1799020800",
        "1799020800000",
        "1799020800000000",
        "1799020800000000000",
        "20270104",
        "2027-01-04",
        "2027-01-04t01:00:00+01:00",
    ],
)
def test_attributes_and_events_parse_the_same_time(text):
    expected_seconds = 1799020800
    assert parse_seconds(text) == expected_seconds
    assert parse_timestamp(text) == expected_seconds * MICROSECONDS_PER_SECOND


@pytest.mark.parametrize("text", ["", "red", "2027-13-04", "2027-w01-1"])
def test_attribute_that_is_not_a_time_is_parsed_as_none(text):
    assert parse_seconds(text) is None


def import_timestamps(directory, cells, header="timestamp"):
    """Import one event per entry of `cells`. Return the stored timestamps and rejection reasons."""
    database = open_database(f"sqlite:///{directory}/log.db")
    rows = "".join(f"u,item{index},{cell}\n" for index, cell in enumerate(cells))
    path = directory / "log.csv"
    path.write_text(f"user_id,item_id,{header}\n{rows}")
    report = import_events(database, [path], {})
    timestamps = [timestamp for _, timestamp in read_stored_columns(database, "timestamp")]
    return timestamps, report.files[0].reasons


@pytest.mark.parametrize(
    "cells",
    [
        ["29-01-2025 00:00", "12-03-2025 00:00", "93"],
        ["2025-01-29", "2025-03-12", "0"],
        ["2025-01-29", "2025-03-12", "-93"],
        ["1738108800", "1741737600", "93"],
        ["20250129", "20250312", "4012027"],
        ["45686", "45728", "93"],
    ],
)
def test_small_number_among_dates_is_rejected(tmp_path, cells):
    timestamps, (reason,) = import_timestamps(tmp_path, cells)
    assert list(map(format_iso_timestamp, timestamps)) == ["2025-01-29", "2025-03-12"]
    assert f"line 4: timestamp is '{cells[2]}'" in reason


def test_small_number_with_a_time_of_day_is_rejected(tmp_path):
    cells = ["2025-01-29,07:01", "93,07:01"]
    timestamps, reasons = import_timestamps(tmp_path, cells, header="date,time")
    assert list(map(format_iso_timestamp, timestamps)) == ["2025-01-29T07:01:00Z"]
    assert len(reasons) == 1


@pytest.mark.parametrize(
    "seconds",
    [
        [0, 1, 93],
        [25_000, 35_000, 45_000],
        [5, 9_000_000, 20_150_312],
        [90_000_000, 110_000_000, 300_000_000],
    ],
)
def test_ordinal_column_is_parsed_as_seconds(tmp_path, seconds):
    expected = [second * MICROSECONDS_PER_SECOND for second in seconds]
    assert import_timestamps(tmp_path, seconds) == (expected, [])
