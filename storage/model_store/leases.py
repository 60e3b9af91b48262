"""Which model directories a database may delete, when a copy of it may share the model store.

Nothing inside a database distinguishes a staging copy from a restore or a failover. So each
directory's name records the database instance that created it, and only that instance deletes it
at once. Any other waits until no instance has renewed the directory's lease for LEASE_SECONDS.
"""

import logging
import time
from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path

from sqlalchemy import select

from domain.timestamps import SECONDS_PER_DAY
from storage.database import Database
from storage.database.schema import state
from storage.errors import ModelStoreDownError
from storage.model_store.store import ModelStore

LEASE_SECONDS = 14 * SECONDS_PER_DAY

logger = logging.getLogger("nextpick")


def get_owner_suffix(database: Database) -> str:
    """Return the suffix of the names of the directories that this instance creates."""
    instance_id = blake2b(database.get_instance_key().encode(), digest_size=6).hexdigest()
    return f"-{instance_id}_{_get_store_id(database)}"


def renew_leases(store: ModelStore, names: Iterable[str]) -> None:
    try:
        for name in set(names).intersection(store.list_names()):
            store.renew_lease(name)
    except (ModelStoreDownError, OSError) as error:
        logger.warning("cannot renew the model leases in %s: %s", store.root, error)


def select_deletable(database: Database, store: ModelStore, names: Iterable[str]) -> list[str]:
    """Return those of the unreferenced directories `names` that no other instance can need."""
    store_id = _get_store_id(database)
    owner_suffix = get_owner_suffix(database)
    related_names = [name for name in names if name.endswith(store_id)]
    if _is_in_same_home(database, store):
        return related_names
    cutoff = time.time() - LEASE_SECONDS
    return [
        name
        for name in related_names
        if name.endswith(owner_suffix) or store.get_lease_time(name) < cutoff
    ]


def _is_in_same_home(database: Database, store: ModelStore) -> bool:
    """A home directory's database owns its model store, even after a move or a restore."""
    if not isinstance(store.root, Path):
        return False
    root = store.root.resolve()
    database_path = Path(database.engine.url.database or "").resolve()
    is_default_layout = root.name == "models" and database_path == root.parent / "nextpick.db"
    return is_default_layout and not root.is_mount()


def _get_store_id(database: Database) -> str:
    with database.open_connection() as connection:
        store_id: str = connection.execute(select(state.c.store_id)).scalar_one()
    return store_id
