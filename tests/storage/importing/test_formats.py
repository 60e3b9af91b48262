"""Third-party exports, in every file format."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import zipfile
from compression import zstd
from datetime import datetime
from pathlib import Path

import duckdb
import openpyxl
import pytest

from storage.database import open_database
from storage.errors import BadFileError
from storage.importing.attributes import import_attributes
from storage.importing.events import import_events
from storage.importing.formats import decoder
from storage.importing.options import ImportOptions
from storage.repositories import catalogue
from tests.storage.importing.test_events import read_stored_columns

TIMESTAMP = 1740819600_000000  # 2025-03-01T09:00:00Z
RETAIL_CSV = """InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID,Country
700001,11111A,MUG,2,2025-03-01 09:00:00,3.5,19001.0,France
700002,007,TEA,1,2025-03-01 09:00:00,2,,France
C700003,11111A,damaged,1,2025-03-01 09:00:00,9,19001.0,France
"""
ORDER_LINES = [
    ("19001", "11111A", "purchase", "700001", None, TIMESTAMP),
    (None, "007", "purchase", "700002", "order:700002", TIMESTAMP),
    ("19001", "11111A", "return", "C700003", None, TIMESTAMP),
]


@pytest.fixture
def database(tmp_path):
    return open_database(f"sqlite:///{tmp_path}/log.db")


@pytest.fixture
def import_content(database, tmp_path):
    def import_content(content, kind="events", **options):
        file = tmp_path / "export"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        if kind == "events":
            return import_events(database, [file], {}, None, ImportOptions(**options))
        return import_attributes(database, kind, [file], {}, None, ImportOptions(**options))

    return import_content


def read_order_lines(database):
    return read_stored_columns(database, "item_id", "type", "order_id", "session_id", "timestamp")


def read_item_attributes(database):
    return {
        item_id: attributes for item_id, _, attributes, *_ in catalogue.read_all_items(database)
    }


def build_zip(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_typed_rows():
    header, *rows = csv.reader(RETAIL_CSV.splitlines())
    invoice_date = datetime(2025, 3, 1, 9)
    return header, [
        [
            *row[:3],
            int(row[3]),
            invoice_date,
            float(row[5]),
            float(row[6]) if row[6] else None,
            row[7],
        ]
        for row in rows
    ]


def build_workbook(_directory=None):
    """The second sheet overlaps the first, and its table starts at B3."""
    header, rows = build_typed_rows()
    book = openpyxl.Workbook()
    sheets = {
        "Notes": [["Exported in March"]],
        "2024": [header, *rows[:2]],
        "2025": [[], [], *([None, *row] for row in [header, *rows[1:]])],
    }
    for title, sheet_rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in sheet_rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def build_parquet(directory):
    header, rows = build_typed_rows()
    values = ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * len(rows))
    query = f"SELECT * FROM (VALUES {values}) t({', '.join(header)})"
    duckdb.execute(
        f"COPY ({query}) TO '{directory}/t.parquet'", [cell for row in rows for cell in row]
    )
    return (directory / "t.parquet").read_bytes()


def build_records():
    header, rows = build_typed_rows()
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    "build_content",
    [
        lambda _: RETAIL_CSV,
        *(
            lambda _, codec=codec: codec.compress(RETAIL_CSV.encode())
            for codec in (gzip, bz2, lzma, zstd)
        ),
        lambda _: build_zip(README="Our orders", orders=RETAIL_CSV, empty=""),
        lambda _: "\n".join(json.dumps(each, default=str) for each in build_records()),
        lambda _: json.dumps({"events": build_records()}, default=str, indent=2),
        build_workbook,
        build_parquet,
        lambda directory: gzip.compress(build_parquet(directory)),
        lambda _: build_zip(book=build_workbook()),
    ],
)
def test_order_export_is_imported_from_every_format(
    database, import_content, tmp_path, build_content
):
    assert import_content(build_content(tmp_path)).stored_count == 3
    assert read_order_lines(database) == ORDER_LINES
    assert read_item_attributes(database) == {
        "11111A": {"name": "MUG", "price": 3.5},
        "007": {"name": "TEA", "price": 2},
    }


@pytest.mark.parametrize(
    "build_content", [build_workbook, build_parquet, lambda _: zstd.compress(RETAIL_CSV.encode())]
)
def test_truncated_file_is_rejected(import_content, tmp_path, build_content):
    with pytest.raises(BadFileError):
        import_content(build_content(tmp_path)[:-30])


def test_sheets_option_selects_sheets(import_content):
    assert [
        file.read_count for file in import_content(build_workbook(), sheets=["2025"]).files
    ] == [2]
    with pytest.raises(BadFileError, match="no sheet '2026'; its sheets are"):
        import_content(build_workbook(), sheets=["2026"])


GORSE_FEEDBACK = (
    '{"FeedbackType":"buy","UserId":"u1","ItemId":"tea","Timestamp":"2025-03-01T09:00:00Z"}'
)


@pytest.mark.parametrize(
    "text",
    [
        GORSE_FEEDBACK,
        f"[{GORSE_FEEDBACK}]",
        "feedback_type,user_id,item_id,time_stamp\r\nbuy,u1,tea,2025-03-01 09:00:00 +0000 UTC",
        "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,EVENT_VALUE\nu1,tea,1740819600,buy,",
        "event_timestamp,event_name,user_id,user_pseudo_id,item_id\n1740819600000000,buy,u1,5,tea",
        "event_timestamp,event_name,user_id,user_pseudo_id,item_id\n1740819600000000,buy,,u1,tea",
        '{"event_name":"page_view","user_pseudo_id":"u1","items":[]}\n'
        * 2
        + '{"event_timestamp":1740819600000000,"event_name":"buy","user_pseudo_id":"u1",'
        '"ecommerce":{"transaction_id":"(not set)"},"items":[{"item_id":"tea"}]}',
    ],
)
def test_third_party_event_exports_are_imported(database, import_content, text):
    import_content(text)
    assert read_order_lines(database) == [("u1", "tea", "buy", None, None, TIMESTAMP)]


def test_shopify_order_fields_are_forward_filled(database, import_content):
    import_content("""\
Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem name,Lineitem sku
#71,jo@example.com,paid,2025-03-01 10:00:00 +0100,2,Tea,T1
#71,,,,1,Mug,
#72,,refunded,2025-03-01 10:00:00 +0100,1,Tea,T1
#72,,,,1,Pot,P1""")
    assert read_order_lines(database) == [
        ("jo@example.com", "T1", "purchase", "#71", None, TIMESTAMP),
        ("jo@example.com", "Mug", "purchase", "#71", None, TIMESTAMP),
        (None, "T1", "return", "#72", "order:#72", TIMESTAMP),
        (None, "P1", "return", "#72", "order:#72", TIMESTAMP),
    ]


def test_prefix_c_on_every_invoice_is_not_a_cancellation(database, import_content):
    import_content("invoice,sku\nC1,tea\nC2,mug")
    assert [event_type for _, _, event_type, *_ in read_order_lines(database)] == [
        "purchase",
        "purchase",
    ]


def test_event_file_overwrites_no_attribute_and_omits_customer_names(database, import_content):
    catalogue.upsert_items(database, [{"item_id": "tea", "attributes": {"Price": 7}}])
    import_content("user,item,name,category,price\nu,tea,Jo,drink,1\nu,mug,Jo,,2\nv,tea,Al,drink,1")
    assert read_item_attributes(database) == {
        "tea": {"Price": 7, "category": "drink"},
        "mug": {"price": 2},
    }


@pytest.mark.parametrize(
    "text",
    [
        '[{"ItemId":"tea","IsHidden":true,"Categories":["a","b"],"Labels":null,"Comment":"",'
        '"Timestamp":"2025-01-13T09:30:00Z"}]',
        "item_id,is_hidden,categories,time_stamp\ntea,true,a|b,2025-01-13 09:30:00 +0000 UTC",
        "ITEM_ID,available,CATEGORIES,TIMESTAMP\ntea,0,a|b,1736760600",
        "item_id:token\thidden\tcategories:token_seq\ttimestamp\ntea\t1\ta b\t13/1/2025 9:30 AM",
    ],
)
def test_third_party_item_exports_are_imported(database, import_content, text):
    import_content(text, "items")
    ((item_id, available, attributes, *_),) = catalogue.read_all_items(database)
    assert (item_id, available) == ("tea", False)
    assert list(attributes.values()) == [["a", "b"], "2025-01-13T09:30:00Z"]


def test_absent_json_key_keeps_stored_attribute(database, import_content):
    import_content('{"id":"a","attributes":{"x":1,"y":true}}\n{"id":"b","x":2}', "items")
    import_content('{"id":"a","x":null}\n{"id":"b","y":false}', "items")
    assert read_item_attributes(database) == {"a": {"y": True}, "b": {"x": 2, "y": False}}


def test_decimal_mark_comes_from_other_columns_or_option(database, import_content):
    import_content("user;item;qty;price\nu;a;1.200;2,5")
    with pytest.raises(BadFileError, match="--decimal comma"):
        import_content("user;item;qty\nu;b;1,200")
    import_content("user;item;qty\nu;b;1,200", decimal="point")
    assert read_stored_columns(database, "quantity") == [("u", 1200), ("u", 1200)]


def test_list_nested_in_item_is_not_expanded(database, import_content):
    import_content('{"products": [{"id": "kit", "items": [{"id": "part"}]}]}', "items")
    assert list(read_item_attributes(database)) == ["kit"]


def test_totals_row_is_rejected(database, import_content):
    assert import_content("sku,stock\na,1\nb,2\nTotal,3", "items").get_counts()["rejected"] == 1
    assert list(read_item_attributes(database)) == ["a", "b"]


def test_encoding_option_decodes_file(database, import_content):
    import_content("user,item\nu,café".encode("cp1252"), encoding="cp1252")
    assert read_stored_columns(database, "item_id") == [("u", "café")]


def test_rejects_file_contains_every_row_with_formulas_escaped(import_content, tmp_path):
    invalid_rows = "=1+1,,\n" * 11 + "u,1.23457E+12,\n"
    import_content(
        "user,item,note\n" + invalid_rows + "u,tea,\n" * 12, rejects_path=tmp_path / "bad.csv"
    )
    header, *rows = csv.reader((tmp_path / "bad.csv").read_text("utf-8-sig").splitlines())
    assert header[1:3] == ["line", "reason"]
    assert [row[1:4] for row in rows[:11]] == [
        [str(line), "the item_id is empty", "'=1+1"] for line in range(2, 13)
    ]
    assert "a spreadsheet has rounded this id" in rows[11][2]


def test_woocommerce_customer_zero_is_a_guest(database, import_content):
    import_content("Order ID,Order Status,Customer ID,SKU\n1,completed,0,a\n1,,,b\n2,completed,7,a")
    import_content("order_id,customer_id,sku\n3,0,a")
    assert read_stored_columns(database, "session_id") == [
        *[(None, "order:1")] * 2,
        ("7", None),
        ("0", None),
    ]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("order_id,name,sku\n1,Jo,a\n1,Jo,b", []),
        ("user,name,sku\n1,Jo,a\n2,Al,b\n3,Bo,a", []),
        ("user,title,sku\n1,Great,a\n1,Bad,b\n2,Fine,a", []),
        ("user,name,sku\n1,Tea,a\n2,Mug,b\n3,Tea,a", ["Tea", "Mug"]),
        ("user,name,sku\n1,Tea,a\n1,Mug,b", ["Tea", "Mug"]),
    ],
)
def test_name_column_is_item_attribute_only_if_it_depends_on_item(
    database, import_content, text, names
):
    import_content(text)
    assert [attributes["name"] for attributes in read_item_attributes(database).values()] == names


def test_false_markers_in_cancelled_at_are_not_cancellations(database, import_content):
    import_content("order_id,sku,cancelled_at\n1,a,0000-00-00\n2,a,FALSE\n3,a,0\n4,a,2025-03-01")
    assert [event_type for _, _, event_type, *_ in read_order_lines(database)] == [
        *["purchase"] * 3,
        "return",
    ]


def test_separated_digits_are_not_parsed_as_one_number(database, import_content):
    import_content("sku,sizes,height,in stock\na,38 40 42,5'10,instock", "items")
    assert read_item_attributes(database) == {"a": {"sizes": "38 40 42", "height": "5'10"}}


def test_json_number_ignores_decimal_mark_of_text_columns(database, import_content):
    import_content('{"user":1,"item":"a","price":1.125,"size":"2,5"}')
    assert read_stored_columns(database, "price") == [("1", 1.125)]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("\u4e00,user,item\n,u,café".encode("utf-16-le"), "utf-16-le"),  # starts like big-endian
        ("user,item\nu,café".encode("utf-8-sig"), "cp1252"),
    ],
)
def test_only_byte_order_mark_overrides_encoding_option(
    database, import_content, content, encoding
):
    import_content(content, encoding=encoding)
    assert read_stored_columns(database, "item_id") == [("u", "café")]


def test_decoder_directory_shadows_no_standard_module():
    module_names = {path.stem for path in Path(decoder.__file__).parent.glob("*.py")}
    assert module_names.isdisjoint(sys.stdlib_module_names)
