"""Undoes an import. Data that another import or a live call also asserts is kept."""

import time

from sqlalchemy import Connection, select

from storage.database import Database
from storage.database.schema import generate_revision, imports, state, users
from storage.identity.event_provenance import retract_import
from storage.repositories.users import is_unused_user
from storage.transfer.catalogue_undo import undo_item_changes, undo_user_changes


def undo_import(database: Database, import_id: int) -> int | None:
    """Return the count of deleted or reverted rows; None if `import_id` is unknown or undone."""
    with database.begin_write(exclusive=True) as connection:
        is_undoable = (imports.c.import_id == import_id) & imports.c.undone_at.is_(None)
        update = imports.update().where(is_undoable).values(undone_at=time.time())
        if not (kind := connection.scalar(update.returning(imports.c.kind))):
            return None
        changed_counts = {
            "events": _undo_events(database, connection, import_id),
            "items": undo_item_changes(database, connection, import_id),
            "users": undo_user_changes(database, connection, import_id),
        }
        connection.execute(state.update().values(revision=generate_revision()))
        return changed_counts[kind]


def _undo_events(database: Database, connection: Connection, import_id: int) -> int:
    changed_count = retract_import(database, connection, import_id)
    # Any later write to a user has replaced the revision of the import that added them.
    undone_revisions = select(imports.c.revision).where(imports.c.undone_at.is_not(None))
    connection.execute(
        users.delete().where(users.c.revision.in_(undone_revisions), is_unused_user())
    )
    return changed_count
