"""Scheduling, retention and model expiry, with a clock that the tests control."""

import os
import time

import pytest

from app.experiments.design import Design
from app.jobs.maintenance import Maintenance
from app.jobs.schedule import RetrainingSchedule
from app.monitoring.storage_checks import check_storage
from app.settings import Settings
from domain.events import Event
from domain.timestamps import SECONDS_PER_DAY, SECONDS_PER_HOUR
from storage.model_store.store import ModelArtifact, ModelStore
from storage.repositories import events, experiments, jobs, served_lists, users, versions
from storage.transfer import rejects
from tests.support.database import count_stored_events


class Clock:
    def __init__(self):
        self.wall_time = time.time()
        self.monotonic_time = time.monotonic()

    def advance_time(self, seconds):
        self.wall_time += seconds
        self.monotonic_time += seconds


@pytest.fixture
def clock(database, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "time", lambda: clock.wall_time)
    monkeypatch.setattr(time, "monotonic", lambda: clock.monotonic_time)
    return clock


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path / "home", retention_days=30)


@pytest.fixture
def store(settings):
    (store := ModelStore(settings.models)).check_writable()
    return store


def send_aged_events(database, *ages_in_days):
    times = [time.time() - age * SECONDS_PER_DAY for age in ages_in_days]
    events.append_events(
        database, [Event(user_id="u", item_id="tea", timestamp=each) for each in times]
    )


def publish_version(database, store, tasks=("recommend",)):
    pipelines = {}
    for task in tasks:
        directory = versions.generate_directory_name(database, task)
        store.save_artifact(directory, ModelArtifact({}, [], {}))
        pipelines[task] = {"folder": directory, "trained_on": [0, 0, int(time.time() * 1e6)]}
    with database.begin_write(exclusive=True) as connection:
        return versions.publish_version(
            connection, versions.create_version_record(pipelines, (0, 0)), tasks
        )


def cancel_jobs(database):
    queued_jobs = jobs.list_unfinished_jobs(database)
    for job in queued_jobs:
        jobs.cancel_job(database, job["job_id"])
    return [job["request"] for job in queued_jobs]


def test_jobs_are_scheduled_after_clock_jumps_ahead_and_back(database, clock):
    send_aged_events(database, 1)
    schedule = RetrainingSchedule(database, SECONDS_PER_HOUR)
    clock.wall_time += 365 * SECONDS_PER_DAY
    schedule.enqueue_if_due()
    assert cancel_jobs(database) == [{}]
    clock.wall_time -= 365 * SECONDS_PER_DAY
    for elapsed_seconds, expected_requests in [
        (2 * SECONDS_PER_HOUR, [{}]),
        (SECONDS_PER_HOUR / 2, []),
        (SECONDS_PER_HOUR, [{}]),
    ]:
        clock.advance_time(elapsed_seconds)
        schedule.enqueue_if_due()
        assert cancel_jobs(database) == expected_requests
    assert jobs.list_recent_jobs(database, 1)[0]["created_at"] == clock.wall_time


@pytest.mark.parametrize("is_restarted", [False, True])
def test_clock_jump_deletes_no_events(database, settings, clock, is_restarted):
    send_aged_events(database, 31, 29, 1)
    (maintenance := Maintenance(settings, database)).run_due_tasks()
    assert count_stored_events(database) == 2
    for jump_seconds in (365 * SECONDS_PER_DAY, 0, -365 * SECONDS_PER_DAY):
        clock.wall_time += jump_seconds
        clock.advance_time(SECONDS_PER_HOUR)
        (Maintenance(settings, database) if is_restarted else maintenance).run_due_tasks()
        subjects = [subject for subject, _, _ in check_storage(database, settings)]
        assert count_stored_events(database) == 2
        assert ("clock" in subjects) == (jump_seconds >= 0)
    clock.advance_time(SECONDS_PER_DAY)
    maintenance.run_due_tasks()
    assert count_stored_events(database) == 1


def test_retention_resumes_after_long_downtime(database, settings, clock):
    send_aged_events(database, 15)
    clock.advance_time(20 * SECONDS_PER_DAY)
    (maintenance := Maintenance(settings, database)).run_due_tasks()
    assert count_stored_events(database) == 1
    clock.advance_time(8 * SECONDS_PER_DAY)
    maintenance.run_due_tasks()
    assert count_stored_events(database) == 0


def test_lists_logged_during_clock_jump_are_deleted(database, settings):
    future_id = f"{int((time.time() + 365 * SECONDS_PER_DAY) * 1000):012x}"
    log_fields = ("u", "recommend", None, None, None)
    rows = [
        served_lists.encode_list(each, log_fields, b"{}")
        for each in (future_id, served_lists.generate_request_id())
    ]
    served_lists.insert_lists(database, rows)
    Maintenance(settings, database).run_due_tasks()
    remaining_lists = users.read_user_data(database, "u")["shown"]
    assert [each["shown_at"] for each in remaining_lists] == [rows[1][1]]


@pytest.mark.parametrize(("retention_days", "expected_names"), [(0, ["1", "29"]), (7, ["1"])])
def test_old_rejects_files_are_deleted(database, tmp_path, retention_days, expected_names):
    for age_in_days in (1, 29, 31):
        rejects.append_rows(path := tmp_path / f"rejects/{age_in_days}.csv", [])
        os.utime(path, (0, time.time() - age_in_days * SECONDS_PER_DAY))
    Maintenance(Settings(home=tmp_path, retention_days=retention_days), database).run_due_tasks()
    assert [path.stem for path in rejects.list_files(tmp_path / "rejects")] == expected_names


def test_versions_trained_before_erasure_expire_within_30_days(database, settings, store, clock):
    first_version = publish_version(database, store, ["recommend", "session"])
    arms = [{"name": "old", "model_version": first_version.version}, {"name": "live"}]
    experiments.start_experiment(
        database, "launch", Design(name="launch", arms=arms).model_dump(), lambda _: None
    )
    maintenance = Maintenance(settings, database)

    def run_maintenance_after(days):
        clock.advance_time(days * SECONDS_PER_DAY)
        maintenance.run_due_tasks()
        return cancel_jobs(database)

    users.erase_user(database, "u")
    assert run_maintenance_after(0) == run_maintenance_after(22) == []
    publish_version(database, store)  # it inherits the session model
    users.erase_user(database, "u")  # this must not extend the deadline
    assert run_maintenance_after(1.5) == [{}]
    assert run_maintenance_after(6) == [{}]
    new_version = publish_version(database, store, ["recommend", "session"])
    assert run_maintenance_after(0.25) == []
    assert len(versions.list_versions(database)) == 3

    assert run_maintenance_after(0.25) == []
    assert versions.list_versions(database) == [new_version]
    assert versions.get_promotion_state(database)[:2] == (new_version.version, None)
    assert set(store.list_names()) == new_version.directories
    assert experiments.list_experiments(database)[0].stopped_at
    run_maintenance_after(100)
    assert versions.get_active_version(database) == new_version


def test_active_version_expires_even_if_retraining_fails(database, settings, store, clock):
    publish_version(database, store)
    users.erase_user(database, "u")
    (maintenance := Maintenance(settings, database)).run_due_tasks()
    clock.advance_time(30 * SECONDS_PER_DAY)
    maintenance.run_due_tasks()
    assert (versions.get_active_version(database), list(store.list_names())) == (None, [])
