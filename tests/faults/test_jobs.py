"""Training jobs under schedules, cancellations, restarts and kills."""

import random
import resource
import sys
import time

import pytest

from tests.support.servers import wait_until
from tests.support.service import (
    ADMIN_HEADERS,
    find_child_processes,
    has_exited,
    wait_for_training_process,
)
from tests.support.traffic import generate_traffic

LONG_JOB = {"model": "dccf", "set": {"epochs": 10_000, "patience": 10_000}}


def wait_for_job_progress(api, job_path):
    wait_until(lambda: api.get_job(job_path)["progress"] > 0)


def cancel_job(api, job_path):
    return api.request_json(f"{job_path}/cancel", {}, headers=ADMIN_HEADERS)


def test_killed_cancelled_or_diverged_job_leaves_active_model_serving(create_trained_shop):
    shop = create_trained_shop()
    with shop.run_server() as api, generate_traffic(shop, api.base_url.port) as traffic:
        for _ in range(2):
            job_path = api.start_job(**LONG_JOB)
            trainer = wait_for_training_process(api.process)
            time.sleep(6 * random.random())
            trainer.kill()
            assert "killed by signal 9" in api.wait_for_job(job_path)["reason"]

        job_path = api.start_job(**LONG_JOB)
        queued_job_path = api.start_job()
        wait_for_job_progress(api, job_path)
        trainer = wait_for_training_process(api.process)
        assert trainer.nice() >= 10
        assert cancel_job(api, queued_job_path)["status"] == "cancelled"
        shop.run_command("jobs", "cancel", job_path.rpartition("/")[2])
        wait_until(lambda: has_exited(trainer))

        diverging_settings = {"learning_rate": 1e30, "normalise": False}
        job_path = api.start_job(model="dccf", set=diverging_settings, force=True)
        job = api.wait_for_job(job_path)
        assert job["status"] == "held"
        assert "diverged" in job["reason"]
        assert api.post(f"{job_path}/cancel", headers=ADMIN_HEADERS).status_code == 409
        metrics = api.get_metrics()
    counts = [metrics[f"jobs_total {status}"] for status in ("failed", "cancelled", "held")]
    assert counts == [2, 2, 1]
    assert len(traffic.model_versions) == 1
    assert set(traffic.read_statuses) == {200}


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_job_that_runs_out_of_memory_reports_the_reason(create_trained_shop):
    with create_trained_shop().run_server() as api:
        job_path = api.start_job(model="dccf", set=LONG_JOB["set"] | {"width": 2048})
        wait_for_job_progress(api, job_path)
        wait_for_training_process(api.process).rlimit(resource.RLIMIT_DATA, (2**20, 2**20))
        job = api.wait_for_job(job_path)
        assert job["status"] == "failed"
        assert "out of memory" in job["reason"]
        assert api.request_json("/recommend/u1")["source"] == "model"


def test_job_survives_worker_exits_and_never_runs_concurrently(create_trained_shop, database_url):
    shop = create_trained_shop(database_url=database_url)
    with shop.run_server("--no-jobs") as api:
        job_path = api.start_job(**LONG_JOB)
        next_job_path = api.start_job()
        assert shop.run_json_command("jobs", "list")["jobs"][1]["status"] == "queued"
        with shop.start_process("worker") as stopped_worker:
            trainer = wait_for_training_process(stopped_worker)
            stopped_worker.terminate()
            assert stopped_worker.wait(120) == 0
            assert has_exited(trainer)
            assert api.get_job(job_path)["status"] == "queued"

        with shop.start_process("worker") as killed_worker:
            trainer = wait_for_training_process(killed_worker)
            with (
                shop.start_process("worker") as other_worker,
                shop.start_process("train") as command,
            ):
                wait_until(lambda: "waiting for jobs" in other_worker.log_path.read_text())
                wait_until(lambda: "Waiting for another job" in command.log_path.read_text())
                wait_for_job_progress(api, job_path)
                assert not find_child_processes(other_worker, "app.jobs.process")
                killed_worker.kill()
                wait_until(lambda: has_exited(trainer))
                wait_for_training_process(other_worker)
                assert api.get_job(job_path)["status"] == "running"
                cancel_job(api, job_path)
                assert command.wait(300) == 0
                assert api.wait_for_job(next_job_path)["status"] == "promoted"


def test_schedule_trains_only_after_new_events_and_respects_rollback(create_trained_shop):
    shop = create_trained_shop(retrain_seconds=1, keep_versions=1)

    def list_records(resource_name):
        return api.request_json(f"/admin/{resource_name}", headers=ADMIN_HEADERS)[resource_name]

    def trigger_scheduled_job():
        job_count = len(list_records("jobs"))
        api.send_events("tea1", user_id="new")
        wait_until(lambda: len(list_records("jobs")) > job_count)
        return api.wait_for_job(f"/admin/jobs/{list_records('jobs')[0]['job_id']}")

    with shop.run_server() as api:
        first_version = api.request_json("/ready")["model_version"]
        job = trigger_scheduled_job()
        assert (job["origin"], job["status"]) == ("schedule", "promoted")
        assert "paused" in shop.run_command("models", "activate", first_version).stdout
        assert "models resume" in shop.run_command("status").stdout
        assert len(list_records("jobs")) == 2
        assert api.get_metrics()["promotion_paused"] == 1

        assert "paused" in trigger_scheduled_job()["reason"]
        assert api.request_json("/ready")["model_version"] == first_version
        shop.run_command("models", "resume")
        expected = [trigger_scheduled_job()["version"], first_version]
        wait_until(lambda: [record["version"] for record in list_records("models")] == expected)
        wait_until(lambda: len(list((shop.directory / ".nextpick/models").iterdir())) == 4)
