"""A worker's model and catalogue after a rewind, a deleted version or a lost model store."""

import shutil

import pytest
import torch
from sqlalchemy import select

from app.jobs.execute import execute_job
from app.jobs.request import TrainRequest
from app.serving.model_manager import ModelManager
from engine.queries import Query
from storage.database import schema
from storage.importing.events import import_events
from storage.model_store.local_cache import LocalModelCache
from storage.model_store.store import ModelStore
from storage.repositories import catalogue, histories, jobs, versions
from storage.repositories.catalogue_position import CataloguePosition
from tests.support.synthetic_data import write_clustered_events
from training.trainer import Trainer

CPU = torch.device("cpu")


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "models")


@pytest.fixture
def train_version(database, store, tmp_path):
    import_events(database, [write_clustered_events(tmp_path / "log.csv")], {})

    def train_version(model_name="popular", tasks=None):
        specs = TrainRequest(model=model_name).resolve_specs(database)
        specs = {task: specs[task] for task in tasks or specs}
        attempt = jobs.start_command_job(database, {})
        return execute_job(attempt, Trainer(database, store, CPU, force=True), specs)

    return train_version


@pytest.fixture
def manager(database, store, tmp_path):
    return ModelManager(database, LocalModelCache(store, tmp_path / "copies"), CPU)


def refresh_manager(manager, database):
    with database.open_connection() as connection:
        manager.refresh_state(connection, histories.read_revisions(database, connection))


def get_popular_items(manager):
    return [
        item_id
        for item_id, _ in manager.recommender.run_queries([Query("recommend", k=5)])[0].items
    ]


def save_catalogue(database):
    """Return a function that rewinds the catalogue and the state row to this point."""
    with database.open_connection() as connection:
        tables = (schema.state, schema.items)
        rows = {table: connection.execute(select(table)).mappings().all() for table in tables}

    def rewind_catalogue():
        with database.begin_write() as connection:
            for table in tables:
                connection.execute(table.delete())
                for row in rows[table]:
                    connection.execute(table.insert().values(**row))

    return rewind_catalogue


@pytest.mark.parametrize("later_change_count", [1, 2, 3])
def test_rewind_is_detected_for_any_serial(database, manager, train_version, later_change_count):
    train_version()
    refresh_manager(manager, database)
    first, second, *_ = get_popular_items(manager)
    rewind_catalogue = save_catalogue(database)
    for change in ({"item_id": first, "available": False}, {"item_id": "other"}):
        catalogue.upsert_items(database, [change])
    refresh_manager(manager, database)
    assert first not in get_popular_items(manager)

    rewind_catalogue()
    for item_id in [second, "new1", "new2"][:later_change_count]:
        catalogue.upsert_items(database, [{"item_id": item_id, "available": False}])
    refresh_manager(manager, database)
    assert (first in get_popular_items(manager), second in get_popular_items(manager)) == (
        True,
        False,
    )


def test_rewind_to_before_first_version_unloads_it(database, manager, train_version):
    rewind_catalogue = save_catalogue(database)
    train_version()
    refresh_manager(manager, database)
    rewind_catalogue()
    refresh_manager(manager, database)
    assert manager.recommender.name is None


def test_ordinary_changes_are_applied_incrementally(database, manager):
    initial_catalogue = manager.catalogue
    for item_ids in ("a", "bcd", "e"):
        for item_id in item_ids:
            catalogue.upsert_items(database, [{"item_id": item_id}])
        refresh_manager(manager, database)
    assert manager.catalogue is initial_catalogue
    assert set(initial_catalogue.row_by_item_id) == set("abcde")


def test_position_older_than_history_requires_full_reload():
    earlier_position = CataloguePosition(1, "a" * 8)
    assert CataloguePosition(2, "b" * 8 + "a" * 8).descends_from(earlier_position)
    assert not CataloguePosition(3, "c" * 8 + "b" * 8).descends_from(earlier_position)


def test_deleted_active_version_is_unloaded(database, store, manager, train_version, tmp_path):
    active_record = train_version()
    refresh_manager(manager, database)
    assert list(tmp_path.glob("copies/*/*.npy"))
    versions.delete_versions(database, store, [active_record.version])
    refresh_manager(manager, database)
    assert (manager.recommender.name, list(tmp_path.rglob("*.npy"))) == (None, [])
    assert len(get_popular_items(manager)) == 5


def test_missing_inherited_model_is_trained_again(store, train_version):
    first = train_version("item-knn")
    assert train_version(tasks=["recommend"]).pipelines["session"] == first.pipelines["session"]
    shutil.rmtree(store.root)
    repaired = train_version(tasks=["recommend"])
    assert repaired.pipelines.keys() == first.pipelines.keys()
    assert (
        store.load_artifact(repaired.pipelines["session"]["folder"]).manifest["model"] == "item-knn"
    )
    assert repaired.directories <= set(store.list_names())


def test_missing_model_of_skipped_task_is_not_inherited(store, train_version, monkeypatch):
    def train_and_skip_session(*arguments):
        candidate = original_train(*arguments)
        del candidate.pipelines["session"]
        candidate.skip_task("session", "it is too large")
        return candidate

    first = train_version()
    original_train = Trainer.train_version
    monkeypatch.setattr(Trainer, "train_version", train_and_skip_session)
    assert train_version().pipelines["session"] == first.pipelines["session"]
    shutil.rmtree(store.root)
    assert "session" not in train_version().pipelines
