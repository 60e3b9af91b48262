"""A worker's in-memory state: model versions, the catalogue, scenarios and experiments."""

import logging
import time
from typing import Any

import torch
from cachetools import TTLCache
from sqlalchemy import Connection

from app.errors import InvalidOptionError
from app.experiments.design import Design
from app.serving.loading import load_recommender
from engine.catalogue.catalogue import Catalogue
from engine.cursors import CursorReader
from engine.recommender import Recommender
from engine.untrained import build_untrained_recommender
from storage.database import Database
from storage.errors import MissingModelError, StorageError
from storage.model_store.local_cache import LocalModelCache
from storage.repositories import catalogue, event_stats, experiments, scenarios, versions
from storage.repositories.catalogue_position import CataloguePosition, read_catalogue_position
from storage.repositories.histories import Revisions

_UNTRAINED_REFRESH_SECONDS = 2.0  # of the popularity ranking that serves while no version is active
_LOAD_RETRY_SECONDS = 10.0
_MAX_FAILED_VERSIONS = 100
_MAX_SPARE_VERSIONS = 2  # loaded in addition to the served version and those of experiment arms

logger = logging.getLogger("nextpick")


class ModelManager:
    """Synchronises the in-memory state with the database. Only the batcher's thread modifies it."""

    def __init__(
        self, database: Database, model_cache: LocalModelCache, device: torch.device
    ) -> None:
        self._database = database
        self._model_cache = model_cache
        self._device = device
        self._reset_state()

    def _reset_state(self) -> None:
        self.catalogue = Catalogue()
        self.cursors = CursorReader(self.catalogue)
        self.scenarios: dict[str, dict[str, Any]] = {}
        self.recommender = build_untrained_recommender([], self.catalogue)
        self.experiments: dict[str | None, Design] = {}  # the running ones, keyed by scenario
        self._loaded_versions: dict[str, Recommender] = {}  # in load order
        self._failed_versions: TTLCache[str, bool] = TTLCache(
            _MAX_FAILED_VERSIONS, _LOAD_RETRY_SECONDS
        )
        self._missing_versions = set[str]()  # absent from the model store at the last attempt
        self._active_version: str | None = None
        self._attempted_version: str | None = None
        self._retry_at = 0.0  # the monotonic time of the next switch to `_attempted_version`
        self._position = CataloguePosition()
        self._store_revision: str | None = None

    @property
    def is_stale(self) -> bool:
        """Whether the database's active version differs from the one that is served."""
        return self._active_version not in (None, self.recommender.name)

    @property
    def is_active_version_missing(self) -> bool:
        return self.is_stale and self._active_version in self._missing_versions

    def get_recommender(self, version: str | None) -> Recommender:
        """Return the recommender of `version`, loading it if needed. None is the served one."""
        if version in (None, self.recommender.name):
            return self.recommender
        if not (recommender := self._load_version(version)):
            raise InvalidOptionError("model_version", f"there is no usable version {version!r}")
        return recommender

    def refresh_state(self, connection: Connection, revisions: Revisions) -> None:
        """Apply the catalogue changes and the active version that `revisions` reports."""
        # After a rewind, an equal serial may denote another change, but revisions never repeat.
        if (
            revisions.store_revision != self._store_revision
            or revisions.catalogue_serial != self._position.serial
        ):
            self._update_catalogue(connection)
            self._store_revision = revisions.store_revision
        if self.recommender.name and not revisions.active_version:
            self._reset_state()  # the database was rewound to before the first version
            self._update_catalogue(connection)
        self._switch_version(revisions.active_version)
        self._active_version = revisions.active_version

    def _update_catalogue(self, connection: Connection) -> None:
        with self._database.begin_snapshot(connection):
            position = read_catalogue_position(connection)
            if position == self._position:
                return
            is_continuous = position.descends_from(self._position)
            last_serial = self._position.serial if is_continuous else 0
            changed_items = catalogue.read_changed_items(connection, last_serial)
            removed_names = catalogue.read_removed_attributes(connection)
            saved_scenarios = scenarios.read_scenarios(connection)
            running_experiments = experiments.read_running_experiments(connection)
        designs = [Design(**record.design) for record in running_experiments]
        if not is_continuous:  # as after a failover: the lost changes must not stay in memory
            self._reset_state()
        self.scenarios = saved_scenarios
        self.experiments = {design.scenario: design for design in designs}
        self.catalogue.update_items(changed_items)
        self.catalogue.set_removed_names(removed_names)
        self._position = position
        for recommender in {self.recommender, *self._loaded_versions.values()}:
            recommender.update_items(changed_items)
        self._unload_deleted_versions(connection)

    def _unload_deleted_versions(self, connection: Connection) -> None:
        """Erasure deletes even the active version, which must then not serve as a fallback."""
        deleted_versions = self._loaded_versions.keys() - versions.read_version_names(connection)
        if not deleted_versions:
            return
        for version in deleted_versions:
            del self._loaded_versions[version]
        if self.recommender.name in deleted_versions:
            self.recommender = build_untrained_recommender([], self.catalogue)
            self._retry_at = 0.0
        records = versions.list_versions(self._database)
        directories = {directory for record in records for directory in record.directories}
        self._model_cache.delete_copies(keep=directories)

    def _switch_version(self, active_version: str | None) -> None:
        """Serve `active_version`. If it fails to load, serve a fallback and retry later."""
        if active_version is not None and active_version == self.recommender.name:
            return
        if active_version == self._attempted_version and time.monotonic() < self._retry_at:
            return
        recommender = self._load_version(active_version) or self._build_fallback(active_version)
        self.recommender = recommender
        if active_version:
            delay = 0 if recommender.name == active_version else _LOAD_RETRY_SECONDS
        else:  # an empty ranking is cheap to rebuild, and the first events must appear immediately
            has_items = recommender.get_view("recommend").pipeline.item_ids
            delay = _UNTRAINED_REFRESH_SECONDS if has_items else 0
        self._attempted_version = active_version
        self._retry_at = time.monotonic() + delay

    def _build_fallback(self, active_version: str | None) -> Recommender:
        """Return the served version, else the previous one, else an untrained recommender."""
        if self.recommender.name:
            return self.recommender
        if active_version:
            previous_version = versions.get_promotion_state(self._database).previous_version
            if recommender := self._load_version(previous_version):
                return recommender
        histories = event_stats.read_recent_histories(self._database)
        return build_untrained_recommender(histories, self.catalogue)

    def _load_version(self, version: str | None) -> Recommender | None:
        """Return None if `version` does not exist, fails to load or is still being downloaded."""
        if version is None:
            return None
        if version in self._loaded_versions:
            return self._loaded_versions[version]
        if version in self._failed_versions or self._database.outage:
            return None
        if not (record := versions.find_version(self._database, version)):
            return None
        try:
            artifacts = self._model_cache.load_artifacts(
                version, record.directories, blocking=not self.recommender.name
            )
            if not artifacts:
                return None
            recommender = load_recommender(record, artifacts, self.catalogue, self._device)
        except (StorageError, MemoryError, RuntimeError) as error:
            logger.warning("cannot load version %s: %s", version, error)
            self._failed_versions[version] = True
            if isinstance(error, MissingModelError):
                self._missing_versions.add(version)
            return None
        self._loaded_versions[version] = recommender
        self._evict_spare_versions()
        logger.info("a model was loaded", extra={"version": version})
        return recommender

    def _evict_spare_versions(self) -> None:
        arms = (arm for design in self.experiments.values() for arm in design.arms)
        required_versions = {self.recommender.name, *(arm.model_version for arm in arms)}
        spare_versions = [name for name in self._loaded_versions if name not in required_versions]
        for version in spare_versions[:-_MAX_SPARE_VERSIONS]:
            del self._loaded_versions[version]
