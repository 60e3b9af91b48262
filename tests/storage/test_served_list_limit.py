"""The served-list log stays within its size limit, and leaves disk space for writes."""

import shutil
import time
from types import SimpleNamespace

import orjson
import pytest
from sqlalchemy import select

from app.monitoring.storage_checks import check_storage
from app.serving.responses import EncodedResponse, LogFields
from app.serving.served_list_logger import ServedListLogger
from app.settings import Settings
from storage.database import open_database, schema
from storage.repositories import experiments, served_lists, users

MAX_BYTES = 2**20
SUMMARY = orjson.dumps({"items": [f"café-{index}" for index in range(100)]})


def serve_lists(database, count, user_id="u", experiment=None):
    logger = ServedListLogger(database, log_all=True, max_bytes=MAX_BYTES)
    request_ids = [served_lists.generate_request_id() for _ in range(count)]
    for request_id in request_ids:
        log_fields = LogFields(user_id, "recommend", experiment=experiment, arm=experiment)
        logger.log_response(request_id, EncodedResponse(b"", SUMMARY, log_fields))
    logger.close()
    time.sleep(0.002)  # request ids are ordered by the millisecond
    return set(request_ids)


def read_request_ids(database):
    with database.open_connection() as connection:
        return set(connection.scalars(select(schema.shown.c.request_id)))


def get_levels(database):
    findings = check_storage(database, Settings(shown_megabytes=1))
    return {subject: level for subject, level, _ in findings}


def test_oldest_lists_are_evicted_at_size_limit(database):
    batches = [serve_lists(database, 300)]
    assert get_levels(database)["served lists"] == "ok"
    batches += [serve_lists(database, 300) for _ in range(4)]
    stored_ids = read_request_ids(database)
    assert batches[-1] <= stored_ids
    assert batches[0].isdisjoint(stored_ids)
    assert 0.7 * MAX_BYTES < len(stored_ids) * len(SUMMARY) < MAX_BYTES
    assert get_levels(database)["served lists"] == "warning"
    served_lists.delete_old_lists(database, time.time() + 1, keep_running_experiments=False)
    assert served_lists.get_usage(database, MAX_BYTES).used_bytes == 0


def test_lists_of_running_experiment_are_kept_and_new_ones_dropped(database):
    experiments.start_experiment(database, "launch", {}, lambda _: None)
    expected_ids = serve_lists(database, MAX_BYTES // (len(SUMMARY) + 300), experiment="launch")
    serve_lists(database, 300, experiment="launch")
    assert read_request_ids(database) == expected_ids
    assert get_levels(database)["served lists"] == "problem"


def test_size_estimate_covers_growth_of_sqlite_file(tmp_path):
    database = open_database(f"sqlite:///{tmp_path}/log.db")
    database.purge_deleted_rows()
    initial_bytes = (tmp_path / "log.db").stat().st_size
    log_fields = [(f"customer-{index}", "recommend", None, None, None) for index in range(2000)]
    served_lists.insert_lists(
        database,
        [
            served_lists.encode_list(
                served_lists.generate_request_id(), each, SUMMARY[:150] + b'"]}'
            )
            for each in log_fields
        ],
    )
    database.purge_deleted_rows()
    growth_bytes = (tmp_path / "log.db").stat().st_size - initial_bytes
    assert served_lists.get_usage(database, MAX_BYTES).used_bytes == pytest.approx(
        growth_bytes, rel=0.35
    )


def test_full_disk_evicts_lists_and_is_reported(tmp_path, monkeypatch):
    database = open_database(f"sqlite:///{tmp_path}/log.db")
    serve_lists(database, 300)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    serve_lists(database, 10)
    assert read_request_ids(database) == set()
    assert get_levels(database) == {"disk": "problem", "served lists": "problem"}


def test_buffered_list_of_erased_user_is_dropped_despite_clock_skew(database, monkeypatch):
    users.erase_user(database, "erased")
    monkeypatch.setattr(time, "time_ns", lambda: int((time.time() + 30) * 1e9))
    serve_lists(database, 1, "erased")
    expected_ids = serve_lists(database, 1, "other")
    assert read_request_ids(database) == expected_ids
