"""Event files in the dialects of spreadsheets and exports."""

import gzip

import pytest

from storage.database import open_database
from storage.errors import BadFileError
from storage.importing.events import import_events
from storage.repositories import histories

CANONICAL_CSV = "user_id,item_id,rating,timestamp\n7,31,4.5,1740819600\n8,32,3,1741856400\n"
EVENTS = [("7", "31", 4.5, 1740819600_000000), ("8", "32", 3.0, 1741856400_000000)]


def replace_timestamps(first, second):
    return CANONICAL_CSV.replace("1740819600", first).replace("1741856400", second)


@pytest.fixture
def database(tmp_path):
    return open_database(f"sqlite:///{tmp_path}/log.db")


@pytest.fixture
def import_text(database, tmp_path):
    def import_text(content, name="log.csv", date_order=None, **column_overrides):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return import_events(database, [tmp_path / name], column_overrides, date_order)

    return import_text


def read_stored_columns(database, *columns):
    user_ids = {key: user_id for user_id, key in histories.read_user_keys(database).items()}
    (batch,) = histories.stream_columns(database, ["user_key", *columns])
    return list(zip(map(user_ids.get, batch.pop("user_key")), *batch.values(), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace(",", ";").replace("4.5", "4,5"),
        CANONICAL_CSV.replace(",", "|"),
        CANONICAL_CSV.replace(",", " , "),
        CANONICAL_CSV.replace(",", " "),
        CANONICAL_CSV.replace("\n", ",,\n,,,,,\n\n"),
        "User item export\nMarch 2025,,,\n\n" + CANONICAL_CSV,
        CANONICAL_CSV.replace("\n8", "\nuser_id,item_id,rating,timestamp\n8"),
        CANONICAL_CSV.replace("user_id,item_id,rating", '"Customer ID",movieId,RATING'),
        CANONICAL_CSV.replace("user_id,item_id,rating", "user_id:token,item_id:token,rating:float"),
        CANONICAL_CSV.replace("\n7,", "\n7.0,").replace("\n8,", "\n8.0,"),
        CANONICAL_CSV.partition("\n")[2].replace(",", "\t"),
        CANONICAL_CSV.partition("\n")[2].replace(",", "::"),
        "Ratings\t\t\t\n7.0\t31.0\t4.5\t1740819600.0\n8.0\t32.0\t3.0\t1741856400.0",
        replace_timestamps("1740819600000", "1741856400000000"),
        replace_timestamps("2025-03-01T10:00:00+01:00", "2025-03-13 09:00"),
        replace_timestamps("2025-03-01 10:00:00 +0100 CET", "2025-03-13 09:00:00 +0000 UTC"),
        replace_timestamps("01/03/2025 09:00", "13/03/2025 09:00"),
        replace_timestamps("3/1/25 9:00 AM", "3/13/25 9:00 AM"),
        replace_timestamps("1 Mar 2025 10:00 GMT+1", "2025/03/13 09:00"),
        replace_timestamps("20250301090000", "202503130900"),
        replace_timestamps("2025-03-01,9:00", "2025-03-13,09:00:00").replace(
            "timestamp", "Date,Time"
        ),
        replace_timestamps("45717.375", "45729.375"),
        replace_timestamps("45717.375", "2025-03-13 09:00"),
        replace_timestamps("2025-03-01,1899-12-30 09:00:00", "20250313,1741856400").replace(
            "timestamp", "event_date,event_time"
        ),
        replace_timestamps('"01/03/2025 09:00:00,0"', "13/03/2025 09:00"),
        *(CANONICAL_CSV.encode(encoding) for encoding in ("utf-16", "utf-32")),
        *(f"\ufeff{CANONICAL_CSV}".encode(encoding) for encoding in ("utf-16-be", "utf-32-be")),
        CANONICAL_CSV.replace("\n8", '\n\ufeff"user_id",item_id,rating,timestamp\n8'),
    ],
)
def test_dialects_import_the_same_events(database, import_text, text):
    assert import_text(text).get_counts() == {
        "read": 2,
        "stored": 2,
        "duplicates": 0,
        "rejected": 0,
    }
    assert read_stored_columns(database, "item_id", "rating", "timestamp") == EVENTS


def test_gzip_file_is_imported_unless_truncated(import_text):
    assert import_text(gzip.compress(CANONICAL_CSV.encode()), "log.csv.GZ").stored_count == 2
    with pytest.raises(BadFileError, match=r"cut\.gz: Compressed file ended"):
        import_text(gzip.compress(CANONICAL_CSV.encode())[:-12], "cut.gz")


def test_ambiguous_date_order_requires_flag(database, import_text):
    text = replace_timestamps("01/03/2025 09:00", "02/03/2025 09:00")
    with pytest.raises(BadFileError, match="--dates day-first"):
        import_text(text)
    import_text(text, date_order="day-first")
    assert read_stored_columns(database, "timestamp")[0] == ("7", 1740819600_000000)


@pytest.mark.parametrize(
    ("cells", "prices"),
    [
        (["1.234", "2"], [1.234, 2]),
        (["1.234", "2,5"], [1234, 2.5]),
        (["1,234", "$2.50", "NA"], [1234, 2.5, None]),
        (["(2.5)", "3-", "−4"], [-2.5, -3, -4]),
        (["1 234,50 €", "1,234"], [1234.5, 1.234]),
        (["3,50 kr", "R$ 2,00", "CHF 1'200"], [3.5, 2, 1200]),
    ],
)
def test_decimal_mark_is_inferred_from_column(database, import_text, cells, prices):
    import_text("user;item;price\n" + "\n".join(f"u;i;{cell}" for cell in cells))
    assert [price for _, price in read_stored_columns(database, "price")] == prices


def test_column_override_selects_or_ignores_column(database, import_text):
    import_text("who,user,item,date\nu,x,tea,someday", user_id="Who", timestamp="")
    assert read_stored_columns(database, "item_id", "timestamp") == [("u", "tea", None)]


def test_invalid_rows_are_counted_and_reported_by_line(import_text):
    invalid_rows = (
        b'u,,5,\nu,tea,five,\n\nu,caf\xe9,5,\n,tea,5,\nu,tea\nu,"t\nea",5,\nu,tea,5,10:30\n'
    )
    report = import_text(b"user,item,rating,time\n" + invalid_rows + b"u,tea,5,\n" * 7)
    assert report.get_counts() == {"read": 14, "stored": 7, "duplicates": 0, "rejected": 7}
    assert [reason.partition("csv, ")[2][:48] for reason in report.files[0].reasons] == [
        "line 2: the item_id is empty",
        "line 3: rating is 'five': expected a number",
        "line 5: item is 'caf\\udce9': expected UTF-8 text",
        "line 6: an event needs a user_id, a session_id o",
        "line 7: expected 4 cells, found 2",
        "line 8: item is 't\\nea': control characters are ",
        "line 10: time is '10:30': expected a date like 2",
    ]


@pytest.mark.parametrize(
    ("content", "column_overrides", "message"),
    [
        ("\n\n", {}, "the file is empty"),
        ("user,item\n", {}, "no rows under the header"),
        ("user,thing\nu,tea", {}, "no item_id column.*'thing'.*--map item_id=COLUMN"),
        ("user,item,Item\nu,a,b", {}, "two columns are named 'item'"),
        (CANONICAL_CSV, {"item_id": "sku"}, "there is no column 'sku'"),
        (CANONICAL_CSV, {"itme": "item_id"}, "there is no field 'itme'"),
        (CANONICAL_CSV.encode("utf-16-le"), {}, "not UTF-8 text"),
        ("user;item;price\nu;i;3 €".encode("cp1252"), {}, "try --encoding cp1252"),
        ("user,item\nu,a\nitem,user\nb,v", {}, "line 3: the columns change order"),
        ("order id,item id,product id\n1,901,a\n2,902,a", {}, "--map 'item_id=product id'"),
        (
            "user,item,date\nu,a,13/03/2025" + "".join(f"\nu,a,2025-0{n}-03" for n in range(1, 9)),
            {},
            "a spreadsheet has swapped day and month",
        ),
        (replace_timestamps("soon", "later"), {}, "2 of 2 rows are bad, so nothing was stored"),
        (replace_timestamps("25-03-01", "25-03-13"), {}, "write the year with four digits"),
        ('user\titem\tnote\nu\ta\t"Al\nu\tb\t\nu\tc\t12"', {}, "line 2: a quoted cell spans"),
        (replace_timestamps("13/01/2025", "01/13/2025"), {}, "the dates disagree"),
        ("user;item;price\nu;i;1,234", {}, "1,234 could be a fraction or thousands"),
    ],
)
def test_invalid_file_raises_cause_and_stores_nothing(
    database, import_text, content, column_overrides, message
):
    with pytest.raises(BadFileError, match=message):
        import_text(content, **column_overrides)
    assert histories.get_log_position(database)[0] == 0


def test_null_markers_are_not_stored_as_ids(database, import_text):
    import_text("user,session,item,order_id,event_id\nNULL,s,a,NULL,\\N\nNA,NaN,a,n/a,\\N")
    assert read_stored_columns(database, "session_id", "order_id", "event_id") == [
        (None, "s", None, None),
        ("NA", None, None, None),
    ]


def test_missing_cell_does_not_prevent_serial_date_detection(database, import_text):
    import_text("user;item;date\nu;a;45717\nu;b;#N/A\nu;c;13/03/2025 09:00:00,5")
    times = [time for _, time in read_stored_columns(database, "timestamp")]
    assert times == [1740787200_000000, None, 1741856400_500000]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Kunde,order id,sku,date\nu,1,a,2025-03-01", "--map user_id=COLUMN"),
        (
            "user,order id,sku,date,Type" + "\nu,1,a,2025-03-01,Hat\nu,1,b,2025-03-01,Cap" * 2,
            "--map category=type",
        ),
        ("user,sku,Datum\nu,a,2025-03-01", "--map timestamp=COLUMN"),
        ("user,sku,date\nu,a,250301", "read as Unix time, and end at 1970-01-03"),
        ("user,sku,date,brand\nu,a,2025-03-01,Käse".encode("cp1252"), "--encoding cp1252"),
    ],
)
def test_unmapped_or_dropped_data_produces_note(import_text, content, note):
    (actual_note,) = import_text(content).notes
    assert note in actual_note
    assert import_text(CANONICAL_CSV).notes == []


def test_year_9999_is_stored_as_null_timestamp(database, import_text):
    import_text("user,item,date\nu,a,9999-12-31 23:00-05:00\nu,c,2025-03-01 09:00")
    assert [time for _, time in read_stored_columns(database, "timestamp")] == [
        None,
        1740819600_000000,
    ]


def test_text_column_named_weight_is_not_read_as_value(import_text):
    assert import_text("user,item,weight\nu,a,2 kg").stored_count == 1


def test_dry_run_samples_first_events_and_validates_all(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("user,item,rating\n" + "u,a,5\n" * 13_000 + "u,,5\n")
    report = import_events(None, [path], {})
    assert sum(len(columns["rating"]) for columns in report.event_sample) == 10_000
    assert report.get_counts() == {"read": 13_001, "stored": 0, "duplicates": 0, "rejected": 1}
