"""Lists and activates model versions, for the CLI, the admin routes and the dashboard."""

from dataclasses import asdict
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from app.errors import NotFoundError
from storage.database import Database
from storage.model_store.store import ModelStore
from storage.repositories import versions
from storage.repositories.versions import VersionRecord


class ModelVersion(BaseModel):
    version: str
    active: bool
    created_at: datetime
    events: int
    pipelines: dict[str, dict[str, Any]]
    held_because: str | None
    left_out: dict[str, str]


class ModelVersions(BaseModel):
    models: list[ModelVersion]
    previous: str | None = Field(description="The version that was active before the current one.")
    paused: bool = Field(description="Whether a rollback has paused automatic promotion.")


def describe_version(record: VersionRecord, active_record: VersionRecord | None) -> ModelVersion:
    return ModelVersion(**asdict(record), active=record == active_record)


def list_versions(database: Database) -> ModelVersions:
    active_record = versions.get_active_version(database)
    state = versions.get_promotion_state(database)
    records = versions.list_versions(database)
    return ModelVersions(
        models=[describe_version(record, active_record) for record in records],
        previous=state.previous_version,
        paused=bool(state.paused_because),
    )


def require_version(database: Database, version: str | None) -> VersionRecord:
    """Return the record of `version`, or of the active version if `version` is None."""
    if version is None:
        if not (record := versions.get_active_version(database)):
            raise NotFoundError("no model is live: run `nextpick train`")
    elif not (record := versions.find_version(database, version)):
        raise NotFoundError(f"there is no model version {version!r}")
    return record


def require_loadable_version(database: Database, store: ModelStore, version: str) -> VersionRecord:
    """Return the record of `version`, after checking that all its artifacts load from `store`."""
    record = require_version(database, version)
    for directory in record.directories:
        store.load_artifact(directory)
    return record


def activate_version(database: Database, store: ModelStore, version: str) -> ModelVersion:
    record = require_loadable_version(database, store, version)
    if not versions.activate_version(database, version):
        raise NotFoundError(f"version {version} has just been pruned")
    return describe_version(record, active_record=record)
