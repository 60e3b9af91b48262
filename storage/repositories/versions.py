"""Model versions: the directory that serves each task, and the active version."""

import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from secrets import token_hex
from typing import Any, NamedTuple, TypedDict

from sqlalchemy import Connection, select

from domain.timestamps import SECONDS_PER_HOUR
from storage.database import Database
from storage.database.schema import build_catalogue_change, jobs, state, versions
from storage.model_store import leases
from storage.model_store.store import ModelStore
from storage.repositories import experiments, histories, imports

_MAX_CLOCK_SKEW_SECONDS = SECONDS_PER_HOUR


class PipelineRecord(TypedDict):
    """One task of a version. The keys are stored names."""

    folder: str
    model: str
    recipe: dict[str, Any]
    metrics: dict[str, Any] | None
    trained_on: list[int]  # the event count, the last event id and the training time


@dataclass(frozen=True)
class VersionRecord:
    """A row of `versions`. The fields are its column names."""

    version: str
    created_at: float
    events: int  # the event count at training time
    last_event: int
    pipelines: dict[str, PipelineRecord]
    held_because: str | None
    left_out: dict[str, str]  # why a task that was trained for has no new pipeline

    @property
    def directories(self) -> set[str]:
        return {pipeline["folder"] for pipeline in self.pipelines.values()}


class PromotionState(NamedTuple):
    active_version: str | None
    previous_version: str | None
    paused_because: str | None


def generate_version_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{token_hex(3)}"


def generate_directory_name(database: Database, task: str) -> str:
    return f"{generate_version_name()}-{task}{leases.get_owner_suffix(database)}"


def create_version_record(
    pipelines: dict[str, PipelineRecord],
    log_position: tuple[int, int],
    held_because: str | None = None,
    left_out: dict[str, str] | None = None,
) -> VersionRecord:
    return VersionRecord(
        generate_version_name(), time.time(), *log_position, pipelines, held_because, left_out or {}
    )


def publish_version(
    connection: Connection,
    draft: VersionRecord,
    replaced: Collection[str],
    *,
    activate: bool = True,
    force: bool = False,
) -> VersionRecord:
    """Store `draft`, with the active version's pipelines for the tasks that are not `replaced`.

    It is activated if `activate` is set and nothing holds it. `force` overrides a pause after a
    rollback. `connection` must be in an exclusive transaction.
    """
    active = _read_active_version(connection)
    inherited_pipelines = (
        {task: pipeline for task, pipeline in active.pipelines.items() if task not in replaced}
        if active
        else {}
    )
    pause_reason = (
        _read_promotion_state(connection).paused_because if activate and not force else None
    )
    record = replace(
        draft,
        pipelines=inherited_pipelines | draft.pipelines,
        held_because=draft.held_because or pause_reason,
    )
    connection.execute(versions.insert().values(asdict(record)))
    if activate and not record.held_because:
        _set_active_version(connection, record.version)
    return record


def activate_version(database: Database, version: str) -> bool:
    """Activate `version`, or return False if it is unknown. A rollback pauses promotion."""
    with database.begin_write(exclusive=True) as connection:
        active = _read_active_version(connection)
        record = _read_version(connection, version)
        if record and record != active:
            _set_active_version(connection, version)
        if record and active and _get_recency(record) < _get_recency(active):
            reason = (
                f"promotion is paused since the rollback from {active.version}: "
                "run `nextpick models resume`"
            )
            connection.execute(state.update().values(paused_because=reason))
        return record is not None


def _set_active_version(connection: Connection, version: str) -> None:
    values = {"active_version": version, "previous_version": state.c.active_version}
    connection.execute(state.update().values(values))


def resume_promotion(database: Database) -> None:
    with database.begin_write(exclusive=True) as connection:
        connection.execute(state.update().values(paused_because=None))


def prune_versions(database: Database, store: ModelStore, keep_count: int) -> list[str]:
    """Delete all but the `keep_count` newest versions and those in use. Return their names."""

    def select_versions(connection: Connection, names: list[str]) -> list[str]:
        promotion = _read_promotion_state(connection)
        arms = (
            arm
            for experiment in experiments.read_running_experiments(connection)
            for arm in experiment.design["arms"]
        )
        used_names = (
            promotion.active_version,
            promotion.previous_version,
            *(arm["model_version"] for arm in arms),
        )
        return [name for name in names[keep_count:] if name not in used_names]

    return _delete_selected_versions(database, store, select_versions)


def delete_versions(database: Database, store: ModelStore, names: Collection[str]) -> None:
    """Delete the versions `names`, even the active or the previous one."""

    def select_versions(connection: Connection, stored_names: list[str]) -> list[str]:
        if selected_names := [name for name in stored_names if name in names]:
            for pointer in (state.c.active_version, state.c.previous_version):
                connection.execute(state.update().where(pointer.in_(names)).values({pointer: None}))
            connection.execute(build_catalogue_change())  # workers then unload them
        return selected_names

    _delete_selected_versions(database, store, select_versions)


def _delete_selected_versions(
    database: Database,
    store: ModelStore,
    select_versions: Callable[[Connection, list[str]], list[str]],
) -> list[str]:
    """`select_versions` gets all names, newest first, in the transaction that deletes them."""
    renew_leases(database, store)
    # List them before the query for running jobs, since a job may start just after that query.
    directories = set(store.list_names())
    with database.begin_write(exclusive=True) as connection:
        records = _read_versions(connection)
        names = select_versions(connection, [record.version for record in records])
        connection.execute(versions.delete().where(versions.c.version.in_(names)))
        if connection.scalar(select(select(jobs).where(jobs.c.status == "running").exists())):
            # A directory that no version ever referenced may be the running job's output.
            directories &= {directory for record in records for directory in record.directories}
    directories.difference_update(
        *(record.directories for record in records if record.version not in names)
    )
    for directory in leases.select_deletable(database, store, directories):
        store.delete_artifact(directory)
    return names


def renew_leases(database: Database, store: ModelStore) -> None:
    """Protect this database's models from pruning by any copy of it."""
    records = list_versions(database)
    leases.renew_leases(
        store, (directory for record in records for directory in record.directories)
    )


def has_new_events(database: Database) -> bool:
    """Return whether the log has changed since the newest version was trained.

    The comparison is not with the active version, or a held version would be trained again.
    """
    if not (records := list_versions(database)):
        return histories.get_training_log_position(database) != (0, 0)
    newest = records[0]
    if imports.get_last_change_time(database) > newest.created_at:
        return True  # an import or an undo can change values without changing the log position
    return histories.get_training_log_position(database) != (newest.events, newest.last_event)


def get_promotion_state(database: Database) -> PromotionState:
    with database.open_connection() as connection:
        return _read_promotion_state(connection)


def get_active_version(database: Database) -> VersionRecord | None:
    with database.open_connection() as connection:
        return _read_active_version(connection)


def find_version(database: Database, version: str) -> VersionRecord | None:
    with database.open_connection() as connection:
        return _read_version(connection, version)


def read_version_names(connection: Connection) -> set[str]:
    return set(connection.scalars(select(versions.c.version)))


def list_versions(database: Database) -> list[VersionRecord]:
    """Return all versions, newest first."""
    with database.open_connection() as connection:
        return _read_versions(connection)


def _read_versions(connection: Connection) -> list[VersionRecord]:
    records = (VersionRecord(*row) for row in connection.execute(select(versions)))
    return sorted(records, key=_get_recency, reverse=True)


def _get_recency(record: VersionRecord) -> tuple[bool, float]:
    """Return a sort key. A version that a wrong clock dated in the future counts as the oldest."""
    return record.created_at <= time.time() + _MAX_CLOCK_SKEW_SECONDS, record.created_at


def _read_promotion_state(connection: Connection) -> PromotionState:
    return PromotionState(*connection.execute(select(*state.c[PromotionState._fields])).one())


def _read_active_version(connection: Connection) -> VersionRecord | None:
    return _read_version(connection, select(state.c.active_version).scalar_subquery())


def _read_version(connection: Connection, version: object) -> VersionRecord | None:
    row = connection.execute(select(versions).where(versions.c.version == version)).first()
    return VersionRecord(*row) if row else None
