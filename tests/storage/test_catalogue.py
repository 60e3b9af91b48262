"""Item and user changes, and the import of their files."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from storage.database import open_database
from storage.errors import BadFileError
from storage.importing.attributes import import_attributes
from storage.repositories import catalogue, histories

CANONICAL_CSV = "item_id,name,price,tags,available\n007,Mug,3.5,a|b,true\nNA,NA,12,,false\n"
EXPECTED_ITEMS = [
    ("007", True, {"name": "Mug", "price": 3.5, "tags": ["a", "b"]}),
    ("NA", False, {"name": "NA", "price": 12}),
]


def read_items(database, since=0):
    with database.open_connection() as connection:
        items = catalogue.read_changed_items(connection, since)
    return [(item.item_id, item.is_available, item.attributes) for item in items]


def read_revisions(database, *user_ids):
    with database.open_connection() as connection:
        return histories.read_revisions(database, connection, user_ids)


def read_users(database):
    with database.open_connection() as connection:
        attributes_by_key = catalogue.read_user_attributes(database, connection)
    return {
        user: attributes_by_key.get(key) for user, key in histories.read_user_keys(database).items()
    }


def test_omitted_field_keeps_its_value_and_null_removes_it(database):
    first = {"item_id": "a", "available": False, "attributes": {"x": 1, "y": "\0é", "z": [True]}}
    assert catalogue.upsert_items(database, [first, {"item_id": "b"}]) == 2
    changes = [
        {"item_id": "a", "attributes": {"x": 5, "z": None}},
        {"item_id": "a", "group_id": "g"},
    ]
    assert catalogue.upsert_items(database, [*changes, {"item_id": "b"}]) == 1
    assert read_items(database) == [("a", False, {"x": 5, "y": "\0é"}), ("b", True, {})]
    assert read_items(database, since=1) == read_items(database)[:1]


def test_attribute_names_ignore_case_and_punctuation(database):
    for attributes in ({"shoe_size": 1, "colour": "red"}, {"Shoe Size": 2, "COLOUR": None}):
        catalogue.upsert_items(database, [{"item_id": "a", "attributes": attributes}])
    assert read_items(database) == [("a", True, {"Shoe Size": 2})]


def test_store_revision_changes_only_when_an_item_changes(database):
    revisions = [read_revisions(database).store_revision]
    for available in (True, True, False):
        catalogue.upsert_items(database, [{"item_id": "a", "available": available}])
        revisions.append(read_revisions(database).store_revision)
    assert revisions[0] != revisions[1] == revisions[2] != revisions[3]


def test_concurrent_changes_are_all_stored(database):
    def upsert_attribute(number):
        change = {"attributes": {f"a{number}": number}}
        catalogue.upsert_items(database, [{"item_id": "i", **change}])
        catalogue.upsert_users(database, [{"user_id": "u", **change}])

    before = read_revisions(database, "u")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(upsert_attribute, range(20)))
    expected_attributes = {f"a{number}": number for number in range(20)}
    assert read_items(database) == [("i", True, expected_attributes)]
    assert read_users(database) == {"u": expected_attributes}
    assert read_revisions(database, "u").users != before.users


@pytest.fixture
def sqlite_database(tmp_path):
    return open_database(f"sqlite:///{tmp_path}/log.db")


@pytest.fixture
def import_content(sqlite_database, tmp_path):
    def import_content(content, kind="items", **column_overrides):
        file = tmp_path / "file"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return import_attributes(sqlite_database, kind, [file], column_overrides)

    return import_content


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        "\ufeffProduct list\r\n\r\n" + CANONICAL_CSV.replace("\n", ",,\r\n"),
        CANONICAL_CSV.replace(",", ";").replace("3.5", "3,50 €"),
        CANONICAL_CSV.replace("3.5", "\uff13\uff0e\uff15"),
        CANONICAL_CSV.replace("item_id,name,price", "SKU,NAME, Price ").replace("true", "Yes"),
        CANONICAL_CSV.replace("item_id", "id:token")
        .replace("false", "out of stock")
        .replace("true", ""),
    ],
)
def test_dialects_import_the_same_items(sqlite_database, import_content, text):
    assert import_content(text).get_counts() == {
        "read": 2,
        "stored": 2,
        "duplicates": 0,
        "rejected": 0,
    }
    assert read_items(sqlite_database) == EXPECTED_ITEMS
    assert import_content(text).get_counts()["duplicates"] == 2


def test_empty_cell_removes_attribute_and_absent_column_keeps_it(sqlite_database, import_content):
    import_content(CANONICAL_CSV)
    import_content("Artikel,price,Shoe size\n007,,042\nNA,1,7", item_id="Artikel")
    assert read_items(sqlite_database) == [
        ("007", True, {"name": "Mug", "tags": ["a", "b"], "shoe_size": "042"}),
        ("NA", False, {"name": "NA", "price": 1, "shoe_size": "7"}),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "7|Été, L' (1995)|01-Jan-1995||http://x|0|1|0|0|0|1|0|0|0|0|0|0|0|0|0|0|0|0|0\n".encode(
            "latin-1"
        ),
        "7::Été, L' (1995)::Action|Comedy\n".encode("latin-1"),
        "7::Été, L' (1995)::Action|Comedy\n".encode(),
    ],
)
def test_movielens_movie_files_are_imported(sqlite_database, import_content, content):
    import_content(content)
    expected_attributes = {"title": "Été, L' (1995)", "year": 1995, "genres": ["Action", "Comedy"]}
    assert read_items(sqlite_database) == [("7", True, expected_attributes)]


@pytest.mark.parametrize(
    ("text", "occupation"), [("7|25|F|cook|02139", "cook"), ("7::F::25::3::02139", 3)]
)
def test_movielens_user_files_are_imported(sqlite_database, import_content, text, occupation):
    import_content(text, "users")
    assert read_users(sqlite_database) == {
        "7": {"age": 25, "gender": "F", "occupation": occupation, "zip": "02139"}
    }


def test_invalid_rows_are_reported_by_line(import_content):
    (report,) = import_content(CANONICAL_CSV + "x,,,,perhaps\n,Cup,,,\ny,Pot,,,\n").files
    assert [reason.partition(", ")[2] for reason in report.reasons] == [
        "line 4: available is 'perhaps': expected true or false",
        "line 5: the item_id is empty",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,price\nMug,1", "found no item_id column.*--kind items --map item_id="),
        ("id,Size,size\n1,2,3", "two columns are named"),
        ('id,price\n1,"1,234"', "could be a fraction or thousands"),
        (b"id,name\n1,caf\xe9", "expected UTF-8 text"),
    ],
)
def test_ambiguous_or_invalid_file_stores_nothing(
    sqlite_database, import_content, content, message
):
    with pytest.raises(BadFileError, match=message):
        import_content(content)
    assert read_items(sqlite_database) == []


@pytest.mark.parametrize("kind", ["items", "users"])
def test_dry_run_rejects_attributes_over_size_limit(tmp_path, kind):
    def validate_file(column_count):
        path = tmp_path / "file.csv"
        header = "".join(f",text{index}" for index in range(column_count))
        path.write_text(f"id{header}\na" + f",{'x' * 50_000}" * column_count)
        return import_attributes(None, kind, [path], {})

    assert validate_file(20).get_counts()["read"] == 1
    with pytest.raises(BadFileError, match="limit is 1,048,576"):
        validate_file(21)
