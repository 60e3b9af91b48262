"""Copies, restores and restarts of a database that share one model store."""

import os
import shutil
import sqlite3
import time
from contextlib import closing
from uuid import uuid4

import psycopg
import pytest
from sqlalchemy import make_url, select

from storage.database import open_database
from storage.database.schema import state
from storage.errors import ModelStoreDownError
from storage.model_store.leases import LEASE_SECONDS
from storage.model_store.store import ModelArtifact, ModelStore
from storage.repositories import versions
from tests.support.servers import create_postgres_database, run_postgres


def publish_version(database, store, directory=None, created_at=None):
    store.check_writable()
    directory = directory or versions.generate_directory_name(database, "recommend")
    store.save_artifact(directory, ModelArtifact({}, [], {}))
    pipelines = {"recommend": {"folder": directory}}
    draft = versions.VersionRecord(
        versions.generate_version_name(), created_at or time.time(), 0, 0, pipelines, None, {}
    )
    with database.begin_write(exclusive=True) as connection:
        return versions.publish_version(connection, draft, ["recommend"])


def retrain_and_prune(database, store):
    """Replace every version of `database`. Return the directories that it then references."""
    records = [publish_version(database, store) for _ in range(3)]
    versions.prune_versions(database, store, keep_count=1)
    return records[1].directories | records[2].directories


def expire_leases(store):
    expired_time = time.time() - LEASE_SECONDS - 1
    for name in store.list_names():
        os.utime(store.root / name, (expired_time, expired_time))


def get_release_directory_name(database):
    """Release 0.1.0 ends a directory's name with the store id alone."""
    with database.open_connection() as connection:
        store_id = connection.scalar(select(state.c.store_id))
    return f"{versions.generate_version_name()}-recommend-{store_id}"


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "models")


@pytest.fixture
def copy_database(database, database_url, tmp_path):
    copies = []

    def copy_database():
        url = make_url(database_url)
        name = f"copy_{uuid4().hex}"
        database.engine.dispose()
        if url.drivername == "sqlite":
            with closing(sqlite3.connect(url.database)) as connection:
                connection.execute("VACUUM INTO ?", [name := str(tmp_path / name)])
        else:
            with psycopg.connect(str(url.set(database="postgres")), autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name} TEMPLATE {url.database}")
        copies.append(open_database(str(url.set(database=name))))
        return copies[-1]

    yield copy_database
    for copy in copies:
        copy.engine.dispose()


def test_training_on_staging_copy_deletes_no_production_model(database, store, copy_database):
    production = publish_version(database, store, get_release_directory_name(database)).directories
    production |= publish_version(database, store).directories
    expire_leases(store)  # production has been idle
    staging = copy_database()
    production |= publish_version(database, store).directories
    unpublished = versions.generate_directory_name(database, "rank")
    store.save_artifact(unpublished, ModelArtifact({}, [], {}))

    staging_directories = retrain_and_prune(staging, store)
    assert set(store.list_names()) == production | {unpublished} | staging_directories


def test_renewed_lease_protects_production_indefinitely(database, store, copy_database):
    production = publish_version(database, store).directories
    retrain_and_prune(staging := copy_database(), store)
    expire_leases(store)
    versions.renew_leases(database, store)
    versions.prune_versions(staging, store, keep_count=1)
    assert production < set(store.list_names())


def test_deleting_versions_on_staging_copy_keeps_production_model(database, store, copy_database):
    active = publish_version(database, store)
    versions.delete_versions(staging := copy_database(), store, [active.version])
    assert versions.get_promotion_state(staging).active_version is None
    assert set(store.list_names()) == active.directories

    versions.delete_versions(database, store, [active.version])
    assert (versions.list_versions(database), store.list_names()) == ([], [])


def test_restored_database_deletes_inherited_models_after_lease(database, store, copy_database):
    publish_version(database, store)
    unrelated = "20200101-000000-000000-recommend-00000000"
    store.save_artifact(unrelated, ModelArtifact({}, [], {}))
    expected_directories = retrain_and_prune(restored := copy_database(), store) | {unrelated}
    expire_leases(store)
    versions.prune_versions(restored, store, keep_count=1)
    assert set(store.list_names()) == expected_directories


def test_restored_default_home_deletes_inherited_models_immediately(tmp_path):
    database = open_database(f"sqlite:///{tmp_path}/old/nextpick.db")
    store = ModelStore(tmp_path / "old/models")
    publish_version(database, store, get_release_directory_name(database))
    publish_version(database, store)
    database.engine.dispose()
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    restored = open_database(f"sqlite:///{tmp_path}/new/nextpick.db")
    store = ModelStore(tmp_path / "new/models")
    assert retrain_and_prune(restored, store) == set(store.list_names())


def test_copied_home_with_symlink_to_production_store_deletes_nothing_of_it(tmp_path):
    database = open_database(f"sqlite:///{tmp_path}/production/nextpick.db")
    active = publish_version(database, ModelStore(tmp_path / "production/models"))
    database.engine.dispose()
    (tmp_path / "staging").mkdir()
    shutil.copy(tmp_path / "production/nextpick.db", tmp_path / "staging")
    (root := tmp_path / "staging/models").symlink_to(tmp_path / "production/models")
    retrain_and_prune(open_database(f"sqlite:///{tmp_path}/staging/nextpick.db"), ModelStore(root))
    assert active.directories < set(ModelStore(root).list_names())


def test_physical_copy_at_same_address_is_another_instance(store):
    """A server that starts from a disk snapshot looks the same as one that restarts."""
    with run_postgres() as server:
        database = open_database(create_postgres_database(server.url))
        active = publish_version(database, store)
        database.engine.dispose()
        server.stop_server("fast")
        server.start_server()
        assert retrain_and_prune(database, store) | active.directories == set(store.list_names())
        database.engine.dispose()


def test_future_dated_version_neither_pauses_promotion_nor_escapes_pruning(database, store):
    future = publish_version(database, store, created_at=time.time() + 10**8)
    later = publish_version(database, store)
    versions.activate_version(database, future.version)
    versions.resume_promotion(database)
    versions.activate_version(database, later.version)
    assert versions.get_promotion_state(database).paused_because is None
    assert retrain_and_prune(database, store) == set(store.list_names())


def test_failed_deletion_is_reported(store):
    store.check_writable()
    (store.root / "file").touch()
    with pytest.raises(ModelStoreDownError, match=r"cannot delete .*file"):
        store.delete_artifact("file")
