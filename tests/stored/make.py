"""Write this release's store as a permanent fixture: `python -m tests.stored.make`.

The archive holds a synthetic shop as a SQLite file and a PostgreSQL dump, a version for each
model, and each version's responses. Never regenerate the archive of a published release.
"""

import json
import shutil
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.version import Version
from sqlalchemy import func, select

from models.registry import MODELS
from storage.database import open_database
from storage.database.schema import metadata
from tests.support.servers import create_postgres_database, find_postgres_executable, run_postgres
from tests.support.service import ADMIN_HEADERS, Nextpick
from tests.support.synthetic_data import write_clustered_events, write_rating_dataset

REQUESTS = [
    ("/recommend/u1", None),
    ("/recommend/u125", None),
    ("/similar/tea3", None),
    ("/session/next", {"items": ["pan1", "pan2"]}),
    ("/rank", {"user_id": "u2", "items": ["tea1", "pan1", "tea5"]}),
    ("/predict", {"user_id": "u2", "items": ["tea1", "pan1"]}),
]
SMALL_MODEL_SETTINGS = {"epochs": 2, "width": 8}


def fetch_responses_by_version(api, requests):
    """Activate each version in turn, and return its items for each (path, body) in `requests`."""
    responses = {}
    for record in api.request_json("/admin/models", headers=ADMIN_HEADERS)["models"]:
        name = record["version"]
        api.request_json(f"/admin/models/{name}/activate", {}, headers=ADMIN_HEADERS)
        responses[name] = [api.request_json(path, body)["items"] for path, body in requests]
    return responses


def count_rows_by_table(database_url):
    database = open_database(database_url)
    with database.open_connection() as connection:
        row_counts = {
            name: connection.scalar(select(func.count()).select_from(table))
            for name, table in metadata.tables.items()
        }
    database.engine.dispose()
    return row_counts


def build_set_options(model):
    """Return the `--set` options of `SMALL_MODEL_SETTINGS` that `model` accepts."""
    keys = ["epochs"]
    if model in MODELS:
        keys = MODELS[model].config_class.model_json_schema()["properties"]
    return [f"--set={key}={value}" for key, value in SMALL_MODEL_SETTINGS.items() if key in keys]


def populate_store(shop, models):
    """Import events, train each of `models`, and return the results that a later release needs."""
    write_rating_dataset(shop.directory)
    write_clustered_events(shop.directory / "clicks.csv")
    shop.run_command(
        "import", "ratings.csv", "clicks.csv", "--items", "items.csv", "--users", "users.csv"
    )
    for model in models:
        shop.run_command("train", "--model", model, "--force", *build_set_options(model))
    with shop.run_server() as api:
        api.put_records("/items", {"item_id": "tea4", "available": False})
        api.send_events("tea2", user_id="u1", session_id="s", event_id="kept")
        responses = fetch_responses_by_version(api, REQUESTS)
    row_counts = count_rows_by_table(shop.database_url)
    return {"questions": REQUESTS, "answers": responses, "rows": row_counts}


def main():
    with TemporaryDirectory() as directory, run_postgres() as server:
        output_directory = Path(directory, "archive")
        output_directory.mkdir()
        postgres_url = create_postgres_database(server.url)
        single_models = [name for name in MODELS if name not in ("blend", "bayes-mf")]
        for dialect, url, models in [
            ("sqlite", f"sqlite:///{directory}/log.db", ["auto", *single_models]),
            ("postgresql", postgres_url, ["auto"]),
        ]:
            shop = Nextpick(Path(directory, dialect), database_url=url, keep_versions=99)
            results = populate_store(shop, models)
            (output_directory / f"{dialect}.json").write_text(json.dumps(results))
            shutil.copytree(
                shop.directory / ".nextpick/models", output_directory / "models", dirs_exist_ok=True
            )
        with closing(sqlite3.connect(f"{directory}/log.db")) as source:
            source.execute(f"VACUUM INTO '{output_directory}/nextpick.db'")
        dump_options = ["-Fc", "-Z0", "-f", output_directory / "nextpick.dump"]
        subprocess.run(
            [find_postgres_executable("pg_dump"), *dump_options, postgres_url], check=True
        )
        release = Version(version("nextpick")).base_version
        with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz"), "w:xz") as archive:
            archive.add(output_directory, ".")


if __name__ == "__main__":
    main()
