"""The version that replaces an expiring one must pass the checks that need no active model."""

import time

import pytest

from app.jobs.execute import create_trainer, execute_job
from app.jobs.model_expiry import expire_models
from app.jobs.process import run_job
from app.settings import load_settings
from domain.timestamps import SECONDS_PER_DAY
from models.training_spec import TrainingSpec
from storage.database import open_database
from storage.importing.events import import_events
from storage.repositories import jobs, users, versions
from tests.support.synthetic_data import write_event_csv

UNTRAINED_SPEC = TrainingSpec(model="clsr-gnn", set={"learning_rate": 1e-9, "epochs": 1})


@pytest.mark.parametrize(
    ("session_spec", "elapsed_days", "expected_model", "expects_replacement"),
    [
        (UNTRAINED_SPEC, 29.5, "popular", True),
        (TrainingSpec(model="item-knn"), 29.5, "item-knn", True),
        (TrainingSpec(model="item-knn"), 28, "item-knn", False),
    ],
)
def test_expiring_version_is_replaced_by_checked_model_despite_rollback(
    tmp_path, monkeypatch, session_spec, elapsed_days, expected_model, expects_replacement
):
    monkeypatch.setenv("NEXTPICK_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("app.monitoring.logs.start_logging", lambda _: None)
    settings = load_settings()
    database = open_database(settings.database)
    rows = [(session, item) for session in range(400) for item in (session % 50, "bestseller")]
    import_events(database, [write_event_csv(tmp_path / "log.csv", rows, "session,item")], {})
    trainer = create_trainer(settings, database, force=True)
    specs = dict.fromkeys(("recommend", "rank"), TrainingSpec(model="popular"))
    specs["session"] = session_spec
    expiring_version = execute_job(jobs.start_command_job(database, {}), trainer, specs)
    execute_job(jobs.start_command_job(database, {}), trainer, {"recommend": specs["recommend"]})
    versions.activate_version(database, expiring_version.version)  # pauses promotion

    users.erase_user(database, "erased")
    expire_models(database, trainer.store, time.time() - elapsed_days * SECONDS_PER_DAY)
    expire_models(database, trainer.store, time.time())
    jobs.enqueue_job(database, {}, "schedule")  # a duplicate of the expiry's job, if it queued one
    run_job(*jobs.claim_job(database))

    active_version = versions.get_active_version(database)
    assert active_version.pipelines["session"]["model"] == expected_model
    assert (
        active_version.directories.isdisjoint(expiring_version.directories) == expects_replacement
    )
    assert jobs.list_unfinished_jobs(database) == []
