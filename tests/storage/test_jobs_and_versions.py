"""The job queue, promotion, rollback and pruning."""

import time

import pytest

from storage.database import open_database
from storage.errors import JobOwnershipLostError
from storage.model_store.store import ModelArtifact, ModelStore
from storage.repositories import jobs, versions
from tests.support.servers import wait_until


def finish_job(database, run, status):
    with database.begin_write() as connection:
        jobs.update_job(connection, run, status=status)


def test_training_lock_is_exclusive(database, database_url):
    other_database = open_database(database_url)

    def is_lock_free():
        with other_database.try_training_lock() as is_acquired:
            return is_acquired

    with database.try_training_lock() as is_acquired:
        assert (is_acquired, is_lock_free()) == (True, False)
    wait_until(is_lock_free, 10)
    other_database.engine.dispose()


def test_jobs_are_claimed_in_order_and_equal_requests_are_deduplicated(database):
    first, second, repeated = (jobs.enqueue_job(database, {"model": name}) for name in "aba")
    assert (run := jobs.claim_job(database)).job_id == first == repeated
    assert jobs.enqueue_job(database, {"model": "a"}) != first  # it may have missed newer events
    finish_job(database, run, "promoted")
    jobs.cancel_job(database, first)
    assert jobs.find_job(database, first)["status"] == "promoted"
    assert jobs.claim_job(database).job_id == second


def test_abandoned_job_gets_three_attempts_and_earlier_runs_lose_ownership(database):
    job_id = jobs.enqueue_job(database, {})
    runs = [jobs.claim_job(database) for _ in range(3)]
    assert runs == [(job_id, 1), (job_id, 2), (job_id, 3)]
    with pytest.raises(JobOwnershipLostError):
        finish_job(database, runs[0], "promoted")
    assert jobs.claim_job(database) is None
    assert "was killed" in jobs.find_job(database, job_id)["reason"]


def test_killed_command_job_is_not_claimed_by_runner(database):
    run = jobs.start_command_job(database, {})
    assert jobs.claim_job(database) is None
    assert jobs.find_job(database, run.job_id)["status"] == "failed"


def test_replicas_schedule_only_one_job(database):
    jobs.enqueue_job_if_idle(
        database, time.time() - 60, {}
    )  # the store was created after that time
    assert jobs.list_unfinished_jobs(database) == []
    for _ in range(2):
        jobs.enqueue_job_if_idle(database, time.time(), {})
    assert [job["origin"] for job in jobs.list_unfinished_jobs(database)] == ["schedule"]


@pytest.fixture
def store(tmp_path):
    store = ModelStore(tmp_path / "models")
    store.check_writable()
    return store


@pytest.fixture
def publish_version(database, store):
    def publish_version(task="recommend", **options):
        directory = versions.generate_directory_name(database, task)
        store.save_artifact(directory, ModelArtifact({}, [], {}))
        draft = versions.create_version_record({task: {"folder": directory}}, (0, 0))
        with database.begin_write(exclusive=True) as connection:
            return versions.publish_version(connection, draft, [task], **options)

    return publish_version


def test_rollback_pauses_promotion_until_resumed(database, publish_version):
    first = publish_version()
    second = publish_version()
    third = publish_version(activate=False)
    versions.activate_version(database, third.version)
    assert versions.get_promotion_state(database) == (third.version, second.version, None)
    for _ in range(2):
        versions.activate_version(database, first.version)
    assert "models resume" in publish_version().held_because
    assert versions.get_promotion_state(database)[:2] == (first.version, third.version)
    assert publish_version(force=True) == versions.get_active_version(database)
    assert publish_version().held_because
    versions.resume_promotion(database)
    assert publish_version() == versions.get_active_version(database)


def test_pruning_keeps_active_and_previous_versions_and_their_directories(
    database, store, publish_version
):
    inherited = publish_version("session")
    previous = publish_version()
    active = publish_version()
    old = publish_version(activate=False)
    newest = publish_version(activate=False)
    store.save_artifact("foreign-directory", ModelArtifact({}, [], {}))
    unfinished = versions.generate_directory_name(database, "rank")
    store.save_artifact(unfinished, ModelArtifact({}, [], {}))
    run = jobs.start_command_job(database, {})
    assert versions.prune_versions(database, store, keep_count=1) == [
        old.version,
        inherited.version,
    ]
    expected_names = (
        previous.directories | active.directories | newest.directories | {"foreign-directory"}
    )
    assert inherited.directories < expected_names
    assert set(store.list_names()) == expected_names | {unfinished}
    finish_job(database, run, "failed")
    assert versions.prune_versions(database, store, keep_count=1) == []
    assert set(store.list_names()) == expected_names
