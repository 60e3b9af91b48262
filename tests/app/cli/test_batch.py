"""`nextpick recommend` writes the same lists as the service returns."""

import csv
from contextlib import chdir

import duckdb
import pytest

from app.batch import output
from app.batch.recommend import load_batch_context
from app.cli.recommend import write_recommendations
from engine.queries import QueryResult
from storage.repositories.users import USER_ID_BATCH_SIZE
from tests.support.service import ADMIN_HEADERS, Nextpick
from tests.support.synthetic_data import write_clustered_events
from training.fit.ray_executor import RayExecutor

pytestmark = pytest.mark.slow

USER_COUNT = 2 * USER_ID_BATCH_SIZE + 1


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    shop = Nextpick(tmp_path_factory.mktemp("bulk"))
    rows = (
        f"{category}{index},{category},{index}"
        for category in ("tea", "pan")
        for index in range(20)
    )
    (shop.directory / "items.csv").write_text("\n".join(["id,category,price", *rows]))
    shop.run_command(
        "import",
        write_clustered_events(shop.directory / "log.csv", USER_COUNT),
        "--items",
        "items.csv",
    )
    shop.run_command("train", "--model", "item-knn")
    with shop.run_server() as client:
        client.shop = shop
        client.send_events("pan3", user_id="late")
        client.send_events("tea3", user_id="cookie")
        client.request_json("/users/late/merge", {"from": "cookie"}, headers=ADMIN_HEADERS)
        client.put_records("/items", {"item_id": "tea7", "available": False})
        scenario = {"k": 4, "pinned": ["pan19"], "blocked": ["tea8"]}
        client.put("/admin/scenarios/mail", json=scenario, headers=ADMIN_HEADERS).raise_for_status()
        yield client


def fetch_served_rows(api, user_ids, **options):
    lists = api.request_json("/recommend", {"user_ids": user_ids, **options})["results"]
    return [
        (user, rank, item["item_id"], pytest.approx(item["score"], abs=2e-6), result["source"])
        for user, result in zip(user_ids, lists, strict=True)
        for rank, item in enumerate(result["items"], 1)
    ]


def read_parquet(path):
    return duckdb.read_parquet(str(path)).fetchall()


def test_all_users_output_equals_served_lists(api):
    api.shop.run_command("recommend", "--all", "--out", "all.parquet", "--workers", 2)
    user_ids = [*(f"u{index}" for index in range(USER_COUNT)), "late"]
    expected = [
        row for batch in (user_ids[:600], user_ids[600:]) for row in fetch_served_rows(api, batch)
    ]
    actual_rows = read_parquet(api.shop.directory / "all.parquet")
    assert sorted(actual_rows) == sorted(expected, key=lambda row: row[:2])


def test_named_users_output_equals_served_lists_with_every_option(api):
    options = {"scenario": "mail", "k": 6, "seen": "include", "filter": "price > 5"}
    options |= {"boost": "category == 'pan' ^ 3", "diversify": "category:4"}
    user_ids = ["u1", "unknown", "late"]
    flags = (f"--{name}={value}" for name, value in options.items())
    header, *rows = csv.reader(
        api.shop.run_command("recommend", *user_ids, *flags).stdout.splitlines()
    )
    assert header == ["user_id", "rank", "item_id", "score", "source"]
    actual_rows = [
        (user, int(rank), item, float(score), source) for user, rank, item, score, source in rows
    ]
    assert actual_rows == fetch_served_rows(api, user_ids, **options)
    assert len(actual_rows) == 18


def test_ray_run_resolves_relative_database_path_and_keeps_stdout_clean(
    api, tmp_path, monkeypatch, capsys
):
    def fake_ray_map(_self, function, spec, batches, **_options):
        batch = next(batches)
        print("(raylet) a node has been marked dead")
        load_batch_context.cache_clear()
        with chdir(tmp_path):
            yield function(spec, batch)

    monkeypatch.setattr(RayExecutor, "map_tasks", fake_ray_map)
    monkeypatch.setenv("NEXTPICK_RAY_ADDRESS", "unused")
    monkeypatch.setenv("NEXTPICK_DATABASE_URL", "sqlite:///.nextpick/nextpick.db")
    monkeypatch.chdir(api.shop.directory)
    write_recommendations(all_users=True, k=1)
    rows = [*csv.reader(capsys.readouterr().out.splitlines())]
    assert [len(row) for row in rows] == [5] * (1 + USER_ID_BATCH_SIZE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--all"),
        (["--all", "--out", "lists.xlsx"], ".parquet"),
        (["--all", "--k", 0], "--k"),
        (["--all", "--filter", "colour == 1"], "no item has"),
    ],
)
def test_invalid_arguments_are_rejected(api, arguments, message):
    result = api.shop.run_command("recommend", *arguments, exit_code=2)
    assert (message in result.stderr, result.stdout) == (True, "")


def test_ids_are_unchanged_in_parquet_and_formula_escaped_in_csv(tmp_path):
    ids = ["=1+1", " @x", "'q", '"茶", a\\', "007", "NULL", "#1", " "]
    results = [QueryResult([(item_id, 1e-6)], "model") for item_id in ids]
    directory = tmp_path / "user_id=[a]*"
    directory.mkdir()
    chunk = output.encode_csv_rows(ids, results, escape_formulas=False)
    output.write_output_file(directory / "lists.parquet", [chunk])
    actual_rows = read_parquet((directory / "lists.parquet").rename(tmp_path / "lists.parquet"))
    assert actual_rows == [(item_id, 1, item_id, 1e-6, "model") for item_id in ids]
    text = output.encode_csv_rows(ids, results, escape_formulas=True).decode()
    escaped_ids = ["'=1+1", "' @x", "''q", *ids[3:]]
    assert [row[:3] for row in csv.reader(text.splitlines())] == [
        [text, "1", text] for text in escaped_ids
    ]


def test_failed_write_preserves_existing_file_and_leaves_no_temporary_files(tmp_path):
    def generate_chunks():
        yield b"u,1,i,1.0,model\n"
        raise MemoryError

    path = tmp_path / "lists.csv"
    path.write_text("earlier")
    with pytest.raises(MemoryError):
        output.write_output_file(path, generate_chunks())
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], "earlier")


def test_duckdb_interrupt_raises_keyboard_interrupt(tmp_path, monkeypatch):
    def raise_interrupt(*_arguments, **_options):
        raise RuntimeError("Query interrupted")

    monkeypatch.setattr(duckdb.DuckDBPyRelation, "write_parquet", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        output.write_output_file(tmp_path / "lists.parquet", [])
    assert not [*tmp_path.iterdir()]
