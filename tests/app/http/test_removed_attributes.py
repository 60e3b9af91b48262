"""Rules on an attribute that no item has any more."""

import pytest
import torch

from app.errors import InvalidOptionError
from app.serving.model_manager import ModelManager
from app.serving.requests import resolve_options
from storage.model_store.local_cache import LocalModelCache
from storage.model_store.store import ModelStore
from storage.repositories import catalogue, histories


def test_removed_attribute_stays_valid_across_a_restart(database, tmp_path):
    def create_manager():
        return ModelManager(
            database,
            LocalModelCache(ModelStore(tmp_path), tmp_path / "copies"),
            torch.device("cpu"),
        )

    def refresh_manager(manager):
        with database.open_connection() as connection:
            manager.refresh_state(connection, histories.read_revisions(database, connection, ()))

    running_manager = create_manager()
    for value in (True, None):
        catalogue.upsert_items(database, [{"item_id": "a", "attributes": {"on_sale": value}}])
        refresh_manager(running_manager)
    restarted_manager = create_manager()
    refresh_manager(restarted_manager)
    options = {"boost": ["on_sale ^ 2"], "filter": "not `On Sale`", "diversify": ["on_sale"]}
    for manager in (running_manager, restarted_manager):
        assert resolve_options(options, {}, manager.catalogue).rules.boosts[0].factor == 2
        with pytest.raises(InvalidOptionError, match="no item has 'on_sail'"):
            resolve_options({"boost": ["on_sail ^ 2"]}, {}, manager.catalogue)
