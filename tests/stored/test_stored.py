"""Each release's store must open without loss and return the same responses."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.stored.make import count_rows_by_table, fetch_responses_by_version
from tests.support.servers import find_postgres_executable
from tests.support.service import Nextpick


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("*.xz")), ids=lambda path: path.name
)
def test_released_store_opens_and_returns_same_responses(archive, database_url, tmp_path):
    with tarfile.open(archive) as files:
        files.extractall(home := tmp_path / "home", filter="data")
    if (kind := database_url.partition(":")[0]) == "sqlite":
        database_url = f"sqlite:///{home}/nextpick.db"
    else:
        restore = [find_postgres_executable("pg_restore"), "--no-owner", "-d", database_url]
        subprocess.run([*restore, home / "nextpick.dump"], check=True)
    recorded = json.loads((home / f"{kind}.json").read_text())
    assert count_rows_by_table(database_url).items() >= recorded["rows"].items()

    shop = Nextpick(tmp_path, home=home, database_url=database_url, retrain_seconds=0)
    with shop.run_server() as api:
        responses = fetch_responses_by_version(api, recorded["questions"])
        assert api.send_events("tea2", user_id="u1", event_id="kept")["duplicates"] == 1
    assert responses.keys() == recorded["answers"].keys()
    for version, expected_responses in recorded["answers"].items():
        for expected_items, items in zip(expected_responses, responses[version], strict=True):
            check_scores_match(get_scores(items), get_scores(expected_items))


def get_scores(items):
    return {item["item_id"]: item.get("score", item.get("rating")) for item in items}


def check_scores_match(scores, expected_scores):
    """Allow one different item, since another CPU's rounding may reorder a near tie at rank k."""
    common_ids = scores.keys() & expected_scores.keys()
    assert len(scores) == len(expected_scores) <= len(common_ids) + 1
    for item_id in common_ids:
        assert scores[item_id] == pytest.approx(expected_scores[item_id], rel=1e-3, abs=1e-3)
